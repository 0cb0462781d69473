"""Digests of values, files and weights. They notice accidents, and do not guard against forgery."""

import functools
import hashlib
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from multi_token import compat

_MODEL_SUFFIXES = {".json", ".safetensors", ".bin", ".pt", ".pth", ".model", ".txt", ".jinja"}
_SAMPLES = 1024


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_digest(path: Path) -> str:
    """As `file_hash`, but a large file is read only once for as long as it is not written to."""
    status = path.stat()
    if status.st_size <= 1 << 20:  # File times are too coarse for one that is quickly written.
        return file_hash(path)
    return _remembered_hash(path.absolute(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@functools.lru_cache(maxsize=100_000)
def _remembered_hash(path: Path, *status: int) -> str:
    return file_hash(path)


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def path_digest(path: Path) -> str:
    """Of a file, or of the files that make up the model in a folder. Their place and times do not count."""
    if not path.is_dir():
        return file_digest(path)
    files = (file for file in path.iterdir() if file.suffix in _MODEL_SUFFIXES and not file.name.startswith("."))
    return digest(sorted((file.name, file_digest(file)) for file in files if file.is_file()))


def _sum_of_bits(tensor: Tensor) -> Tensor:
    raw = tensor.detach().contiguous().view(-1).view(torch.uint8)
    in_words = len(raw) % 8 == 0 and raw.storage_offset() % 8 == 0
    return (raw.view(torch.int64) if in_words else raw).sum()  # Overflow wraps round.


def _changeable(weights: Iterable[Tensor]) -> list[Tensor]:
    """Quantised weights cannot learn, and bitsandbytes repacks them as it likes."""
    return [weight for weight in weights if weight.is_floating_point()]


def checksum(weights: Iterable[Tensor]) -> int:
    """Reads every weight, which takes about as long as generating one token. Their order does not matter."""
    return sum(int(_sum_of_bits(weight)) for weight in _changeable(weights))


def quick_checksum(weights: Iterable[Tensor]) -> int:
    """Sees every ordinary update, and from a sample those made behind autograd's back, through `.data`."""
    changeable = _changeable(weights)
    samples = [weight.detach().reshape(-1)[:: weight.numel() // _SAMPLES | 1] for weight in changeable]
    places = tuple((weight.data_ptr(), compat.times_changed(weight)) for weight in changeable)
    return hash((places, checksum([torch.cat([sample.to(samples[0].device).float() for sample in samples])])))
