"""One training run, from a config to a finished checkpoint."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, TypeVar, cast

from transformers import TrainerState, set_seed
from transformers.integrations.deepspeed import set_hf_deepspeed_config

from multi_token import compat
from multi_token.backbone import text_model_of
from multi_token.errors import MultiTokenError, TrainingInterrupted, is_out_of_memory, summary
from multi_token.loading import hardware
from multi_token.loading.builder import DescribedModel
from multi_token.loading.description import ModelDescription
from multi_token.loading.frozen_linear import frozen_linear_layers
from multi_token.outputs import OutputFolder
from multi_token.training.config import TrainConfig, half_dtype
from multi_token.training.distributed import converted_in_a_file, is_sharded, is_zero3, shard_for_zero3
from multi_token.training.preparation import Run, config_for, prepare_run
from multi_token.training.resume import RunFolder, claim_run_folder
from multi_token.training.trainable import (
    make_trainable,
    with_end_token,
)
from multi_token.training.trainer import MultimodalTrainer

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


def train(config: TrainConfig, start: ModelType | type[ModelType]) -> TrainingResult[ModelType]:
    """Trains a model in place, or one of the given class that is built from the config's settings."""
    given = None if isinstance(start, type) else start
    if given:
        given.check_projectors()
        config = config_for(given, config)
    elif not config.settings.output_dir:
        raise MultiTokenError("Give --output_dir, the folder for the trained model.")
    with _output_folder(config) as folder:
        run = prepare_run(config, given, folder)  # Checks the rows, and finds where to resume.
        model = _model_to_train(start, run)
        learns_end = run.data.defaults.learns_end_token and run.objective.runs_lm
        parts = with_end_token(run.parts, model) if learns_end else run.parts
        outcome = model.describe().after_changing(lm=parts.lm == "full", projectors=parts.projectors)
        run = replace(run, parts=parts, outcome=outcome)
        with _lent_to_trainer(model, outcome, sharded=is_sharded(run.arguments)):
            _make_ready(model, run)
            with contextlib.nullcontext() if is_sharded(run.arguments) else frozen_linear_layers(model.lm):
                state = _fit(model, run)
    return TrainingResult(
        model, folder.path if config.settings.output_dir else None, state.global_step, state.log_history
    )


@contextlib.contextmanager
def _output_folder(config: TrainConfig) -> Iterator[RunFolder]:
    asked = config.trainer_flags.get("resume_from_checkpoint")
    if config.settings.output_dir:
        output = Path(config.settings.output_dir).expanduser()
        with claim_run_folder(output, overwrite=config.settings.overwrite_output_dir, asked=asked) as folder:
            yield folder
    else:
        with tempfile.TemporaryDirectory() as scratch:
            yield RunFolder(OutputFolder(Path(scratch)), overwrite=False, asked=asked)


def _model_to_train(start: ModelType | type[ModelType], run: Run) -> ModelType:
    config, parts, resolved, arguments = run.config, run.parts, run.resolved, run.arguments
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


def _make_ready(model: DescribedModel, run: Run) -> None:
    settings, arguments = run.config.settings, run.arguments
    make_trainable(model, run.parts, settings, run.resume)
    if settings.attn_implementation:
        _choose_attention(model, settings.attn_implementation)
    for encoder in model.processor.encoders.values():
        encoder.saves_memory = arguments.activation_checkpointing
    if run.parts.lm == "full" and text_model_of(model.lm) is not model.lm and not is_sharded(arguments):
        arguments.ddp_find_unused_parameters = True  # Its own tower never runs.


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
    was_checkpointing = model.eval().is_activation_checkpointing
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
            if model.is_activation_checkpointing and not was_checkpointing:
                model.activation_checkpointing_disable()
                model.disable_input_require_grads()
            for added in vars(model).keys() - attributes:
                delattr(model, added)
            model.eval().zero_grad()
            model.processor = model.processor.while_aligning(())
            model.remember(outcome)


def _fit(model: DescribedModel, run: Run) -> TrainerState:
    settings, arguments, resume = run.config.settings, run.arguments, run.resume
    count = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    logger.info("Training %s: %s parameters, on %s.", ", ".join(run.parts.summary()), f"{count:,}", arguments.device)
    if resume:
        logger.info("Resuming from %s.", resume)
    if arguments.deepspeed:
        set_hf_deepspeed_config(arguments.hf_deepspeed_config)
    trainer = MultimodalTrainer(model, run)
    if is_zero3(arguments):
        shard_for_zero3(model, arguments)
    trainer.accelerator.wait_for_everyone()  # Every rank has chosen where to resume before anything is removed.
    with trainer.interruption.listening():
        if run.objective.takes_steps:
            trainer.train(resume_from_checkpoint=str(resume) if resume else None)
        if trainer.interruption.received and (step := trainer.state.global_step) < trainer.state.max_steps:
            saved = f"Stopped and saved at step {step}. The same command resumes."
            raise TrainingInterrupted(saved if settings.output_dir else f"Stopped at step {step}.")
        trainer.finish()
        if settings.output_dir:
            trainer.save_final()
            logger.info("Saved the model in %s.", run.folder.path)
    return trainer.state
