"""The contract that every modality keeps."""

import copy
import functools
import inspect
import math
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import ClassVar, Generic, Literal, Self, TypeVar, cast

import numpy as np
import torch
from pydantic import ConfigDict, Field
from torch import Tensor, nn
from torch.nn import functional

from multi_token.digests import digest, path_digest
from multi_token.media.audio import decode_audio
from multi_token.media.image import decode_image
from multi_token.media.source import Access
from multi_token.media.video import Clip, decode_clip
from multi_token.modalities.segments import FeatureRows, Markup, Segment
from multi_token.projectors import ProjectorSettings

Decoded = TypeVar("Decoded")  # What `decode` makes and `encode` takes.
MediaType = Literal["image", "audio", "video", "text", "vector", "signal", "file", "value"]
_PACKAGE = Path(__file__).parents[1]
_NOT_PLUGINS = {"multi_token", *sys.stdlib_module_names}


class ModalitySettings(ProjectorSettings):
    model_config = ConfigDict(frozen=False)  # A modality may complete its own settings, and the checkpoint keeps them.

    builder: str
    name: str = Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]*$")
    placeholder: str = Field(min_length=2)
    data_key: str = Field(min_length=1)
    encoder: str | None = None
    revision: str | None = None
    tower: str | None = None  # The part of the encoder's model to use, by its dotted path.
    layer: int = -1
    pooling: Literal["none", "mean", "cls", "adaptive"] = "none"
    # 1 reads as release 0.2 did: frames by count, a video's sound from its own start, and channels by their place.
    media_version: Literal[1, 2] = 1
    # Set where the base model's own chat template places the items, with the text that it expects around them.
    template_part: str | None = None
    template_token: str | None = None  # What that template writes for an item, if not the placeholder.
    before: str = ""
    after: str = ""


class Modality(ABC, Generic[Decoded]):
    """One sense. A subclass sets `media_type` and `feature_size`, and writes `encode`.

    `read`, `decode`, `count_rows` and `lay_out` are preprocessing, which may run in a loader's worker. `encode` runs
    the encoder. Torch modules that it keeps as attributes can learn, with `--train_encoder`.

    Args:
        settings: The modality's validated settings, an instance of its `Settings` class.
        device: Where its encoder belongs.

    Example:
        @multi_token.register_modality("brightness")
        class Brightness(multi_token.Modality):
            media_type, feature_size = "image", 3

            def encode(self, items):
                return [np.asarray(image).mean((0, 1)) / 255 for image in items]
    """

    Settings: ClassVar[type[ModalitySettings]] = ModalitySettings
    defaults: ClassVar[Mapping[str, object]] = {}
    media_type: ClassVar[MediaType] = "file"
    feature_size: int
    sampling_rate: int = 16_000  # For audio.
    frames: int = 8  # For video.
    worth_caching: bool = True
    transcribes: bool = False
    encoder_of: str | None = None  # Another modality, whose encoder it runs.
    learns_from_scratch: ClassVar[bool] = False  # Its modules start at random, and so always learn with its projector.

    def __init__(self, settings: ModalitySettings, device: torch.device) -> None:
        self.settings = settings
        self.device = device

    @classmethod
    def variant(cls, values: Mapping[str, object]) -> type["Modality"]:
        """The class that serves these settings, for builders that take several kinds of encoder."""
        return cls

    def read(self, item: object, access: Access) -> object:
        """The item's content, which also keys the caches."""
        if self.media_type == "value":
            return item
        if self.media_type == "video" and isinstance(item, list | tuple):
            return access.read_frames(item)
        return access.read_excerpt(item) if self.takes_times else access.read(item)

    def decode(self, content: object) -> Decoded:
        """What `encode` takes: an RGB image, a mono waveform, a list of frames, or the content itself."""
        if self.media_type == "image":
            content = decode_image(content, enough_pixels=None)  # Only the plugin knows how much detail it needs.
        elif self.media_type == "audio":
            content = self.decode_sound(content)
        elif self.media_type == "video":
            content = self.choose_frames(content).frames
        return cast(Decoded, content)

    def choose_frames(self, content: object) -> Clip:
        """For video."""
        return decode_clip(content, self.frames, as_played=self.settings.media_version > 1)

    def decode_sound(self, content: object) -> np.ndarray:
        """For audio."""
        return decode_audio(content, self.sampling_rate, as_played=self.settings.media_version > 1)

    @property
    def takes_times(self) -> bool:
        """Whether an item may name a stretch of its file."""
        return self.media_type in ("audio", "video")

    @abstractmethod
    def encode(self, items: list[Decoded]) -> list[Tensor]:
        """One (rows, feature_size) tensor an item. An item's features must not depend on its batch."""

    def count_rows(self, item: Decoded) -> int | None:
        """The rows that `encode` will give, where that is known without running it."""
        return None

    def exceeds(self, content: object, tokens: int) -> bool:
        """Whether the item is sure to take more tokens than this, where that is quicker to tell than to decode it."""
        return False

    def transcribe(self, items: list[Decoded]) -> list[str]:
        """Text to put beside each item's tokens. Called only where `transcribes` is set."""
        return [""] * len(items)

    @property
    def counts_rows(self) -> bool:
        return type(self).count_rows is not Modality.count_rows

    def note(self, item: Decoded) -> str | None:
        """What `lay_out` needs to know of an item besides its length. The caches keep it with the features."""
        return None

    def lay_out(self, rows: int, note: str | None) -> list[Segment]:
        """What stands in the prompt for an item with so many rows of features. A transcript comes as its note."""
        segments: list[Segment] = [Markup(self.settings.before), FeatureRows(0, rows), Markup(self.settings.after)]
        return [*segments, f' "{note}"'] if self.transcribes else segments

    def meet(self, modalities: Mapping[str, "Modality"]) -> None:
        """Called with all of a model's modalities, once they are built."""

    def among(self, count: int) -> Self:
        """Itself, or a twin that decodes an item as it must be in a prompt with so many of its items."""
        return self

    def companions(self, content: object) -> list[str]:
        """Other modalities that take the same content, and whose tokens follow."""
        return []

    def fit(self, items: Iterator[Decoded]) -> None:
        """Called with the training items before a new modality learns, for a size or for statistics."""

    def with_settings(self, changes: Mapping[str, object]) -> Self:
        """A twin with another pooling or projector, which shares the encoder."""
        twin = copy.copy(self)
        twin.settings = self.settings.model_copy(update=changes)
        return twin

    def networks(self) -> dict[str, nn.Module]:
        return {name: value for name, value in vars(self).items() if isinstance(value, nn.Module)}

    def move_to(self, device: torch.device) -> None:
        """Called when the model moves. By default the encoder stays where it is, and only its features move."""

    def without_weights(self) -> Self:
        """What a loader's worker needs for preprocessing. By default that is everything."""
        return self

    @classmethod
    def is_built_in(cls) -> bool:
        return cls.__module__.startswith("multi_token.")

    @classmethod
    def has_lasting_features(cls) -> bool:
        """A plugin's features may depend on anything, such as a notebook's globals, unless it writes `fingerprint`."""
        return cls.is_built_in() or cls.fingerprint is not Modality.fingerprint

    def fingerprint(self) -> str:
        """Covers the settings, the files that they name, and the files that define a plugin's methods.

        A plugin that overrides this promises that it changes whenever the features of an item would.
        """
        return digest(self.feature_inputs())

    def feature_inputs(self) -> tuple[object, ...]:
        unused = {*ProjectorSettings.model_fields, "name", "placeholder", "data_key"}
        values = self.settings.model_dump(exclude=unused, exclude_defaults=True)
        for name, value in values.items():
            may_name_a_file = name == "encoder" or name not in ModalitySettings.model_fields
            if may_name_a_file and isinstance(value, str | Path) and os.path.exists(value):
                values[name] = path_digest(Path(value))
        pooled = self.settings.tokens if self.settings.pooling == "adaptive" else None
        return type(self).__qualname__, sorted(values.items()), pooled, plugin_code_digest(type(self))


