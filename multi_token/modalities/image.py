"""Pictures, whole or in tiles, through any image encoder: CLIP, SigLIP, DINOv2, ViT and others."""

import itertools
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import numpy as np
import torch
from PIL import Image
from pydantic import Field
from torch import Tensor
from transformers import BaseImageProcessor
from transformers.models.auto.image_processing_auto import AutoImageProcessor  # Works without torchvision.

from multi_token.errors import MultiTokenError
from multi_token.media.image import ENOUGH_PIXELS, decode_image
from multi_token.modalities import pretrained
from multi_token.modalities.base import Decoded, MediaType, Modality, ModalitySettings, pool, pooled_count
from multi_token.modalities.segments import FeatureRows, Markup, Segment
from multi_token.modalities.towers import EncoderModality

_BARS = (122, 116, 104)
logger = logging.getLogger(__name__)
_MOST_EXTRA_TOKENS = 16
_PICTURES_A_BATCH = 16
_TRIAL = Image.linear_gradient("L").resize((64, 48)).convert("RGB")
_SMOL_SEPARATOR = "<fake_token_around_image>"


@dataclass(frozen=True)
class Tiles:
    pixels: list[np.ndarray]  # Row by row, and then the overview.
    rows: int
    columns: int


def choose_grid(size: tuple[int, int], tile: tuple[int, int], max_tiles: int) -> tuple[int, int]:
    """The fewest rows and columns of tiles that shrink the picture least. Sizes are (width, height)."""

    def kept_share(grid: tuple[int, int]) -> float:
        across = min(1, grid[1] * tile[0] / size[0])
        down = min(1, grid[0] * tile[1] / size[1])
        return round(min(across, down), 2)

    grids = [(rows, columns) for rows in range(1, max_tiles + 1) for columns in range(1, max_tiles // rows + 1)]
    return max(grids, key=lambda grid: (kept_share(grid), -math.prod(grid)))


def cut(image: Image.Image, tile: tuple[int, int], rows: int, columns: int) -> list[Image.Image]:
    width, height = tile
    whole = image.resize((columns * width, rows * height), Image.Resampling.BICUBIC)
    return [
        whole.crop((column * width, row * height, (column + 1) * width, (row + 1) * height))
        for row in range(rows)
        for column in range(columns)
    ]


def letterboxed(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Rounds in float32, since llama.cpp does, and one row of pixels more would move every patch."""
    sides = np.array(image.size, np.float32)
    width, height = np.minimum(np.ceil(sides * (np.array(size, np.float32) / sides).min()), size).astype(int).tolist()
    boxed = Image.new("RGB", size, _BARS)
    boxed.paste(
        image.resize((width, height), Image.Resampling.BICUBIC), ((size[0] - width) // 2, (size[1] - height) // 2)
    )
    return boxed


def lay_out_tiles(rows: int, columns: int, each: int, *, separator: str | None) -> list[Segment]:
    """All that stands before the overview. With a `separator`, in the form of SmolVLM's family."""
    segments: list[Segment] = []
    for row in range(rows):
        for column in range(columns):
            first = (row * columns + column) * each
            label = f"{separator}<row_{row + 1}_col_{column + 1}>" if separator else f"[{row + 1},{column + 1}]"
            segments += [Markup(label), FeatureRows(first, first + each)]
        segments.append(Markup("\n"))
    return [*segments, Markup("\n" if separator else "[all]")]


def load_image_processor(encoder: object, revision: object) -> BaseImageProcessor:
    """Pillow's version where there is one, so that a model sees the same pixels with and without torchvision."""
    pinned = str(revision) if revision else None
    return pretrained.load_part(AutoImageProcessor, str(encoder), pinned, what="an image processor", backend="pil")


class PixelSettings(ModalitySettings):
    processor_options: dict[str, object] = Field(default_factory=dict)  # Passed to the encoder's image processor.


class PatchSettings(PixelSettings):
    # Rows and columns of patches, where they are not the largest square that fits. "find" asks the encoder.
    grid: tuple[int, int] | Literal["find"] | None = None


class PictureSettings(PatchSettings):
    max_tiles: int = Field(1, ge=1, le=256)
    letterbox: bool = False  # Keeps a picture's shape between grey bars, as llama.cpp does.


class PatchModality(EncoderModality[Decoded]):
    """Runs an image encoder on pictures of one size, and pools each in its grid of patches."""

    settings: PatchSettings
    has_summary: bool  # A class token or a pooled output, as wide as its patches.
    extra_tokens: int  # Class and register tokens.

    def __init__(self, settings: PatchSettings, device: torch.device) -> None:
        super().__init__(settings, device)
        self.image_processor = load_image_processor(settings.encoder, settings.revision)
        self.encoder = self.load_tower(["pixel_values"])
        self.grid: tuple[int, int] | None = None
        trial = self.pixels(_TRIAL)
        self.tile_size = trial.shape[-1], trial.shape[-2]
        self.rows, self.feature_size = self.try_twice(lambda: self.encode_pictures([trial])).shape
        if trial.shape != self.pixels(_TRIAL.transpose(Image.Transpose.TRANSPOSE)).shape:
            raise MultiTokenError(
                f"{settings.encoder} keeps each picture's shape. "
                f"Fix it with processor_options: {{size: {{height: N, width: N}}}}."
            )
        settings.token_count(self.rows)

    def with_settings(self, changes: Mapping[str, object]) -> Self:
        twin = super().with_settings(changes)
        twin.rows = pooled_count(math.prod(self.grid or ()), twin.settings)
        return twin

    def pixels(self, image: Image.Image) -> np.ndarray:
        return self._process(image)[0][0]

    def encode_groups(self, groups: Sequence[Sequence[np.ndarray]]) -> list[Tensor]:
        """For each group, the rows of all its pictures."""
        pictures = [picture for group in groups for picture in group]
        batches = (pictures[first : first + _PICTURES_A_BATCH] for first in range(0, len(pictures), _PICTURES_A_BATCH))
        encoded = itertools.chain.from_iterable(map(self.encode_pictures, batches))
        return [torch.cat(list(itertools.islice(encoded, len(group)))) for group in groups]

    def encode_pictures(self, pictures: list[np.ndarray]) -> list[Tensor]:
        states, output = self.run(self.encoder, pixel_values=torch.from_numpy(np.stack(pictures)))
        self.grid = grid = self.grid or self._settle_grid(states, pictures[0])
        if states.ndim == 4:  # A convolutional encoder: (pictures, features, height, width).
            states = states.flatten(2).transpose(1, 2)
        self.extra_tokens = states.shape[1] - math.prod(grid)
        pooled = getattr(output, "pooler_output", None)
        has_pooler = pooled is not None and self.has_trained_pooler and self.settings.layer == -1
        if pooled is not None and has_pooler:
            self.has_summary = pooled[0].numel() == states.shape[2]
        else:
            self.has_summary = self.extra_tokens > 0
        if self.settings.pooling == "cls":
            return list(output.pooler_output.flatten(1)[:, None] if has_pooler else states[:, :1])
        # Class and register tokens stand before the grid.
        return [pool(rows[-math.prod(grid) :], self.settings, grid=grid) for rows in states]

    def _process(self, image: Image.Image, **options: object) -> tuple[np.ndarray, Mapping[str, object]]:
        """(tiles, channels, height, width), and all that the processor gave."""
        whole = {"do_image_splitting": False} if hasattr(self.image_processor, "do_image_splitting") else {}
        output = self.image_processor(images=[image], **{**whole, **self.settings.processor_options, **options})
        array = np.asarray(output["pixel_values"][0], dtype=np.float32)
        return array.reshape(-1, *array.shape[-3:]), output

    def _settle_grid(self, states: Tensor, pixels: np.ndarray) -> tuple[int, int]:
        if states.ndim == 4:
            count = states.shape[2] * states.shape[3]
            real = (states.shape[2], states.shape[3])
        else:
            count = states.shape[1]
            patch = getattr(self.encoder.config, "patch_size", None)
            real = _grid_of(count, pixels.shape[-2], pixels.shape[-1], patch)
        square = math.isqrt(count), math.isqrt(count)
        if self.settings.grid == "find":
            self.settings.grid = None if real == square else real
        elif self.settings.grid is None and real != square and self.settings.pooling != "cls":
            logger.warning(
                "This checkpoint was trained reading %s patches as %s, and still does. Train it anew.", real, square
            )
        return self.settings.grid or square


class Picture(PatchModality[np.ndarray | Tiles]):
    """Pooling and `tokens` apply to each tile."""

    settings: PictureSettings
    Settings: ClassVar[type[ModalitySettings]] = PictureSettings
    defaults = {"placeholder": "<image>", "data_key": "images", "pooling": "adaptive", "tokens": 16}
    media_type: ClassVar[MediaType] = "image"

    @classmethod
    def variant(cls, values: Mapping[str, object]) -> type[Modality]:
        outputs = load_image_processor(values["encoder"], values["revision"]).model_input_names
        return ShapedPicture if cls is Picture and "spatial_shapes" in outputs else cls

    def decode(self, content: object) -> np.ndarray | Tiles:
        max_tiles = self.settings.max_tiles
        image = decode_image(content, enough_pixels=max(ENOUGH_PIXELS, 4 * max_tiles * math.prod(self.tile_size)))
        if max_tiles > 1 and self.tiles_itself:
            return self._own_tiles(image)
        rows, columns = choose_grid(image.size, self.tile_size, max_tiles)
        overview = self.pixels(letterboxed(image, self.tile_size) if self.settings.letterbox else image)
        if rows * columns == 1:
            return overview
        as_cut = {name: False for name in ("do_resize", "do_center_crop") if getattr(self.image_processor, name, False)}
        parts = [self._process(part, **as_cut)[0][0] for part in cut(image, self.tile_size, rows, columns)]
        return Tiles([*parts, overview], rows, columns)

    def count_rows(self, item: np.ndarray | Tiles) -> int:
        return self.rows * (len(item.pixels) if isinstance(item, Tiles) else 1)

    def note(self, item: np.ndarray | Tiles) -> str | None:
        return f"{item.rows} {item.columns}" if isinstance(item, Tiles) else None

    def lay_out(self, rows: int, note: str | None) -> list[Segment]:
        if note is None:
            return super().lay_out(rows, note)
        down, across = map(int, note.split())
        overview: list[Segment] = [
            Markup(self.settings.before),
            FeatureRows(rows - self.rows, rows),
            Markup(self.settings.after),
        ]
        return [
            *lay_out_tiles(down, across, self.rows, separator=_SMOL_SEPARATOR if self.tiles_itself else None),
            *overview,
        ]

    def encode(self, items: list[np.ndarray | Tiles]) -> list[Tensor]:
        return self.encode_groups([item.pixels if isinstance(item, Tiles) else [item] for item in items])

    @property
    def tiles_itself(self) -> bool:
        return self.settings.after == _SMOL_SEPARATOR

    @property
    def tiled_edge(self) -> int:
        """What SmolVLM's processor scales a picture to: as many tiles a side as `max_tiles` allows."""
        return min(self.image_processor.size["longest_edge"], math.isqrt(self.settings.max_tiles) * self.tile_size[0])

    def _own_tiles(self, image: Image.Image) -> np.ndarray | Tiles:
        pixels, output = self._process(
            image, do_image_splitting=True, size={"longest_edge": self.tiled_edge}, return_row_col_info=True
        )
        rows, columns = (int(np.asarray(output[name]).item()) for name in ("rows", "cols"))
        return Tiles(list(pixels), rows, columns) if rows else pixels[0]


class ShapedPicture(EncoderModality[dict[str, Tensor]]):
    """For encoders such as SigLIP 2, which keep each picture's shape, and so have another grid for each."""

    settings: PixelSettings
    Settings = PixelSettings
    defaults = Picture.defaults
    media_type = "image"

    def __init__(self, settings: PixelSettings, device: torch.device) -> None:
        super().__init__(settings, device)
        if settings.projector == "pixel_shuffle":
            raise MultiTokenError("pixel_shuffle needs one grid for all pictures. Use adaptive pooling with tokens.")
        self.image_processor = load_image_processor(settings.encoder, settings.revision)
        self.encoder = self.load_tower(trial := self.decode(_TRIAL))
        self.feature_size = self.try_twice(lambda: self.encode([trial])).shape[1]

    def decode(self, content: object) -> dict[str, Tensor]:
        return dict(
            self.image_processor(images=[decode_image(content)], return_tensors="pt", **self.settings.processor_options)
        )

    def count_rows(self, item: dict[str, Tensor]) -> int:
        return pooled_count(int(item["spatial_shapes"].prod()), self.settings)

    def encode(self, items: list[dict[str, Tensor]]) -> list[Tensor]:
        states, output = self.run(
            self.encoder, **{name: torch.cat([item[name] for item in items]) for name in items[0]}
        )
        if self.settings.pooling == "cls" and output.pooler_output is not None:
            return list(output.pooler_output[:, None])
        grids = [(int(item["spatial_shapes"][0, 0]), int(item["spatial_shapes"][0, 1])) for item in items]
        return [
            pool(rows[: math.prod(grid)], self.settings, grid=grid) for rows, grid in zip(states, grids, strict=True)
        ]


def _grid_of(count: int, height: int, width: int, patch: int | Sequence[int] | None) -> tuple[int, int]:
    """From the encoder's patch size if that explains the count, or else the largest grid in the picture's shape."""
    if patch:
        tall, wide = (patch, patch) if isinstance(patch, int) else patch[-2:]
        if 0 <= count - (height // tall) * (width // wide) <= _MOST_EXTRA_TOKENS:
            return height // tall, width // wide
    rows = math.isqrt(count * height // width)
    return rows, rows * width // height
