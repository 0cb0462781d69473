"""One answer in the making: its tokens, and its text as far as no later token can change it."""

import math
from collections.abc import Collection, Generator, Iterator
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Literal

from multi_token.errors import ContextLengthError
from multi_token.inference.answer_text import TextStream
from multi_token.inference.sampler import Sampler
from multi_token.inputs.prompt import Prompt
from multi_token.inputs.template import PromptBuilder

FinishReason = Literal["stop", "length", "cancelled", "error"]


@dataclass(frozen=True)
class TokenScore:
    token: int
    logprob: float
    alternatives: list[tuple[int, float]]


@dataclass(frozen=True)
class Update:
    """What one token added to an answer."""

    completion: "Completion"
    text: str = ""
    score: TokenScore | None = None
    finish_reason: FinishReason | None = None


class Completion:
    def __init__(
        self,
        prompt: Prompt,
        sampler: Sampler,
        prompt_builder: PromptBuilder,
        *,
        context: int,
        top_logprobs: int | None = None,
        kept_tokens: Collection[int] = (),
        checkpoint: str = "",
        cache_scope: str = "",
    ) -> None:
        if len(prompt.ids) >= context:
            raise ContextLengthError(
                f"The prompt has {len(prompt.ids)} tokens, and the context holds {context}, the answer included. "
                "Shorten the prompt."
            )
        self.prompt = prompt.unsettled() if sampler.constraint else prompt
        self.sampler, self.top_logprobs = sampler, top_logprobs
        self.budget = min(sampler.options.max_new_tokens, context - len(prompt.ids))  # The prompt is never cut.
        self.stop_ids = prompt_builder.stop_ids
        self.stream = TextStream(prompt_builder, sampler.options.stop, kept_tokens, prompt.ids)
        self.checkpoint = checkpoint  # Whose answer it is, where several share the engine.
        self.cache_scope = cache_scope
        self.tokens: list[int] = []
        self.logprob = 0.0  # Of all its tokens, the last one included. Only with `top_logprobs`.
        self.cached_tokens = 0
        self.cancelled = False  # May be set from any thread.
        self.finish_reason: FinishReason | None = None
        self.error: Exception | None = None
        self.outbox: SimpleQueue[Update] | None = None  # Where `Engine.updates` waits for it.

    @property
    def text(self) -> str:
        return self.stream.text

    def prefix_keys(self) -> list[int | str]:
        """What each position of the prompt holds. No start is shared with another checkpoint or cache scope."""
        keys = self.prompt.content_keys()
        if self.checkpoint or self.cache_scope:
            keys[0] = f"{self.checkpoint} {self.cache_scope} {keys[0]}"
        return keys

    def accept(self, token: int, score: TokenScore | None = None) -> None:
        self.tokens.append(token)
        self.logprob += score.logprob if score else 0
        if token in self.stop_ids:
            return self._report(Update(self, self.stream.finish(), None, "stop"))
        text = self.stream.add(token)
        if self.stream.stopped or len(self.tokens) >= self.budget:
            text += self.stream.finish()
            return self._report(Update(self, text, score, "stop" if self.stream.stopped else "length"))
        self._report(Update(self, text, score))

    def settle(self) -> None:
        """Takes the answer that its prompt has settled. Its first token bears the whole answer's probability."""
        for place, token in enumerate(self.prompt.settled_answer or ()):
            logprob = 0.0 if place else math.log(self.prompt.confidence or 1)
            if not self.finish_reason:
                alternatives = [(token, logprob)][: self.top_logprobs]
                self.accept(token, None if self.top_logprobs is None else TokenScore(token, logprob, alternatives))

    def abort(self, error: Exception | None = None) -> None:
        if not self.finish_reason:
            self.error = error
            self._report(Update(self, finish_reason="error" if error else "cancelled"))

    def _report(self, update: Update) -> None:
        self.finish_reason = update.finish_reason
        if outbox := self.outbox:
            outbox.put(update)


class Stream(Iterator[str]):
    """The pieces of one answer. Closing it, or dropping it, stops the answer."""

    def __init__(self, completion: Completion, updates: Generator[Update, None, None]) -> None:
        self._completion, self._updates = completion, updates

    def __next__(self) -> str:
        return next(update.text for update in self._updates if update.text)

    def close(self) -> None:
        self._updates.close()

    @property
    def finish_reason(self) -> FinishReason | None:
        """Once it has ended: "stop", or "length" if the answer was cut."""
        return self._completion.finish_reason
