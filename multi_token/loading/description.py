"""All that is needed to build a model, whichever format it came from."""

import copy
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

from peft import (
    LoraConfig,
    PeftModel,
    get_peft_model,
    get_peft_model_state_dict,
    load_peft_weights,
    set_peft_model_state_dict,
)
from peft.tuners.tuners_utils import BaseTunerLayer
from pydantic import JsonValue
from torch import Tensor
from transformers import PreTrainedModel

from multi_token.digests import checksum, digest
from multi_token.errors import MultiTokenError, summary
from multi_token.inputs.prompt import AnswerForm
from multi_token.modalities.encoder import TunedWeights
from multi_token.settings.base import Settings
from multi_token.settings.modalities import ModalitySpec

# "unclosed" is the template as release 0.2 used it: where the prompt opens reasoning, a plain answer follows at once.
PromptStyle = Literal["template", "unclosed", "original"]
NATIVE_OPTIONS = ("processor_options", "frames", "fps")  # They change no weight's shape.


def is_adapter_weight(name: str) -> bool:
    return any(part in name for part in (".lora_", ".modules_to_save.", ".trainable_tokens_"))


def is_token_row(name: str) -> bool:
    return ".trainable_tokens_" in name


def name_without_adapter(name: str) -> str:
    """What a weight of the LM was called before peft wrapped its layer."""
    return name.removeprefix("base_model.model.").replace(".base_layer.", ".").replace(".original_module.", ".")


@dataclass(frozen=True)
class Adapter:
    config: LoraConfig
    weights: Mapping[str, Tensor]  # By the names in peft's files.
    source: str = "memory"

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            with warnings.catch_warnings(action="ignore"):
                config = LoraConfig.from_pretrained(str(folder))
            # With a Megatron configuration, peft would import a module that the file names.
            if not isinstance(config, LoraConfig) or config.megatron_config:
                raise ValueError("it is not a plain LoRA adapter")
            return cls(config, load_peft_weights(str(folder), device="cpu"), str(folder))
        except Exception as error:
            raise MultiTokenError(f"The adapter in {folder} cannot be read: {summary(error)}") from error

    @classmethod
    def on(cls, lm: PreTrainedModel, weights: Mapping[str, Tensor] | None = None) -> Self | None:
        """The adapter that `lm` carries. `weights` stand in for its parameters where those are sharded."""
        layers = [module for module in lm.modules() if isinstance(module, BaseTunerLayer)]
        if not layers and not isinstance(lm, PeftModel):
            return None
        configs = lm.peft_config if isinstance(lm, PeftModel) else {}
        if len(configs) != 1 or not isinstance(configs[lm.active_adapter], LoraConfig):
            raise MultiTokenError("A checkpoint holds one LoRA adapter, put on model.lm with peft's get_peft_model.")
        if any(layer.merged for layer in layers):
            raise MultiTokenError("The adapter is merged and still attached. Call model.lm.unmerge_adapter() first.")
        state = dict(lm.named_parameters() if weights is None else weights)
        name = lm.active_adapter
        return cls(configs[name], get_peft_model_state_dict(lm, state, name, save_embedding_layers=False))

    @property
    def holds_only_token_rows(self) -> bool:
        """As after a run with a frozen LM in which the end of turn had to learn."""
        ups = (weight for name, weight in self.weights.items() if ".lora_B." in name)
        return bool(self.config.trainable_token_indices) and not any(weight.any() for weight in ups)

    def digest(self) -> str:
        """Of all that decides what it computes."""
        scaling = self.config.lora_alpha, self.config.use_rslora, self.config.alpha_pattern
        return digest((scaling, sorted((key, checksum([weight])) for key, weight in self.weights.items())))

    def attach_to(self, lm: PreTrainedModel) -> PeftModel:
        """Frozen, and strictly: peft itself only warns about weights that it leaves random."""
        config = copy.deepcopy(self.config)
        config.inference_mode, config.base_model_name_or_path = True, None
        config.init_lora_weights = True  # Some other ways to start an adapter also change the base.
        try:
            lm = get_peft_model(lm, config)
            expected = get_peft_model_state_dict(lm, save_embedding_layers=False)
            if differing := sorted(expected.keys() ^ self.weights.keys()):
                fault = "missing" if differing[0] in expected else "not part of this model"
                raise ValueError(f"{differing[0]} is {fault}")
            set_peft_model_state_dict(lm, dict(self.weights))
        except Exception as error:
            raise MultiTokenError(
                f"The adapter in {self.source} does not fit the base model: {summary(error)}"
            ) from error
        return lm


class Base(Settings):
    name: str  # A hub id or a folder. "." is the checkpoint's own folder, as after an export.
    revision: str | None = None
    signature: list[float] | None = None  # A few of its weights, to tell it from another model of the same shape.
    checksum: str | None = None  # Of a part of every tensor, which also tells it from a model tuned from it.
    native: bool = False  # It runs whole, as its own multimodal class.
    config: dict[str, JsonValue] | None = None  # Takes the place of its own configuration.


