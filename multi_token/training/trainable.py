"""Which parts of a model learn, and at what rates."""

import copy
import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from torch import nn
from transformers import Conv1D, PreTrainedConfig, PreTrainedModel, TrainingArguments

from multi_token.backbone import text_model_of
from multi_token.errors import MultiTokenError
from multi_token.loading.builder import ResolvedModel
from multi_token.loading.description import Adapter, ModelDescription, is_adapter_weight, is_token_row
from multi_token.loading.native import parts_beside_lm
from multi_token.modalities.encoder import Encoder, Tuning
from multi_token.modalities.native import Native, language_model_path
from multi_token.model import MultimodalLM
from multi_token.settings.training import TrainSettings
from multi_token.training.config import TrainConfig
from multi_token.training.objectives.base import NEW_PROJECTOR_RATE

logger = logging.getLogger(__name__)
LORA_SETTINGS = {  # Ours -> peft's
    "lora_r": "r",
    "lora_target_modules": "target_modules",
    **{name: name for name in ("lora_alpha", "lora_dropout", "use_dora", "use_rslora")},
}
_ENCODER_RATES = {"lora": 3e-4, "full": 2e-5}


@dataclass(frozen=True)
class TrainableParts:
    lm: Literal["frozen", "lora", "full"]
    projectors: frozenset[str]  # The modalities whose projector learns.
    new_projectors: frozenset[str]  # Those of them that start at random.
    encoders: Mapping[str, Tuning] = field(default_factory=dict)  # Those that learn.
    end_token: bool = False  # Its rows in the embeddings and the output layer learn.

    def summary(self) -> list[str]:
        projectors = [f"{name} projector" for name in sorted(self.projectors)]
        projectors += [f"{name} encoder ({tuning})" for name, tuning in sorted(self.encoders.items())]
        return projectors if self.lm == "frozen" else [*projectors, f"LM ({self.lm})"]


def choose_trainable_parts(description: ModelDescription, settings: TrainSettings, *, runs_lm: bool) -> TrainableParts:
    new, everything = description.untrained, description.modality_names
    if not runs_lm:
        return TrainableParts("frozen", new or description.described, new)
    adds_a_modality = bool(new) and new != everything and not settings.pretrained_projectors_path
    if settings.pretrain_projectors or (adds_a_modality and not settings.lora_enable):
        parts = TrainableParts("frozen", new if adds_a_modality else everything, new)
    else:
        parts = TrainableParts("full" if settings.lora_enable is False else "lora", everything, new)
    if parts.lm == "full" and (settings.bits or 32) < 16:
        raise MultiTokenError("--bits 8 and 4 need the base model frozen. Remove --lora_enable False.")
    _warn_of_unused_settings(parts, description, settings)
    return replace(parts, projectors=parts.projectors - description.described)  # No gradient reaches those.


def with_encoders(
    parts: TrainableParts, description: ModelDescription, encoders: Mapping[str, Encoder], asked: str | None
) -> TrainableParts:
    """An encoder learns as its own setting says, or else the flag, or else as it has before. Its projector must too."""
    learning: dict[str, Tuning] = {}
    for spec in description.modalities:
        encoder = encoders[spec.name]
        by_flag = asked if encoder.modality.networks() else None
        tuning = spec.train_encoder or (by_flag or encoder.tuning if spec.name in parts.projectors else None)
        if encoder.modality.learns_from_scratch and spec.name in parts.projectors:
            tuning = None if tuning == "none" and spec.name not in parts.new_projectors else "full"
        if tuning in ("lora", "full"):
            encoder.check_can_learn()
            learning[spec.name] = "lora" if tuning == "lora" else "full"
    if asked in ("lora", "full") and not learning:
        raise MultiTokenError(
            "No modality that learns in this run has an encoder with weights. Remove --train_encoder."
        )
    if parts.lm == "frozen" and parts.projectors and parts.projectors <= description.native and not learning:
        raise MultiTokenError(
            "Nothing would learn: a native model's connector learns with its tower. Add --train_encoder lora."
        )
    return replace(parts, encoders=learning, projectors=parts.projectors | learning.keys())


