"""Turns the many ways of naming an item into its content, under an access policy."""

import contextlib
import functools
import hashlib
import json
import os
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, cast
from urllib.parse import urlsplit
from urllib.request import url2pathname

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from multi_token.digests import file_digest
from multi_token.errors import AccessError, InputError, MissingFileError, quoted, summary
from multi_token.media import limits
from multi_token.media.excerpt import TIME_KEYS, Excerpt, read_times
from multi_token.media.urls import fetch, read_data_uri
from multi_token.media.video import Clip

if TYPE_CHECKING:
    from datasets import Dataset
_NOT_FILES = ("data:", "http://", "https://")
ITEM_KEYS = frozenset({"path", "url", "bytes", "array", "sampling_rate", "dataset_args", "idx", *TIME_KEYS})


@dataclass(frozen=True)
class Access:
    """What items may name. The default suits a user's own data; a server sets `trusted` to False."""

    root: Path | None = None  # Relative paths start here. Untrusted paths must also end here.
    trusted: bool = True
    allowed_hosts: frozenset[str] = frozenset()

    def read(self, item: object) -> object:
        """The bytes of a file, URL or data URI. An item that is already in memory passes through."""
        found = self._find(item)
        try:
            return found.read_bytes() if isinstance(found, Path) else found
        except OSError as error:
            raise InputError(f"the file cannot be read: {error.strerror}") from error

    def read_excerpt(self, item: object) -> object:
        """As `read`, for sound and video: the item may also name a stretch of time."""
        if not isinstance(item, dict) or not (times := read_times(item)):
            return self.read(item)
        found = self._find({key: value for key, value in item.items() if key not in TIME_KEYS})
        if not isinstance(found, Path | bytes):
            raise InputError("times apply only to a file. Cut the array yourself")
        return Excerpt(found, *times)

    def read_frames(self, frames: Sequence[object]) -> list[object]:
        limits.enforce(len(frames), limits.MAX_LISTED_FRAMES, "listed frames")
        contents, size = [], 0
        for frame in frames:
            contents.append(content := self.read(frame))
            size += len(content) if isinstance(content, bytes) else 0
            limits.enforce(size, limits.MAX_BYTES, "bytes or more")
        return contents

    def files_of(self, item: object) -> Iterator[Path]:
        """The local files that an item names. Nothing is read or fetched."""
        if isinstance(item, dict):
            item = [item.get("path"), item.get("url")]
        if isinstance(item, list | tuple):
            for part in item:
                yield from self.files_of(part) if isinstance(part, str | os.PathLike | dict) else ()
        elif isinstance(item, str | os.PathLike) and not str(item)[:8].lower().startswith(_NOT_FILES):
            with contextlib.suppress(InputError):
                yield cast(Path, self._find(item))

    def _find(self, item: object) -> object:
        if isinstance(item, dict):
            return self._find_record({key: value for key, value in item.items() if value is not None})
        if isinstance(item, os.PathLike):
            return self._find_file(os.fspath(item))
        if isinstance(item, bytes | bytearray):
            limits.enforce(len(item), limits.MAX_BYTES, "bytes")
            return bytes(item)
        if not isinstance(item, str):
            return _without_tensors(item)
        start = item[:8].lower()
        if start.startswith("data:"):
            return read_data_uri(item)
        if start.startswith(("http://", "https://")):
            return fetch(item, allowed_hosts=None if self.trusted else self.allowed_hosts)
        return self._find_file(url2pathname(urlsplit(item).path) if start.startswith("file:///") else item)

    def _find_record(self, record: dict[str, object]) -> object:
        if times := [key for key in TIME_KEYS if key in record]:
            raise InputError(f"{times[0]} applies only to sound, video and signals")
        if "dataset_args" in record:
            if not self.trusted:
                raise AccessError("dataset references are not accepted over HTTP. Send a data: URI")
            return self._find(_referenced_audio(record))
        if "array" in record:
            return {"array": _without_tensors(record["array"]), "sampling_rate": record.get("sampling_rate")}
        for key in ("bytes", "path", "url"):
            if isinstance(record.get(key), str | bytes | os.PathLike):
                return self._find(record[key])
        raise InputError('an item given as an object needs "path", "url", "bytes", or "array" with "sampling_rate"')

    def _find_file(self, name: str) -> Path:
        try:
            path = self._own_path(name) if self.trusted else self._confined_path(name)
            if not path.is_file():
                raise MissingFileError(
                    f"there is no such file ({path})" if self.trusted else "there is no such file", name
                )
            limits.enforce(path.stat().st_size, limits.MAX_BYTES, "bytes")
            return path
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(f"the file cannot be read: {getattr(error, 'strerror', None) or 'bad path'}") from error

    def _own_path(self, name: str) -> Path:
        # Lists made on Windows have backslashes, and macOS stores accents decomposed.
        portable = name.strip().replace("\\", "/")
        spellings = (name, unicodedata.normalize("NFC", portable), unicodedata.normalize("NFD", portable))
        paths = [Path(self.root or "", os.path.expanduser(spelling)) for spelling in spellings]
        return next((path for path in paths if path.exists()), paths[0])

    def _confined_path(self, name: str) -> Path:
        if self.root is None:
            raise AccessError("this server reads no local files. Send a data: URI, or start it with --media_root")
        path = (self.root / name).resolve()
        if not path.is_relative_to(self.root.resolve()):
            raise AccessError("the path lies outside --media_root")
        return path


