"""Imports the checkpoints of sshh12/multi_token, called "the original" here."""

import re
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from multi_token.errors import MultiTokenError, summary
from multi_token.inputs.original_template import CHAT_TEMPLATE
from multi_token.loading.description import Adapter, Base, ModelDescription
from multi_token.settings.modalities import ModalitySpec
from multi_token.settings.text import read_json_object

PROJECTOR_FILE = "non_lora_trainables.bin"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
FILES = ["config.json", "adapter_config.json", PROJECTOR_FILE, *ADAPTER_FILES]
_CLIP = {"builder": "original:clip", "encoder": "openai/clip-vit-large-patch14-336"}
_GTE: dict[str, object] = {"builder": "original:gte", "encoder": "thenlper/gte-large"}
_BUILDERS: dict[str, dict[str, object]] = {
    "vision_clip": {**_CLIP, "layer": -2, "pooling": "none"},
    "vision_clip_pool": {**_CLIP, "pooling": "cls"},
    "audio_whisper": {"builder": "original:whisper", "encoder": "openai/whisper-small"},
    "audio_clap": {
        "builder": "original:clap",
        "encoder": "laion/clap-htsat-fused",
        "placeholder": "<sound>",
        "data_key": "sounds",
    },
    "video_xclip": {"builder": "original:xclip", "encoder": "microsoft/xclip-base-patch32"},
    "imagebind": {"builder": "original:imagebind", "placeholder": "<imagebind>", "data_key": "imagebinds"},
    "document_gte": _GTE,
}
_KEY = re.compile(r"(?:base_model\.model\.)?(?:model\.)?(\w+)_lmm_projector\.(?:mlps\.(\d+)\.)?([02]\.(?:weight|bias))")
_NOT_CONFIGURATION = {"model_cls", "modality_builder", "modalities", "_name_or_path", "use_cache", "torch_dtype"}


def wrote(config_file: Path) -> bool:
    return read_json_object(config_file).get("model_type") == "mistral-lmm"


def import_original(folder: Path, name: str) -> ModelDescription:
    description = import_projector(folder / PROJECTOR_FILE)
    missing = [] if (folder / "adapter_config.json").is_file() else ["adapter_config.json"]
    missing += [] if any((folder / file).is_file() for file in ADAPTER_FILES) else [" or ".join(ADAPTER_FILES)]
    if missing:
        raise MultiTokenError(
            f"{name} lacks its LoRA adapter ({', '.join(missing)}), so it cannot answer as it was trained to. "
            f"Its projector is whole: train on from it with `multi-token train --pretrained_projectors_path {name} "
            "--dataset_path DATA --output_dir OUT`."
        )
    return replace(description, adapter=Adapter.read(folder))


def import_projector(file: Path, builder: str | None = None) -> ModelDescription:
    """The projector alone. Without a config.json beside the file, `builder` says what it is for."""
    if not file.is_file():
        raise MultiTokenError(f"The checkpoint {file.parent} lacks {file.name}, its projector.")
    config = read_json_object(file.parent / "config.json") if (file.parent / "config.json").is_file() else {}
    builder = str(config.get("modality_builder", builder))
    # Some revisions had document_gte_x4 and _x8, which differ only in the width that the weights give anyway.
    preset = _BUILDERS.get(re.sub(r"^(document_gte)_x\d+$", r"\1", builder))
    if preset is None:
        raise MultiTokenError(f"{file} is for the builder {builder}. Those known are: {', '.join(_BUILDERS)}.")
    weights = _read_weights(file, builder)
    spec = {**preset, "name": builder, "normalize_features": False, "scale_tokens": False, "projector": "mlp"}
    if builder != "vision_clip":
        spec.update(projector="expand", tokens=1 + max(int(key.split(".")[2]) for key in weights))
    pinned = {key: value for key, value in config.items() if key not in _NOT_CONFIGURATION} | {"model_type": "mistral"}
    base_name = str(config.get("_name_or_path") or "mistralai/Mistral-7B-Instruct-v0.1")
    base = Base(name=base_name, config=pinned if config else None)
    return ModelDescription(
        base, (ModalitySpec.parse(spec),), weights, prompt_style="original", chat_template=CHAT_TEMPLATE
    )


def _read_weights(file: Path, name: str) -> dict[str, Tensor]:
    try:
        stored = dict(torch.load(file, map_location="cpu", weights_only=True))
    except Exception as error:
        raise MultiTokenError(f"{file} is not a plain file of tensors: {summary(error)}") from error
    weights = {}
    for key, tensor in stored.items():
        if not (match := _KEY.fullmatch(key)):
            raise MultiTokenError(f"{file} holds {key}, which is not part of a projector.")
        weights[f"{name}.mlps.{match[2] or 0}.{match[3]}"] = tensor
    if not weights:
        raise MultiTokenError(f"{file} holds no weights.")
    return weights