def _warn_of_unused_settings(parts: TrainableParts, description: ModelDescription, settings: TrainSettings) -> None:
    unused = sorted(LORA_SETTINGS.keys() & settings.model_fields_set)
    if parts.lm == "lora" and description.adapter:
        if description.adapter.holds_only_token_rows:
            return
        present = description.adapter.config
        unused = [name for name in unused if getattr(settings, name) != getattr(present, LORA_SETTINGS[name])]
    if settings.pretrain_projectors and settings.lora_enable:
        logger.warning("--pretrain_projectors leaves LoRA untrained, so no adapter is made. Remove it to train both.")
    elif unused and (parts.lm != "lora" or description.adapter):
        logger.warning("No new adapter is made in this run, so these have no effect: %s.", ", ".join(unused))


def check_model_class(settings: TrainSettings, config: PreTrainedConfig) -> None:
    if settings.model_cls not in (None, "MistralLMMForCausalLM"):
        raise MultiTokenError(
            f"--model_cls {settings.model_cls} is unknown. Remove it: the base model decides the class."
        )
    if settings.model_cls and config.model_type != "mistral":
        logger.warning("The base is a %s model, so it is loaded as one, whatever --model_cls says.", config.model_type)


@torch.no_grad()
def with_end_token(parts: TrainableParts, model: MultimodalLM) -> TrainableParts:
    """A base model may never have learned its end of turn, which then has the same output row as its spare tokens.

    Nothing below that row could make the model stop, so the row must learn.
    """
    prompt_builder = model.processor.prompt_builder
    head = model.stock_lm.get_output_embeddings()
    if parts.lm == "full" or not isinstance(head, nn.Linear) or not head.weight.is_floating_point():
        return parts
    tokenizer, rows = prompt_builder.tokenizer, head.weight
    spare = {*tokenizer.added_tokens_decoder, *range(len(tokenizer), len(rows))} - prompt_builder.stop_ids
    others = rows[[token for token in spare if token < len(rows)]].float()
    end = rows[prompt_builder.end_of_turn_id].float()
    if not ((others - end).norm(dim=1) <= 0.05 * end.norm()).any():
        return parts
    logger.info(
        "The base has not learned %s, which ends an answer, so its rows learn too.", prompt_builder.renderer.end_of_turn
    )
    return replace(parts, end_token=True)


def make_trainable(model: MultimodalLM, parts: TrainableParts, settings: TrainSettings, resume: Path | None) -> None:
    """Adds or merges the adapter, and leaves exactly these parts requiring gradients."""
    present = Adapter.on(model.lm)
    if parts.lm == "full" and model.has_adapter:
        model.lm = model.lm.merge_and_unload()
    elif parts.lm == "lora" and (present is None or present.holds_only_token_rows):
        config = _lora_config(model, settings, resume)
        config.trainable_token_indices = present.config.trainable_token_indices if present else None
        _change_adapter(model, config, keep=lambda name: "lora_" not in name)
    if parts.end_token:
        # With the LM frozen, peft still needs a LoRA layer beside the rows. It stays at zero.
        idle = settings.model_copy(update={"lora_r": 1, "use_dora": False})
        config = copy.deepcopy(model.lm.active_peft_config) if model.has_adapter else _lora_config(model, idle, resume)
        config.trainable_token_indices = _end_token_rows(model)
        _change_adapter(model, config, keep=lambda _: True)
    set_learning(model, parts)


def _lora_config(model: MultimodalLM, settings: TrainSettings, resume: Path | None) -> LoraConfig:
    lm = model.stock_lm
    options = {theirs: getattr(settings, ours) for ours, theirs in LORA_SETTINGS.items()}
    options["target_modules"] = _lora_targets(lm, settings.lora_target_modules)
    config = LoraConfig(**options, task_type="CAUSAL_LM")
    if text_model_of(lm) is not lm:  # A run goes on with the layers that it began with.
        outside = rf"(?!{re.escape(language_model_path(lm))}\.).*"
        config.exclude_modules = Adapter.read(resume).config.exclude_modules if resume else outside
        if config.target_modules == "all-linear" and (experts := _expert_weights(lm)):
            if config.lora_dropout or config.use_dora:
                raise MultiTokenError(
                    "LoRA on a mixture's experts takes neither dropout nor DoRA. "
                    "Remove that flag, or name other layers with --lora_target_modules."
                )
            config.target_parameters = experts
    return config


def _expert_weights(lm: PreTrainedModel) -> list[str]:
    """A mixture holds each matrix of all its experts as one parameter, which is no linear layer."""
    names = (name.split(".")[-2:] for name, weight in lm.named_parameters() if weight.ndim == 3)
    return sorted({".".join(name) for name in names if name[0] == "experts"})


