"""Makes a model, or opens a checkpoint."""

import os
from collections.abc import Mapping, Sequence
from typing import Unpack

import torch

from multi_token.api.keywords import CreateKeywords, LoadKeywords, Name
from multi_token.api.model import Model
from multi_token.api.signatures import lists_keywords
from multi_token.checkpoints.describe import describe_checkpoint, describe_new_model
from multi_token.checkpoints.read import is_checkpoint
from multi_token.errors import MultiTokenError
from multi_token.exporting.targets import check_target, fit_to_target
from multi_token.llama_cpp.model import llama_cpp_precision
from multi_token.loading import hardware
from multi_token.loading.builder import ResolvedModel, resolve
from multi_token.plugins import load_plugins
from multi_token.settings.loading import LoadSettings
from multi_token.settings.training import CreateSettings
from multi_token.training.trainable import parts_to_go_on, set_learning, with_encoders


@lists_keywords
def create(
    base: Name, modalities: Sequence[str | Mapping[str, object]] = (), **options: Unpack[CreateKeywords]
) -> Model:
    """Gives a language model new senses. Their projectors start at random, and require gradients.

    Args:
        base: A language model's hub id or folder, or a checkpoint to add a sense to.
        modalities: For each, a builder's name, or a dictionary of its settings with a `builder`.
        **options: `target`, `chat_template`, `enable_thinking`, `device`, `load_bits`, `max_tiles` and `plugin`.

    Example:
        model = multi_token.create(
            "HuggingFaceTB/SmolLM2-135M-Instruct", modalities=[{"builder": "image", "encoder": "facebook/dinov2-small"}]
        )
    """
    start = "model_lora_path" if is_checkpoint(os.fspath(base)) else "model_name_or_path"
    settings = CreateSettings.parse({**options, start: base, "modalities": modalities})
    load_plugins(settings.plugin)
    device = hardware.choose_device(settings.device)
    resolved = resolve(
        fit_to_target(describe_new_model(settings), settings.target),
        device,
        hardware.for_encoders(settings.load_bits, device),
        hardware.for_own_loop(settings.load_bits, device, whole_lm=False),
    )
    check_target(resolved, settings.target)
    for name, modality in resolved.processor.modalities.items():
        if not modality.feature_size:
            raise MultiTokenError(
                f"Give {name} its size, since there are no rows yet: size for a vector, channels for a signal."
            )
    return _trainable(resolved, settings.load_bits, device)


@lists_keywords
def load(
    checkpoint: Name, *, merge_adapter: bool = True, trainable: bool = False, **options: Unpack[LoadKeywords]
) -> Model:
    """Loads a checkpoint: ours, one of sshh12/multi_token, or a vision model such as SmolVLM.

    Args:
        checkpoint: A folder, a hub id or a zoo name.
        merge_adapter: Merge LoRA into the base's weights, which is faster.
        trainable: Make what the checkpoint trained require gradients, for a loop of your own.
        **options: The loading flags, such as `device`, `load_bits` and `model_name_or_path`.

    Example:
        model = multi_token.load("smol-omni")
    """
    settings = LoadSettings.parse({**options, "model_lora_path": checkpoint})
    if settings.backend == "llama.cpp" and (trainable or not merge_adapter):
        raise MultiTokenError("llama.cpp runs only a merged model, which cannot learn. Remove the backend.")
    if trainable:
        return _trainable(resolve_checkpoint(settings), settings.load_bits, hardware.choose_device(settings.device))
    return build_for_inference(resolve_checkpoint(settings), settings, merge_adapter=merge_adapter)


def with_checkpoint(checkpoint: Name | None, flags: Mapping[str, object]) -> dict[str, object]:
    if checkpoint is None:
        return dict(flags)
    if not isinstance(checkpoint, str | os.PathLike):
        raise MultiTokenError(f"Give a model or a checkpoint first, not a {type(checkpoint).__name__}.")
    if "model_lora_path" in flags:
        raise MultiTokenError("Give a checkpoint or model_lora_path, not both.")
    return {**flags, "model_lora_path": checkpoint}


def resolve_checkpoint(settings: LoadSettings) -> ResolvedModel:
    device = hardware.choose_device(settings.device)
    half, planned = (
        hardware.for_encoders(settings.load_bits, device),
        hardware.for_inference(settings.load_bits, device),
    )
    return resolve(describe_checkpoint(settings), device, half, planned if settings.backend == "torch" else None)


def build_for_inference(
    resolved: ResolvedModel, settings: LoadSettings, *, merge_adapter: bool = True, packed: bool = False
) -> Model:
    device = hardware.choose_device(settings.device)
    if settings.backend == "llama.cpp":
        return Model.build(
            resolved, llama_cpp_precision(resolved.config, settings.load_bits, device), torch.device("cpu")
        )
    numbers = hardware.for_inference(settings.load_bits, device, merge_adapter=merge_adapter, packed=packed)
    return Model.build(resolved, numbers, device)


def _trainable(resolved: ResolvedModel, bits: int | None, device: torch.device) -> Model:
    parts = with_encoders(parts_to_go_on(resolved.description), resolved.description, resolved.processor.encoders, None)
    model = Model.build(resolved, hardware.for_own_loop(bits, device, whole_lm=parts.lm == "full"), device)
    set_learning(model, parts)
    return model
