"""multi_token.json, by which a checkpoint describes itself."""

from pathlib import Path, PurePosixPath

from pydantic import field_validator

from multi_token.errors import MultiTokenError
from multi_token.loading.description import Base, PromptStyle
from multi_token.media.digests import file_hash
from multi_token.modalities.encoder import Tuning
from multi_token.settings.base import Settings, added_field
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


class Manifest(Settings):
    format_version: int = FORMAT_VERSION
    base: Base
    modalities: list[ModalitySpec]
    prompt_style: PromptStyle = "template"
    base_projectors: list[str] = []  # Modalities whose projector is the base model's own, and so is not stored.
    tuned_encoders: dict[str, Tuning] = added_field({})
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
