"""OpenAI's /v1/audio/transcriptions: what was said in a clip.

That is Whisper's own text, since a language model may answer a spoken question in place of repeating it. Only a model
that was trained to transcribe without Whisper's text is asked itself.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Literal
from weakref import WeakKeyDictionary

from pydantic import Field

from multi_token.errors import InputError, TooLargeError, quoted
from multi_token.inputs.conversation import Item, Turn
from multi_token.inputs.processor import Processor
from multi_token.media import limits
from multi_token.media.audio import decode_audio
from multi_token.modalities.base import Modality
from multi_token.modalities.original import WhisperSummary
from multi_token.modalities.transcriber import Transcriber
from multi_token.modalities.whisper import Whisper
from multi_token.serving.errors import explain
from multi_token.serving.requests import Request
from multi_token.serving.service import Answers
from multi_token.settings.base import Settings
from multi_token.settings.sampling import SamplingOptions

_MOST_TOKENS = 4096
_ASKS_FOR_A_TRANSCRIPT = re.compile(r"transcri|repeat|dictat|write (down|out)|^what( is| was|'s) (being )?said", re.I)
_TRANSCRIBERS: WeakKeyDictionary[Modality, Transcriber] = WeakKeyDictionary()  # Each is loaded when first asked for.


class TranscriptionOptions(Settings):
    model: str = ""
    language: str = ""
    prompt: str = ""
    response_format: Literal["json", "text"] = "json"
    temperature: float = Field(0, ge=0, le=1)
    stream: bool = False
    chunking_strategy: Literal["auto"] = "auto"
    cache_salt: str = ""


def hearing_of(processor: Processor, options: TranscriptionOptions) -> Modality:
    hearing = [modality for modality in processor.modalities.values() if modality.media_type == "audio"]
    if not hearing:
        raise InputError(f"This model takes no audio. It takes: {', '.join(processor.modalities)}.")
    modality = min(hearing, key=lambda modality: modality.settings.placeholder != "<speech>")
    language = getattr(modality.settings, "language", None)
    if options.language and language not in (None, options.language):
        raise InputError(f"language: this model transcribes {language} only.")
    return modality


def asks_the_model(modality: Modality, processor: Processor, options: TranscriptionOptions) -> bool:
    settings = modality.settings
    question = processor.questions.get(settings.name, "").replace(settings.placeholder, "").strip()
    was_trained_to = bool(_ASKS_FOR_A_TRANSCRIPT.search(question)) and "translat" not in question.lower()
    is_published = bool(settings.template_part)  # An audio model of transformers' own, which follows instructions.
    return bool(options.prompt) or is_published or (was_trained_to and not modality.transcribes)


def by_whisper(modality: Modality, clip: bytes, options: TranscriptionOptions, max_seconds: float) -> str:
    if not isinstance(modality, Whisper | WhisperSummary):
        raise InputError("This model was not trained to transcribe, and its encoder is not Whisper, which could.")
    try:
        with limits.audio_within(max_seconds):
            samples = decode_audio(clip, modality.sampling_rate)
    except InputError as error:
        raise type(error)(f"file: {error}.") from error
    if modality not in _TRANSCRIBERS:
        transcriber = getattr(modality, "transcriber", None)
        _TRANSCRIBERS[modality] = transcriber or Transcriber(str(modality.settings.encoder), modality.settings.revision)
    language = options.language or getattr(modality.settings, "language", None)
    try:
        return _TRANSCRIBERS[modality].transcribe([samples], language)[0]
    except ValueError as error:
        if not options.language:
            raise
        raise InputError(f"language: Whisper does not know {quoted(options.language)}.") from error


def read_transcription(modality: Modality, options: TranscriptionOptions, clip: bytes, processor: Processor) -> Request:
    settings = modality.settings
    placeholder = settings.placeholder
    question = options.prompt or processor.questions.get(settings.name, f"Repeat what is said. {placeholder}")
    if question.count(placeholder) != 1:
        raise InputError(f"prompt replaces the model's own question, so it must hold {placeholder} once.")
    before, after = question.split(placeholder)
    parts: list[str | Item] = [before, Item(settings.name, clip, "file"), after]
    sampling = SamplingOptions.parse({"max_new_tokens": _MOST_TOKENS, "temperature": options.temperature})
    return Request([Turn("user", [part for part in parts if part])], sampling, stream=options.stream)


def whole_transcript(answers: Answers) -> dict[str, object]:
    for _ in answers.updates:
        pass
    (answer,), usage = answers.completions, answers.usage()
    if answer.finish_reason == "length":
        raise TooLargeError(f"The transcript had not ended after {len(answer.tokens)} tokens. Send a shorter clip.")
    counts = {"input_tokens": usage["prompt_tokens"], "output_tokens": usage["completion_tokens"]}
    return {"text": answer.text, "usage": {"type": "tokens", **counts, "total_tokens": sum(counts.values())}}


def _event(fields: Mapping[str, object]) -> str:
    return f"data: {json.dumps(fields)}\n\n"


def transcript_events(pieces: Iterable[str], whole: Callable[[], Mapping[str, object]]) -> Iterator[str]:
    try:
        yield from (_event({"type": "transcript.text.delta", "delta": piece}) for piece in pieces if piece)
        yield _event({"type": "transcript.text.done", **whole()})
    except Exception as error:
        yield _event(explain(error)[0])
    yield "data: [DONE]\n\n"
