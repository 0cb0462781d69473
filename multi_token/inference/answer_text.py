"""From an answer's tokens to its text, which has no header, and marks reasoning with <think> whatever the family."""

import re
from collections.abc import Collection, Sequence

from tokenizers.decoders import DecodeStream

from multi_token.inputs.conversation import END_THINK, THINK
from multi_token.inputs.template import PromptBuilder


def certain_end(text: str, marks: Sequence[str]) -> int:
    """Where the text's end may prove to be the start of one of these."""
    starts = range(max(0, len(text) - max(map(len, marks), default=0) + 1), len(text))
    return next((start for start in starts if any(mark.startswith(text[start:]) for mark in marks)), len(text))


class _Unframer:
    """Drops the header that a template puts before an answer, and gives its marks for reasoning the usual spelling."""

    def __init__(self, prompt_builder: PromptBuilder, prompt: Sequence[int], kept_tokens: Collection[int]) -> None:
        renderer = prompt_builder.renderer
        self.form, self.header = renderer.reasoning, renderer.lead.strip()
        cue = prompt_builder.tokenizer.backend_tokenizer.decode(list(prompt[-24:]), False)
        self.was_cued = cue.rstrip().endswith(self.form.opening)  # To reason.
        self.header = END_THINK if self.was_cued and self.form.is_usual else self.header
        self.state = "reasoning" if self.was_cued and not self.form.is_usual else "start"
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
                held, self.was_cued = start.removeprefix(self.header), self.was_cued and not self.form.is_usual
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
        return self._unframer.was_cued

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
