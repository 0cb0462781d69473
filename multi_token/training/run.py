"""One training run, from a config to a finished checkpoint. All that can be refused is refused before the LM loads."""

import contextlib
import json
import logging
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, TypeVar, cast

from transformers import TrainingArguments, set_seed
from transformers.integrations.deepspeed import set_hf_deepspeed_config, unset_hf_deepspeed_config

from multi_token import compat
from multi_token.checkpoints.describe import describe_new_model
from multi_token.checkpoints.manifest import model_inputs
from multi_token.data.report import Report, summarise
from multi_token.errors import MultiTokenError, TrainingInterrupted, is_out_of_memory, summary
from multi_token.exporting.targets import check_target, fit_to_target
from multi_token.loading import hardware
from multi_token.loading.builder import DescribedModel, ResolvedModel, resolve
from multi_token.loading.description import ModelDescription
from multi_token.loading.frozen_linear import frozen_linear_layers
from multi_token.outputs import Inputs, OutputFile, OutputFolder, claim_file, starts_with
from multi_token.settings.data import CheckSettings
from multi_token.settings.training import ModelSettings
from multi_token.training import migrations
from multi_token.training.config import CHECKPOINTING, TrainConfig, build_arguments, half_dtype, rows_a_step
from multi_token.training.data import Datasets, Defaults, RunData, check_datasets, load_run_data, open_datasets
from multi_token.training.distributed import converted_in_a_file, is_sharded, is_zero3, shard_for_zero3
from multi_token.training.resume import RunFolder, claim_run_folder, fingerprint_run
from multi_token.training.sampling import CheckedRows
from multi_token.training.trainable import (
    TrainableParts,
    check_model_class,
    choose_trainable_parts,
    default_rate,
    learning_rates,
    make_trainable,
    text_model_of,
    with_encoders,
    with_end_token,
)
from multi_token.training.trainer import MultimodalTrainer, Run
from multi_token.training.validation import choose_selection, space_validations

logger = logging.getLogger(__name__)
ModelType = TypeVar("ModelType", bound=DescribedModel)


@dataclass(frozen=True)
class TrainingResult(Generic[ModelType]):
    model: ModelType  # After FSDP or DeepSpeed its weights are sharded: load `output_dir` instead.
    output_dir: Path | None
    steps: int
    log_history: list[dict[str, float]]  # As Trainer logged it.

    def __repr__(self) -> str:
        losses = [entry["loss"] for entry in self.log_history if "loss" in entry]
        return (
            f"TrainingResult(steps={self.steps}, loss={losses[-1] if losses else None}, output_dir={self.output_dir})"
        )


def check_data(config: TrainConfig, model: DescribedModel | None, settings: CheckSettings) -> list[Report]:
    """The checks that training makes, on the same settings, without the LM's weights."""
    is_ours = starts_with(b'{\n  "rows": ', holding=b'"good": ')
    with claim_file(settings.output_json, is_ours) if settings.output_json else contextlib.nullcontext() as output:
        if model is None:
            resolved = resolve(
                fit_to_target(describe_new_model(config.settings), config.settings.target), hardware.choose_device()
            )
        else:
            resolved = ResolvedModel(model.describe(), model.config, model.processor)
            config = _config_for(model, config)
        check_target(resolved, config.settings.target)
        datasets = open_datasets(config, resolved, Defaults())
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


