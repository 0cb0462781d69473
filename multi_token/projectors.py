"""Projectors turn an encoder's features, (rows, features), into token embeddings, (tokens, width)."""

import math
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from multi_token.errors import InputError
from multi_token.settings.base import Settings, added_field

TOKEN_EPSILON = 1e-6


class ProjectorSettings(Settings):
    projector: Literal["mlp", "stack", "pixel_shuffle", "expand", "resampler", "temporal"] = "mlp"
    tokens: int | None = Field(None, ge=1, le=65536)  # Per row for `expand`, per item for `resampler`.
    factor: int = Field(1, ge=1, le=1024)  # Rows joined by `stack`, steps by `temporal`; a side for `pixel_shuffle`.
    rows_per_step: int | None = added_field(None)  # For `temporal`. A video modality sets it.
    projector_width: int | None = Field(None, ge=1)  # The hidden layer. Default: the LM's width.
    projector_layers: Literal[1, 2] = 2
    projector_bias: bool = True
    # With features normalised and tokens scaled to the LM's own embeddings, one learning rate suits any pair.
    normalize_features: bool = True
    scale_tokens: bool = True
    center_tokens: bool = added_field(False)  # Makes that scaling a LayerNorm.
    marker_tokens: bool = added_field(False)  # A learned token before each item's, and one after.

    @property
    def rows_per_token(self) -> int:
        joined = {
            "stack": self.factor,
            "pixel_shuffle": self.factor**2,
            "temporal": self.factor * (self.rows_per_step or 1),
        }
        return joined.get(self.projector, 1)

    def grid_of(self, rows: int) -> tuple[int, int]:
        """For pixel_shuffle. It is a square, unless an image modality has found another `grid`."""
        grid = getattr(self, "grid", None)
        height, width = grid if isinstance(grid, tuple) and math.prod(grid) == rows else (math.isqrt(rows),) * 2
        if height * width != rows or height % self.factor or width % self.factor:
            raise InputError(f"pixel_shuffle needs a grid whose side divides by {self.factor}, not {rows} rows")
        return height, width

    def token_count(self, rows: int) -> int:
        return self.projected_count(rows) + 2 * self.marker_tokens

    def projected_count(self, rows: int) -> int:
        if self.projector == "resampler":
            return self.tokens or 1
        if self.projector == "expand":
            return rows * (self.tokens or 1)
        if self.projector == "pixel_shuffle":
            self.grid_of(rows)
        return math.ceil(rows / self.rows_per_token)


