"""Which files belong to a checkpoint, and so may be replaced, and which files a model is read from."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

from multi_token.checkpoints import manifest
from multi_token.checkpoints.manifest import CARD, MANIFEST, read_manifest
from multi_token.loading.description import ModelDescription
from multi_token.media.digests import file_hash
from multi_token.outputs import Inputs

LOSS_PLOT = "loss.png"
TRAINER_STATE = "trainer_state.json"
# Marks of a run that has saved and has not finished: in a folder with no model, and in one whose model it replaces.
UNFINISHED, UNFINISHED_OVERWRITE = ".unfinished", ".unfinished-overwrite"
CHECKPOINT_NAMES = (
    *(MANIFEST, CARD, manifest.PROJECTORS, manifest.TUNED_ENCODERS, manifest.ENCODERS, manifest.QUESTIONS),
    *(manifest.ADAPTER, manifest.ADAPTER_CONFIG, manifest.WEIGHTS_FOLDER, "config.json"),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "additional_chat_templates"),
)


def own_files(folder: Path) -> list[str]:
    """The files of the checkpoint in a folder, if there is one. A card that has been edited is its editor's."""
    if not (folder / MANIFEST).is_file():
        return []
    listed = dict(read_manifest(folder / MANIFEST).files)
    if (folder / CARD).is_file() and file_hash(folder / CARD) != listed.get(CARD):
        listed.pop(CARD, None)
    return [MANIFEST, *listed, *([TRAINER_STATE] if LOSS_PLOT in listed else [])]


def model_inputs(description: ModelDescription, *settings: Mapping[str, object]) -> Inputs:
    """The local files behind a model, and any other that the settings name, such as a plugin or a recipe."""
    parts = [description.tokenizer_folder, description.base.name, description.weights_folder]
    parts += [description.adapter.source] if description.adapter else []
    named = list(_named_paths([*parts, *(spec.given() for spec in description.modalities), *settings]))
    folders = [path for path in named if path.is_dir() and _holds_a_model(path)]
    files = [path for path in named if path.is_file()]
    files += [folder / name for folder in folders for name in own_files(folder)]
    return Inputs(files, [*folders, Path(HF_HUB_CACHE)])


def _holds_a_model(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() or (folder / "config.json").is_file()


def _named_paths(value: object) -> Iterator[Path]:
    """Goes through every value, so that a new setting that names a file is covered as soon as it exists."""
    if isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _named_paths(part)
    elif isinstance(value, str | Path) and os.path.exists(os.path.expanduser(value)):
        yield Path(value).expanduser()
