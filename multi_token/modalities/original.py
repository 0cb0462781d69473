"""The features that the original's checkpoints were trained on."""

import logging

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional
from transformers import AutoFeatureExtractor, AutoModel

from multi_token import compat
from multi_token.media.image import decode_image
from multi_token.media.video import Clip, decode_clip, evenly_spaced
from multi_token.modalities.audio import Clap
from multi_token.modalities.base import ModalitySettings
from multi_token.modalities.document import Document
from multi_token.modalities.image import Picture, Tiles
from multi_token.modalities.imagebind import ImageBind
from multi_token.modalities.towers import EncoderModality
from multi_token.modalities.video import XClip

logger = logging.getLogger(__name__)


class OpaquePicture(Picture):
    def decode(self, content: object) -> np.ndarray | Tiles:
        return super().decode(decode_image(content, drop_alpha=True))


class OpaqueImageBind(ImageBind):
    def decode_picture(self, content: object) -> Image.Image:
        return decode_image(content, drop_alpha=True)


class WhisperSummary(EncoderModality[np.ndarray]):
    """One vector a clip: the decoder's state after its start token."""

    defaults = {"placeholder": "<speech>", "data_key": "speech_audios"}
    media_type = "audio"

    def __init__(self, settings: ModalitySettings, device: torch.device) -> None:
        super().__init__(settings, device)
        self.extractor = self.load_part(AutoFeatureExtractor, "Whisper's feature extractor")
        self.model = self.load_encoder(AutoModel)
        self.feature_size = self.model.config.d_model

    def count_rows(self, item: np.ndarray) -> int:
        return 1

    def encode(self, items: list[np.ndarray]) -> list[Tensor]:
        for item in items:
            if len(item) > self.extractor.n_samples:
                logger.warning(
                    "This checkpoint hears only the first 30 s of a %.1f s clip.", len(item) / self.sampling_rate
                )
        mel = self.extractor(items, sampling_rate=self.sampling_rate, return_tensors="pt")["input_features"]
        start = torch.full((len(items), 1), self.model.config.decoder_start_token_id, device=self.device)
        return list(self.model(mel.to(self.device), decoder_input_ids=start).last_hidden_state)


class FusedClap(Clap):
    """One vector a clip. Past ten seconds: the shrunken whole, and the middle crop of each third."""

    def chunks(self, waveform: np.ndarray) -> list[np.ndarray]:
        return [waveform]

    def spectrogram(self, chunk: np.ndarray) -> dict[str, Tensor]:
        window = self.extractor.nb_max_samples // self.extractor.hop_length + 1
        spare = len(chunk) // self.extractor.hop_length + 1 - window
        if spare <= 0:
            return super().spectrogram(chunk)
        mel = torch.tensor(compat.whole_spectrogram(self.extractor, chunk.astype(np.float64)))
        starts = [int(third[len(third) // 2]) if len(third) else 0 for third in np.array_split(np.arange(spare + 1), 3)]
        shrunken = functional.interpolate(mel[None, None], size=(window, mel.shape[1]), mode="bilinear")[0, 0]
        channels = torch.stack([shrunken, *(mel[start : start + window] for start in starts)])
        return {"input_features": channels[None], "is_longer": torch.tensor([[True]])}


def middle_run(total: int, count: int) -> list[int]:
    """The middle one of the runs of consecutive frames that the original drew from."""
    if total <= count:
        return evenly_spaced(total, count)
    start = (total - count - 1) // 2
    return list(range(start, start + count))


class ConsecutiveXClip(XClip):
    def choose_frames(self, content: object) -> Clip:
        return decode_clip(content, self.frames, middle_run, as_played=False)


class CutDocument(Document):
    def decode(self, content: object) -> list[list[int]]:
        chunks = super().decode(content)
        if len(chunks) > 1:
            logger.warning(
                "This checkpoint reads only the first %d tokens of a document, and one is longer.", self.chunk_tokens
            )
        return chunks[:1]
