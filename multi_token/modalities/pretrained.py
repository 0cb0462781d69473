"""Loads pretrained parts from a folder or the model hub, with errors that say what to do."""

import importlib.util
import json
import logging
import math
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol, TypeVar

import torch
from huggingface_hub import hf_hub_download, is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, RepositoryNotFoundError
from safetensors import safe_open
from transformers import AutoProcessor, AutoTokenizer

from multi_token.errors import MultiTokenError, summary

logger = logging.getLogger(__name__)
_OPTIONAL_FILES = {
    "AutoTokenizer": ("tokenizer_config.json", "chat_template.jinja", "special_tokens_map.json", "added_tokens.json"),
    "AutoImageProcessor": ("processor_config.json",),
    "AutoFeatureExtractor": ("processor_config.json",),
    "AutoModelForSpeechSeq2Seq": ("generation_config.json",),
}
_CHECKED_WEIGHTS = 2**16  # Of each tensor. Training changes them all, and reading all would take long.
Part = TypeVar("Part", covariant=True)


class RevisionGoneError(MultiTokenError):
    """The hub has the repository, but not the revision."""


class Loader(Protocol[Part]):
    """One of transformers' Auto classes."""

    def from_pretrained(self, name: str, **options: object) -> Part: ...


def locate(name: str, revision: str | None, *, role: str) -> tuple[str, str | None]:
    """A folder's absolute path, or a hub id with the commit that `revision` stands for."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        if not (folder / "config.json").is_file():
            raise MultiTokenError(f"The {role} folder {name} has no config.json. Give a transformers model folder.")
        return str(folder.resolve()), None
    if folder.is_absolute() or name.startswith(".") or name.count("/") > 1:
        raise MultiTokenError(f"The {role} folder {name} does not exist. Give an existing folder or a hub id.")
    try:
        return name, Path(hf_hub_download(name, "config.json", revision=revision)).parent.name
    except Exception as error:  # The hub's client has already retried an outage.
        if revision is not None and _is_absent(error) and not isinstance(error, RepositoryNotFoundError):
            raise RevisionGoneError(
                f"The hub no longer has revision {revision} of the {role} {name}. To use another copy or its current "
                f"revision, name it with --{'encoder' if role == 'encoder' else 'model'}_name_or_path."
            ) from error
        raise MultiTokenError(
            f"The {role} {name} is not a folder, and the hub did not supply it ({_cause(error)}). "
            "Check the name, run `hf auth login` if it is gated, or try again if the hub is down."
        ) from error


def locate_pinned(name: str, revision: str | None, *, role: str, may_move: bool) -> tuple[str, str | None]:
    """With `may_move`, the current revision stands in for one that is gone. The caller then compares the weights."""
    try:
        return locate(name, revision, role=role)
    except RevisionGoneError:
        if not may_move:
            raise
    logger.info("Revision %s of %s is gone, so its current revision is tried.", revision, name)
    return locate(name, None, role=role)


def weights_checksum(name: str, revision: str | None) -> str | None:
    """Of the start of every tensor in a model's safetensors files, whatever their names, type and sharding."""
    if index := find_file(name, "model.safetensors.index.json", revision):
        names = sorted(set(json.loads(index.read_text(encoding="utf-8"))["weight_map"].values()))
    else:
        names = ["model.safetensors"]
    sums = set()  # A tied tensor may be stored once or twice.
    for file in filter(None, (find_file(name, file_name, revision) for file_name in names)):
        with safe_open(file, "pt") as tensors:
            for key in tensors.keys():  # noqa: SIM118
                tensor = tensors.get_slice(key)
                shape = tensor.get_shape()
                start = tensor[: _CHECKED_WEIGHTS // math.prod(shape[1:]) + 1] if all(shape or [0]) else torch.zeros(1)
                sums.add(int(start.float().view(torch.int32).sum()))
    return f"{sum(sums) % 2**64:016x}" if sums else None


def find_file(name: str, filename: str, revision: str | None = None) -> Path | None:
    """One file of a folder or a hub repository, or None where there is no such file."""
    if Path(name).is_dir():
        return Path(name, filename) if Path(name, filename).is_file() else None
    try:
        return Path(hf_hub_download(name, filename, revision=revision))
    except Exception as error:
        if _is_absent(error) and not isinstance(error, RepositoryNotFoundError):
            return None
        known_absent = not isinstance(try_to_load_from_cache(name, filename, revision=revision), str | None)
        if isinstance(error, LocalEntryNotFoundError) and (known_absent or is_offline_mode()):
            return None
        raise MultiTokenError(
            f"{name} is not a folder, and the hub did not say whether it has {filename} ({_cause(error)}). "
            "Check the name, try again, or set HF_HUB_OFFLINE=1 to use only what is cached."
        ) from error


def _http_error(error: BaseException | None) -> HfHubHTTPError | None:
    """The client reports an outage as a missing file, with the hub's real answer as its cause."""
    return error if error is None or isinstance(error, HfHubHTTPError) else _http_error(error.__cause__)


def _is_absent(error: Exception) -> bool:
    answer = _http_error(error)
    return answer is not None and answer.response.status_code == 404


def _cause(error: Exception) -> str:
    answer = _http_error(error)
    return summary(error) if answer is None else f"it answered {answer.response.status_code}"


@contextmanager
def quiet_library() -> Iterator[None]:
    """Hides transformers' notes on what a user cannot change, such as the unused heads of a checkpoint.

    Only this thread's are hidden, and no level is changed.
    """
    thread = threading.get_ident()
    handlers = list(logging.getLogger("transformers").handlers)

    def worth_showing(record: logging.LogRecord) -> bool:
        return record.thread != thread or record.levelno >= logging.ERROR

    for handler in handlers:
        handler.addFilter(worth_showing)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(worth_showing)


def load_part(loader: Loader[Part], name: str, revision: str | None, *, what: str, **options: object) -> Part:
    """`loader.from_pretrained`, never running code from the repository."""
    for file in _OPTIONAL_FILES.get(getattr(loader, "__name__", ""), ()):
        find_file(name, file, revision)  # transformers would take an outage for its absence.
    if loader in (
        AutoTokenizer,
        AutoProcessor,
    ):  # With mistral_common installed it would give a tokenizer of another kind.
        options["mistral_format"] = False
    try:
        with quiet_library():
            return loader.from_pretrained(name, revision=revision, trust_remote_code=False, **options)
    except Exception as error:
        for package in ("timm", "torchvision", "torchaudio"):
            if package in str(error).lower() and not importlib.util.find_spec(package):
                raise MultiTokenError(
                    f"{name} needs {package}, for {what}. Install it with: pip install {package}"
                ) from error
        raise MultiTokenError(f"Cannot load {what} from {name}: {summary(error)}") from error


def refuse_missing(keys: Collection[str], name: str, what: str) -> None:
    """transformers only warns of weights that it leaves random."""
    if keys:
        raise MultiTokenError(
            f"{name} lacks {len(keys)} weights of {what}, such as {min(keys)}. Give a complete model."
        )