def _prepare(
    config: TrainConfig, start: ModelType | type[ModelType], folder: RunFolder, defaults: Defaults
) -> tuple[Run, ResolvedModel, TrainingArguments, Path | None]:
    if "dpo_sft_weight" not in config.settings.model_fields_set:
        config = replace(
            config, settings=config.settings.model_copy(update={"dpo_sft_weight": defaults.dpo_sft_weight})
        )
    description = (
        fit_to_target(describe_new_model(config.settings), config.settings.target)
        if isinstance(start, type)
        else start.describe()
    )
    if not defaults.published_tiles and config.settings.target != "llama.cpp":
        description = migrations.with_one_tile(description)
    parts = choose_trainable_parts(description, config.settings)
    arguments = build_arguments(config, folder.path, learning_rate=default_rate(parts, config.settings))
    selection = choose_selection(config, arguments)
    unset_hf_deepspeed_config()  # Under ZeRO-3 transformers would shard whatever it loads, encoders included.
    set_seed(arguments.seed)  # For an encoder that starts at random.
    if isinstance(start, type):
        resolved = resolve(description, arguments.device, half_dtype(arguments))
    else:
        resolved = ResolvedModel(description, start.config, start.processor)
    check_model_class(config.settings, resolved.config)
    check_target(resolved, config.settings.target)
    datasets = open_datasets(config, resolved, defaults, writers=arguments.world_size)
    for inputs in _inputs(config, datasets, media=folder.overwrite):
        folder.spare(inputs)
    resolved = datasets.resolved
    parts = with_encoders(parts, description, resolved.processor.encoders, config.settings.train_encoder)
    if parts.encoders and arguments.deepspeed:
        raise MultiTokenError("Encoders cannot learn under DeepSpeed. Use DDP or --fsdp.")
    data = load_run_data(config, datasets, parts, arguments)
    _lengthen_short_run(config, parts, data, arguments, datasets.survey.fewest_steps)
    space_validations(config, selection, arguments, len(data.evaluation or ()))
    rates = learning_rates(config, parts, resolved, arguments)
    fingerprint = fingerprint_run(config.settings, arguments, parts, resolved, data, rates, selection)
    resume = folder.resume_point(fingerprint, arguments.resume_from_checkpoint)
    return Run(config, parts, data, description, fingerprint, rates, selection, folder), resolved, arguments, resume


def train(config: TrainConfig, start: ModelType | type[ModelType]) -> TrainingResult[ModelType]:
    """Trains a model in place, or one of the given class that is built from the config's settings."""
    config = config if isinstance(start, type) else _config_for(start, config)
    if isinstance(start, type) and not config.settings.output_dir:
        raise MultiTokenError("Give --output_dir, the folder for the trained model.")
    with _output_folder(config) as folder:
        defaults = folder.stored_defaults(config.trainer_flags.get("resume_from_checkpoint"))
        run, resolved, arguments, resume = _prepare(config, start, folder, defaults)
        if not resume and defaults != Defaults():  # The stored run is being replaced.
            run, resolved, arguments, resume = _prepare(config, start, folder, Defaults())

        model = _model_to_train(start, resolved, config, run.parts, arguments)
        parts = with_end_token(run.parts, model) if run.data.defaults.learns_end_token else run.parts
        outcome = model.describe().after_changing(lm=parts.lm == "full", projectors=parts.projectors)
        with _lent_to_trainer(model, outcome, sharded=is_sharded(arguments)):
            make_trainable(model, parts, config.settings, resume)
            if config.settings.attn_implementation:
                _choose_attention(model, config.settings.attn_implementation)
            for encoder in model.processor.encoders.values():
                encoder.saves_memory = getattr(arguments, CHECKPOINTING)
            if parts.lm == "full" and text_model_of(model.lm) is not model.lm and not is_sharded(arguments):
                arguments.ddp_find_unused_parameters = True  # Its own tower never runs.
            with contextlib.nullcontext() if is_sharded(arguments) else frozen_linear_layers(model.lm):
                trainer = _fit(model, replace(run, parts=parts, outcome=outcome), arguments, resume)
    saved_in = folder.path if config.settings.output_dir else None
    return TrainingResult(model, saved_in, trainer.state.global_step, trainer.state.log_history)


def _config_for(model: DescribedModel, config: TrainConfig) -> TrainConfig:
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


@contextlib.contextmanager
def _output_folder(config: TrainConfig) -> Iterator[RunFolder]:
    if config.settings.output_dir:
        output = Path(config.settings.output_dir).expanduser()
        with claim_run_folder(output, overwrite=config.settings.overwrite_output_dir) as folder:
            yield folder
    else:
        with tempfile.TemporaryDirectory() as scratch:
            yield RunFolder(OutputFolder(Path(scratch)), overwrite=False)


def _lengthen_short_run(
    config: TrainConfig, parts: TrainableParts, data: RunData, arguments: TrainingArguments, steps: int
) -> None:
    length_was_given = {"max_steps", "num_train_epochs"} & config.trainer_flags.keys()
    if length_was_given or not parts.new_projectors or not isinstance(data.training, CheckedRows):
        return
    rows = sum(size * weight for size, weight in zip(data.training.sizes, config.dataset_weights, strict=True))
    if rows * arguments.num_train_epochs / rows_a_step(arguments) < steps:
        arguments.max_steps = steps
        logger.info("The dataset is small, so this run takes %d steps. --max_steps changes that.", steps)


