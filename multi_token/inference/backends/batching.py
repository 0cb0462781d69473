"""Our own back end: continuous batching, from a scheduler, a KV cache, and a runner."""

import logging
import math
from collections import defaultdict

import torch

from multi_token.errors import MultiTokenError
from multi_token.inference.block_manager import BlockManager
from multi_token.inference.completion import Completion
from multi_token.inference.engine import Engine, sample_and_verify
from multi_token.inference.model_runner import ModelRunner, SequenceInput
from multi_token.inference.recurrent import RecurrentState
from multi_token.inference.scheduler import Scheduler, Sequence, Step
from multi_token.inputs.prompt import Span
from multi_token.loading import hardware
from multi_token.settings.serving import EngineSettings

logger = logging.getLogger(__name__)


class BatchingEngine(Engine):
    name = "batching"

    def __init__(self, runner: ModelRunner, settings: EngineSettings) -> None:
        super().__init__(runner.model)
        self.runner, self.kv_cache, self.settings = runner, runner.kv_cache, settings
        block_bytes = self.kv_cache.bytes_per_block()
        budget = settings.kv_cache_mb * 1e6 if settings.kv_cache_mb else _half_of_free_memory(runner)
        self.capacity = int(budget // block_bytes)
        # A recurrent state cannot go back to an earlier token, as a shared prefix and a wrong draft would need.
        self.max_idle = 0 if runner.mixers else int(settings.prefix_cache_mb * 1e6 // block_bytes)
        self.drafts = settings.drafts and not runner.mixers
        if not self.capacity:
            raise MultiTokenError(f"Keys and values need at least {block_bytes / 1e6:.2g} MB. Raise --kv_cache_mb.")
        self._few_blocks = 4096 // self.kv_cache.block_size
        self.context = self.capacity * self.kv_cache.block_size
        blocks = self._new_blocks(self.capacity)
        token_cost = 0.12 if runner.device.type == "cpu" else 0.02
        self.scheduler = Scheduler(blocks, prefill_chunk=settings.prefill_chunk, token_cost=token_cost)
        self._projected: dict[Sequence, list[Span]] = {}
        self._states: defaultdict[Sequence, RecurrentState] = defaultdict(RecurrentState)
        runner.resize(0)

    def has_work(self) -> bool:
        return bool(self.waiting or self.scheduler.running)

    def step(self) -> None:
        running = self.scheduler.running
        for sequence in [sequence for sequence in running if sequence.completion.cancelled]:
            self._end(sequence)
        for completion in [completion for completion in self.waiting.copy() if completion.cancelled]:
            self.waiting.remove(completion)
            completion.abort()
        is_cramped = self.scheduler.blocks.capacity < self.capacity
        while self.waiting and len(running) < self.settings.max_batch_size and not is_cramped:
            self._admit(self.waiting.popleft())
        if running:
            self._feed(self.scheduler.schedule())
        is_mostly_unused = not self.waiting and self.scheduler.blocks.extent > 2 * self.max_idle + self._few_blocks
        if not running and (is_cramped or is_mostly_unused):
            self._empty_kv_cache()

    def recover(self, error: Exception) -> None:
        for sequence in self.scheduler.running:
            sequence.completion.abort(error)
        self.scheduler.running.clear()
        self._projected.clear()
        self._states.clear()
        self._empty_kv_cache()

    def forget(self) -> None:
        with self._stepping, torch.inference_mode():
            if not self.has_work():
                self._empty_kv_cache()

    def _new_blocks(self, capacity: int) -> BlockManager:
        return BlockManager(capacity, self.max_idle, self.kv_cache.block_size)

    def _empty_kv_cache(self) -> None:
        self.scheduler.blocks = self._new_blocks(self.capacity)
        self.runner.resize(0)

    def _admit(self, completion: Completion) -> None:
        self.scheduler.running.append(sequence := Sequence(completion, drafts=self.drafts))
        try:
            (spans,) = self.model.project([completion.prompt.spans])
            self._projected[sequence] = spans
            sequence.unbroken = [range(span["start"], _end_of(span)) for span in spans if span.get("two_way")]
        except Exception as error:
            self._end(sequence, error)

    def _feed(self, step: Step) -> None:
        try:
            self._grow_kv_cache()
            while step.copies:
                self.kv_cache.copy_block(*step.copies.pop(0))
        except Exception as error:
            return self._start_over(error)
        try:
            logits = self.runner.forward([self._input_of(sequence, step) for sequence in step.ids])
            if drafts := {
                sequence.completion: step.drafts[sequence] for sequence in step.ids if sequence in step.drafts
            }:
                sample_and_verify(drafts, logits)
        except Exception as error:
            for sequence, ids in step.ids.items():
                if len(step.ids) > 1:  # Alone, only the one at fault fails.
                    if self.runner.mixers:  # Some layers may have taken the tokens already.
                        every = sequence.completion.prompt.ids + sequence.completion.tokens
                        ids, sequence.cached = every[: sequence.cached + len(ids)], 0
                    self._feed(Step({sequence: ids}, {sequence: []} if sequence in step.drafts else {}))
                else:
                    self._end(sequence, error)
            return
        for sequence, ids in step.ids.items():
            sequence.cached += len(ids)
            if sequence in step.drafts:
                self._after_sampling(sequence)

    def _input_of(self, sequence: Sequence, step: Step) -> SequenceInput:
        draft = step.drafts.get(sequence)
        block_table = [block.index for block in sequence.block_table]
        spans = [span for span in self._projected[sequence] if _end_of(span) > sequence.cached]
        shift = sum(span.get("shift", 0) for span in self._projected[sequence] if _end_of(span) <= sequence.cached)
        scored = 0 if draft is None else 1 + len(draft)
        return SequenceInput(
            block_table,
            sequence.cached,
            step.ids[sequence] + (draft or []),
            spans,
            scored,
            sequence.completion.checkpoint,
            shift,
            self._states[sequence],
        )

    def _after_sampling(self, sequence: Sequence) -> None:
        """Blocks are offered to others only once finite logits have shown that they hold no NaN."""
        completion = sequence.completion
        full_blocks = (sequence.cached - 1) // self.kv_cache.block_size
        if not completion.error:
            is_first = len(sequence.keys) == len(completion.prompt.ids)
            sequence.catch_up()
            if is_first or completion.finish_reason or sequence.cached // self.kv_cache.block_size > full_blocks:
                self.scheduler.blocks.publish(sequence.block_table, sequence.keys, sequence.cached)
        if completion.finish_reason:
            self._end(sequence)

    def _grow_kv_cache(self) -> None:
        blocks = self.scheduler.blocks
        if (
            blocks.extent > self.kv_cache.blocks
        ):  # Graphs must be recorded again each time, so with them it grows faster.
            wanted = max(2 * blocks.extent, self._few_blocks) if self.runner.graphs else math.ceil(1.05 * blocks.extent)
            self.runner.resize(min(wanted, blocks.capacity))

    def _start_over(self, error: Exception) -> None:
        """Something else has taken memory that the budget counted on. Until they end, the others take turns."""
        held = self.kv_cache.blocks
        logger.warning("The KV cache cannot grow past %d tokens.", held * self.kv_cache.block_size)
        for sequence in self.scheduler.running.copy():
            if len(sequence.completion.prompt.ids) + sequence.completion.budget > held * self.kv_cache.block_size:
                self._end(sequence, error)
            sequence.block_table, sequence.cached = [], 0
        self.scheduler.blocks = self._new_blocks(held)

    def _end(self, sequence: Sequence, error: Exception | None = None) -> None:
        sequence.completion.abort(error)
        self.scheduler.end(sequence)
        self._projected.pop(sequence, None)
        self._states.pop(sequence, None)


def _end_of(span: Span) -> int:
    return span["start"] + span["length"]


def _half_of_free_memory(runner: ModelRunner) -> float:
    """On the device that is fullest for its share of the layers."""
    places = [rows.device for rows in runner.kv_cache.layers.values()]
    return min(hardware.free_memory(device) / 2 * len(places) / places.count(device) for device in set(places))
