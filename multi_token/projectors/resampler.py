"""A projector that gives the same number of tokens for an item of any length."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from multi_token.projectors.base import ProjectorSettings, register_projector
from multi_token.projectors.mlp import MlpProjector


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
