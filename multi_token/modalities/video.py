"""Video: any image encoder over its frames, or an encoder that sees time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from PIL import Image
from pydantic import Field
from torch import Tensor
from torch.nn import functional
from transformers import AutoModel, BaseImageProcessor
from transformers.models.auto.image_processing_auto import get_image_processor_class_from_name

from multi_token.errors import MultiTokenError
from multi_token.media.video import Clip, decode_clip, has_sound
from multi_token.modalities import pretrained, towers
from multi_token.modalities.base import MediaType, Modality, ModalitySettings, pool
from multi_token.modalities.image import PatchModality, PatchSettings, PixelSettings, load_image_processor
from multi_token.modalities.segments import FeatureRows, Markup, Segment
from multi_token.modalities.towers import EncoderModality, encoder_config
from multi_token.settings.text import read_json_object

_NAMING = {"placeholder": "<video>", "data_key": "videos"}
_MOST_FRAMES_BY_RATE = 64


class SoundSettings(ModalitySettings):
    sound: bool | str = False  # An audio modality also hears the video: the only one, or this one.


class VideoSettings(SoundSettings, PatchSettings):
    frames: int = Field(8, ge=1, le=256)  # With `fps`, the most.
    fps: float | None = Field(None, ge=1e-3)
    timestamps: bool = False


class ClipSettings(SoundSettings, PixelSettings):
    frames: int | None = Field(None, ge=1, le=256)  # Default: as many as the encoder was trained on.


class _HasSound(Modality):
    settings: SoundSettings
    media_type: ClassVar[MediaType] = "video"

    def meet(self, modalities: Mapping[str, Modality]) -> None:
        asked = self.settings.sound
        self.listeners = [
            name for name, modality in modalities.items() if modality.media_type == "audio" and asked in (True, name)
        ]
        if asked and len(self.listeners) != 1:
            raise MultiTokenError(
                f"{self.settings.name}: sound needs one audio modality, such as speech. Of several, name one."
            )

    def companions(self, content: object) -> list[str]:
        return self.listeners if self.settings.sound and has_sound(content) else []


@dataclass(frozen=True)
class Frames:
    pixels: np.ndarray
    times: list[float]


class Video(_HasSound, PatchModality[np.ndarray | Frames]):
    """Pooling and `tokens` apply to each frame."""

    settings: VideoSettings
    Settings = VideoSettings
    defaults = {**_NAMING, "pooling": "adaptive", "tokens": 4}

    @classmethod
    def variant(cls, values: Mapping[str, object]) -> type[Modality]:
        config = encoder_config(values)
        if config.model_type == "xclip":
            return XClip
        return ClipVideo if hasattr(config, "num_frames") or hasattr(config, "frames_per_clip") else cls

    def __init__(self, settings: VideoSettings, device: torch.device) -> None:
        if settings.projector == "pixel_shuffle":
            raise MultiTokenError("pixel_shuffle takes one picture. For video, use adaptive pooling with tokens.")
        if settings.timestamps and settings.projector == "temporal":
            raise MultiTokenError(
                "The temporal projector reads all frames together, so no timestamps fit between them."
            )
        if settings.fps and "frames" not in settings.model_fields_set:
            settings.frames = _MOST_FRAMES_BY_RATE
        super().__init__(settings, device)
        if settings.projector == "temporal":
            settings.rows_per_step = self.rows

    def choose_frames(self, content: object) -> Clip:
        return decode_clip(
            content, self.settings.frames, fps=self.settings.fps, as_played=self.settings.media_version > 1
        )

    def decode(self, content: object) -> np.ndarray | Frames:
        clip = self.choose_frames(content)
        pixels = np.stack([self.pixels(frame) for frame in clip.frames])
        return Frames(pixels, clip.times) if self.settings.timestamps else pixels

    def count_rows(self, item: np.ndarray | Frames) -> int:
        return self.rows * len(_pixels_of(item))

    def note(self, item: np.ndarray | Frames) -> str | None:
        return " ".join(f"{time:.1f}" for time in item.times) if isinstance(item, Frames) else None

    def lay_out(self, rows: int, note: str | None) -> list[Segment]:
        if note is None:
            return super().lay_out(rows, note)
        segments: list[Segment] = [Markup(self.settings.before)]
        for index, time in enumerate(note.split()):
            segments += [f"[{time}s]", FeatureRows(index * self.rows, (index + 1) * self.rows)]
        return [*segments, Markup(self.settings.after)]

    def encode(self, items: Sequence[np.ndarray | Frames]) -> list[Tensor]:
        return self.encode_groups([list(_pixels_of(item)) for item in items])


def _pixels_of(item: np.ndarray | Frames) -> np.ndarray:
    return item.pixels if isinstance(item, Frames) else item


def _frame_pixels(processor: BaseImageProcessor, frames: list[Image.Image], **options: object) -> np.ndarray:
    values = np.asarray(processor(images=frames, **options)["pixel_values"], dtype=np.float32)
    return values.reshape(len(frames), *values.shape[-3:])


def _load_frame_processor(settings: ModalitySettings) -> BaseImageProcessor:
    """Video processors need torchvision, and only resize, crop and normalise, so Pillow follows their settings."""
    source = str(settings.encoder)
    file = pretrained.find_file(source, "video_preprocessor_config.json", settings.revision)
    file = file or pretrained.find_file(source, "preprocessor_config.json", settings.revision)
    if file is None:
        raise MultiTokenError(f"{source} has no video_preprocessor_config.json or preprocessor_config.json.")
    values = read_json_object(file)
    processor = get_image_processor_class_from_name("CLIPImageProcessorPil")(**{"resample": 2, **values})
    if values.get("offset"):  # ViViT's subtracts 1 before it normalises.
        mean, deviation = (processor.image_mean, processor.image_std) if processor.do_normalize else ([0] * 3, [1] * 3)
        processor.image_mean = tuple(channel + 1 for channel in mean)
        processor.image_std = tuple(deviation)
        processor.do_normalize = True
    return processor


class ClipVideo(_HasSound, EncoderModality[np.ndarray]):
    """VideoMAE, ViViT, V-JEPA 2 and others. Pooling and `tokens` apply to each of the encoder's steps in time."""

    settings: ClipSettings
    Settings = ClipSettings
    defaults = {**_NAMING, "pooling": "adaptive", "tokens": 4}

    def __init__(self, settings: ClipSettings, device: torch.device) -> None:
        super().__init__(settings, device)
        if settings.projector == "pixel_shuffle" or settings.pooling == "cls":
            raise MultiTokenError(f"{settings.encoder} sees time. Use adaptive or mean pooling, and no pixel_shuffle.")
        self.image_processor = _load_frame_processor(settings)
        self.encoder = self.load_tower(["pixel_values", "pixel_values_videos"])
        (self.input_name,) = towers.MEDIA_INPUTS & set(towers.parameters_of(self.encoder))
        config = self.encoder.config
        self.frames = settings.frames or getattr(config, "num_frames", None) or config.frames_per_clip
        tubelet = getattr(config, "tubelet_size", 1)
        span, *patch = (tubelet, config.patch_size, config.patch_size) if isinstance(tubelet, int) else tubelet
        if self.frames % span:
            raise MultiTokenError(f"{settings.encoder} takes frames {span} at a time. Change frames.")
        trial = self.decode([Image.linear_gradient("L")])
        self.steps = self.frames // span
        self.grid = (trial.shape[2] // patch[0], trial.shape[3] // patch[1])
        self.rows, self.feature_size = self.try_twice(lambda: self.encode([trial])).shape
        if settings.projector == "temporal":
            settings.rows_per_step = self.rows // self.steps

    def decode(self, content: object) -> np.ndarray:
        return _frame_pixels(
            self.image_processor, self.choose_frames(content).frames, **self.settings.processor_options
        )

    def count_rows(self, item: np.ndarray) -> int:
        return self.rows

    def encode(self, items: list[np.ndarray]) -> list[Tensor]:
        return [self._encode(item) for item in items]  # One at a time, since one has thousands of patches.

    def _encode(self, pixels: np.ndarray) -> Tensor:
        states, _ = self.run(self.encoder, **{self.input_name: torch.from_numpy(pixels)[None]})
        steps = states[0, -self.steps * math.prod(self.grid) :].unflatten(0, (self.steps, -1))  # After any class token.
        return torch.cat([pool(rows, self.settings, grid=self.grid) for rows in steps])


class XClip(_HasSound, EncoderModality[np.ndarray]):
    """One unit vector a video."""

    Settings = SoundSettings
    defaults = {**_NAMING, "projector": "expand", "tokens": 10}

    def __init__(self, settings: SoundSettings, device: torch.device) -> None:
        super().__init__(settings, device)
        self.refuse_settings("X-CLIP gives one vector a video", layer=-1, pooling="none")
        self.image_processor = load_image_processor(settings.encoder, settings.revision)
        self.encoder = self.load_encoder(AutoModel)
        self.frames = self.encoder.config.vision_config.num_frames
        self.feature_size = self.try_twice(lambda: self.encode([self.decode([Image.linear_gradient("L")])])).shape[1]

    def pixels(self, frames: list[Image.Image]) -> np.ndarray:
        return _frame_pixels(self.image_processor, frames)

    def decode(self, content: object) -> np.ndarray:
        return self.pixels(self.choose_frames(content).frames)

    def count_rows(self, item: np.ndarray) -> int:
        return 1

    def encode(self, items: list[np.ndarray]) -> list[Tensor]:
        videos = torch.from_numpy(np.stack(items)).to(self.device)
        vectors = self.encoder.get_video_features(pixel_values=videos).pooler_output
        return list(functional.normalize(vectors, dim=-1)[:, None])
