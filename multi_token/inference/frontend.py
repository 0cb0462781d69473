"""From a prompt and its options to completions on an engine. Every way of asking goes through here."""

import copy
import gc
import logging
import threading
import weakref
from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
from cachetools import LRUCache
from torch import Tensor

from multi_token.errors import InputError
from multi_token.inference.completion import Completion
from multi_token.inference.sampler import Sampler
from multi_token.inference.startup import create_engine, state_of
from multi_token.inference.structured import GrammarConstraint, schema_grammar, tool_grammar
from multi_token.inference.tool_calls import ToolUse
from multi_token.inputs.conversation import Conversation, require_question
from multi_token.inputs.processor import Encoded, Processor
from multi_token.inputs.prompt import Prompt
from multi_token.media.source import Access
from multi_token.model import MultimodalLM
from multi_token.projectors import Projector
from multi_token.settings.sampling import ResponseFormat, SamplingOptions
from multi_token.settings.serving import EngineSettings

_ENTRY_BYTES = 1_000  # What an entry costs besides its tensor.
logger = logging.getLogger(__name__)


def _cost(entry: Encoded) -> int:
    return entry[0].nbytes + _ENTRY_BYTES


class MediaCache:
    """A feature store that is safe across threads."""

    def __init__(self, max_bytes: float) -> None:
        self._entries: LRUCache[str, Encoded] = LRUCache(max_bytes, _cost)
        self._lock = threading.Lock()

    @property
    def bytes(self) -> float:
        return self._entries.currsize

    def get(self, key: str) -> Encoded | None:
        with self._lock:
            return self._entries.get(key)

    def put(self, key: str, features: Tensor, note: str | None) -> None:
        if _cost((features, note)) <= self._entries.maxsize:
            with self._lock:
                self._entries[key] = features, note


class EngineFrontend:
    def __init__(self, model: MultimodalLM, settings: EngineSettings, context: int | None = None) -> None:
        self.engine = create_engine(model, settings)
        self.model, self.checkpoint = self.engine.model, ""
        self.processor = model.processor.with_context(context)
        if self.engine.context and self.engine.context < self.processor.context:
            logger.info("Memory for keys and values limits a prompt and its answer to %d tokens.", self.engine.context)
            self.processor = self.processor.with_context(self.engine.context)
        self.media = MediaCache(settings.media_cache_mb * 1e6)
        self.cache_scope = ""

    def for_checkpoint(self, name: str, projectors: Mapping[str, Projector], processor: Processor) -> "EngineFrontend":
        """On the same engine, whose language model has an adapter of this name or needs none."""
        twin = copy.copy(self)
        twin.model = MultimodalLM(self.model.lm, projectors, processor)
        twin.checkpoint = name
        twin.processor = processor.with_context(self.processor.context).for_disk_cache()  # The media cache is shared.
        return twin

    def in_scope(self, cache_scope: str) -> "EngineFrontend":
        """On the same engine, but sharing no cached media or prefix with another scope."""
        twin = copy.copy(self)
        twin.cache_scope = cache_scope
        twin.processor = self.processor.salted(cache_scope, self.processor.modalities)
        return twin

    def with_processor(self, processor: Processor) -> "EngineFrontend":
        twin = copy.copy(self)
        twin.processor = processor
        return twin

    def for_new_call(self) -> "EngineFrontend":
        return self.with_processor(self.processor.for_new_run())

    def samplers(self, options: SamplingOptions, count: int = 1, tools: ToolUse | None = None) -> list[Sampler]:
        """One for each choice. This is where options are refused, so call it before the media are read."""
        if unknown := [token for token in options.logit_bias if token >= self.processor.vocabulary]:
            raise InputError(f"logit_bias: there is no token {unknown[0]}.")
        schema, prompt_builder, constraint, samplers = options.required_schema, self.processor.prompt_builder, None, []
        if tools and not self.engine.follows_grammars:
            raise InputError(f"Tool calls are not supported with the {self.engine.name} back end.")
        if tools:
            constraint = GrammarConstraint(tool_grammar(prompt_builder, tools, schema), prompt_builder, "tools")
        elif schema is not None:
            constraint = GrammarConstraint(schema_grammar(prompt_builder, schema), prompt_builder, "response_format")
        for index in range(count):
            seed = None if options.seed is None else (options.seed + index) % 2**63
            samplers.append(
                Sampler(options.model_copy(update={"seed": seed}), constraint.fork() if constraint else None)
            )
        return samplers

    @torch.no_grad()
    def projected(self, prompt: Prompt) -> Prompt:
        return replace(prompt, spans=self.model.project([prompt.spans])[0])

    def completion(
        self, prompt: Prompt, sampler: Sampler, top_logprobs: int | None = None, kept_tokens: Collection[int] = ()
    ) -> Completion:
        """Where several checkpoints share the engine, the prompt must be `projected`."""
        prompt_builder, context = self.processor.prompt_builder, self.processor.context
        if prompt.schema and not sampler.constraint and not prompt.settled_answer:
            form = ResponseFormat.parse({"type": "json_schema", "json_schema": {"schema": prompt.schema}})
            (sampler,) = self.samplers(sampler.options.model_copy(update={"response_format": form}))
        return Completion(
            prompt,
            sampler,
            prompt_builder,
            context=context,
            top_logprobs=top_logprobs,
            kept_tokens=kept_tokens,
            checkpoint=self.checkpoint,
            cache_scope=self.cache_scope,
        )

    def ask(self, turns: Conversation, options: SamplingOptions) -> Completion:
        """A completion that is ready for the engine, from a conversation whose media the user may name freely."""
        require_question(turns)
        (sampler,) = self.samplers(options)
        completion = self.completion(self.processor.prepare(turns, Access(), self.media), sampler)
        (completion.prompt,) = self.processor.encode([completion.prompt], self.media)
        return completion


_SETTINGS = EngineSettings.parse({"max_batch_size": 4096})  # Each call sets its own limit.
_frontends: weakref.WeakKeyDictionary[MultimodalLM, tuple[object, EngineFrontend]] = weakref.WeakKeyDictionary()
_starting = threading.Lock()


def frontend_of(model: MultimodalLM) -> EngineFrontend:
    """A model's own frontend: started when it is first needed, and again whenever the weights have changed."""
    with _starting:
        state = state_of(model)
        if model not in _frontends or _frontends[model][0] != state:
            forget_frontend(model)  # Frees its caches first.
            _frontends[model] = state, EngineFrontend(model, _SETTINGS)
        return _frontends[model][1].for_new_call()


def forget_frontend(model: MultimodalLM) -> None:
    if _frontends.pop(model, None):
        gc.collect()  # The engine's layers refer to themselves.
