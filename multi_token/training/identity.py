"""All that decides the weights that a run ends with. A run resumes only if none of it has changed.

Files count by their content, so they may be moved, renamed and touched.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from transformers import TrainingArguments

from multi_token.loading.checksums import checksum
from multi_token.loading.description import ModelDescription
from multi_token.loading.resolve import ResolvedModel
from multi_token.modalities.base import Modality
from multi_token.modalities.fingerprint import digest, path_digest
from multi_token.modalities.projectors import ProjectorSettings
from multi_token.settings.text import read_json_object
from multi_token.settings.training import TrainSettings
from multi_token.training import migrations
from multi_token.training.plan import LORA_SETTINGS, Plan
from multi_token.training.rates import LearningRates
from multi_token.training.run_data import RunData
from multi_token.training.saves import RUN_SETTINGS
from multi_token.training.selection import Selection

_DECISIVE_ARGUMENTS = (
    *("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "max_steps", "num_train_epochs"),
    *("per_device_train_batch_size", "gradient_accumulation_steps", "world_size", "dataloader_drop_last"),
    *("optim", "optim_args", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm"),
    *("seed", "data_seed", "bf16", "fp16", "label_smoothing_factor", "neftune_noise_alpha"),
)
_DECISIVE_SETTINGS = {"dataset_weights", "bits", "streaming", "distill", "validation_fraction"}
# What a run of release 0.1, which recorded none of these, had.
_ADDED_SETTINGS: dict[str, object] = {
    "validation_fraction": 0,
    "dpo_beta": None,
    "dpo_sft_weight": 0,
    "lora_target_modules": [],
    "use_dora": False,
    "use_rslora": False,
}


@dataclass(frozen=True)
class Identity:
    settings: Mapping[str, object]
    digests: Mapping[str, str]
    resolved: ResolvedModel
    data: RunData

    def to_json(self) -> str:
        return json.dumps({**self.settings, "defaults": asdict(self.data.defaults), "digests": self.digests}, indent=2)

    def difference(self, checkpoint: Path, *, insisting: bool) -> str | None:
        """What has changed since the save, in words. With `insisting` the user vouches for what cannot be checked."""
        saved = read_json_object(checkpoint / RUN_SETTINGS)
        present = json.loads(json.dumps(self.settings))
        for key, value in (_ADDED_SETTINGS | saved).items():
            if key in present and value != present[key]:
                return f"`{key}` was {value} and is now {present[key]}"
        if not isinstance(digests := saved.get("digests"), dict):
            return migrations.difference_from_0_1(saved, self.resolved, self.data, insisting=insisting)
        changed = [key for key, value in digests.items() if self.digests.get(key, value) != value]
        has_plugin = not all(modality.is_built_in() for modality in self.resolved.processor.modalities.values())
        if has_plugin and "defaults" not in saved and migrations.has_same_modalities(checkpoint, self.resolved):
            changed = [key for key in changed if key != "modalities"]
        return f"`{changed[0]}` has changed" if changed else None


def identify_run(
    settings: TrainSettings,
    arguments: TrainingArguments,
    plan: Plan,
    resolved: ResolvedModel,
    data: RunData,
    rates: LearningRates,
    selection: Selection,
) -> Identity:
    values = {
        "trained": plan.summary(),
        "projector_learning_rate": rates.projector,
        "encoder_learning_rates": dict(rates.encoders),
        "augment": {name: one.in_use() for name, one in data.augmentations.items()},
        **settings.model_dump(include=_DECISIVE_SETTINGS),
        **(settings.model_dump(include=set(LORA_SETTINGS)) if plan.lm == "lora" else {}),
        **({"distill_temperature": settings.distill_temperature} if settings.distill else {}),
        "dpo_beta": settings.dpo_beta if settings.objective == "dpo" else None,
        "dpo_sft_weight": settings.dpo_sft_weight if settings.objective == "dpo" else 0,
        "metric_for_best_model": selection.metric if selection.keeps_best else None,
        **({"eval_steps": arguments.eval_steps} if selection.keeps_best else {}),
        **{key: getattr(value := getattr(arguments, key), "value", value) for key in _DECISIVE_ARGUMENTS},
    }
    name, revision = resolved.description.weights_source
    modalities = resolved.processor.modalities
    digests = {
        "base": path_digest(Path(name)) if Path(name).is_dir() else f"{name}@{revision}",
        "chat_template": digest(resolved.processor.prompter.tokenizer.chat_template),
        "modalities": digest([_modality_digest(modality) for modality in modalities.values()]),
        "rows": data.digest,
    }
    if selection.keeps_best or settings.objective == "dpo":
        digests["validation rows"] = data.evaluation_digest
    if settings.model_lora_path or settings.pretrained_projectors_path:
        digests["starting checkpoint"] = _weights_digest(resolved.description)
    return Identity(values, digests, resolved, data)


def _modality_digest(modality: Modality) -> str:
    projector = modality.settings.model_dump(include=set(ProjectorSettings.model_fields), exclude_defaults=True)
    return digest((modality.fingerprint(), sorted(projector.items())))


def _weights_digest(description: ModelDescription) -> str:
    adapter = description.adapter.weights if description.adapter else {}
    encoders = [weight for tuned in description.tuned_encoders.values() for weight in tuned.weights.values()]
    return str(checksum([*description.projectors.values(), *adapter.values(), *encoders]))
