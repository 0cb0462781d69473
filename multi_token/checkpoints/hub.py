"""Published checkpoints: the zoo's index, fetching from the model hub, and uploading to it."""

import json
import logging
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi, snapshot_download

from multi_token.checkpoints.manifest import MANIFEST, read_manifest, verify_files
from multi_token.errors import MultiTokenError, summary
from multi_token.outputs import whole_folder
from multi_token.settings.recipes import shipped

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ZooEntry:
    name: str
    source: str  # A folder in model_zoo/, or a hub id.
    base: str
    modalities: str
    placeholder: str
    score: str
    run: bool
    note: str = ""
    questions: dict[str, str] = field(default_factory=dict, hash=False)  # For a checkpoint that records none.

    @property
    def location(self) -> str:
        return self.source if "/" in self.source else str(shipped("model_zoo") / self.source)


def read_zoo() -> dict[str, ZooEntry]:
    entries = json.loads((shipped("model_zoo") / "index.json").read_text(encoding="utf-8"))
    return {entry["name"]: ZooEntry(**entry) for entry in entries}


def zoo() -> list[ZooEntry]:
    """The known checkpoints. Each has a `name` for `load`, its `base`, its `modalities` and its measured `score`.

    Example:
        [entry.name for entry in multi_token.zoo()]
    """
    return list(read_zoo().values())


def folder_beside(source: str, found: Path, names: list[str]) -> Path:
    """A local folder with those files of the checkpoint, from the same commit as the file that was `found`."""
    if Path(source).is_dir():
        return Path(source)
    try:
        return Path(snapshot_download(source, revision=found.parent.name, allow_patterns=names))
    except Exception as error:
        raise MultiTokenError(f"{source} is not a folder, and the hub did not supply it: {summary(error)}") from error


def upload(folder: Path, repo: str, *, private: bool) -> list[str]:
    """Sends the manifest and exactly the files that it lists, in one commit."""
    folder = whole_folder(folder, MANIFEST)
    if not (folder / MANIFEST).is_file():
        raise MultiTokenError(
            f"{folder} has no {MANIFEST}. Give a finished run, or convert this with `multi-token export`."
        )
    manifest = read_manifest(folder / MANIFEST)
    verify_files(folder, manifest)
    names = [MANIFEST, *manifest.files]
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise MultiTokenError(f"{folder} lacks {missing[0]}, which {MANIFEST} lists. Nothing was uploaded.")
    for part in (manifest.base.name, *(spec.encoder for spec in manifest.modalities)):
        if part and Path(part).is_absolute():
            logger.warning("The checkpoint names the local folder %s. Others will have to give their own copy.", part)
    try:
        api = HfApi()
        repo = api.create_repo(repo, private=private, exist_ok=True).repo_id
        if private and not api.model_info(repo).private:  # Creating leaves an existing repository as it is.
            raise MultiTokenError(
                f"{repo} exists and is public. Nothing was uploaded. Make it private first, or give --public."
            )
        operations = [CommitOperationAdd(name, folder / name) for name in names]
        api.create_commit(repo, operations, commit_message="Upload a multi_token checkpoint")
    except MultiTokenError:
        raise
    except Exception as error:
        raise MultiTokenError(f"The upload to {repo} failed: {summary(error)} Is `hf auth login` done?") from error
    return names
