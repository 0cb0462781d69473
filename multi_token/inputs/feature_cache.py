"""Keeps encoded features on disk, so that each item is encoded once across epochs, runs and ranks."""

import contextlib
import gzip
import json
import logging
import os
import shutil
import time
import uuid
import zlib
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from multi_token.settings.data import CacheSettings

logger = logging.getLogger(__name__)
DEFAULT_GB = 20
_KEEP_FREE_BYTES = 2 * 1024**3  # For checkpoints.
Length = tuple[int, str | None]  # An item's rows of features, and its note.


def cache_folder(name: str) -> Path:
    if chosen := os.environ.get("MULTI_TOKEN_CACHE"):
        return Path(chosen) if name == "features" else Path(chosen, name)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "multi_token", name)


def _checksum(key: str, features: Tensor, note: str | None) -> str:
    described = repr((key, features.shape, features.dtype, note)).encode()
    return str(zlib.crc32(features.view(torch.uint8).numpy().data, zlib.crc32(described)))


def open_cache(settings: CacheSettings, *, writers: int = 1, guest: bool = False) -> "FeatureCache | None":
    if settings.feature_cache is False:
        return None
    folder = Path(settings.feature_cache_dir).expanduser() if settings.feature_cache_dir else None
    max_bytes = int(settings.feature_cache_gb * 1e9) if settings.feature_cache_gb else None
    return FeatureCache(folder, max_bytes, writers=writers, guest=guest)


class FeatureCache:
    """One file an item, which appears by a rename. A damaged one is a miss.

    When it is full, the files that were used longest ago go, but never those that this run has used: an epoch visits
    every item in turn, so that would only ever replace a file just before it is needed.
    """

    def __init__(
        self, folder: Path | None = None, max_bytes: int | None = None, *, writers: int = 1, guest: bool = False
    ) -> None:
        """With no `max_bytes`, a cache that is larger than the default is left so, and a `guest` evicts nothing."""
        self.folder = folder or cache_folder("features")
        self.max_bytes = max_bytes or DEFAULT_GB * 10**9
        self.writers = writers
        self.size_was_given, self.guest = max_bytes is not None, guest
        self.started = time.time() - 0.02  # File times are coarser than the clock.
        self._allowance = 0  # Bytes that may be written before the folder is measured again.
        self._full = False

    def _path(self, key: str) -> Path:
        return self.folder / key[:2] / f"{key}.features"

    def get(self, key: str) -> tuple[Tensor, str | None] | None:
        try:
            with safe_open(self._path(key), "pt") as file:
                metadata = file.metadata() or {}
                found = file.get_tensor("features").clone(), metadata.get("note")
        except (OSError, SafetensorError):
            return None
        if metadata.get("checksum") != _checksum(key, *found):
            return None
        with contextlib.suppress(OSError):
            os.utime(self._path(key))
        return found

    def put(self, key: str, features: Tensor, note: str | None) -> None:
        if self._full:
            return
        metadata = {"checksum": _checksum(key, features, note)}
        if note is not None:
            metadata["note"] = note
        content = save({"features": features}, metadata)
        partial = self._path(key).with_name(f"{uuid.uuid4().hex}.features-partial")
        try:
            partial.parent.mkdir(parents=True, exist_ok=True)
            if len(content) > self._allowance:
                self._make_room(len(content))
            partial.write_bytes(content)
            partial.replace(self._path(key))
            self._allowance -= len(content)
        except OSError as error:
            with contextlib.suppress(OSError):
                partial.unlink()
            self._full = True
            logger.warning(
                "The feature cache in %s takes no more (%s). The rest is encoded each time.", self.folder, error
            )

    def _make_room(self, needed: int) -> None:
        files = []
        for path in self.folder.glob("??/*.features*"):
            with contextlib.suppress(OSError):  # Another run may have removed it.
                status = path.stat()
                files.append((status.st_mtime, status.st_size, path))
        room = self.max_bytes - sum(size for _, size, _ in files)
        may_evict = self.size_was_given or (room >= 0 and not self.guest)
        for used, size, path in sorted(files) if may_evict else ():
            if room >= max(needed * self.writers, self.max_bytes // 10) or used >= self.started:
                break
            path.unlink(missing_ok=True)
            room += size
        room = min(
            room, self.max_bytes // 10 + needed * self.writers, shutil.disk_usage(self.folder).free - _KEEP_FREE_BYTES
        )
        self._allowance = room // self.writers
        if self._allowance < needed:
            raise OSError("it has reached --feature_cache_gb, or the disk is nearly full")


class KnownLengths:
    """By the items' keys, which cover their content and their decoders. A damaged file is an empty one."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.seen: dict[str, Length] = {}
        self._earlier: dict[str, Length] = {}
        with contextlib.suppress(OSError, EOFError, ValueError, zlib.error):
            self._earlier = {
                key: (rows, note) for key, (rows, note) in json.loads(gzip.decompress(file.read_bytes())).items()
            }

    def get(self, key: str) -> Length | None:
        if key in self._earlier:
            self.seen[key] = self._earlier[key]
        return self.seen.get(key)

    def save(self) -> None:
        """Only those that were seen, so that the file never outgrows its dataset."""
        if self.seen and self.seen.keys() != self._earlier.keys():
            partial = self.file.with_name(uuid.uuid4().hex)
            with contextlib.suppress(OSError):  # The feature cache warns of a folder that cannot be written.
                partial.parent.mkdir(parents=True, exist_ok=True)
                partial.write_bytes(gzip.compress(json.dumps(self.seen).encode(), 1))
                partial.replace(self.file)
