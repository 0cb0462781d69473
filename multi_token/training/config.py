"""A run as it was asked for: flags, a recipe and keywords, and from them transformers' TrainingArguments."""

import dataclasses
import json
import logging
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn, Self

import torch
from transformers import HfArgumentParser, TrainerCallback, TrainingArguments
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from multi_token import compat
from multi_token.data.sources import Rows, several_datasets
from multi_token.errors import MultiTokenError, require_package, suggestion, summary
from multi_token.loading import hardware
from multi_token.plugins import load_plugins
from multi_token.settings.recipes import apply_recipe, find_config
from multi_token.settings.training import TrainSettings
from multi_token.training.objectives import OBJECTIVES, Objective

_FIELDS = {field.name for field in dataclasses.fields(TrainingArguments)}
_RENAMED = {
    "evaluation_strategy": "eval_strategy",
    "warmup_ratio": "warmup_steps",  # Below 1 it is a ratio.
    "gradient_checkpointing": "activation_checkpointing",
    "gradient_checkpointing_kwargs": "activation_checkpointing_kwargs",
}
# Trainer's versions of these would bypass our checkpoints or our loss.
_REFUSED = {
    "push_to_hub": "Run `multi-token upload` after training.",
    "save_only_model": "Every checkpoint can be resumed.",
    "auto_find_batch_size": "Set --per_device_train_batch_size.",
    "train_sampling_strategy": "Rows are shuffled, and grouped by length when they are too long to pack.",
    "use_liger_kernel": "The model's code is never patched.",
}
_WIDEST = "anchored"  # Of the objectives that a run may choose by itself, the one with the flags of all.
logger = logging.getLogger(__name__)
_DEFAULTS: dict[str, object] = {
    "lr_scheduler_type": "cosine",
    "warmup_steps": 0.05,
    "logging_steps": 10,
    "save_steps": 200,
    "save_total_limit": 2,
    "remove_unused_columns": False,
    "ddp_find_unused_parameters": False,
    "dataloader_pin_memory": False,
    "logging_nan_inf_filter": False,
}


@dataclass(frozen=True)
class TrainConfig:
    settings: TrainSettings
    objective_flags: Mapping[str, object]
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

    def with_defaults(self, flags: Mapping[str, object]) -> Self:
        """Takes those of the flags that the user has not decided in one way or another."""
        given = {
            *self.trainer_flags,
            *(name for name in self.settings.model_fields_set if getattr(self.settings, name) is not None),
        }
        given |= {"max_steps"} if "num_train_epochs" in given else set()
        given |= {"validation_fraction"} if self.validates else set()
        given |= {"load_best_model_at_end"} if given & {"metric_for_best_model", "early_stopping_patience"} else set()
        new = {name: value for name, value in flags.items() if name not in given}
        settings = TrainSettings.take(new)
        ours = {name: getattr(settings, name) for name in settings.model_fields_set}
        return replace(
            self, settings=self.settings.model_copy(update=ours), trainer_flags={**new, **self.trainer_flags}
        )

    def make_objective(self, defaults: Mapping[str, object]) -> Objective:
        """`defaults` stand in for those of its own settings."""
        kind = OBJECTIVES[self.settings.objective or _WIDEST]
        known = {name: value for name, value in defaults.items() if name in kind.Settings.model_fields}
        return kind(kind.Settings.parse({**known, **self.objective_flags}))


def is_on(value: object) -> bool:
    return str(value).lower() not in ("false", "0", "0.0", "no", "none")


def read_config(
    flags: Mapping[str, object],
    rows: Rows | Sequence[Rows] | None = None,
    eval_rows: Rows | None = None,
    callbacks: Sequence[TrainerCallback] = (),
) -> TrainConfig:
    """Rows that are given override a recipe's."""
    for given, flag in ((rows, "dataset_path"), (eval_rows, "eval_dataset_path")):
        if given is not None and flags.get(flag):
            raise MultiTokenError(f"Give rows or {flag}, not both.")
    values = dict(apply_recipe(flags))
    settings = TrainSettings.take(values)
    load_plugins(settings.plugin)
    objective_fields = OBJECTIVES[settings.objective or _WIDEST].Settings.model_fields
    objective_flags = {key: values.pop(key) for key in objective_fields if key in values}
    trainer_flags = {_RENAMED.get(key, key): value for key, value in values.items() if value is not None}
    for key, value in trainer_flags.items():
        _check_trainer_flag(key, value, objective_fields)
    datasets = settings.dataset_path if rows is None else several_datasets(rows)
    if not datasets:
        raise MultiTokenError("--dataset_path is required. In Python, give rows.")
    if settings.dataset_weights and len(settings.dataset_weights) != len(datasets):
        raise MultiTokenError(f"--dataset_weights needs one number for each of the {len(datasets)} datasets.")
    config = TrainConfig(
        settings,
        objective_flags,
        trainer_flags,
        datasets,
        settings.eval_dataset_path if eval_rows is None else eval_rows,
        callbacks,
    )
    if settings.validation_group:
        if config.eval_rows is not None:
            raise MultiTokenError("--validation_group cuts the validation rows itself. Remove --eval_dataset_path.")
        config = config.with_defaults({"validation_fraction": 0.1})
    _check_validation(config)
    return config


