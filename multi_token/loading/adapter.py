"""A LoRA adapter as plain data, on its way between a folder and a language model."""

import copy
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from peft import (
    LoraConfig,
    PeftModel,
    get_peft_model,
    get_peft_model_state_dict,
    load_peft_weights,
    set_peft_model_state_dict,
)
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor
from transformers import PreTrainedModel

from multi_token.errors import MultiTokenError, summary
from multi_token.loading.checksums import checksum
from multi_token.modalities.fingerprint import digest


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
