"""Projectors that put an item's features into groups, and map each group to a token with an MLP."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from multi_token.errors import InputError
from multi_token.projectors.base import Projector, ProjectorSettings, register_projector

TOKEN_EPSILON = 1e-6


@register_projector("mlp")
class MlpProjector(Projector):
    """Each feature is a group of its own. A subclass says how it groups them."""

    def __init__(self, settings: ProjectorSettings, feature_size: int, hidden_size: int) -> None:
        super().__init__(settings, feature_size, hidden_size)
        self.width = settings.projector_width or hidden_size
        group_size = self.build_grouping()
        self.mlps = nn.ModuleList(self._mlp(group_size) for _ in range(self.tokens_a_group(settings)))
        self.scale = nn.Parameter(torch.ones(hidden_size)) if settings.scale_tokens else None
        self.markers = nn.Parameter(torch.randn(2, hidden_size)) if settings.marker_tokens else None

    def _mlp(self, inputs: int) -> nn.Sequential:
        bias, outputs = self.settings.projector_bias, self.hidden_size
        if self.settings.projector_layers == 1:
            return nn.Sequential(nn.Linear(inputs, outputs, bias))
        return nn.Sequential(nn.Linear(inputs, self.width, bias), nn.GELU(), nn.Linear(self.width, outputs, bias))

    @torch.no_grad()
    def match_scale(self, embedding_scale: float) -> None:
        for weight in (self.scale, self.markers):
            if weight is not None:
                weight.mul_(embedding_scale)

    def forward(self, items: list[Tensor]) -> list[Tensor]:
        if self.settings.normalize_features:
            items = [functional.layer_norm(item, item.shape[-1:]) for item in items]
        groups = self.group(items)
        joined = torch.cat(groups)  # Sharded training needs each layer called once on every rank.
        tokens = torch.stack([mlp(joined) for mlp in self.mlps], dim=1).flatten(0, 1)
        if self.settings.center_tokens:
            tokens = tokens - tokens.mean(-1, keepdim=True)
        if self.scale is not None:
            tokens = functional.rms_norm(tokens, tokens.shape[-1:], eps=TOKEN_EPSILON) * self.scale
        by_item = tokens.split([len(group) * len(self.mlps) for group in groups])
        if self.markers is None:
            return list(by_item)
        return [torch.cat([self.markers[:1], item, self.markers[1:]]) for item in by_item]

    def blank_item(self) -> Tensor:
        return torch.zeros(self.features_a_group(self.settings), self.feature_size)

    @classmethod
    def count_tokens(cls, settings: ProjectorSettings, num_features: int) -> int:
        return cls.count_groups(settings, num_features) * cls.tokens_a_group(settings) + 2 * settings.marker_tokens

    @classmethod
    def count_groups(cls, settings: ProjectorSettings, num_features: int) -> int:
        return math.ceil(num_features / cls.features_a_group(settings))

    @classmethod
    def features_a_group(cls, settings: ProjectorSettings) -> int:
        return 1

    @classmethod
    def tokens_a_group(cls, settings: ProjectorSettings) -> int:
        return 1

    def build_grouping(self) -> int:
        """Builds the layers that `group` needs, and returns the width of a group."""
        return self.feature_size * self.features_a_group(self.settings)

    def group(self, items: list[Tensor]) -> list[Tensor]:
        return items


@register_projector("expand")
class ExpandProjector(MlpProjector):
    """Makes several tokens of each feature, with an MLP for each."""

    @classmethod
    def tokens_a_group(cls, settings: ProjectorSettings) -> int:
        return settings.tokens or 1


@register_projector("stack")
class StackProjector(MlpProjector):
    """Joins features that follow one another."""

    @classmethod
    def features_a_group(cls, settings: ProjectorSettings) -> int:
        return settings.factor

    def group(self, items: list[Tensor]) -> list[Tensor]:
        factor = self.settings.factor
        padded = (functional.pad(item, (0, 0, 0, -len(item) % factor)) for item in items)
        return [item.reshape(-1, factor * self.feature_size) for item in padded]


@register_projector("pixel_shuffle")
class PixelShuffleProjector(MlpProjector):
    """Joins each square of neighbouring patches."""

    @classmethod
    def features_a_group(cls, settings: ProjectorSettings) -> int:
        return settings.factor**2

    @classmethod
    def count_groups(cls, settings: ProjectorSettings, num_features: int) -> int:
        return math.prod(_grid_of_groups(settings, num_features))

    def group(self, items: list[Tensor]) -> list[Tensor]:
        factor, groups = self.settings.factor, []
        for item in items:
            height, width = _grid_of_groups(self.settings, len(item))
            groups.append(item.reshape(height, factor, width, factor, -1).transpose(1, 2).reshape(height * width, -1))
        return groups


def _grid_of_groups(settings: ProjectorSettings, patches: int) -> tuple[int, int]:
    """The patches make a square, unless an image modality has found another `grid`."""
    grid, factor = getattr(settings, "grid", None), settings.factor
    height, width = grid if isinstance(grid, tuple) and math.prod(grid) == patches else (math.isqrt(patches),) * 2
    if height * width != patches or height % factor or width % factor:
        raise InputError(f"pixel_shuffle needs a grid whose side divides by {factor}, not {patches} rows")
    return height // factor, width // factor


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


@register_projector("resampler")
class ResamplerProjector(MlpProjector):
    @classmethod
    def count_groups(cls, settings: ProjectorSettings, num_features: int) -> int:
        return settings.tokens or 1

    def build_grouping(self) -> int:
        self.resampler = Resampler(self.feature_size, self.width, self.settings.tokens or 1)
        return self.width

    def group(self, items: list[Tensor]) -> list[Tensor]:
        return self.resampler(items)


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


@register_projector("temporal")
class TemporalProjector(MlpProjector):
    @classmethod
    def features_a_group(cls, settings: ProjectorSettings) -> int:
        return settings.factor * (settings.rows_per_step or 1)

    def build_grouping(self) -> int:
        if not self.settings.rows_per_step:
            raise InputError("The temporal projector is for video, or needs rows_per_step.")
        self.mixer = TemporalMixer(self.feature_size * self.settings.rows_per_step, self.width, self.settings.factor)
        return self.width

    def group(self, items: list[Tensor]) -> list[Tensor]:
        return self.mixer(items)
