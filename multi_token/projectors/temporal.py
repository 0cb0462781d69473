"""A projector for video, which sees the order of the frames."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from multi_token.errors import InputError
from multi_token.projectors.base import ProjectorSettings, register_projector
from multi_token.projectors.mlp import MlpProjector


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
