"""All that a run settles, or refuses, before the language model loads."""

import contextlib
import json
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import torch
from transformers import TrainingArguments, set_seed

from multi_token.checkpoints.describe import describe_new_model
from multi_token.checkpoints.manifest import model_inputs
from multi_token.data.report import Report, summarise
from multi_token.errors import MultiTokenError
from multi_token.exporting.targets import check_target, fit_to_target
from multi_token.loading import hardware
from multi_token.loading.builder import DescribedModel, ResolvedModel, resolve
from multi_token.loading.description import ModelDescription
from multi_token.outputs import Inputs, OutputFile, claim_file, starts_with
from multi_token.settings.data import CheckSettings
from multi_token.settings.training import ModelSettings
from multi_token.training import choice, migrations
from multi_token.training.config import TrainConfig, build_arguments, half_dtype, rows_a_step
from multi_token.training.data import (
    Datasets,
    Defaults,
    RunData,
    check_datasets,
    for_objective,
    load_run_data,
    open_datasets,
)
from multi_token.training.objectives import Objective
from multi_token.training.resume import RunFingerprint, RunFolder, fingerprint_run
from multi_token.training.sampling import StreamedRows
from multi_token.training.trainable import (
    LearningRates,
    TrainableParts,
    check_model_class,
    choose_trainable_parts,
    learning_rates,
    with_encoders,
)
from multi_token.training.validation import Selection, choose_selection, space_validations

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    config: TrainConfig
    arguments: TrainingArguments
    objective: Objective
    resolved: ResolvedModel
    parts: TrainableParts
    data: RunData
    outcome: ModelDescription  # Of the model that its checkpoints hold.
    fingerprint: RunFingerprint
    rates: LearningRates
    selection: Selection
    folder: RunFolder
    resume: Path | None = None


def prepare_run(config: TrainConfig, model: DescribedModel | None, folder: RunFolder) -> Run:
    """A run that is resumed goes on with the defaults that it began with."""
    defaults, save = folder.stored_defaults()
    description = _describe(config, model)
    as_begun = migrations.as_begun(description, defaults, save) if save and not model else description
    run = _prepare(config, model, as_begun, folder, defaults)
    resume = folder.resume_point(run.fingerprint)
    if not resume and defaults != Defaults():  # The stored run is being replaced.
        run = _prepare(config, model, description, folder, Defaults())
    return replace(run, resume=resume)


def _prepare(
    config: TrainConfig,
    model: DescribedModel | None,
    description: ModelDescription,
    folder: RunFolder,
    defaults: Defaults,
) -> Run:
    arguments = build_arguments(config, folder.path, learning_rate=0)  # For the device. The rows decide the rest.
    set_seed(arguments.seed)  # For an encoder that starts at random.
    resolved = _resolve(config, model, description, arguments.device, half_dtype(arguments))
    config, objective, parts, datasets = _open(config, resolved, defaults, writers=arguments.world_size)
    for inputs in _inputs(config, datasets, media=folder.overwrite):
        folder.spare(inputs)

    resolved = datasets.resolved
    parts = with_encoders(parts, description, resolved.processor.encoders, config.settings.train_encoder)
    learning = [resolved.processor.modalities[name] for name in parts.encoders]
    config = config.with_defaults(
        objective.usual_flags(learning, {*config.trainer_flags, *config.settings.model_fields_set})
    )
    arguments = build_arguments(config, folder.path, learning_rate=objective.learning_rates[parts.lm])
    objective.adjust(arguments)
    if parts.encoders and arguments.deepspeed:
        raise MultiTokenError("Encoders cannot learn under DeepSpeed. Use DDP or --fsdp.")
    selection = choose_selection(config, objective, arguments)
    data = load_run_data(config, datasets, parts, objective, arguments)

    if objective.takes_steps:
        _lengthen_short_run(config, parts, data, arguments, datasets.survey.fewest_steps)
    space_validations(config, selection, arguments, len(data.evaluation or ()))
    rates = learning_rates(config, parts, resolved, arguments)
    fingerprint = fingerprint_run(config.settings, objective, arguments, parts, resolved, data, rates, selection)
    return Run(config, arguments, objective, resolved, parts, data, description, fingerprint, rates, selection, folder)