@functools.cache
def own_code_digest() -> str:
    """Of our decoders and modalities, so that an upgrade leaves no stale features in use."""
    files = [*_PACKAGE.glob("media/*.py"), *_PACKAGE.glob("modalities/*.py")]
    return digest(sorted(map(path_digest, files)))


def plugin_code_digest(modality: type) -> str:
    """Of the files that define the methods of a modality's own classes."""
    classes = [parent for parent in modality.__mro__ if parent.__module__.partition(".")[0] not in _NOT_PLUGINS]
    methods = [member for parent in classes for member in vars(parent).values() if inspect.isfunction(member)]
    files = {Path(inspect.unwrap(method).__code__.co_filename) for method in methods}
    return digest(sorted(path_digest(file) for file in files if file.is_file()))


def pool(rows: Tensor, settings: ModalitySettings, *, grid: tuple[int, int] | None = None) -> Tensor:
    """Pools (rows, features) along the sequence, or over a `grid` of patches."""
    if settings.pooling == "none":
        return rows
    if settings.pooling != "adaptive":
        return rows.mean(0, keepdim=True) if settings.pooling == "mean" else rows[:1]
    tokens, columns = settings.tokens or 1, rows.T.cpu()  # MPS pools adaptively only by whole factors.
    if not grid:
        return functional.adaptive_avg_pool1d(columns, tokens).T
    height = max(side for side in range(1, math.isqrt(tokens) + 1) if tokens % side == 0)
    height = tokens // height if grid[0] > grid[1] else height
    patches = columns.unflatten(1, grid)
    return functional.adaptive_avg_pool2d(patches, (height, tokens // height)).flatten(1).T


def pooled_count(rows: int, settings: ModalitySettings) -> int:
    return {"none": rows, "adaptive": settings.tokens or 1}.get(settings.pooling, 1)
