"""Digests of what features depend on: files by their content, and code."""

import functools
import hashlib
import inspect
import sys
from pathlib import Path

from multi_token.media.digests import file_digest

_PACKAGE = Path(__file__).parents[1]
_MODEL_SUFFIXES = {".json", ".safetensors", ".bin", ".pt", ".pth", ".model", ".txt", ".jinja"}
_NOT_PLUGINS = {"multi_token", *sys.stdlib_module_names}


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def path_digest(path: Path) -> str:
    """Of a file, or of the files that make up the model in a folder. Their place and times do not count."""
    if not path.is_dir():
        return file_digest(path)
    files = (file for file in path.iterdir() if file.suffix in _MODEL_SUFFIXES and not file.name.startswith("."))
    return digest(sorted((file.name, file_digest(file)) for file in files if file.is_file()))


@functools.cache
def own_code_digest() -> str:
    """Of our decoders and modalities, so that an upgrade leaves no stale features in use."""
    files = [*_PACKAGE.glob("media/*.py"), *_PACKAGE.glob("modalities/*.py")]
    return digest(sorted(map(path_digest, files)))


def plugin_code_digest(modality: type) -> str:
    """Of the files that define the methods of a modality's own classes."""
    classes = [one for one in modality.__mro__ if one.__module__.partition(".")[0] not in _NOT_PLUGINS]
    methods = [member for one in classes for member in vars(one).values() if inspect.isfunction(member)]
    files = {Path(inspect.unwrap(method).__code__.co_filename) for method in methods}
    return digest(sorted(path_digest(file) for file in files if file.is_file()))
