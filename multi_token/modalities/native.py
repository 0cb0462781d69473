"""The pictures, video and sound of a native model: one that transformers has, with its towers and its processor.

The model's own processor and `forward` run as far as its language model, whose inputs are then the item's features.
"""

import copy
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NoReturn, Self

import numpy as np
import torch
from PIL import Image
from pydantic import Field
from torch import Tensor, nn
from transformers import (
    AutoModelForMultimodalLM,
    AutoProcessor,
    BatchFeature,
    PreTrainedConfig,
    PreTrainedModel,
    ProcessorMixin,
)
from transformers.video_utils import VideoMetadata

from multi_token.errors import MultiTokenError, TooLargeError, summary
from multi_token.media.image import decode_image
from multi_token.media.source import content_hash
from multi_token.media.video import Clip, decode_clip
from multi_token.modalities import pretrained
from multi_token.modalities.base import MediaType, Modality, ModalitySettings
from multi_token.modalities.segments import FeatureRows, Markup, Segment
from multi_token.modalities.towers import EncoderModality, encoder_config
from multi_token.projectors.native import NativeInputs

TOKEN_TYPE_NAMES = ("mm_token_type_ids", "token_type_ids")
_GRID = torch.tensor([[0, 0, 0], [0, 0, 1], [0, 1, 0], [0, 1, 1]])
_TICKS = 1000  # A second. A processor takes a frame's time as its index and a rate.


def answering_part(config: PreTrainedConfig) -> PreTrainedConfig:
    """Of a model that also speaks, only the thinker is used."""
    return getattr(config, "thinker_config", config)


def language_model_path(model: PreTrainedModel) -> str:
    """The outermost part that has the text configuration."""
    text_config = model.config.get_text_config()
    parts = (name for name, part in model.named_modules() if type(getattr(part, "config", None)) is type(text_config))
    return min(parts, key=lambda name: name.count("."))


class _Reached(Exception):
    def __init__(self, arguments: Mapping[str, object]) -> None:
        self.arguments = arguments


