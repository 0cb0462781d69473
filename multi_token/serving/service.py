"""Takes a request from admission to its last token, and counts it. The routes are thin layers over this."""

import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from multi_token.errors import InputError, TooLargeError, quoted, suggestion
from multi_token.inference.completion import Completion, Update
from multi_token.inference.frontend import EngineFrontend
from multi_token.inference.tool_calls import kept_special_tokens
from multi_token.inputs.conversation import items_of
from multi_token.inputs.prompt import Prompt
from multi_token.media.source import Access
from multi_token.modalities.base import Modality
from multi_token.serving.background import Result, out_of_the_way
from multi_token.serving.errors import HttpError
from multi_token.serving.requests import Request
from multi_token.settings.sampling import SamplingOptions
from multi_token.settings.serving import ServerSettings

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("multi_token_requests", "Responses sent.", ["route", "status"], registry=registry)
        self.answers = Counter("multi_token_answers", "Answers ended.", ["finish_reason"], registry=registry)
        self.tokens = Counter(
            "multi_token_tokens", "Prompt, cached and completion tokens.", ["kind"], registry=registry
        )
        self.active = Gauge("multi_token_active_answers", "Answers being prepared, queued or run.", registry=registry)
        self.media_cache = Gauge("multi_token_media_cache_bytes", "Encoded media in memory.", registry=registry)
        self.first_token = Histogram(
            "multi_token_first_token_seconds", "From a request to its first token.", buckets=_SECONDS, registry=registry
        )


@dataclass(frozen=True)
class Answers:
    """One request's choices. `updates` must be read to its end or closed, which frees their places."""

    completions: list[Completion]
    updates: Generator[Update, None, None]

    def begun(self) -> Iterator[Update]:
        """Waits for the first token, so that a failure before it still gets its own status."""
        return itertools.chain([next(self.updates)], self.updates)

    def recognition(self) -> dict[str, object]:
        """Fields for a reply about items that a projector has described."""
        prompt = self.completions[0].prompt
        return {"confidence": prompt.confidence, "unfamiliar": prompt.unfamiliar} if prompt.recognitions else {}

    def usage(self) -> dict[str, int]:
        written = sum(len(completion.tokens) for completion in self.completions)
        return {"prompt_tokens": len(self.completions[0].prompt.ids), "completion_tokens": written}