def _model_to_train(
    start: ModelType | type[ModelType],
    resolved: ResolvedModel,
    config: TrainConfig,
    parts: TrainableParts,
    arguments: TrainingArguments,
) -> ModelType:
    numbers = hardware.for_training(config.settings.bits, half_dtype(arguments), whole_lm=parts.lm == "full")
    engine_moves_its_share = is_sharded(arguments) and numbers.storage == "plain"
    device = hardware.choose_device("cpu") if engine_moves_its_share else arguments.device
    if isinstance(start, type):
        set_seed(arguments.seed)
        if not engine_moves_its_share:
            return cast(type[ModelType], start).build(resolved, numbers, device)
        numbers = replace(numbers, shards=arguments.world_size)
        model = cast(type[ModelType], start).build(resolved, numbers, device)
        description = model.describe()
        converted_in_a_file(model.lm, numbers.dtype, arguments)
        model.remember(description)
        return model
    start.convert_lm(numbers, device)
    set_seed(arguments.seed)
    start.use(resolved.processor)
    return start


def _choose_attention(model: DescribedModel, name: str) -> None:
    try:
        model.stock_lm.set_attn_implementation(name)
    except (ValueError, ImportError) as error:
        raise MultiTokenError(f"--attn_implementation {name} cannot be used: {summary(error)}") from error


@contextlib.contextmanager
def _lent_to_trainer(model: DescribedModel, outcome: ModelDescription, *, sharded: bool) -> Iterator[None]:
    """However the run ends, the model is left without what Trainer and accelerate put on it, ready for any call."""
    attributes = set(vars(model))
    use_cache = getattr(model.config, "use_cache", True)
    was_checkpointing = getattr(model.eval(), f"is_{CHECKPOINTING}")
    attention = compat.attention_name(model.stock_lm)
    try:
        yield
        outcome = replace(outcome, untrained=frozenset())  # Not before, so that an interrupted run resumes as it began.
    except Exception as error:
        if is_out_of_memory(error):
            raise MultiTokenError(
                f"Training ran out of memory ({summary(error)}). Lower --per_device_train_batch_size, "
                "or use --gradient_checkpointing or --bits 4."
            ) from error
        raise
    finally:
        if compat.attention_name(model.stock_lm) != attention:
            model.stock_lm.set_attn_implementation(attention)
        model.config.use_cache = use_cache
        if not sharded:
            if getattr(model, f"is_{CHECKPOINTING}") and not was_checkpointing:
                getattr(model, f"{CHECKPOINTING}_disable")()
                model.disable_input_require_grads()
            for added in vars(model).keys() - attributes:
                delattr(model, added)
            model.eval().zero_grad()
            model.remember(outcome)


def _fit(model: DescribedModel, run: Run, arguments: TrainingArguments, resume: Path | None) -> MultimodalTrainer:
    settings, output = run.config.settings, Path(arguments.output_dir)
    count = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    logger.info("Training %s: %s parameters, on %s.", ", ".join(run.parts.summary()), f"{count:,}", arguments.device)
    if resume:
        logger.info("Resuming from %s.", resume)
    if arguments.deepspeed:
        set_hf_deepspeed_config(arguments.hf_deepspeed_config)
    trainer = MultimodalTrainer(model, arguments, run)
    if is_zero3(arguments):
        shard_for_zero3(model, arguments)
    trainer.accelerator.wait_for_everyone()  # Every rank has chosen where to resume before anything is removed.
    with trainer.interruption.listening():
        trainer.train(resume_from_checkpoint=str(resume) if resume else None)
        if trainer.interruption.received and (step := trainer.state.global_step) < trainer.state.max_steps:
            saved = f"Stopped and saved at step {step}. The same command resumes."
            raise TrainingInterrupted(saved if settings.output_dir else f"Stopped at step {step}.")
        if settings.output_dir:
            trainer.save_final()
            logger.info("Saved the model in %s.", output)
    return trainer
