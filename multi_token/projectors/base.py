"""The contract that every projector keeps."""

import functools
import json
from collections.abc import Callable
from typing import ClassVar, Literal, TypeVar

import torch
from pydantic import Field, JsonValue
from torch import Tensor, nn

from multi_token.errors import InputError
from multi_token.plugins import Registry
from multi_token.settings.base import Settings


class ProjectorSettings(Settings):
    """A modality's settings hold these, and those that a projector adds under `projector_options`."""

    projector: str = "mlp"
    projector_options: dict[str, JsonValue] = {}
    tokens: int | None = Field(None, ge=1, le=65536)  # Per row for `expand`, per item for `resampler`.
    factor: int = Field(1, ge=1, le=1024)  # Rows joined by `stack`, steps by `temporal`; a side for `pixel_shuffle`.
    rows_per_step: int | None = None  # For `temporal`. A video modality sets it.
    projector_width: int | None = Field(None, ge=1)  # The hidden layer. Default: the LM's width.
    projector_layers: Literal[1, 2] = 2
    projector_bias: bool = True
    # With features normalised and tokens scaled to the LM's own embeddings, one learning rate suits any pair.
    normalize_features: bool = True
    scale_tokens: bool = True
    center_tokens: bool = False  # Makes that scaling a LayerNorm.
    marker_tokens: bool = False  # A learned token before each item's, and one after.

    def for_projector(self) -> "ProjectorSettings":
        """An instance of the projector's own `Settings`."""
        kind = PROJECTORS[self.projector].Settings
        if kind is ProjectorSettings and not self.projector_options:
            return self
        return _parsed(kind, self.model_dump_json(include=set(ProjectorSettings.model_fields)))

    def token_count(self, num_features: int) -> int:
        return PROJECTORS[self.projector].count_tokens(self.for_projector(), num_features)


_USUAL = ProjectorSettings.parse({})


@functools.lru_cache
def _parsed(kind: type[ProjectorSettings], text: str) -> ProjectorSettings:
    values = json.loads(text)
    options = values["projector_options"]
    if shared := sorted(options.keys() & values.keys()):
        raise InputError(f"projector_options: {shared[0]} is a setting of the modality. Give it there.")
    return kind.parse({**values, **options}, where="projector_options")


class Projector(nn.Module):
    """A torch module that turns each item's features into token embeddings. Its whole `state_dict` is saved.

    Args:
        settings: An instance of its `Settings` class, which may extend `Projector.Settings` with fields of its own.
        feature_size: The width of the encoder's features.
        hidden_size: The width of the language model's embeddings.

    Example:
        @multi_token.register_projector("linear")
        class Linear(multi_token.Projector):
            def __init__(self, settings, feature_size, hidden_size):
                super().__init__(settings, feature_size, hidden_size)
                self.linear = torch.nn.Linear(feature_size, hidden_size)

            def forward(self, items):
                return [self.linear(item) for item in items]
    """

    Settings: ClassVar[type[ProjectorSettings]] = ProjectorSettings

    def __init__(self, settings: ProjectorSettings = _USUAL, feature_size: int = 0, hidden_size: int = 0) -> None:
        """A subclass need not pass its arguments on, since whoever builds it also sets these attributes."""
        super().__init__()
        self.settings, self.feature_size, self.hidden_size = settings, feature_size, hidden_size

    @classmethod
    def count_tokens(cls, settings: ProjectorSettings, num_features: int) -> int:
        """The tokens that `forward` gives for an item with so many features. By default there is one for each."""
        return num_features

    def forward(self, items: list[Tensor]) -> list[Tensor]:
        """From a (num_features, feature_size) tensor for each item of a batch, to a (tokens, hidden_size) one."""
        raise NotImplementedError

    def match_scale(self, embedding_scale: float) -> None:
        """Called once on a new projector, with the root mean square of the language model's own embeddings."""

    def blank_item(self) -> Tensor:
        """It runs on this in a training batch that has no item for it, since every rank must make the same calls."""
        return torch.zeros(1, self.feature_size)


PROJECTORS = Registry[type[Projector]]("projector", "projectors")
ProjectorClass = TypeVar("ProjectorClass", bound=type[Projector])


def register_projector(name: str) -> Callable[[ProjectorClass], ProjectorClass]:
    """A class decorator that makes a `Projector` available as a modality's `projector` setting.

    Args:
        name: The projector's name. Checkpoints record it.

    Example:
        @multi_token.register_projector("gated")
        class Gated(multi_token.Projector): ...
    """

    def register(projector: ProjectorClass) -> ProjectorClass:
        PROJECTORS.add(name, projector, module=projector.__module__)
        return projector

    return register
