"""The projector of a native model's own media, whose encoder has already made the language model's inputs."""

from typing import NamedTuple

import torch
from torch import Tensor

from multi_token.projectors.base import Projector, register_projector

_DIGIT = 256  # Every 16-bit type holds whole numbers up to this exactly.


class NativeInputs(NamedTuple):
    """What a native model gives its language model for some tokens of media."""

    embeddings: Tensor  # (tokens, hidden_size)
    deep_stack: Tensor | None  # (tokens, layers, hidden_size), added to the states after the first layers.
    positions: Tensor | None  # (tokens, 3): time, height and width, counted from the first free position.

    def packed(self) -> Tensor:
        """As one row of features for each token, which every cache can hold."""
        parts = [self.embeddings] if self.deep_stack is None else [self.embeddings, self.deep_stack.flatten(1)]
        parts += [] if self.positions is None else [self.positions // _DIGIT, self.positions % _DIGIT]
        return torch.cat([part.float() for part in parts], 1)

    @classmethod
    def unpacked(cls, features: Tensor, hidden_size: int) -> "NativeInputs":
        width = features.shape[1] - features.shape[1] % hidden_size
        layers, digits = features[:, :width].unflatten(1, (-1, hidden_size)), features[:, width:].long()
        positions = digits[:, :3] * _DIGIT + digits[:, 3:] if digits.numel() else None
        return cls(layers[:, 0], layers[:, 1:] if width > hidden_size else None, positions)


@register_projector("native")
class NativeProjector(Projector):
    def forward(self, items: list[Tensor]) -> list[Tensor]:
        return [item[:, : self.hidden_size] for item in items]