def _check_trainer_flag(key: str, value: object, objective_fields: Collection[str]) -> None:
    owners = [name for name, objective in OBJECTIVES.entries.items() if key in objective.Settings.model_fields]
    if owners and (key not in _FIELDS or is_on(value)):
        raise MultiTokenError(f"--{key} needs --objective {owners[0]}.")
    if key not in _FIELDS:
        known = [f"--{name}" for name in (*TrainSettings.model_fields, *objective_fields, *_FIELDS, *_RENAMED)]
        hint = f" Give --objective {key}." if key in OBJECTIVES.entries else suggestion(f"--{key}", known)
        raise MultiTokenError(f"There is no flag or setting --{key}.{hint}")
    if key in _REFUSED and is_on(value):
        raise MultiTokenError(f"--{key} is not supported. {_REFUSED[key]}")


def _check_validation(config: TrainConfig) -> None:
    settings = config.settings
    if settings.validation_fraction and config.eval_rows is not None:
        raise MultiTokenError("Give --validation_fraction or --eval_dataset_path, not both.")
    if settings.validation_fraction and settings.streaming:
        raise MultiTokenError("No rows can be cut from a stream. Give --eval_dataset_path for --validation_fraction.")
    flags = {**config.trainer_flags, "early_stopping_patience": settings.early_stopping_patience}
    for flag in ("eval_strategy", "early_stopping_patience", "load_best_model_at_end"):
        if is_on(flags.get(flag)) and not config.validates:
            raise MultiTokenError(f"--{flag} needs rows to score. Give --validation_fraction or --eval_dataset_path.")


class _Parser(HfArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise MultiTokenError(summary(ValueError(message)))


def build_arguments(config: TrainConfig, output: Path, *, learning_rate: float) -> TrainingArguments:
    settings, given = config.settings, config.trainer_flags
    device = hardware.choose_device("cpu" if is_on(given.get("use_cpu")) else None)
    values = {**_DEFAULTS, "learning_rate": learning_rate, "output_dir": output, "use_cpu": device.type == "cpu"}
    if device.type == "cuda" and settings.bits != 32 and not {"bf16", "fp16"} & given.keys():
        values["bf16" if hardware.half_dtype(device) == torch.bfloat16 else "fp16"] = True
    if config.validates:
        values["eval_strategy"] = "steps"
        values["eval_steps"] = given.get("save_steps", values["save_steps"])
    if not settings.output_dir:
        values["save_strategy"] = "no"
    values.update(given)
    values.pop("load_best_model_at_end", None)  # The best is always saved, so Trainer's conditions do not apply.
    _check_flags(config, device)
    for key in ("deepspeed", "fsdp_config"):
        if isinstance(name := values.get(key), str) and not name.startswith("{"):
            values[key] = find_config(name)
    try:
        (arguments,) = _Parser(TrainingArguments).parse_args_into_dataclasses(
            _as_flags(values), look_for_args_file=False
        )
    except (ValueError, TypeError, ImportError) as error:
        raise MultiTokenError(summary(error)) from error
    unset_hf_deepspeed_config()  # Under ZeRO-3 transformers would shard whatever it loads, encoders included.
    _check_arguments(arguments)
    if arguments.n_gpu > 1:  # DataParallel would cut a batch's tensors apart from its spans.
        logger.info("Training on one of %d GPUs. Start the run with torchrun to use them all.", arguments.n_gpu)
        compat.use_one_gpu(arguments)
    arguments.accelerator_config.dispatch_batches = False  # Batches hold more than tensors.
    return arguments


def half_dtype(arguments: TrainingArguments) -> torch.dtype | None:
    return torch.float16 if arguments.fp16 else torch.bfloat16 if arguments.bf16 else None


def data_seed(arguments: TrainingArguments) -> int:
    return arguments.seed if arguments.data_seed is None else arguments.data_seed


def rows_a_step(arguments: TrainingArguments) -> int:
    return arguments.per_device_train_batch_size * arguments.gradient_accumulation_steps * arguments.world_size


def _check_flags(config: TrainConfig, device: torch.device) -> None:
    given = config.trainer_flags
    if device.type != "cuda" and (needs_gpu := [flag for flag in ("tf32", "fp16") if is_on(given.get(flag))]):
        raise MultiTokenError(
            f"--{needs_gpu[0]} needs an NVIDIA GPU, and this run is on {device.type}. Remove the flag."
        )
    if config.settings.streaming and "max_steps" not in given:
        raise MultiTokenError("A stream has no length, so --streaming needs --max_steps.")
    if is_on(given.get("fsdp")) and int(os.environ.get("WORLD_SIZE", 1)) == 1:
        raise MultiTokenError("--fsdp needs several processes. Start the run with torchrun or accelerate launch.")
    for tracker in ("wandb", "tensorboard"):
        if tracker in str(given.get("report_to")):
            require_package(tracker, needed_for=f"--report_to {tracker}", install=tracker)
    if given.get("deepspeed"):
        require_package("deepspeed", needed_for="--deepspeed", install="deepspeed ninja")
        if "LOCAL_RANK" not in os.environ:
            raise MultiTokenError("--deepspeed needs a launcher. Start the run with torchrun or deepspeed.")


def _check_arguments(arguments: TrainingArguments) -> None:
    if arguments.fsdp and arguments.fsdp_plugin_args["fsdp_version"] != 2:
        raise MultiTokenError("Only version 2 of FSDP is supported. Use --fsdp_config configs/fsdp.json.")


def _as_flags(values: Mapping[str, object]) -> list[str]:
    flags = []
    for key, value in values.items():
        if value is False and key.endswith("_strategy"):  # YAML reads a bare `no` as false.
            value = "no"
        if key == "fsdp" and str(value).lower() in ("true", "false"):  # It takes no value, or a string of options.
            flags += ["--fsdp"] if is_on(value) else []
            continue
        parts = value if isinstance(value, list | tuple) else [json.dumps(value) if isinstance(value, dict) else value]
        flags += [f"--{key}", *map(str, parts)]
    return flags
