"""Speech and sound, through any audio encoder: wav2vec2, HuBERT, WavLM, AST, CLAP and others."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from transformers import AutoFeatureExtractor, AutoModel

from multi_token import compat
from multi_token.modalities.base import Modality, ModalitySettings, pool, pooled_count
from multi_token.modalities.towers import EncoderModality, encoder_config
from multi_token.modalities.whisper import Whisper


class Audio(EncoderModality[np.ndarray]):
    defaults = Whisper.defaults
    media_type = "audio"

    @classmethod
    def variant(cls, values: Mapping[str, object]) -> type[Modality]:
        kind = encoder_config(values).model_type
        special: dict[str, type[Modality]] = {"whisper": Whisper, "clap": Clap}
        return special.get(kind, cls)

    def __init__(self, settings: ModalitySettings, device: torch.device) -> None:
        super().__init__(settings, device)
        self.extractor = self.load_part(
            AutoFeatureExtractor, f"the audio feature extractor that {settings.builder} needs"
        )
        self.sampling_rate = self.extractor.sampling_rate
        trial = np.sin(np.arange(self.sampling_rate // 2, dtype=np.float32) / 10)
        self.encoder = self.load_tower(self._extract(trial))
        # A spectrogram model with a fixed input of so many 10 ms frames would cut a longer chunk.
        self.chunk_samples = getattr(self.extractor, "max_length", 3000) * self.sampling_rate // 100
        is_convolutional = hasattr(self.encoder.config, "conv_stride")
        self.count_frames = compat.frame_counter(self.encoder) if is_convolutional else None
        self.feature_size = self.try_twice(lambda: self.encode([trial])).shape[1]

    def _chunks(self, waveform: np.ndarray) -> list[np.ndarray]:
        chunks = [waveform[start : start + self.chunk_samples] for start in range(0, len(waveform), self.chunk_samples)]
        shortest = self.sampling_rate // 10  # The first convolutions need something to work on.
        return [np.pad(chunk, (0, max(0, shortest - len(chunk)))) for chunk in chunks]

    def count_rows(self, item: np.ndarray) -> int | None:
        if self.count_frames is None:
            return None
        lengths = torch.tensor([len(chunk) for chunk in self._chunks(item)])
        return pooled_count(int(self.count_frames(lengths).sum()), self.settings)

    @property
    def counts_rows(self) -> bool:
        return self.count_frames is not None

    def encode(self, items: list[np.ndarray]) -> list[Tensor]:
        # One at a time: many of these encoders normalise over the padding too.
        return [pool(torch.cat([self._encode(chunk) for chunk in self._chunks(item)]), self.settings) for item in items]

    def _encode(self, chunk: np.ndarray) -> Tensor:
        return self.run(self.encoder, **self._extract(chunk))[0][0]

    def _extract(self, chunk: np.ndarray) -> dict[str, Tensor]:
        is_stereo = self.extractor.feature_size == 2  # As EnCodec is at 48 kHz.
        return dict(
            self.extractor(
                np.stack([chunk] * 2) if is_stereo else chunk, sampling_rate=self.sampling_rate, return_tensors="pt"
            )
        )


class Clap(EncoderModality[np.ndarray]):
    defaults = {"placeholder": "<speech>", "data_key": "speech_audios", "projector": "expand", "tokens": 5}
    media_type = "audio"

    def __init__(self, settings: ModalitySettings, device: torch.device) -> None:
        super().__init__(settings, device)
        self.refuse_settings("CLAP gives only its final embedding", layer=-1)
        self.extractor = self.load_part(AutoFeatureExtractor, "CLAP's feature extractor")
        self.sampling_rate = self.extractor.sampling_rate
        self.encoder = self.load_encoder(AutoModel)
        self.feature_size = self.encoder.config.projection_dim
        self.try_twice(lambda: self.encode([np.ones(self.sampling_rate, np.float32)]))

    def chunks(self, waveform: np.ndarray) -> list[np.ndarray]:
        """None is longer than CLAP's window, so its extractor never crops at random."""
        size = self.extractor.nb_max_samples
        return [waveform[start : start + size] for start in range(0, len(waveform), size)]

    def count_rows(self, item: np.ndarray) -> int:
        return pooled_count(len(self.chunks(item)), self.settings)

    def encode(self, items: list[np.ndarray]) -> list[Tensor]:
        return [pool(torch.cat([self._encode(chunk) for chunk in self.chunks(item)]), self.settings) for item in items]

    def spectrogram(self, chunk: np.ndarray) -> dict[str, Tensor]:
        # One clip a call: in a batch the extractor marks a random clip as long.
        return self.extractor(chunk, sampling_rate=self.sampling_rate, return_tensors="pt")

    def _encode(self, chunk: np.ndarray) -> Tensor:
        inputs = self.spectrogram(chunk)
        features = inputs["input_features"].float().to(self.device)
        is_longer = inputs["is_longer"].to(self.device)
        return self.encoder.get_audio_features(input_features=features, is_longer=is_longer).pooler_output
