"""OpenAI's /v1/audio/transcriptions: what was said in a clip.

That is Whisper's own text, since a language model may answer a spoken question in place of repeating it. Only a model
that was trained to transcribe without Whisper's text is asked itself.
"""

import html
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal
from weakref import WeakKeyDictionary

import numpy as np
from pydantic import Field
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from multi_token.errors import ContextLengthError, InputError, TooLargeError
from multi_token.inference.frontend import EngineFrontend
from multi_token.inputs.conversation import Item, Turn
from multi_token.media import limits
from multi_token.media.audio import decode_audio
from multi_token.modalities.base import Modality
from multi_token.modalities.original import WhisperSummary
from multi_token.modalities.transcriber import Spoken, Transcriber, joined
from multi_token.modalities.whisper import Whisper
from multi_token.serving.background import out_of_the_way
from multi_token.serving.errors import explain
from multi_token.serving.requests import Request
from multi_token.serving.service import Service
from multi_token.settings.base import Settings
from multi_token.settings.sampling import SamplingOptions

_MOST_TOKENS = 4096
_LONGEST_PIECE, _SHORTEST_PIECE = 30, 2  # In seconds.
_ASKS_FOR_A_TRANSCRIPT = re.compile(r"transcri|repeat|dictat|write (down|out)|^what( is| was|'s) (being )?said", re.I)
_TRANSCRIBERS: WeakKeyDictionary[Modality, Transcriber] = WeakKeyDictionary()  # Each is loaded when first asked for.


class TranscriptionOptions(Settings):
    model: str = ""
    language: str = ""
    prompt: str = Field("", max_length=100_000)
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: list[Literal["segment"]] = []
    temperature: float = Field(0, ge=0, le=1)
    stream: bool = False
    chunking_strategy: Literal["auto"] = "auto"
    cache_salt: str = ""


