"""Finds a checkpoint by folder, hub id or zoo name, and reads it. No base model is touched yet."""

from dataclasses import replace
from pathlib import Path

from safetensors.torch import load_file
from transformers import AutoConfig

from multi_token.checkpoints import hub, original
from multi_token.checkpoints.hub import read_zoo
from multi_token.checkpoints.manifest import (
    ADAPTER_CONFIG,
    ENCODERS,
    MANIFEST,
    PROJECTORS,
    QUESTIONS,
    TUNED_ENCODERS,
    WEIGHTS_FOLDER,
    Manifest,
    read_manifest,
    verify_files,
)
from multi_token.errors import MultiTokenError, suggestion
from multi_token.loading import native
from multi_token.loading.description import Adapter, ModelDescription
from multi_token.loading.native import is_native_model
from multi_token.modalities import pretrained
from multi_token.modalities.encoder import TunedWeights
from multi_token.outputs import whole_folder
from multi_token.settings.text import read_json_object


def read_checkpoint(name: str, *, projectors_only: bool = False) -> ModelDescription:
    source = _find(name)
    if manifest_file := pretrained.find_file(source, MANIFEST):
        folder = hub.folder_beside(source, manifest_file, [MANIFEST, *read_manifest(manifest_file).files])
        description = _read_ours(folder, projectors_only)
        listed = [entry.questions for entry in read_zoo().values() if entry.location == source]
        return replace(description, questions=listed[0]) if listed and not description.questions else description
    config_file = pretrained.find_file(source, "config.json")
    if config_file is None:
        raise MultiTokenError(f"{name} is not a checkpoint: it has no {MANIFEST}.{_hint(Path(source))}")
    if original.wrote(config_file):
        folder = hub.folder_beside(source, config_file, original.FILES)
        if projectors_only:
            return original.import_projector(folder / original.PROJECTOR_FILE)
        return original.import_original(folder, name)
    source, revision = pretrained.locate(source, None, role="checkpoint")
    config = pretrained.load_part(AutoConfig, source, revision, what="a configuration")
    if not is_native_model(config):
        raise MultiTokenError(
            f"{name} is a plain {config.model_type} model with no projector, so it cannot take media. Give it a sense "
            f"first, with multi_token.create or: multi-token train --model_name_or_path {name} --modality_builder ..."
        )
    return native.import_native_model(source, revision, config)


def is_checkpoint(name: str) -> bool:
    """Whether `name` is a checkpoint in our own format."""
    path = Path(name).expanduser()
    if path.exists() or name.count("/") != 1 or name.startswith((".", "/")):
        return (whole_folder(path, MANIFEST) / MANIFEST).is_file() or (name in read_zoo() and not path.exists())
    return pretrained.find_file(name, MANIFEST) is not None


def _find(name: str) -> str:
    """A folder or a hub id."""
    path, zoo = Path(name).expanduser(), read_zoo()
    if path.is_dir():
        return str(whole_folder(path, MANIFEST))
    if name in zoo and not path.exists():
        return zoo[name].location
    if name.count("/") != 1 or name.startswith((".", "/")) or path.exists():
        raise MultiTokenError(
            f"The checkpoint {name} is not a folder, a hub id or a name in `multi-token zoo`.{suggestion(name, zoo)}"
        )
    return name


def _hint(folder: Path) -> str:
    if not folder.is_dir():
        return ""
    saves = sorted(folder.glob("checkpoint-*"), key=lambda path: (len(path.name), path.name))
    return f" Its run has not finished, and the last save is {saves[-1]}." if saves else ""


def read_tuned_encoders(folder: Path, manifest: Manifest) -> dict[str, TunedWeights]:
    if manifest.tuned_encoders and TUNED_ENCODERS not in manifest.files:
        raise MultiTokenError(f"{folder / MANIFEST} does not list {TUNED_ENCODERS}.")
    weights = load_file(folder / TUNED_ENCODERS) if manifest.tuned_encoders else {}
    return {
        name: TunedWeights(
            tuning, {key.partition(".")[2]: value for key, value in weights.items() if key.startswith(f"{name}.")}
        )
        for name, tuning in manifest.tuned_encoders.items()
    }


def _read_ours(folder: Path, projectors_only: bool) -> ModelDescription:
    manifest = read_manifest(folder / MANIFEST)
    verify_files(folder, manifest)
    if PROJECTORS not in manifest.files:
        raise MultiTokenError(f"{folder / MANIFEST} does not list {PROJECTORS}.")
    has_adapter = ADAPTER_CONFIG in manifest.files and not projectors_only
    has_weights = any(name.startswith(f"{WEIGHTS_FOLDER}/") for name in manifest.files) and not projectors_only
    is_older_template = manifest.format_version < 3 and manifest.prompt_style == "template"
    questions = read_json_object(folder / QUESTIONS) if QUESTIONS in manifest.files else {}
    return ModelDescription(
        manifest.base.model_copy(update={"name": str(folder)}) if manifest.base.name == "." else manifest.base,
        tuple(manifest.modalities),
        load_file(folder / PROJECTORS),
        base_projectors=frozenset(manifest.base_projectors),
        prompt_style="unclosed" if is_older_template else manifest.prompt_style,
        tokenizer_folder=folder,
        answer_form=manifest.answer_form,
        tuned_encoders=read_tuned_encoders(folder, manifest),
        encoder_checksums=read_json_object(folder / ENCODERS) if ENCODERS in manifest.files else {},
        questions={name: str(question) for name, question in questions.items()},
        adapter=Adapter.read(folder) if has_adapter else None,
        weights_folder=folder.absolute() / WEIGHTS_FOLDER if has_weights else None,
    )
