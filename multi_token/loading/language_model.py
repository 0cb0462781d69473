"""Loads the base language model, at the precision asked for."""

import functools
import logging
import os

import torch
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_outputs import BaseModelOutput

from multi_token import compat
from multi_token.errors import MultiTokenError, require_package, summary
from multi_token.loading import hardware, kernels, native
from multi_token.loading.description import Base, ModelDescription
from multi_token.loading.hardware import Precision
from multi_token.modalities import pretrained
from multi_token.modalities.native import answering_part

logger = logging.getLogger(__name__)


class KernelError(MultiTokenError):
    """The model cannot run on our kernels."""


def read_config(description: ModelDescription) -> PreTrainedConfig:
    name, revision = description.weights_source
    config = pretrained.load_part(AutoConfig, name, revision, what="a model configuration")
    if pinned := description.base.config:
        fields = ("model_type", "hidden_size", "num_hidden_layers", "vocab_size")
        if wrong := [field for field in fields if pinned.get(field) != getattr(config, field, None)]:
            raise MultiTokenError(
                f"The checkpoint needs a base whose {wrong[0]} is {pinned.get(wrong[0])}, and {name} is not one."
            )
        config = AutoConfig.for_model(**pinned)
    if description.base.native:
        return answering_part(config)
    if not native.is_causal(config) and not _is_split(description, config):
        raise MultiTokenError(f"{name} is a {config.model_type} model, not a causal language model such as Llama.")
    return config


def load_base(
    description: ModelDescription, config: PreTrainedConfig, precision: Precision, device: torch.device
) -> PreTrainedModel:
    """The frozen base as it was published: a language model, or a native model that holds one."""
    compat.import_bitsandbytes_offline()
    is_multimodal = description.base.native or _is_split(description, config)
    loader = AutoModelForMultimodalLM if is_multimodal else AutoModelForCausalLM
    empty = _empty(loader, config)
    beside = native.parts_beside_lm(empty) if is_multimodal else {}
    # Read as they were published, weights are only mapped from their files, until each is quantized or sharded.
    is_quantized_later = precision.storage == "gguf" or (precision.storage == "kernels" and precision.bits < 32)
    is_converted_later = is_quantized_later or precision.shards > 1
    dtype = "auto" if is_converted_later else precision.dtype
    options = {"config": config, "dtype": dtype, **hardware.place_model(empty, precision, device)}
    if device.type == "cpu" or "USE_HUB_KERNELS" not in os.environ:  # They need a network, and are others' code.
        options["use_kernels"] = False
    if precision.storage == "bitsandbytes" and not hardware.is_published_quantized(config):
        require_package("bitsandbytes", needed_for=f"Loading in {precision.bits} bits", install="bitsandbytes")
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=precision.bits == 4,
            load_in_8bit=precision.bits == 8,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=precision.dtype,
            llm_int8_skip_modules=["lm_head", *beside],
        )
    (name, revision), what = description.weights_source, "a language model"
    model, report = pretrained.load_part(loader, name, revision, what=what, output_loading_info=True, **options)
    unsaved = tuple(beside) if description.weights_folder else ()  # Only its language model was trained.
    pretrained.refuse_missing([key for key in report["missing_keys"] if not key.startswith(unsaved)], name, what)
    compat.limit_repacking(model, training=precision.trainable)
    if len({weight.device for weight in model.parameters()}) > 1:
        model.base_model.register_forward_hook(functools.partial(_back_to, model.device))
    return model.requires_grad_(False)


def _empty(loader: type, config: PreTrainedConfig) -> PreTrainedModel:
    with torch.device("meta"):
        return loader.from_config(config.__class__.from_dict(config.to_dict()))  # type: ignore[attr-defined]


def check_room(
    description: ModelDescription, config: PreTrainedConfig, precision: Precision, device: torch.device
) -> None:
    """Opening a native model's tower fetches the whole model, so one that cannot fit is refused before that."""
    if native.is_native_model(config) and any(spec.encoder == description.base.name for spec in description.modalities):
        hardware.place_model(_empty(AutoModelForMultimodalLM, config), precision, device)


def _back_to(first_card: torch.device, _: nn.Module, __: object, output: BaseModelOutput) -> None:
    """The indices of the logits that are wanted lie there."""
    output.last_hidden_state = output.last_hidden_state.to(first_card)


def take_lm(base: PreTrainedModel, description: ModelDescription) -> tuple[PreTrainedModel, dict[str, Tensor]]:
    """The LM without its adapter, and the base's own projector if it has one."""
    if description.base.native:
        return native.without_towers(base), {}
    if not _is_split(description, base.config):
        return base, {}
    return native.causal_lm_of(base), native.split_projector(base, min(description.base_projectors, default="image"))


def finish_lm(lm: PreTrainedModel, description: ModelDescription, precision: Precision) -> PreTrainedModel:
    """Puts the adapter on, merges it, and quantizes the weights, as far as each is asked for."""
    lm = description.adapter.attach_to(lm) if description.adapter else lm
    if precision.convert:
        return precision.convert(native.as_plain_lm(lm), description)
    if precision.storage != "kernels":
        return lm.merge_and_unload() if description.adapter and precision.merge_adapter else lm
    try:
        lm = kernels.compact(lm, precision.bits)
        lm(torch.zeros(1, 2, dtype=torch.long))
    except (AttributeError, TypeError, RuntimeError, ArithmeticError) as error:  # Some families reach into layers.
        raise KernelError(
            f"This model cannot run in {precision.bits} bits on a CPU ({summary(error)}). Use 32."
        ) from error
    return lm


def checked_base(lm: PreTrainedModel, description: ModelDescription) -> Base:
    """The base as it was found. One that was not trained on is refused, unless the user has named it."""
    table, recorded = lm.get_input_embeddings().weight, description.base
    signature = table[len(table) // 2, :16].detach().float().cpu()
    checksum = pretrained.weights_checksum(recorded.name, recorded.revision)
    differs = bool(recorded.checksum and checksum) and checksum != recorded.checksum
    if recorded.signature:
        expected = torch.tensor(recorded.signature)
        differs |= signature.shape != expected.shape or not torch.allclose(signature, expected, rtol=0.01, atol=1e-6)
    if differs and not description.replaced_base:
        raise MultiTokenError(
            f"The weights of {recorded.name} are not those of the base that was trained on. "
            "Name a true copy with --model_name_or_path, or name this one there to use it anyway."
        )
    if differs:
        logger.warning("The weights of %s are not those of the base that was trained on.", recorded.name)
    elif not recorded.signature and description.replaced_base not in (None, recorded.name):
        logger.warning(
            "This checkpoint's answers hold only if %s is a copy of %s.", recorded.name, description.replaced_base
        )
    return recorded.model_copy(update={"signature": signature.tolist(), "checksum": checksum})


def _is_split(description: ModelDescription, config: PreTrainedConfig) -> bool:
    """Whether only a native model's language model is run, as in every checkpoint of release 0.2."""
    wants_its_modality = any(spec.builder.startswith("spliced:") for spec in description.modalities)
    return native.is_native_model(config) and (wants_its_modality or not native.is_causal(config))