def _open(
    config: TrainConfig, resolved: ResolvedModel, defaults: Defaults, *, writers: int = 1
) -> tuple[TrainConfig, Objective, TrainableParts, Datasets]:
    """Opens the rows, and lets them choose what the user has left open."""
    description, objective = resolved.description, config.make_objective(defaults.objective_flags)
    augmented = any([config.settings.augment, *(spec.augment for spec in description.modalities)])
    objective.check_run(config.settings, augmented=augmented)
    parts = choose_trainable_parts(description, config.settings, runs_lm=objective.runs_lm)
    datasets = open_datasets(config, resolved, objective, defaults, writers=writers)
    processor = datasets.resolved.processor
    if config.settings.objective is None:
        name = "sft"
        if defaults.chooses_objective:
            name = choice.choose_objective(config, description, parts, datasets.training, datasets.survey)
        config = config.with_defaults({"objective": name})
        objective = config.make_objective(defaults.objective_flags)
        objective.check_run(config.settings, augmented=augmented)
        if not objective.runs_lm:
            parts = choose_trainable_parts(description, config.settings, runs_lm=False)
        elif defaults.chooses_objective:
            processor = choice.with_transcripts(config, description, processor, datasets.survey)
    datasets = for_objective(config, datasets, processor, objective, parts.projectors)
    if aligning := datasets.resolved.processor.aligning:  # Their heads are made anew, for these rows.
        description = replace(description, untrained=description.untrained | aligning)
        datasets = replace(datasets, resolved=replace(datasets.resolved, description=description))
        parts = replace(parts, projectors=aligning | parts.new_projectors)
    if parts.lm == "frozen" and not parts.projectors:
        raise MultiTokenError("Nothing would learn: an aligned sense learns only with --objective align.")
    return config, objective, parts, datasets


def _describe(config: TrainConfig, model: DescribedModel | None) -> ModelDescription:
    return model.describe() if model else fit_to_target(describe_new_model(config.settings), config.settings.target)


def _resolve(
    config: TrainConfig,
    model: DescribedModel | None,
    description: ModelDescription,
    device: torch.device,
    half: torch.dtype | None = None,
) -> ResolvedModel:
    resolved = (
        ResolvedModel(description, model.config, model.processor) if model else resolve(description, device, half)
    )
    check_model_class(config.settings, resolved.config)
    check_target(resolved, config.settings.target)
    return resolved


def _lengthen_short_run(
    config: TrainConfig, parts: TrainableParts, data: RunData, arguments: TrainingArguments, steps: int
) -> None:
    length_was_given = {"max_steps", "num_train_epochs"} & config.trainer_flags.keys()
    if length_was_given or not parts.new_projectors or isinstance(data.training, StreamedRows):
        return
    rows = sum(size * weight for size, weight in zip(data.training.sizes, config.dataset_weights, strict=True))
    if rows * arguments.num_train_epochs / rows_a_step(arguments) < steps:
        arguments.max_steps = steps
        logger.info("The dataset is small, so this run takes %d steps. --max_steps changes that.", steps)


def config_for(model: DescribedModel, config: TrainConfig) -> TrainConfig:
    """By default a model trains on the device that it is on, and in the bits that it was loaded in."""
    fixed = (ModelSettings.model_fields.keys() - {"plugin", "target"}) & config.settings.model_fields_set
    if fixed:
        raise MultiTokenError(
            f"{min(fixed)} describes a model, and one was given. Pass it to create, or pass no model."
        )
    settings = config.settings.model_copy(update={"bits": config.settings.bits or model.precision.bits})
    return replace(
        config, settings=settings, trainer_flags={"use_cpu": model.device.type == "cpu", **config.trainer_flags}
    )


def check_data(config: TrainConfig, model: DescribedModel | None, settings: CheckSettings) -> list[Report]:
    """The checks that training makes, on the same settings, without the LM's weights."""
    is_ours = starts_with(b'{\n  "rows": ', holding=b'"good": ')
    with claim_file(settings.output_json, is_ours) if settings.output_json else contextlib.nullcontext() as output:
        config = config_for(model, config) if model else config
        resolved = _resolve(config, model, _describe(config, model), hardware.choose_device())
        config, _, _, datasets = _open(config, resolved, Defaults())
        for inputs in _inputs(config, datasets, media=True) if output else ():
            cast(OutputFile, output).spare(inputs)
        reports = check_datasets(datasets, preview_rows=settings.show)
        if output:
            output.write_text(json.dumps(summarise(reports), indent=2) + "\n")
    return reports


def _inputs(config: TrainConfig, datasets: Datasets, *, media: bool) -> list[Inputs]:
    settings = config.settings.model_dump(exclude={"output_dir"})
    flags = {name: value for name, value in config.trainer_flags.items() if name != "resume_from_checkpoint"}
    rows = [data.inputs(media=media) for data in (*datasets.training, *datasets.evaluation)]
    return [model_inputs(datasets.resolved.description, settings, flags), *rows]
