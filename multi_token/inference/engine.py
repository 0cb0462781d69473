"""The interface behind every way of asking. A back end is a subclass that writes `step`."""

import queue
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import ClassVar

import torch
from torch import Tensor

from multi_token.errors import MultiTokenError
from multi_token.inference.completion import Completion, TokenScore, Update
from multi_token.inference.sampler import NOT_FINITE, Draw, choose
from multi_token.model import MultimodalLM

_POLL_SECONDS = 0.05
_INTERRUPTED = "The engine was interrupted while it was writing this answer. Ask again."


class Engine(ABC):
    """Whoever waits for an answer takes the engine's steps, unless a thread has taken that over with `serve`."""

    name: ClassVar[str]
    follows_grammars: ClassVar[bool] = True  # Or else only JSON schemas.
    context: int | None = None  # The most tokens that it can hold for one answer, where that is limited.

    def __init__(self, model: MultimodalLM) -> None:
        self.model = model
        self.waiting: deque[Completion] = deque()
        self.serving = False
        self._stepping = threading.RLock()
        self._wake = threading.Event()
        self._closing = False

    @abstractmethod
    def step(self) -> None:
        """Does some of the work. A completion that fails is aborted with its error, and the others go on."""

    def has_work(self) -> bool:
        return bool(self.waiting)

    def recover(self, error: Exception) -> None:  # noqa: B027
        """Called after a step was interrupted half way, to abort what it may have left in disorder."""

    def forget(self) -> None:  # noqa: B027
        """Drops what it has kept of earlier prompts, which could change how later ones are rounded."""

    def submit(self, completion: Completion) -> None:
        """May be called from any thread."""
        self.waiting.append(completion)
        self._wake.set()

    def _settle_or_submit(self, completion: Completion) -> None:
        if completion.prompt.settled_answer:
            completion.settle()
        else:
            self.submit(completion)

    def run(self, completions: Sequence[Completion], *, at_once: int = 16) -> None:
        """Finishes them all, and raises the first error."""
        unsent = deque(completions)
        running: list[Completion] = []
        try:
            while unsent or running:
                while unsent and len(running) < at_once:
                    running.append(unsent.popleft())
                    self._settle_or_submit(running[-1])
                self.take_step(running)
                if errors := [completion.error for completion in running if completion.error]:
                    raise errors[0]
                running = [completion for completion in running if not completion.finish_reason]
        finally:
            for completion in running:
                completion.cancelled = True

    def updates(
        self, completions: Sequence[Completion], abandoned: Callable[[], bool] = lambda: False
    ) -> Generator[Update, None, None]:
        """Each token as it comes, until all have finished or the reader has `abandoned` them. Closing cancels them."""
        outbox: queue.SimpleQueue[Update] = queue.SimpleQueue()
        unfinished = len(completions)
        try:
            for completion in completions:
                completion.outbox = outbox
                self._settle_or_submit(completion)
            while unfinished and not abandoned():
                if outbox.empty() and not self.serving and self.make_progress(completions):
                    continue
                try:
                    update = outbox.get(timeout=_POLL_SECONDS)
                except queue.Empty:
                    continue
                if update.completion.error:
                    raise update.completion.error
                unfinished -= update.finish_reason is not None
                yield update
        finally:
            for completion in completions:
                completion.cancelled, completion.outbox = True, None

    def make_progress(self, awaited: Sequence[Completion]) -> bool:
        """Takes a step. An engine that has another thread take it returns False."""
        self.take_step(awaited)
        return True

    def take_step(self, awaited: Sequence[Completion]) -> None:
        with self._stepping, torch.inference_mode():
            if not self.has_work():  # If any is unfinished, it was dropped when another thread was interrupted.
                for completion in awaited:
                    completion.abort(MultiTokenError(_INTERRUPTED))
                return
            try:
                self.step()
            except BaseException:
                self.recover(MultiTokenError(_INTERRUPTED))
                raise

    @torch.inference_mode()
    def serve(self, around_step: Callable[[], AbstractContextManager[object]]) -> None:
        """Takes every step until `close`. It is fastest in the thread that loaded the model.

        torch keeps a pool of workers for each thread that has used it. While there are more workers than cores, they
        sleep between operations, and waking them can double the cost of a token.
        """
        while self.has_work() or not self._closing:
            if self.has_work():
                with around_step():
                    self.step()
            else:
                self._wake.wait(1)  # On Windows, Ctrl-C cannot end a wait that has no timeout.
                self._wake.clear()

    def close(self) -> None:
        """Lets `serve` return once all that was submitted is done. May be called from any thread."""
        self._closing = True
        self._wake.set()


def sample_and_verify(drafts: Mapping[Completion, list[int]], logits: Tensor) -> None:
    """Each answer has a row of logits, and one more for each token of its draft. One that fails is aborted alone.

    Every token is chosen as it would be with no draft. A draft only tells how many of the rows are of use.
    The logits are used up.
    """
    logits = logits.float()
    counts = [1 + len(draft) for draft in drafts.values()]
    is_scored = any(completion.top_logprobs is not None for completion in drafts)
    adjusted, draws = logits.clone() if is_scored else logits, []
    for (completion, draft), rows in zip(drafts.items(), adjusted.split(counts), strict=True):
        draws += [Draw(completion.sampler, len(completion.tokens) + ahead) for ahead in range(len(rows))]
        try:
            completion.sampler.adjust(rows, completion.prompt.ids, completion.tokens, draft)
        except Exception as error:
            completion.abort(error)
    chosen, first = choose(adjusted, draws), 0
    for (completion, draft), count in zip(drafts.items(), counts, strict=True):
        try:
            for row, expected in enumerate([*draft, None], start=first):
                if not completion.finish_reason:
                    _accept(completion, chosen[row], logits, row)
                if chosen[row] != expected:
                    break
        except Exception as error:
            completion.abort(error)
        first += count


def _accept(completion: Completion, token: int, logits: Tensor, row: int) -> None:
    if token == NOT_FINITE:
        raise MultiTokenError("The model's logits are not finite. Try --load_bits 32.")
    if completion.sampler.constraint:
        completion.sampler.constraint.accept(token)
    score = None
    if completion.top_logprobs is not None:
        logprobs = logits[row].log_softmax(-1)
        values, ids = logprobs.topk(completion.top_logprobs)
        score = TokenScore(token, float(logprobs[token]), list(zip(ids.tolist(), values.tolist(), strict=True)))
    completion.accept(token, score)
