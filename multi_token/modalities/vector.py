"""Ready-made numbers, with no encoder: sensors, game state, embeddings."""

import io
import itertools
import math
import statistics
from collections.abc import Callable, Iterator

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from multi_token.errors import InputError, MultiTokenError, summary
from multi_token.media import limits
from multi_token.media.source import Access
from multi_token.modalities.base import Modality, ModalitySettings, pool, pooled_count
from multi_token.settings.text import parse_json


class VectorSettings(ModalitySettings):
    size: int | None = Field(None, ge=1)  # Numbers in a vector. Training takes it from the data if it is not given.


class Vector(Modality[np.ndarray]):
    settings: VectorSettings
    Settings = VectorSettings
    # A sensor's level is information, which normalising each vector would remove.
    defaults = {"projector": "expand", "tokens": 4, "normalize_features": False}
    media_type = "vector"
    worth_caching = False

    def __init__(self, settings: VectorSettings, device: torch.device) -> None:
        super().__init__(settings, device)
        if settings.encoder is not None or settings.layer != -1:
            raise MultiTokenError("The vector modality has no encoder. Remove its encoder and layer.")
        self.feature_size = settings.size or 0

    def fit(self, items: Iterator[np.ndarray]) -> None:
        """Takes the commonest size among the first items, so that an odd row is the one that is blamed."""
        if not self.feature_size and (sizes := [item.shape[1] for item in itertools.islice(items, 20)]):
            self.feature_size = self.settings.size = statistics.mode(sizes)

    def read(self, item: object, access: Access) -> object:
        return read_numbers(item, access)

    def decode(self, content: object) -> np.ndarray:
        array = read_array(content, read_npy, "a .npy file or a list of numbers in equal rows")
        if array.dtype.kind not in "fiub" or array.ndim not in (1, 2) or array.size == 0:
            raise InputError("a vector must be a list of numbers, or a list of such lists")
        limits.enforce(array.size, limits.MAX_NUMBERS, "numbers")
        if self.feature_size and array.shape[-1] != self.feature_size:
            raise InputError(f"it has {array.shape[-1]} numbers a vector, and this model takes {self.feature_size}")
        if not (np.abs(array.astype(np.float64)) < 1e15).all():
            raise InputError("it holds numbers that are not finite, or are above 1e15")
        return np.atleast_2d(array).astype(np.float32)

    def count_rows(self, item: np.ndarray) -> int:
        return pooled_count(len(item), self.settings)

    def encode(self, items: list[np.ndarray]) -> list[Tensor]:
        return [pool(torch.from_numpy(item), self.settings) for item in items]


def read_numbers(item: object, access: Access) -> object:
    """A table holds a list as JSON in a text."""
    if not (isinstance(item, str) and item.lstrip().startswith("[")):
        return access.read(item)
    limits.enforce(item.count(",") + 1, limits.MAX_NUMBERS, "numbers")
    return parse_json(item)


def read_array(content: object, read_file: Callable[[bytes], object], forms: str) -> np.ndarray:
    try:
        return np.asarray(read_file(content) if isinstance(content, bytes) else content)
    except InputError:
        raise
    except Exception as error:  # NumPy's header parser raises many types on damaged files.
        raise InputError(f"it is not {forms}: {summary(error)}") from error


def read_npy(content: bytes) -> np.ndarray:
    file = io.BytesIO(content)
    old = np.lib.format.read_magic(file) == (1, 0)
    shape, _, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(file)
    if math.prod(shape) * dtype.itemsize > len(content):  # NumPy would allocate what the header claims.
        raise InputError("the .npy file is cut off")
    limits.enforce(math.prod(shape), limits.MAX_NUMBERS, "numbers")
    return np.load(io.BytesIO(content), allow_pickle=False)
