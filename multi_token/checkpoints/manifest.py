"""multi_token.json, and the files that make up a checkpoint."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

from huggingface_hub.constants import HF_HUB_CACHE
from pydantic import field_validator

from multi_token.digests import file_hash
from multi_token.errors import MultiTokenError
from multi_token.inputs.prompt import AnswerForm
from multi_token.loading.description import Base, ModelDescription, PromptStyle
from multi_token.modalities.encoder import Tuning
from multi_token.outputs import Inputs
from multi_token.settings.base import Settings
from multi_token.settings.modalities import ModalitySpec
from multi_token.settings.text import read_json_object

FORMAT_VERSION = 3
MANIFEST = "multi_token.json"
PROJECTORS = "projectors.safetensors"
TUNED_ENCODERS = "encoders.safetensors"
ADAPTER = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
ENCODERS = "encoders.json"  # A checksum of each encoder's weights.
QUESTIONS = "questions.json"  # For each modality, what training asked about most of its items.
CARD = "README.md"
WEIGHTS_FOLDER = "lm"  # After full fine-tuning.
LOSS_PLOT = "loss.png"
TRAINER_STATE = "trainer_state.json"
# Marks of a run that has saved and has not finished: in a folder with no model, and in one whose model it replaces.
UNFINISHED, UNFINISHED_OVERWRITE = ".unfinished", ".unfinished-overwrite"
CHECKPOINT_NAMES = (
    *(MANIFEST, CARD, PROJECTORS, TUNED_ENCODERS, ENCODERS, QUESTIONS),
    *(ADAPTER, ADAPTER_CONFIG, WEIGHTS_FOLDER, "config.json"),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "additional_chat_templates"),
)


class Manifest(Settings):
    format_version: int = FORMAT_VERSION
    base: Base
    modalities: list[ModalitySpec]
    prompt_style: PromptStyle = "template"
    base_projectors: list[str] = []  # Modalities whose projector is the base model's own, and so is not stored.
    tuned_encoders: dict[str, Tuning] = {}
    answer_form: AnswerForm | None = None
    files: dict[str, str] = {}  # Path -> SHA-256.

    @field_validator("files")
    @classmethod
    def _inside_the_folder(cls, files: dict[str, str]) -> dict[str, str]:
        if any(PurePosixPath(name).is_absolute() or ".." in name or "\\" in name or ":" in name for name in files):
            raise ValueError("every file must lie inside the checkpoint's folder")
        return files


def read_manifest(path: Path) -> Manifest:
    values = read_json_object(path)
    if values.get("format_version") not in range(1, FORMAT_VERSION + 1):
        raise MultiTokenError(
            f"{path} is in format {values.get('format_version')}, and this version reads up to format "
            f"{FORMAT_VERSION}. Upgrade multi_token."
        )
    return Manifest.parse(values, where=str(path))


def verify_files(folder: Path, manifest: Manifest) -> None:
    for name, expected in manifest.files.items():
        if name == CARD:  # The card is the user's to edit.
            continue
        if not (folder / name).is_file():
            raise MultiTokenError(
                f"The checkpoint {folder} lacks {name}, which {MANIFEST} lists. Copy it again, whole."
            )
        if file_hash(folder / name) != expected:
            raise MultiTokenError(f"{folder / name} does not match its hash in {MANIFEST}. Copy the checkpoint again.")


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
