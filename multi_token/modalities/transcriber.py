"""Whisper's own transcript of a clip, without the words that it invents where nobody speaks."""

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from transformers import (
    AutoFeatureExtractor,
    AutoModelForSpeechSeq2Seq,
    AutoTokenizer,
    BatchFeature,
    PreTrainedModel,
)
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from multi_token.errors import InputError, quoted
from multi_token.modalities import pretrained

_DIGITAL_SILENCE = 1e-6  # From peak to peak.
_QUIET_PEAK = 0.01  # Whisper misses words below this, so such a clip is amplified.
_STEADY_DECIBELS = 10  # Noise and hum rise about 5 dB above their floor, and speech in a room about 20.
_NO_SPEECH_PROBABILITY = 0.5


class Spoken(NamedTuple):
    start: float  # In seconds.
    end: float
    text: str  # With the space that parts it from the one before, if its script has one.


def joined(segments: Iterable[Spoken]) -> str:
    return "".join(segment.text for segment in segments).strip()


class Transcriber:
    """Whisper's probability of no speech is also high for a single short word, so it only confirms a suspicion.

    A clip is suspect if its sound is steady, or if Whisper writes for it what it writes for digital silence.
    """

    def __init__(self, name: str, revision: str | None, model: PreTrainedModel | None = None) -> None:
        load = functools.partial(pretrained.load_part, name=name, revision=revision)
        self.model = load(AutoModelForSpeechSeq2Seq, what="Whisper").float() if model is None else model
        self.extractor = load(AutoFeatureExtractor, what="Whisper's feature extractor")
        self.tokenizer = load(AutoTokenizer, what="Whisper's tokenizer")
        self._for_silence: dict[str | None, str] = {}

    @torch.no_grad()
    def transcribe(self, clips: list[np.ndarray], language: str | None) -> list[str]:
        audible = {index: _amplified(clip) for index, clip in enumerate(clips) if np.ptp(clip) > _DIGITAL_SILENCE}
        short = {index: clip for index, clip in audible.items() if len(clip) <= self.extractor.n_samples}
        written = self._write(list(short.values()), language) if short else []
        texts = {
            index: text
            for (index, clip), text in zip(short.items(), written, strict=True)
            if not self._is_invented(clip, text, language)
        }
        texts |= {index: joined(self.segments(clips[index], language)) for index in audible if index not in short}
        return [texts.get(index, "") for index in range(len(clips))]

    @torch.no_grad()
    def segments(
        self, clip: np.ndarray, language: str | None, *, hint: str = "", temperature: float = 0, timed: bool = True
    ) -> list[Spoken]:
        """Past 30 s Whisper moves its window by its own timestamps, so that no word is cut in two."""
        if np.ptp(clip) <= _DIGITAL_SILENCE:
            return []
        clip, rate = _amplified(clip), self.extractor.sampling_rate
        options = {**self._hinted(hint), **({"temperature": temperature} if temperature else {})}
        seconds, is_long = len(clip) / rate, len(clip) > self.extractor.n_samples
        if timed or is_long:
            inputs = self._inputs([clip], **({"truncation": False, "padding": "longest"} if is_long else {}))
            options |= {**self._task(language), "return_timestamps": True, "return_segments": True}
            with pretrained.quiet_library():
                parts = self.model.generate(**inputs, **options)["segments"][0]
                found = [
                    Spoken(
                        round(min(float(part["start"]), seconds), 2),
                        round(min(float(part["end"]), seconds), 2),
                        self.tokenizer.decode(part["tokens"], skip_special_tokens=True),
                    )
                    for part in parts
                ]
        else:
            found = [Spoken(0, round(seconds, 2), self._write([clip], language, **options)[0])]
        return [
            part
            for part in found
            if part.text.strip()
            and not self._is_invented(clip[int(part.start * rate) : int(part.end * rate)], part.text.strip(), language)
        ]

    @torch.no_grad()
    def language_of(self, clip: np.ndarray, asked: str | None) -> str:
        """Its code, such as en. Without one that is asked for, it is detected in the first 30 s."""
        config = self.model.generation_config
        known = getattr(config, "lang_to_id", {}) if getattr(config, "is_multilingual", False) else {"<|en|>": 0}
        if asked:
            code = TO_LANGUAGE_CODE.get(asked.lower(), re.split("[-_]", asked.lower())[0])
            if f"<|{code}|>" not in known:
                raise InputError(f"language: this Whisper does not know {quoted(asked)}.")
            return code
        found = 0 if len(known) == 1 else self.model.detect_language(self._inputs([_amplified(clip)])["input_features"])
        return next(token for token, index in known.items() if index == int(found)).strip("<|>")

    def _hinted(self, hint: str) -> dict[str, object]:
        """Whisper reads a hint as the text that came before, and has room for half a window of it."""
        start = getattr(self.model.generation_config, "prev_sot_token_id", None)
        if not hint.strip() or start is None:
            return {}
        ids = self.tokenizer.encode(f" {hint.strip()}", add_special_tokens=False)
        added = self.tokenizer.added_tokens_decoder
        words = [token for token in ids if token not in added]
        room = self.model.config.max_target_positions // 2 - 1
        return {"prompt_ids": torch.tensor([start, *words[-room:]], device=self.model.device)}

    def _write(self, clips: list[np.ndarray], language: str | None, **options: object) -> list[str]:
        with pretrained.quiet_library():
            ids = self.model.generate(**self._inputs(clips), **self._task(language), **options, return_timestamps=False)
            return [text.strip() for text in self.tokenizer.batch_decode(ids, skip_special_tokens=True)]

    def _is_invented(self, clip: np.ndarray, text: str, language: str | None) -> bool:
        if language not in self._for_silence:
            (self._for_silence[language],) = self._write([np.zeros(1, np.float32)], language)
        is_suspect = text.lower() == self._for_silence[language].lower() or is_steady(clip)
        return is_suspect and self._no_speech_probability(clip) > _NO_SPEECH_PROBABILITY

    def _no_speech_probability(self, clip: np.ndarray) -> float:
        config = self.model.generation_config
        start = torch.tensor([[config.decoder_start_token_id]], device=self.model.device)
        logits = self.model(self._inputs([clip])["input_features"], decoder_input_ids=start).logits[0, 0]
        return float(logits.float().softmax(-1)[config.no_timestamps_token_id - 1])  # <|nospeech|> stands before it.

    def _inputs(self, clips: list[np.ndarray], **padding: object) -> BatchFeature:
        rate = self.extractor.sampling_rate
        inputs = self.extractor(clips, sampling_rate=rate, return_tensors="pt", return_attention_mask=True, **padding)
        return inputs.to(self.model.device)

    def _task(self, language: str | None) -> dict[str, str | None]:
        is_multilingual = getattr(self.model.generation_config, "is_multilingual", False)
        return {"task": "transcribe", "language": language} if is_multilingual else {}


def _amplified(clip: np.ndarray) -> np.ndarray:
    peak = np.abs(clip).max()
    return clip * np.float32(0.5 / peak) if 0 < peak < _QUIET_PEAK else clip


def is_steady(clip: np.ndarray) -> bool:
    """Whether the louder half of the frequency bands never rises far above its floor for 80 ms."""
    frame, bands, frames_a_step = 320, 16, 4
    if (count := len(clip) // frame) < 2 * frames_a_step:
        return False
    power = np.abs(np.fft.rfft(clip[: count * frame].reshape(count, frame) * np.hanning(frame))[:, 1:81]) ** 2
    decibels = 10 * np.log10(power.reshape(count, bands, -1).mean(2) + 1e-20)
    rises = np.sort(decibels - np.percentile(decibels, 20, axis=0), axis=1)[:, bands // 2 :].mean(1)
    return bool(np.convolve(rises, np.ones(frames_a_step) / frames_a_step, "valid").max() < _STEADY_DECIBELS)