def _end_token_rows(model: MultimodalLM) -> dict[str, list[int]]:
    """By the name of each layer. peft follows a tie from the embeddings to the output by itself."""
    lm = model.stock_lm
    table, head = lm.get_input_embeddings(), lm.get_output_embeddings()
    layers = [table] if head.weight is table.weight else [table, head]
    return {
        name: [model.processor.prompt_builder.end_of_turn_id] for name, layer in lm.named_modules() if layer in layers
    }


def _change_adapter(model: MultimodalLM, config: LoraConfig, *, keep: Callable[[str], bool]) -> None:
    """Puts on an adapter of this configuration, which starts with those of the present one's weights that are kept."""
    present = Adapter.on(model.lm)
    lm = model.lm.unload() if present else model.lm
    model.lm = get_peft_model(lm, config)
    if present:
        weights = get_peft_model_state_dict(model.lm, save_embedding_layers=False)
        set_peft_model_state_dict(
            model.lm, weights | {name: weight for name, weight in present.weights.items() if keep(name)}
        )


def _lora_targets(lm: PreTrainedModel, asked: list[str]) -> list[str] | str:
    """peft passes over a name that fits nothing. The embeddings are left out, since they may be tied to the output."""
    targets = [name for given in asked for name in given.replace(",", " ").split()]
    if targets in ([], ["all"], ["all-linear"]):
        return "all-linear"
    layers = [
        name.removesuffix(".base_layer")
        for name, layer in lm.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and layer is not lm.get_output_embeddings()
    ]
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in layers}))
            raise MultiTokenError(
                f"--lora_target_modules: {target} is not a layer that takes LoRA. These are: {known}."
            )
    return targets


def set_learning(model: MultimodalLM, parts: TrainableParts) -> None:
    is_native = any(isinstance(modality, Native) for modality in model.processor.modalities.values())
    beside = parts_beside_lm(model.stock_lm).values() if is_native and model.backbone.takes_ids else ()
    for name, weight in model.lm.named_parameters():
        in_adapter = is_adapter_weight(name) if parts.lm == "lora" else parts.end_token and is_token_row(name)
        weight.requires_grad = parts.lm == "full" or in_adapter
    for part in beside:  # The modalities' copy is the one that counts.
        part.requires_grad_(False)
    for name, projector in model.named_projectors().items():
        projector.requires_grad_(name in parts.projectors)
    for name, encoder in model.processor.encoders.items():
        encoder.set_learning(parts.encoders.get(name))
    if model.has_adapter:  # peft goes by this when it switches an adapter back on.
        model.lm.active_peft_config.inference_mode = parts.lm != "lora"


def parts_to_go_on(description: ModelDescription) -> TrainableParts:
    """What a user's own loop would train: new projectors if there are any, or else what the checkpoint holds."""
    if new := description.untrained:
        return TrainableParts("frozen", new, new)
    stored = description.modality_names - description.base_projectors or description.modality_names
    stored -= description.described | (description.native - description.tuned_encoders.keys())
    if description.adapter:
        return TrainableParts("lora", stored, new)
    return TrainableParts("full" if description.weights_folder else "frozen", stored, new)


@dataclass(frozen=True)
class LearningRates:
    """Those that differ from the language model's."""

    projector: float
    encoders: Mapping[str, float]


def learning_rates(
    config: TrainConfig, parts: TrainableParts, resolved: ResolvedModel, arguments: TrainingArguments
) -> LearningRates:
    projector, encoders = _projector_rate(config, parts, arguments), {}
    for name, tuning in parts.encoders.items():
        usual = projector if resolved.processor.modalities[name].learns_from_scratch else _ENCODER_RATES[tuning]
        encoders[name] = config.settings.encoder_learning_rate or usual
    if config.settings.encoder_learning_rate and not encoders:
        logger.warning("No encoder learns in this run, so --encoder_learning_rate has no effect. See --train_encoder.")
    return LearningRates(projector, encoders)


def _projector_rate(config: TrainConfig, parts: TrainableParts, arguments: TrainingArguments) -> float:
    if config.settings.projector_learning_rate:
        return config.settings.projector_learning_rate
    if parts.new_projectors and "learning_rate" not in config.trainer_flags:
        return NEW_PROJECTOR_RATE
    return arguments.learning_rate