class _NoLanguageModel(nn.Module):
    """Ends the forward pass where the language model would begin."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def get_input_embeddings(self) -> object:
        return lambda ids: torch.zeros(*ids.shape, self.width, device=ids.device)

    def get_per_layer_inputs(self, *_: object) -> None:
        return None

    def forward(self, *_: object, **arguments: object) -> NoReturn:
        raise _Reached(arguments)


@dataclass(frozen=True)
class Processed:
    inputs: dict[str, object]  # For the stock `forward`.
    ids: list[int]  # The item's own, which come first.


class NativeSettings(ModalitySettings):
    processor_options: dict[str, object] = Field(default_factory=dict)  # Passed to the model's processor.


class NativeImageSettings(NativeSettings):
    max_tiles: int | None = Field(None, ge=1, le=256)  # Default: as many as its processor cuts.


class NativeVideoSettings(NativeSettings):
    frames: int = Field(32, ge=1, le=256)  # The most.
    fps: float = Field(2, ge=1e-3)


class Native(EncoderModality[Processed]):
    """The first of a model's native modalities holds the towers of all, so that those learn and are stored once."""

    settings: NativeSettings
    Settings: ClassVar[type[ModalitySettings]] = NativeSettings

    def __init__(self, settings: NativeSettings, device: torch.device) -> None:
        super().__init__(settings, device)
        self.processor = load_processor(str(settings.encoder), settings.revision)
        # Release 0.2 did not install torchvision, but could open a processor for video only where the user had.
        if settings.projector != "native" and not hasattr(self.processor, "video_processor"):
            self.processor = load_processor(str(settings.encoder), settings.revision, backend="pil")
        self.config = answering_part(encoder_config(settings.model_dump()))
        self.token_ids = {getattr(self.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio")}
        self.copies = 1  # How many items of its kind the processor is shown.
        self._holder: Native | None = None

    def meet(self, modalities: Mapping[str, Modality]) -> None:
        first = next(modality for modality in modalities.values() if isinstance(modality, Native))
        if first is self:
            self.encoder = self.load_chosen(AutoModelForMultimodalLM, self._without_language_model, config=self.config)
        else:
            self._holder, self.encoder_of = first, first.settings.name
        try:
            with torch.no_grad():
                self._try()
        except Exception as error:
            raise refusal(
                str(self.settings.encoder), self.config, f"its {self.media_type} input fails", error
            ) from error

    def _without_language_model(self, model: PreTrainedModel) -> str:
        model.set_submodule(language_model_path(model), _NoLanguageModel(self.config.get_text_config().hidden_size))
        model.lm_head = None
        return ""

    def _try(self) -> None:
        """Finds what the model gives its language model besides embeddings."""
        small = self.for_trials()
        item = small.decode(self.trial_content(0))
        given = small._run(item)
        features = self._features(item, given).cpu()
        found = NativeInputs.unpacked(
            features[[0, -1, 1 % len(features), 0]], self.config.get_text_config().hidden_size
        )
        self.trial_features = NativeInputs(*found[:2], None if found.positions is None else _GRID).packed()
        self.feature_size = self.trial_features.shape[1]
        is_media = [token in self.token_ids for token in item.ids]
        first = is_media.index(True)
        types = next((item.inputs[name] for name in TOKEN_TYPE_NAMES if name in item.inputs), None)
        self.token_type = int(types[0, first]) if isinstance(types, Tensor) else 0
        masks = given.get("attention_mask")
        # The kinds of layer in which an item's tokens also see their later ones.
        self.two_way = tuple(
            kind for kind, mask in (masks.items() if isinstance(masks, dict) else ()) if _sees_next(mask, first)
        )
        self.depends_on_company = False
        if self.settings.projector == "native":
            pair = small.process(str(self.settings.template_token) * 2, [self.trial_content(0)] * 2)
            self.depends_on_company = sum(token in self.token_ids for token in pair["input_ids"][0].tolist()) != (
                2 * sum(is_media)
            )
            texts = [segment.text for segment in self.lay_out(0, self.note(item)) if isinstance(segment, Markup)]
            # So that these tokens, typed in a message, stay text.
            self.settings.before, self.settings.after = "".join(texts[:-1]), "".join(texts[-1:])

    @property
    def gives_only_embeddings(self) -> bool:
        return self.feature_size == self.config.get_text_config().hidden_size and not self.two_way

    def trial_content(self, seed: int) -> object:
        raise NotImplementedError

    def for_trials(self) -> Self:
        """A twin that is quick to run."""
        return self

    def media_arguments(self, contents: Sequence[object]) -> dict[str, object]:
        """What the processor takes for these items."""
        raise NotImplementedError

    def process(self, text: str, contents: Sequence[object]) -> BatchFeature:
        arguments = {**self.media_arguments(contents), **self.settings.processor_options}
        with pretrained.quiet_library():
            return self.processor(text=[text], **arguments, add_special_tokens=False, return_tensors="pt")

    def among(self, count: int) -> Self:
        if count == 1 or not self.depends_on_company:
            return self
        twin = copy.copy(self)
        twin.copies = 2
        return twin

    def decode(self, content: object) -> Processed:
        inputs = self.process(str(self.settings.template_token) * self.copies, [content] * self.copies)
        ids = inputs["input_ids"][0].tolist()
        return Processed(dict(inputs), ids[: len(ids) // self.copies])

    def count_rows(self, item: Processed) -> int:
        return sum(token in self.token_ids for token in item.ids)

    def note(self, item: Processed) -> str:
        """What the processor wrote for the item: a count for each run of features, and the texts between."""
        decode = self.processor.tokenizer.backend_tokenizer.decode
        runs = itertools.groupby(item.ids, self.token_ids.__contains__)
        return json.dumps([len(list(ids)) if is_media else decode(list(ids), False) for is_media, ids in runs])

    def lay_out(self, rows: int, note: str | None) -> list[Segment]:
        segments: list[Segment] = []
        first = 0
        for run in json.loads(str(note)):
            segments.append(Markup(run) if isinstance(run, str) else FeatureRows(first, first := first + run))
        return segments

    def encode(self, items: list[Processed]) -> list[Tensor]:
        return [self._features(item, self._run(item)) for item in items]

    def _run(self, item: Processed) -> Mapping[str, object]:
        """The arguments with which the model calls its language model."""
        holder = self._holder or self
        try:
            holder.encoder(**BatchFeature(item.inputs).to(holder.device), use_cache=False)
        except _Reached as reached:
            return reached.arguments
        raise ValueError("the model never called its language model")

    def _features(self, item: Processed, given: Mapping[str, object]) -> Tensor:
        embeddings, layers, axes = (
            given.get(name) for name in ("inputs_embeds", "deepstack_visual_embeds", "position_ids")
        )
        if not isinstance(embeddings, Tensor):
            raise ValueError("the model gives its language model no embeddings")
        is_media = torch.tensor([token in self.token_ids for token in item.ids], device=embeddings.device)
        rows = embeddings[0, : len(is_media)][is_media]
        deep_stack = torch.stack(layers, 1)[: len(rows)] if isinstance(layers, list) and layers else None
        positions = None
        if isinstance(axes, Tensor) and axes.ndim == 3:
            positions = _from_each_run(axes[-3:, 0, : len(is_media)].T.long(), is_media)
        return NativeInputs(rows, deep_stack, positions).packed()

    def without_weights(self) -> Self:
        light = copy.copy(super().without_weights())
        light._holder = None
        return light


def _sees_next(mask: object, place: int) -> bool:
    if not isinstance(mask, Tensor) or mask.ndim != 4:
        return False
    entry = mask[0, 0, place, place + 1]
    return bool(entry if mask.dtype == torch.bool else entry == 0)


def _from_each_run(positions: Tensor, is_media: Tensor) -> Tensor:
    """Those of the media's tokens, counted from the position after the text that stands before them."""
    after_text = ((positions[:, 0] + 1) * ~is_media).cummax(0).values
    return (positions - after_text[:, None])[is_media]


def load_processor(name: str, revision: str | None, **options: object) -> ProcessorMixin:
    return pretrained.load_part(AutoProcessor, name, revision, what="its processor", **options)


def refusal(name: str, config: PreTrainedConfig, reason: str, error: Exception | None = None) -> MultiTokenError:
    cause = f" with {type(error).__name__}: {summary(error)}" if error else ""
    return MultiTokenError(f"{name} is a {config.model_type} model, which cannot be run here: {reason}{cause}.")


def _noise(seed: int) -> Image.Image:
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (96, 128, 3), np.uint8))


class NativeImage(Native):
    settings: NativeImageSettings
    Settings = NativeImageSettings
    defaults = {"placeholder": "<image>", "data_key": "images"}
    media_type: ClassVar[MediaType] = "image"

    def __init__(self, settings: NativeImageSettings, device: torch.device) -> None:
        super().__init__(settings, device)
        self.image_processor = self.processor.image_processor
        if settings.max_tiles and not self.tiling():
            if settings.max_tiles > 1:
                raise MultiTokenError(f"{settings.encoder} takes no max_tiles. Set sizes in its processor_options.")
            settings.max_tiles = None

    def tiling(self) -> dict[str, object]:
        """The options with which its processor cuts no more than `max_tiles`."""
        if not (most := self.settings.max_tiles):
            return {}
        if self.tiles_itself:
            sized = {"do_image_splitting": True, "size": {"longest_edge": self.tiled_edge}}
            return sized if most > 1 else {"do_image_splitting": False}
        return {"max_patches": most} if hasattr(self.image_processor, "max_patches") else {}

    @property
    def tiles_itself(self) -> bool:
        """In the way of SmolVLM's family, which the next two are for."""
        return hasattr(self.image_processor, "max_image_size")

    @property
    def tile_size(self) -> tuple[int, int]:
        return (edge := self.image_processor.max_image_size["longest_edge"]), edge

    @property
    def tiled_edge(self) -> int:
        """What the processor scales a picture to: as many tiles a side as `max_tiles` allows."""
        return min(
            self.image_processor.size["longest_edge"], math.isqrt(self.settings.max_tiles or 256) * self.tile_size[0]
        )

    def trial_content(self, seed: int) -> object:
        return _noise(seed)

    def for_trials(self) -> Self:
        return self.with_settings({"max_tiles": 1})

    def media_arguments(self, contents: Sequence[object]) -> dict[str, object]:
        return {"images": [[decode_image(content) for content in contents]], **self.tiling()}


class NativeVideo(Native):
    settings: NativeVideoSettings
    Settings = NativeVideoSettings
    defaults = {"placeholder": "<video>", "data_key": "videos"}
    media_type: ClassVar[MediaType] = "video"

    def trial_content(self, seed: int) -> object:
        return [_noise(seed + frame) for frame in range(4)]

    def choose_frames(self, content: object) -> Clip:
        return decode_clip(content, self.settings.frames, fps=self.settings.fps)

    def media_arguments(self, contents: Sequence[object]) -> dict[str, object]:
        videos, metadata, rate = [], [], self.settings.fps
        for clip in map(self.choose_frames, contents):
            frames = clip.frames * 2 if len(clip.frames) == 1 else clip.frames  # Towers take frames in pairs.
            times = clip.times * 2 if len(clip.frames) == 1 else clip.times
            rate = (len(times) - 1) / (times[-1] - times[0]) if times[-1] > times[0] else self.settings.fps
            videos.append(np.stack([np.asarray(frame.resize(frames[0].size)) for frame in frames]))
            indices = [round(time * _TICKS) for time in times]
            metadata.append(VideoMetadata(round(len(times) / rate * _TICKS), _TICKS, frames_indices=indices))
        return {"videos": videos, "video_metadata": metadata, "do_sample_frames": False, "fps": float(rate)}


class NativeAudio(Native):
    defaults = {"placeholder": "<speech>", "data_key": "speech_audios"}
    media_type: ClassVar[MediaType] = "audio"

    def __init__(self, settings: NativeSettings, device: torch.device) -> None:
        super().__init__(settings, device)
        self.sampling_rate = self.processor.feature_extractor.sampling_rate

    def trial_content(self, seed: int) -> object:
        return np.random.default_rng(seed).uniform(-0.3, 0.3, self.sampling_rate).astype(np.float32), self.sampling_rate

    def media_arguments(self, contents: Sequence[object]) -> dict[str, object]:
        clips = [self.decode_sound(content) for content in contents]
        return {"audio": clips, "sampling_rate": self.sampling_rate}

    def process(self, text: str, contents: Sequence[object]) -> BatchFeature:
        if self.config.model_type != "voxtral":
            return super().process(text, contents)
        # Its processor takes sound only with a tokenizer of another library. It pads a clip to whole windows.
        extractor, token, windows = self.processor.feature_extractor, str(self.settings.template_token), []
        audio = self.config.audio_config
        tokens = self.processor.audio_token * (
            audio.max_source_positions * audio.hidden_size // audio.intermediate_size
        )
        pieces = text.split(token)
        for index, content in enumerate(contents):
            features = extractor(
                self.decode_sound(content),
                sampling_rate=self.sampling_rate,
                padding=True,
                truncation=False,
                pad_to_multiple_of=extractor.n_samples,
                return_tensors="pt",
            )["input_features"][0]
            windows += (parts := features.split(extractor.nb_max_frames, 1))
            pieces[index] += "[BEGIN_AUDIO]" + tokens * len(parts)
        ids = self.processor.tokenizer(["".join(pieces)], add_special_tokens=False, return_tensors="pt")["input_ids"]
        return BatchFeature({"input_ids": ids, "input_features": torch.stack(windows)})

    def decode(self, content: object) -> Processed:
        """Some processors cut a long clip with no word, which shows in that another ending changes nothing."""
        samples, rate = self.decode_sound(content), self.sampling_rate
        item = super().decode((samples, rate))
        if len(samples) > 30.5 * rate:  # None cuts earlier.
            hum = np.sin(np.arange(rate // 2, dtype=np.float32))
            other = super().decode((np.concatenate([samples[: -len(hum)], hum]), rate))
            if content_hash(item.inputs) == content_hash(other.inputs):
                raise TooLargeError(
                    f"it lasts {len(samples) / rate:.0f} seconds, and this model would not hear its end"
                )
        return item


# Release 0.2 stored these, with a projector that learns, beside a language model that is split off from the rest.
class SplicedImage(NativeImage):
    pass


class SplicedAudio(NativeAudio):
    pass