class Service:
    def __init__(
        self, frontends: Mapping[str, EngineFrontend], settings: ServerSettings, defaults: SamplingOptions
    ) -> None:
        """The frontends, by their names, share one engine."""
        self.frontends, self.settings, self.defaults = frontends, settings, defaults
        first = next(iter(frontends.values()))
        self.engine = first.engine
        self.engine.serving = True
        self.access = Access(settings.media_root, False, frozenset(host.lower() for host in settings.allow_media_host))
        self.active, self.closing = 0, False
        self.metrics = Metrics()
        self.metrics.active.set_function(lambda: self.active)
        self.metrics.media_cache.set_function(lambda: first.media.bytes)
        self.decoding = threading.BoundedSemaphore(4)  # A full-size photo takes much memory for a moment.
        self._counting = threading.Lock()
        self._encoding = {
            name: threading.Lock() for frontend in frontends.values() for name in frontend.processor.modalities
        }

    def choose(self, asked: object) -> tuple[str, EngineFrontend]:
        """A single checkpoint answers to any name. Of several, the first answers when none is named."""
        if not asked or len(self.frontends) == 1:
            return next(iter(self.frontends.items()))
        return str(asked), self.named(asked)

    def named(self, name: object) -> EngineFrontend:
        if not isinstance(name, str) or name not in self.frontends:
            hint, served = suggestion(str(name), self.frontends), ", ".join(self.frontends)
            raise HttpError(
                404, f"There is no model {quoted(name)}.{hint} These are served: {served}.", "model_not_found"
            )
        return self.frontends[name]

    def start(
        self, frontend: EngineFrontend, request: Request, cache_scope: str, client_left: Callable[[], bool]
    ) -> Answers:
        frontend = frontend.in_scope(cache_scope)
        if (items := len(items_of(request.turns))) > self.settings.max_items:
            raise TooLargeError(f"The request has {items} media items, and the limit is {self.settings.max_items}.")
        arrived = time.monotonic()
        self._reserve(request.choices)
        try:
            make_samplers = functools.partial(frontend.samplers, request.options, request.choices, request.tools)
            has_grammar = request.tools or request.options.required_schema is not None
            samplers = out_of_the_way(make_samplers) if has_grammar else make_samplers()
            if items:
                prompt = out_of_the_way(lambda: self._prompt(frontend, request, client_left))
            else:
                prompt = frontend.processor.prepare(request.turns, self.access)
            kept_tokens = kept_special_tokens(frontend.processor.prompt_builder) if request.tools else ()
            completions = [
                frontend.completion(prompt, sampler, request.top_logprobs, kept_tokens) for sampler in samplers
            ]
        except BaseException:
            self._release(request.choices)
            raise
        return Answers(completions, self._counted_updates(completions, arrived, client_left))

    def run_encoder(self, modality: Modality, work: Callable[[], Result]) -> Result:
        """For a request that needs no language model. It takes a place, and its turn at the modality, as any other."""
        self._reserve(1)
        try:
            with self._encoding[modality.settings.name]:
                return out_of_the_way(work)
        finally:
            self._release(1)

    def _reserve(self, count: int) -> None:
        capacity = self.settings.max_batch_size + self.settings.max_queue
        if count > capacity:
            raise InputError(f"n may be at most {capacity} on this server.")
        with self._counting:
            if self.closing:
                raise HttpError(503, "The server is shutting down.")
            if self.active + count > capacity:
                raise HttpError(429, f"The server is busy with {self.active} answers. Try again shortly.")
            self.active += count

    def _release(self, count: int) -> None:
        with self._counting:
            self.active -= count

    def _prompt(self, frontend: EngineFrontend, request: Request, client_left: Callable[[], bool]) -> Prompt:
        processor, store, seconds = frontend.processor, frontend.media, self.settings.max_audio_seconds
        turns = processor.read(request.turns, self.access, store, max_seconds=seconds, decoding=self.decoding)
        with contextlib.ExitStack() as encoders:  # Each takes one request at a time.
            for name in sorted({item["modality"] for item in items_of(turns) if item["features"] is None}):
                encoders.enter_context(self._encoding[name])
            if client_left():
                raise HttpError(499, "The client left.")
            prompt = processor.build(turns, store)
            if len(prompt.ids) >= processor.context:  # It is about to be refused.
                return prompt
            (prompt,) = processor.encode([prompt], store)
        return frontend.projected(prompt) if frontend.checkpoint else prompt

    def _counted_updates(
        self, completions: list[Completion], arrived: float, client_left: Callable[[], bool]
    ) -> Generator[Update, None, None]:
        silent, unfinished = set(completions), set(completions)
        try:
            with contextlib.closing(self.engine.updates(completions, client_left)) as updates:
                for update in updates:
                    if update.completion in silent:
                        silent.remove(update.completion)
                        self.metrics.first_token.observe(time.monotonic() - arrived)
                    if update.finish_reason:
                        unfinished.remove(update.completion)
                        self._count(update.completion)
                    yield update
            if unfinished:
                raise HttpError(499, "The client left.")
        finally:
            for completion in unfinished:
                self._count(completion)

    def _count(self, completion: Completion) -> None:
        self._release(1)
        self.metrics.answers.labels(completion.finish_reason or "cancelled").inc()
        self.metrics.tokens.labels("prompt").inc(len(completion.prompt.ids))
        self.metrics.tokens.labels("cached").inc(completion.cached_tokens)
        self.metrics.tokens.labels("completion").inc(len(completion.tokens))
