"""Keeps the encoders, projectors and sampling here, and has llama.cpp run the language model in this process."""

import math
from dataclasses import dataclass, field

import torch

from multi_token.errors import MultiTokenError
from multi_token.inference.block_manager import common_length
from multi_token.inference.completion import Completion
from multi_token.inference.engine import Engine, sample_and_verify
from multi_token.inputs.prompt import Span
from multi_token.llama_cpp.library import BATCH_TOKENS, Context, Input
from multi_token.loading import hardware
from multi_token.model import MultimodalLM
from multi_token.settings.serving import EngineSettings

_MOST_RUNNING = 64
_FEWEST_TOKENS = 8192  # llama.cpp takes its memory at the start, so by default it gets this much or one context.


@dataclass(eq=False)
class _Slot:
    """One of llama.cpp's sequences. Once its answer is done it stays, as a prefix for later prompts."""

    index: int
    cached: list[int | str] = field(default_factory=list)  # What each computed position holds.
    prompt_keys: list[int | str] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)


def _most_tokens(completion: Completion) -> int:
    return len(completion.prompt.ids) + completion.budget


class LlamaCppEngine(Engine):
    """An answer starts once there is room for the longest that it may become, so none runs out half way."""

    name = "llama.cpp"

    def __init__(self, model: MultimodalLM, settings: EngineSettings) -> None:
        super().__init__(model)
        config, self.settings = model.config, settings
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        token_bytes = 4 * config.num_hidden_layers * config.num_key_value_heads * head_size
        usual = min(max(model.lm.context, _FEWEST_TOKENS) * token_bytes, hardware.free_memory(model.device) / 2)
        self.capacity = int((settings.kv_cache_mb * 1e6 if settings.kv_cache_mb else usual) // token_bytes)
        if self.capacity < 2:
            raise MultiTokenError(f"Keys and values need {token_bytes / 1e6:.2g} MB a token. Raise --kv_cache_mb.")
        self.context = min(self.capacity, model.lm.context)
        self.max_idle = settings.prefix_cache_mb * 1e6 // token_bytes
        self.max_running = min(settings.max_batch_size, _MOST_RUNNING)
        self.idle = [_Slot(index) for index in range(2 * self.max_running)]  # Longest unused first.
        self.running: dict[Completion, _Slot] = {}
        self.llama = Context(model.lm.weights, tokens=self.capacity, sequences=len(self.idle))

    def has_work(self) -> bool:
        return bool(self.waiting or self.running)

    def step(self) -> None:
        for completion in [completion for completion in (*self.running, *self.waiting.copy()) if completion.cancelled]:
            completion.abort()
            if completion not in self.running:
                self.waiting.remove(completion)
        self._retire()
        while self.waiting and self._may_start(self.waiting[0]):
            self._start(self.waiting.popleft())
        if decoding := [completion for completion in self.running if completion.tokens]:
            self._decode(decoding)
        if prefilling := [completion for completion in self.running if not completion.tokens]:
            self._prefill(prefilling, self.settings.prefill_chunk if decoding else BATCH_TOKENS)
        self._retire()

    def recover(self, error: Exception) -> None:
        for completion in self.running:
            completion.abort(error)
        self._retire()
        self._trim(0)

    def forget(self) -> None:
        with self._stepping:
            if not self.has_work():
                self._trim(0)
                self.idle.sort(key=lambda slot: slot.index)

    def _room(self) -> int:
        return self.capacity - sum(map(_most_tokens, self.running))

    def _may_start(self, completion: Completion) -> bool:
        """A twin of a prompt that is being fed waits, and then shares it."""
        if len(self.running) >= self.max_running or _most_tokens(completion) > self._room():
            return False
        prefilling = [slot.prompt_keys for other, slot in self.running.items() if not other.tokens]
        return not (self.max_idle and prefilling and completion.prefix_keys() in prefilling)

    def _start(self, completion: Completion) -> None:
        try:
            (spans,) = self.model.project([completion.prompt.spans])
        except Exception as error:
            return completion.abort(error)
        keys = completion.prefix_keys()
        # Only finite logits show that a prefix holds no NaN. The last position is never shared: its logits are wanted.
        proven = [*self.idle, *(slot for other, slot in self.running.items() if other.tokens)]
        source = max(proven, key=lambda slot: common_length(slot.cached, keys[:-1]))
        shared = common_length(source.cached, keys[:-1]) if self.max_idle else 0
        is_continued = source in self.idle and shared >= len(source.cached) - 1
        slot = source if is_continued else min(self.idle, key=lambda slot: bool(slot.cached))
        self.llama.share(source.index, slot.index, shared)
        self.idle.remove(slot)
        slot.cached = keys[:shared]
        slot.prompt_keys = keys
        slot.spans = spans
        self.running[completion], completion.cached_tokens = slot, shared
        self._trim(self._room())

    def _decode(self, completions: list[Completion]) -> None:
        inputs = []
        for completion in completions:
            slot = self.running[completion]
            inputs.append(Input(slot.index, len(slot.cached), completion.tokens[-1:], [0]))
            slot.cached.append(completion.tokens[-1])
        self._feed(completions, inputs)

    def _prefill(self, completions: list[Completion], budget: int) -> None:
        """Equal shares, shortest first: a short prompt does not wait for a long one."""
        completions.sort(key=lambda completion: len(completion.prompt.ids) - len(self.running[completion].cached))
        inputs = []
        budget = min(max(budget, len(completions)), BATCH_TOKENS)
        for index, completion in enumerate(completions):
            slot = self.running[completion]
            start = len(slot.cached)
            ids = completion.prompt.ids[start : start + math.ceil(budget / (len(completions) - index))]
            embeddings, _ = self.model.prepare_inputs_labels_for_multimodal(torch.tensor([ids]), [slot.spans], start)
            slot.cached = slot.prompt_keys[: start + len(ids)]
            budget = budget - len(ids)
            is_whole = len(slot.cached) == len(slot.prompt_keys)
            inputs.append(Input(slot.index, start, embeddings[0], [len(ids) - 1] if is_whole else []))
        self._feed(completions, inputs)

    def _feed(self, completions: list[Completion], inputs: list[Input]) -> None:
        try:
            logits = self.llama.feed(inputs)
            if len(logits):
                sample_and_verify(
                    {
                        completion: []
                        for completion, sequence in zip(completions, inputs, strict=True)
                        if sequence.scored
                    },
                    logits,
                )
        except Exception as error:
            for completion in completions:
                completion.abort(error)

    def _retire(self) -> None:
        for completion in [completion for completion in self.running if completion.finish_reason]:
            self.idle.append(slot := self.running.pop(completion))
            slot.prompt_keys, slot.spans = [], []
            if completion.error or not completion.tokens:
                self._clear(slot)
            self._trim(min(self._room(), self.max_idle))

    def _trim(self, tokens: float) -> None:
        """Until the idle slots hold no more than this."""
        held = sum(len(slot.cached) for slot in self.idle)
        for slot in self.idle:
            if held > tokens and slot.cached:
                held -= len(slot.cached)
                self._clear(slot)

    def _clear(self, slot: _Slot) -> None:
        self.llama.keep(slot.index, 0)
        slot.cached = []
