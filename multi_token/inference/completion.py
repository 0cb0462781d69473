"""One answer in the making: its tokens, and its text as far as no later token can change it."""

import math
import re
from collections.abc import Collection, Generator, Iterator, Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Literal

from tokenizers.decoders import DecodeStream

from multi_token.errors import ContextLengthError
from multi_token.inference.sampler import Sampler
from multi_token.inputs.conversation import END_THINK, THINK
from multi_token.inputs.prompt import Prompt
from multi_token.inputs.template import PromptBuilder

FinishReason = Literal["stop", "length", "cancelled", "error"]


def certain_end(text: str, marks: Sequence[str]) -> int:
    """Where the text's end may prove to be the start of one of these."""
    starts = range(max(0, len(text) - max(map(len, marks), default=0) + 1), len(text))
    return next((start for start in starts if any(mark.startswith(text[start:]) for mark in marks)), len(text))


class _Unframer:
    """Drops the header that a template puts before an answer, and gives its marks for reasoning the usual spelling."""

    def __init__(self, prompt_builder: PromptBuilder, prompt: Sequence[int], kept_tokens: Collection[int]) -> None:
        renderer = prompt_builder.renderer
        self.form, self.header = renderer.reasoning, renderer.lead.strip()
        prompt_end = prompt_builder.tokenizer.backend_tokenizer.decode(list(prompt[-24:]), False)
        self.opened_by_prompt = prompt_end.rstrip().endswith(self.form.opening)  # To reason.
        self.header = END_THINK if self.opened_by_prompt and self.form.is_usual else self.header
        self.state = "reasoning" if self.opened_by_prompt and not self.form.is_usual else "start"
        marks = self.header + self.form.opening + self.form.closing
        framing = {token: index for token, index in renderer.control_tokens.items() if token in marks}
        self.needed_tokens = set(framing.values())
        self._stray = "|".join(re.escape(token) for token, index in framing.items() if index not in kept_tokens)
        self._held = ""

    def add(self, piece: str, *, final: bool) -> str:
        self._held += piece
        text = self._take(final)
        return re.sub(self._stray, "", text) if self._stray else text

    def _take(self, final: bool) -> str:
        held = self._held
        if self.state == "reasoning":
            thought, closed, self._held = held.partition(self.form.closing)
            if closed:
                self.state = "start"
                return f"{thought}{END_THINK}\n\n{self._take(final)}"
            end = len(held) if final else certain_end(held, [self.form.closing])
            self._held = held[end:]
            return held[:end]
        if self.state == "start":
            start, opening = held.lstrip(), "" if self.form.is_usual else self.form.opening
            if opening and start.startswith(opening):
                self.state, self._held = "reasoning", start.removeprefix(opening)
                return THINK + self._take(final)
            if self.header and start.startswith(self.header):
                held, self.opened_by_prompt = (
                    start.removeprefix(self.header),
                    self.opened_by_prompt and not self.form.is_usual,
                )
            elif not final and any(mark.startswith(start) for mark in (opening, self.header)):
                return ""
            self.state = "answer"
        self._held = ""
        return held


class TextStream:
    """Holds back half a character, the start of a stop string, and white space that may prove to be trailing."""

    def __init__(
        self,
        prompt_builder: PromptBuilder,
        stops: Sequence[str] = (),
        kept_tokens: Collection[int] = (),
        prompt: Sequence[int] = (),
    ) -> None:
        """Control tokens are left out, but for those `kept_tokens`."""
        self._unframer = _Unframer(prompt_builder, prompt, kept_tokens)
        self.kept_tokens = {*kept_tokens, *self._unframer.needed_tokens}
        self.prompt_builder = prompt_builder
        self.stops = [stop for stop in stops if stop]
        self.text = ""  # All that has been released.
        self.stopped = False
        self._stream = DecodeStream(skip_special_tokens=False)
        self._undecoded: list[int] = []
        self._held = ""

    @property
    def starts_in_reasoning(self) -> bool:
        """Whether the prompt has opened it. This is settled before any text is released."""
        return self._unframer.opened_by_prompt

    def add(self, token: int) -> str:
        if token in self.prompt_builder.control_ids and token not in self.kept_tokens:
            return ""
        self._undecoded.append(token)
        try:
            piece = self._stream.step(self.prompt_builder.tokenizer.backend_tokenizer, token)
        except Exception:  # Byte tokens decode as a run, so bytes that are not UTF-8 garble those already released.
            self._stream = DecodeStream([token], skip_special_tokens=False)
            piece = self.prompt_builder.decode(self._undecoded)
        if piece is None:
            return ""
        self._undecoded = []
        return self._release(piece, final=False)

    def finish(self) -> str:
        """The rest. A character that the token limit cut in two is left out."""
        return (
            ""
            if self.stopped
            else self._release(self.prompt_builder.decode(self._undecoded).rstrip("\ufffd"), final=True)
        )

    def _release(self, piece: str, *, final: bool) -> str:
        piece = self._unframer.add(piece, final=final)
        held = self._held + piece if self.text else (self._held + piece).lstrip()
        end = len(held)
        if found := [held.index(stop) for stop in self.stops if stop in held]:
            end, self.stopped = min(found), True
        elif not final:
            end = certain_end(held, self.stops)
        released = held[:end].rstrip()
        self._held = held[len(released) :]
        self.text += released
        return released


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
