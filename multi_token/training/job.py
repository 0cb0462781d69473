"""A run as it was asked for. Flags, a recipe and keyword arguments all end here, and nothing changes them later."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from transformers import TrainerCallback, TrainingArguments

from multi_token.data.sources import Rows, several_datasets
from multi_token.errors import MultiTokenError, suggestion
from multi_token.settings.recipes import apply_recipe
from multi_token.settings.training import TrainSettings

_FIELDS = {field.name for field in dataclasses.fields(TrainingArguments)}
CHECKPOINTING = "activation_checkpointing" if "activation_checkpointing" in _FIELDS else "gradient_checkpointing"
_RENAMED = {
    "evaluation_strategy": "eval_strategy",
    "warmup_ratio": "warmup_steps",  # Below 1 it is a ratio.
    "gradient_checkpointing": CHECKPOINTING,
    "gradient_checkpointing_kwargs": f"{CHECKPOINTING}_kwargs",
}
# Trainer's versions of these would bypass our checkpoints or our loss.
_REFUSED = {
    "push_to_hub": "Run `multi-token upload` after training.",
    "save_only_model": "Every checkpoint can be resumed.",
    "auto_find_batch_size": "Set --per_device_train_batch_size.",
    "train_sampling_strategy": "Rows are shuffled, and grouped by length when they are too long to pack.",
    "use_liger_kernel": "The model's code is never patched.",
}


@dataclass(frozen=True)
class Job:
    settings: TrainSettings
    trainer_flags: Mapping[str, object]  # Those given for TrainingArguments, under their present names.
    datasets: Sequence[Rows]
    eval_rows: Rows | None
    callbacks: Sequence[TrainerCallback]

    @property
    def dataset_weights(self) -> list[float]:
        return self.settings.dataset_weights or [1.0] * len(self.datasets)

    @property
    def validates(self) -> bool:
        return self.eval_rows is not None or bool(self.settings.validation_fraction)


def is_on(value: object) -> bool:
    return str(value).lower() not in ("false", "0", "no", "none")


def read_job(
    flags: Mapping[str, object],
    rows: Rows | Sequence[Rows] | None = None,
    eval_rows: Rows | None = None,
    callbacks: Sequence[TrainerCallback] = (),
) -> Job:
    """Rows that are given override a recipe's."""
    for given, flag in ((rows, "dataset_path"), (eval_rows, "eval_dataset_path")):
        if given is not None and flags.get(flag):
            raise MultiTokenError(f"Give rows or {flag}, not both.")
    values = apply_recipe(flags)
    ours = {key: value for key, value in values.items() if key in TrainSettings.model_fields}
    theirs = {_RENAMED.get(key, key): value for key, value in values.items() if key not in ours and value is not None}
    for key, value in theirs.items():
        if key not in _FIELDS:
            known = [f"--{name}" for name in (*TrainSettings.model_fields, *_FIELDS, *_RENAMED)]
            raise MultiTokenError(f"There is no flag or setting --{key}.{suggestion(f'--{key}', known)}")
        if key in _REFUSED and is_on(value):
            raise MultiTokenError(f"--{key} is not supported. {_REFUSED[key]}")
    settings = _with_one_objective(TrainSettings.parse(ours))
    datasets = settings.dataset_path if rows is None else several_datasets(rows)
    if not datasets:
        raise MultiTokenError("--dataset_path is required. In Python, give rows.")
    if settings.dataset_weights and len(settings.dataset_weights) != len(datasets):
        raise MultiTokenError(f"--dataset_weights needs one number for each of the {len(datasets)} datasets.")
    job = Job(settings, theirs, datasets, settings.eval_dataset_path if eval_rows is None else eval_rows, callbacks)
    _check_validation(job)
    return job


def _with_one_objective(settings: TrainSettings) -> TrainSettings:
    if settings.distill and "objective" in settings.model_fields_set and settings.objective != "distill":
        raise MultiTokenError(f"--distill is another objective than {settings.objective}. Give one.")
    objective = "distill" if settings.distill else settings.objective
    if objective != "dpo" and (given := {"dpo_beta", "dpo_sft_weight"} & settings.model_fields_set):
        raise MultiTokenError(f"--{min(given)} needs --objective dpo.")
    if objective == "dpo" and settings.streaming:
        raise MultiTokenError("--objective dpo scores its rows before the first step. Remove --streaming.")
    return settings.model_copy(update={"objective": objective, "distill": objective == "distill"})


def _check_validation(job: Job) -> None:
    settings = job.settings
    if settings.validation_fraction and job.eval_rows is not None:
        raise MultiTokenError("Give --validation_fraction or --eval_dataset_path, not both.")
    if settings.validation_fraction and settings.streaming:
        raise MultiTokenError("No rows can be cut from a stream. Give --eval_dataset_path for --validation_fraction.")
    flags = {**job.trainer_flags, "early_stopping_patience": settings.early_stopping_patience}
    for flag in ("eval_strategy", "early_stopping_patience", "load_best_model_at_end"):
        if is_on(flags.get(flag)) and not job.validates:
            raise MultiTokenError(f"--{flag} needs rows to score. Give --validation_fraction or --eval_dataset_path.")
