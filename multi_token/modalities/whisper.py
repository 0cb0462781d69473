"""Speech through Whisper's encoder, as transformers ships it."""

import copy
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Literal, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoFeatureExtractor,
    AutoModel,
    AutoModelForSpeechSeq2Seq,
    BatchFeature,
)

from multi_token import compat
from multi_token.errors import MultiTokenError
from multi_token.modalities.base import ModalitySettings, pool, pooled_count
from multi_token.modalities.segments import FeatureRows, Segment
from multi_token.modalities.towers import EncoderModality
from multi_token.modalities.transcriber import Transcriber

_WINDOW_STEP = 64  # Encoder frames, or 1.28 s. Clips that round up to the same window share a batch.
_FRAMES_A_BATCH = 12_000


class WhisperSettings(ModalitySettings):
    window: Literal["clip", "full"] = "clip"  # Near the clip's own length, or padded to 30 s as Whisper was trained.
    transcript: bool = False  # Put Whisper's own transcript, as text, after the acoustic tokens.
    # "upper" writes it in capitals. "answer" does so only in a training row whose answer is in capitals.
    transcript_case: Literal["own", "upper", "answer"] = "own"
    language: str | None = None  # Of the transcript. Default: detected for each clip.
    frame_multiple: int = Field(1, ge=1, le=1500)  # Frames past a clip's end are kept, up to a multiple of this.
    mel_floor: float | None = Field(None, ge=1e-10)  # The least power in the spectrogram. Whisper's is 1e-10.


class Whisper(EncoderModality[np.ndarray]):
    settings: WhisperSettings
    Settings = WhisperSettings
    defaults = {"placeholder": "<speech>", "data_key": "speech_audios", "projector": "stack", "factor": 8}
    media_type = "audio"

    def __init__(self, settings: WhisperSettings, device: torch.device) -> None:
        super().__init__(settings, device)
        config = self.load_part(AutoConfig, "an encoder's configuration")
        if config.model_type != "whisper":
            raise MultiTokenError(
                f"{settings.encoder} is not a Whisper model. The speech builder takes any audio encoder."
            )
        self.extractor = self.load_part(AutoFeatureExtractor, "Whisper's feature extractor")
        self.sampling_rate, self.feature_size = self.extractor.sampling_rate, config.d_model
        self.samples_per_frame = 2 * self.extractor.hop_length
        self.full_window = config.max_source_positions
        if self.full_window % settings.frame_multiple:
            raise MultiTokenError(f"{settings.name}: frame_multiple must divide {self.full_window}.")
        self.transcribes = settings.transcript
        if self.transcribes:
            self.recogniser = self.load_encoder(AutoModelForSpeechSeq2Seq)
            self.transcriber = Transcriber(str(settings.encoder), settings.revision, self.recogniser)
            self.encoder = self.recogniser.get_encoder()
        else:
            self.refuse_settings("it applies only with transcript: true", language=None, transcript_case="own")
            self.encoder = self.load_encoder(AutoModel, "encoder")
        self.try_twice(lambda: self.encode([np.zeros(1, np.float32)]))

    def with_settings(self, changes: Mapping[str, object]) -> Self:
        if "transcript" in changes:  # That takes the decoder, which has not been loaded.
            return type(self)(self.settings.model_copy(update=changes), self.device)
        return super().with_settings(changes)

    def _kept_frames(self, samples: int) -> int:
        frames = math.ceil(samples / self.samples_per_frame)
        return frames + -frames % self.settings.frame_multiple

    def count_rows(self, item: np.ndarray) -> int:
        return pooled_count(self._kept_frames(len(item)), self.settings)

    def lay_out(self, rows: int, note: str | None) -> list[Segment]:
        segments = super().lay_out(rows, note)
        if self.settings.marker_tokens:  # Each window has its own.
            starts = range(0, rows, self.full_window)
            segments[1:2] = [FeatureRows(start, min(start + self.full_window, rows)) for start in starts]
        return segments

    def encode(self, items: list[np.ndarray]) -> list[Tensor]:
        size, longest = self.extractor.n_samples, self.full_window
        by_window = defaultdict(list)
        for index, item in enumerate(items):
            for start in range(0, len(item), size):
                chunk = item[start : start + size]
                frames = self._kept_frames(len(chunk))
                window = longest if self.settings.window == "full" else min(frames + -frames % _WINDOW_STEP, longest)
                by_window[window].append((index, start, frames, chunk))
        pieces: list[dict[int, Tensor]] = [{} for _ in items]
        floors = torch.tensor([self._floor(item) for item in items])
        for window, chunks in by_window.items():
            step = _FRAMES_A_BATCH // window
            for batch in (chunks[first : first + step] for first in range(0, len(chunks), step)):
                mel = self.spectrogram([chunk for *_, chunk in batch], max_length=window * self.samples_per_frame)
                floored = mel["input_features"].maximum(floors[[index for index, *_ in batch], None, None])
                states, _ = self.run(self._shortened(window), input_features=floored)
                for (index, start, frames, _), rows in zip(batch, states, strict=True):
                    pieces[index][start] = rows[:frames]
        return [pool(torch.cat([piece[start] for start in sorted(piece)]), self.settings) for piece in pieces]

    def _floor(self, item: np.ndarray) -> float:
        """In the spectrogram's own scale. With `mel_floor`, as in llama.cpp, also 80 dB below the whole clip's peak."""
        if self.settings.mel_floor is None:
            return -math.inf
        size = self.extractor.n_samples
        chunks = [item[start : start + size] for start in range(0, len(item), size)] if len(item) > size else []
        peaks = [float(self.spectrogram([chunk])["input_features"].max()) for chunk in chunks]
        return max([math.log10(self.settings.mel_floor) / 4 + 1, *(peak - 2 for peak in peaks)])

    def spectrogram(self, waveforms: list[np.ndarray], **options: object) -> BatchFeature:
        return self.extractor(waveforms, sampling_rate=self.sampling_rate, return_tensors="pt", **options)

    def _shortened(self, frames: int) -> nn.Module:
        """The stock encoder, which insists on a full window, with a shorter table of positions. Weights are shared."""
        encoder = compat.shallow_copy(self.encoder)
        encoder.embed_positions = nn.Embedding.from_pretrained(self.encoder.embed_positions.weight[:frames])
        encoder.config = copy.copy(encoder.config)
        encoder.config.max_source_positions = frames
        return encoder

    def transcribe(self, items: list[np.ndarray]) -> list[str]:
        return self.transcriber.transcribe(items, self.settings.language)