class Transcription:
    def __init__(
        self,
        service: Service,
        frontend: EngineFrontend,
        options: TranscriptionOptions,
        cache_scope: str,
        client_left: Callable[[], bool],
        clip: bytes,
    ) -> None:
        self.service, self.frontend, self.options = service, frontend, options
        self.cache_scope, self.client_left = cache_scope, client_left
        modalities = frontend.processor.modalities
        if not (hearing := [modality for modality in modalities.values() if modality.media_type == "audio"]):
            raise InputError(f"This model takes no audio. It takes: {', '.join(modalities)}.")
        self.modality = min(hearing, key=lambda modality: modality.settings.placeholder != "<speech>")
        self.rate, self.question = self.modality.sampling_rate, self._question()
        if self.question is None and not isinstance(self.modality, Whisper | WhisperSummary):
            raise InputError("This model was not trained to transcribe, and its encoder is not Whisper, which could.")
        self.language = options.language or getattr(self.modality.settings, "language", None)
        self.tokens = Counter[str]()
        with service.decoding:
            self.samples = out_of_the_way(lambda: self._decoded(clip))

    def _decoded(self, clip: bytes) -> np.ndarray:
        try:
            with limits.audio_within(self.service.settings.max_audio_seconds):
                return decode_audio(clip, self.rate)
        except InputError as error:
            raise type(error)(f"file: {error}.") from error

    def _question(self) -> str | None:
        """What the language model is asked, if it is asked."""
        settings, options = self.modality.settings, self.options
        if count := options.prompt.count(settings.placeholder):
            if count > 1:
                raise InputError(f"prompt may hold {settings.placeholder} only once.")
            return options.prompt
        trained = self.frontend.processor.questions.get(settings.name, "")
        asked = trained.replace(settings.placeholder, "").strip()
        if _ASKS_FOR_A_TRANSCRIPT.search(asked) and "translat" not in asked.lower() and not self.modality.transcribes:
            return trained  # Any other words would be new to it.
        if not settings.template_part:  # Or else it is a published audio model, which follows instructions.
            return None
        hints = [f"The language is {LANGUAGES.get(options.language, options.language)}."] * bool(options.language)
        hints += [f"Context: {options.prompt}"] * bool(options.prompt)
        return "\n".join([*hints, f"Repeat what is said. {settings.placeholder}"])

    def _segments(self) -> Iterator[Spoken]:
        if self.question is None:
            return iter(self.service.run_encoder(self.modality, self._by_whisper))
        return self._by_the_model(self.question, 0, len(self.samples))

    def _by_whisper(self) -> list[Spoken]:
        modality, options = self.modality, self.options
        if modality not in _TRANSCRIBERS:
            loaded = getattr(modality, "transcriber", None)
            _TRANSCRIBERS[modality] = loaded or Transcriber(str(modality.settings.encoder), modality.settings.revision)
        self.language = _TRANSCRIBERS[modality].language_of(self.samples, self.language)
        timed = options.response_format not in ("json", "text")
        return _TRANSCRIBERS[modality].segments(
            self.samples, self.language, hint=options.prompt, temperature=options.temperature, timed=timed
        )

    def _by_the_model(self, question: str, start: int, stop: int) -> Iterator[Spoken]:
        """A stretch that is too long for the model, or whose transcript does not end, is cut in two at a pause."""
        seconds = (stop - start) / self.rate
        if seconds <= _LONGEST_PIECE:
            try:
                text = self._ask(question, self.samples[start:stop])
                yield from [Spoken(round(start / self.rate, 2), round(stop / self.rate, 2), f" {text}")] * bool(text)
                return
            except (ContextLengthError, TooLargeError):
                if seconds <= _SHORTEST_PIECE:
                    raise
        middle = start + _quietest_place(self.samples[start:stop], self.rate // 10)
        yield from self._by_the_model(question, start, middle)
        yield from self._by_the_model(question, middle, stop)

    def _ask(self, question: str, samples: np.ndarray) -> str:
        before, _, after = question.partition(self.modality.settings.placeholder)
        parts: list[str | Item] = [before, Item(self.modality.settings.name, (samples, self.rate), "file"), after]
        sampling = SamplingOptions.parse({"max_new_tokens": _MOST_TOKENS, "temperature": self.options.temperature})
        request = Request([Turn("user", [part for part in parts if part])], sampling)
        answers = self.service.start(self.frontend, request, self.cache_scope, self.client_left)
        for _update in answers.updates:
            pass
        (answer,), usage = answers.completions, answers.usage()
        self.tokens.update(input_tokens=usage["prompt_tokens"], output_tokens=usage["completion_tokens"])
        if answer.finish_reason == "length":
            raise TooLargeError(
                f"The model's transcript of a short piece had not ended after {len(answer.tokens)} tokens."
            )
        return answer.text

    def _whole(self, segments: Sequence[Spoken]) -> dict[str, object]:
        usage = {"type": "tokens", **self.tokens, "total_tokens": self.tokens.total()}
        return {"text": joined(segments), **({"usage": usage} if self.tokens else {})}

    def reply(self) -> dict[str, object] | str:
        segments, form = list(self._segments()), self.options.response_format
        if form in ("srt", "vtt"):
            return _subtitles(segments, form)
        if form != "verbose_json":
            return self._whole(segments) if form == "json" else f"{joined(segments)}\n"
        return {
            "task": "transcribe",
            "language": LANGUAGES.get(self.language or "", self.language or "unknown"),
            "duration": round(len(self.samples) / self.rate, 2),
            "text": joined(segments),
            "segments": [
                {"id": index, "start": start, "end": end, "text": text}
                for index, (start, end, text) in enumerate(segments)
            ],
        }

    def events(self) -> Iterator[str]:
        """Waits for the first segment, so that a failure before it still gets its own status."""
        segments = self._segments()
        return self._events(itertools.chain(list(itertools.islice(segments, 1)), segments))

    def _events(self, segments: Iterator[Spoken]) -> Iterator[str]:
        sent: list[Spoken] = []
        try:
            for segment in segments:
                yield _event(
                    {"type": "transcript.text.delta", "delta": segment.text if sent else segment.text.lstrip()}
                )
                sent.append(segment)
            yield _event({"type": "transcript.text.done", **self._whole(sent)})
        except Exception as error:
            yield _event(explain(error)[0])
        yield "data: [DONE]\n\n"


def _quietest_place(samples: np.ndarray, frame: int) -> int:
    """In the middle third."""
    first = len(samples) // 3
    frames = samples[first : first + first // frame * frame].reshape(-1, frame)
    return first + int(np.square(frames).sum(1).argmin()) * frame + frame // 2


def _subtitles(segments: Sequence[Spoken], form: str) -> str:
    def stamp(seconds: float) -> str:
        whole, thousandths = divmod(round(1000 * seconds), 1000)
        return (
            f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{',' if form == 'srt' else '.'}{thousandths:03}"
        )

    cues = ["WEBVTT\n\n"] if form == "vtt" else []
    for number, segment in enumerate(segments, start=1):
        text = " ".join(segment.text.split())  # An empty line or an arrow would start another cue.
        text = html.escape(text, quote=False) if form == "vtt" else text.replace("-->", "->")
        cues.append(f"{number}\n" * (form == "srt") + f"{stamp(segment.start)} --> {stamp(segment.end)}\n{text}\n\n")
    return "".join(cues)


def _event(fields: Mapping[str, object]) -> str:
    return f"data: {json.dumps(fields)}\n\n"