def _without_tensors(item: object) -> object:
    """An item in memory, with arrays in place of tensors and of the lazy audio that `datasets` hands out."""
    if isinstance(item, Tensor):
        tensor = item.detach().cpu()
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
    if hasattr(item, "get_all_samples"):
        samples = item.get_all_samples()
        return _without_tensors(samples.data), samples.sample_rate
    if isinstance(item, list | tuple) and item and isinstance(item[0], Tensor):
        return type(item)(map(_without_tensors, item))
    return item


@functools.lru_cache(maxsize=4)
def _audio_dataset(arguments: str) -> "Dataset":
    import datasets

    return datasets.load_dataset(**json.loads(arguments)).cast_column("audio", datasets.Audio(decode=False))


def _referenced_audio(record: dict[str, object]) -> object:
    arguments = record["dataset_args"]
    try:
        dataset = _audio_dataset(arguments if isinstance(arguments, str) else json.dumps(arguments))
        return dataset[record["idx"]]["audio"]
    except Exception as error:
        raise InputError(f"the dataset reference cannot be read: {summary(error)}") from error


def describe(item: object) -> str:
    """Names an item in an error message, without repeating its content."""
    if isinstance(item, dict):
        item = item.get("path") or item.get("url")
    if isinstance(item, os.PathLike | str) and not str(item).startswith("data:"):
        return f" ({quoted(str(item))})"
    return ""


def content_hash(content: object) -> str:
    """SHA-256 of everything that can change how content decodes: its type, shape, rate and values."""
    if isinstance(content, bytes):
        described, data = "bytes", content
    elif isinstance(content, Clip):
        return content_hash([content.frames, content.times])
    elif isinstance(content, Excerpt):
        whole = file_digest(content.source) if isinstance(content.source, Path) else content_hash(content.source)
        described = f"excerpt {content.start} {content.end}"
        data = whole.encode()
    elif isinstance(content, Image.Image):
        layout = (content.mode, content.size, content.getpalette(None), content.getexif().get(0x0112))
        described = repr((layout, content.info.get("transparency"), content.info.get("icc_profile")))
        data = content.tobytes()
    elif hasattr(content, "to_csv"):  # A table's names and its index are part of it.
        described, data = "table", content.to_csv().encode()
    elif hasattr(content, "__array__"):
        array = np.asarray(content)
        array = np.array(array.tolist()) if array.dtype == object else array  # Or its bytes would be addresses.
        described = f"array {array.dtype} {array.shape}"
        data = array.tobytes()
    else:
        described = "value"
        data = json.dumps(content, sort_keys=True, default=_hash_of_part).encode()
    digest = hashlib.sha256(described.encode() + b"\0")
    digest.update(data)
    return digest.hexdigest()


def _hash_of_part(part: object) -> str:
    if isinstance(part, bytes | Image.Image) or hasattr(part, "__array__"):
        return content_hash(part)
    raise InputError(f"a {type(part).__name__} is not a media item. Give a path, a URL, bytes or an array")