class Resampler(nn.Module):
    """Learned queries read any number of rows into a fixed number."""

    def __init__(self, features: int, width: int, tokens: int) -> None:
        super().__init__()
        self.queries = nn.Parameter(torch.randn(tokens, width) * 0.02)
        self.keys_and_values = nn.Linear(features, 2 * width)
        self.heads = math.gcd(width, 8)

    def forward(self, items: list[Tensor]) -> list[Tensor]:
        projected = self.keys_and_values(torch.cat(items)).split([len(item) for item in items])
        return [self._read(*rows.chunk(2, dim=-1)) for rows in projected]

    def _read(self, keys: Tensor, values: Tensor) -> Tensor:
        count, width = keys.shape
        rates = 10_000 ** -(torch.arange(width, device=keys.device) // 2 * 2 / width)
        phases = torch.arange(width, device=keys.device) % 2 * (math.pi / 2)
        positions = torch.sin(torch.arange(count, device=keys.device)[:, None] * rates + phases).to(keys.dtype)
        parts = (self.queries.to(keys.dtype), keys + positions, values)
        heads = [part.unflatten(-1, (self.heads, -1)).transpose(0, 1) for part in parts]  # (heads, rows, size)
        read = functional.scaled_dot_product_attention(heads[0], heads[1], heads[2])
        return read.transpose(0, 1).flatten(1) + parts[0]


class TemporalMixer(nn.Module):
    """Reads each step in time beside its neighbours, and so sees their order."""

    def __init__(self, features: int, width: int, factor: int) -> None:
        super().__init__()
        self.features, self.factor = features, factor
        self.still = nn.Linear(features, width)
        self.moving = nn.Linear(features, width)
        nn.init.zeros_(self.still.weight)
        self.convolutions = nn.ModuleList(nn.Conv1d(width, width, 3, padding=1) for _ in range(2))

    def forward(self, items: list[Tensor]) -> list[Tensor]:
        """Each layer is called once, on all the items, with a row of zeros between them."""
        steps = [item.reshape(-1, self.features) for item in items]
        # What changes is small beside what stays, so each has a layer and a scale of its own.
        changes = [item - item.mean(0) for item in steps]
        changes = [change * (change.square().mean() + 1e-3).rsqrt() for change in changes]
        gaps = _with_gaps([item.new_ones(len(item), 1) for item in steps])
        rows = self.still(_with_gaps(steps) / math.sqrt(self.features)) + self.moving(_with_gaps(changes))
        for convolution in self.convolutions:
            rows = rows + convolution((functional.gelu(functional.layer_norm(rows, rows.shape[1:])) * gaps).T).T
        parts = functional.gelu(rows).split([len(item) + 1 for item in steps])
        return [torch.stack([group.mean(0) for group in part[:-1].split(self.factor)]) for part in parts]


def _with_gaps(parts: list[Tensor]) -> Tensor:
    return torch.cat([functional.pad(part, (0, 0, 0, 1)) for part in parts])


class Projector(nn.Module):
    """Regroups each item's rows, then maps every group to a token with an MLP."""

    def __init__(self, settings: ProjectorSettings, features: int, width: int, embedding_scale: float = 1.0) -> None:
        super().__init__()
        self.settings, self.features = settings, features
        hidden = settings.projector_width or width
        inputs = features * settings.rows_per_token
        self.resampler = None
        if settings.projector == "resampler":
            self.resampler = Resampler(features, hidden, settings.projected_count(1))
            inputs = hidden
        self.mixer = None
        if settings.projector == "temporal":
            if not settings.rows_per_step:
                raise InputError("The temporal projector is for video, or needs rows_per_step.")
            self.mixer = TemporalMixer(inputs // settings.factor, hidden, settings.factor)
            inputs = hidden

        def mlp() -> nn.Sequential:
            bias = settings.projector_bias
            if settings.projector_layers == 1:
                return nn.Sequential(nn.Linear(inputs, width, bias))
            return nn.Sequential(nn.Linear(inputs, hidden, bias), nn.GELU(), nn.Linear(hidden, width, bias))

        self.mlps = nn.ModuleList(
            mlp() for _ in range(settings.projected_count(1) if settings.projector == "expand" else 1)
        )
        self.scale = nn.Parameter(torch.full((width,), embedding_scale)) if settings.scale_tokens else None
        self.markers = nn.Parameter(torch.randn(2, width) * embedding_scale) if settings.marker_tokens else None

    def forward(self, items: list[Tensor]) -> list[Tensor]:
        """Takes all of a batch's items in one call: sharded training needs the same calls on every rank."""
        weight = next(self.mlps.parameters())
        items = [item.to(weight.device, weight.dtype) for item in items]
        lengths = [self.settings.projected_count(len(item)) for item in items]
        if self.settings.normalize_features:
            items = [functional.layer_norm(item, item.shape[-1:]) for item in items]
        reader = self.resampler or self.mixer
        groups = torch.cat(reader(items) if reader else [self._regroup(item) for item in items])
        tokens = torch.stack([mlp(groups) for mlp in self.mlps], dim=1).flatten(0, 1)
        if self.settings.center_tokens:
            tokens = tokens - tokens.mean(-1, keepdim=True)
        if self.scale is not None:
            tokens = functional.rms_norm(tokens, tokens.shape[-1:], eps=TOKEN_EPSILON) * self.scale
        if self.markers is None:
            return list(tokens.split(lengths))
        return [torch.cat([self.markers[:1], item, self.markers[1:]]) for item in tokens.split(lengths)]

    def blank_item(self) -> Tensor:
        return torch.zeros(self.settings.rows_per_token, self.features)

    def _regroup(self, rows: Tensor) -> Tensor:
        factor = self.settings.factor
        if self.settings.projector == "stack":
            return functional.pad(rows, (0, 0, 0, -len(rows) % factor)).reshape(-1, factor * self.features)
        if self.settings.projector == "pixel_shuffle":
            height, width = (side // factor for side in self.settings.grid_of(len(rows)))
            return rows.reshape(height, factor, width, factor, -1).transpose(1, 2).reshape(height * width, -1)
        return rows