@dataclass(frozen=True)
class ModelDescription:
    base: Base
    modalities: tuple[ModalitySpec, ...] = ()
    projectors: Mapping[str, Tensor] = field(default_factory=dict)  # "modality.parameter" -> weights
    base_projectors: frozenset[str] = frozenset()  # Modalities whose projector is the base model's own.
    untrained: frozenset[str] = frozenset()  # Modalities whose projector starts at random.
    tuned_encoders: Mapping[str, TunedWeights] = field(default_factory=dict)
    encoder_checksums: Mapping[str, JsonValue] = field(default_factory=dict)  # Of the encoders that were trained with.
    questions: Mapping[str, str] = field(default_factory=dict)  # For a modality, what it was trained to answer.
    answer_form: AnswerForm | None = None
    max_tiles: int | None = None  # Asked for now, for every modality that can cut pictures.
    prompt_style: PromptStyle = "template"
    chat_template: str | None = None
    enable_thinking: bool = False  # Asked for now. A checkpoint holds it in its template.
    tokenizer_folder: Path | None = None
    adapter: Adapter | None = None
    weights_folder: Path | None = None  # Holds the LM in place of the base, after full fine-tuning.
    is_import: bool = False  # Of a native model, which is compared with the stock one when it is built.
    lm_changed: bool = False  # The LM's weights have changed in memory, and are in no file.
    replaced_base: str | None = None  # The base that was trained on, where the user has named the one to use.
    named_encoders: frozenset[str] = frozenset()  # Modalities whose encoder the user has named.

    @property
    def weights_source(self) -> tuple[str, str | None]:
        """The folder or hub id that holds the LM's weights, and its revision."""
        return (str(self.weights_folder), None) if self.weights_folder else (self.base.name, self.base.revision)

    @property
    def modality_names(self) -> frozenset[str]:
        return frozenset(spec.name for spec in self.modalities)

    @property
    def native(self) -> frozenset[str]:
        """The modalities that the base came with. They have no projector of ours to train."""
        return frozenset(spec.name for spec in self.modalities if spec.builder.startswith("native:"))

    @property
    def described(self) -> frozenset[str]:
        """The modalities that were aligned."""
        return frozenset(spec.name for spec in self.modalities if spec.given().get("projector") == "description")

    def with_new_modality(self, spec: ModalitySpec) -> Self:
        return replace(self, modalities=(*self.modalities, spec), untrained=self.untrained | {spec.name})

    def with_requests_of(self, asked: ModalitySpec) -> Self:
        """What a recipe may ask anew of a modality that the model already has."""
        requests = {"train_encoder", "augment", "max_tiles", *(NATIVE_OPTIONS if asked.name in self.native else ())}
        update = {name: getattr(asked, name) for name in asked.model_fields_set & requests}
        specs = (spec.model_copy(update=update) if spec.name == asked.name else spec for spec in self.modalities)
        return replace(self, modalities=tuple(specs))

    def with_base(self, name: str) -> Self:
        old = self.base.name
        # A vision model holds its own encoder.
        named = self.named_encoders | {spec.name for spec in self.modalities if spec.encoder == old}
        modalities = tuple(spec.with_encoder(name) if spec.encoder == old else spec for spec in self.modalities)
        base = self.base.model_copy(update={"name": name, "revision": self.base.revision if name == old else None})
        return replace(self, base=base, modalities=modalities, replaced_base=old, named_encoders=named)

    def with_encoders(self, encoders: str, among: Collection[str] = ()) -> Self:
        """`encoders` is MODALITY=ENCODER pairs, or an encoder for each modality (of those `among`), with commas."""
        names = [spec.name for spec in self.modalities]
        entries = [encoders] if Path(encoders).is_dir() else [entry.strip() for entry in encoders.split(",")]
        pairs = [entry.partition("=") for entry in entries]
        in_order = [name for name in names if name in among] or names
        if all(name in names and equals for name, equals, _ in pairs):
            chosen = {name: encoder for name, _, encoder in pairs}
        elif len(entries) == len(in_order):
            chosen = dict(zip(in_order, entries, strict=True))
        else:
            raise MultiTokenError(
                f"--encoder_name_or_path must say which modality each encoder is for, as MODALITY=ENCODER. "
                f"The modalities are: {', '.join(names)}."
            )
        modalities = (spec.with_encoder(chosen[spec.name]) if spec.name in chosen else spec for spec in self.modalities)
        return replace(self, modalities=tuple(modalities), named_encoders=self.named_encoders | chosen.keys())

    def after_changing(self, *, lm: bool, projectors: Collection[str]) -> Self:
        """The description once these parts have other weights, which a checkpoint must then hold."""
        if lm:  # Any adapter has been merged, and the base will no longer be loaded.
            return replace(self, lm_changed=True, adapter=None, base_projectors=frozenset())
        return replace(self, base_projectors=self.base_projectors.difference(projectors))
