"""One training run, from settings to a finished checkpoint. All that can be refused is refused before the LM loads."""

import contextlib
import hashlib
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers import set_seed
from transformers.integrations.deepspeed import set_hf_deepspeed_config, unset_hf_deepspeed_config

from multi_token import hardware
from multi_token.checkpoints import language_model
from multi_token.checkpoints.load import assemble, load_processor
from multi_token.data.dataset import TRAIN_SPLITS, VALIDATION_SPLITS, Conversations, Report
from multi_token.errors import MultiTokenError
from multi_token.feature_cache import FeatureCache
from multi_token.processor import Processor
from multi_token.training import run_folder
from multi_token.training.arguments import build_arguments, split_values
from multi_token.training.examples import CheckedRows, StreamedRows
from multi_token.training.plan import Plan, check_model_class, lm_dtype, make_plan, make_trainable
from multi_token.training.settings import TrainSettings
from multi_token.training.sharding import is_sharded
from multi_token.training.trainer import MultimodalTrainer

logger = logging.getLogger(__name__)
_NEW_PROJECTOR_RATE = 1e-3
_RATES = {"frozen": _NEW_PROJECTOR_RATE, "lora": 2e-4, "full": 2e-5}
# What decides the weights that a run ends with. A run resumes only if all of it is unchanged.
_DECISIVE_ARGUMENTS = (
    *("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "max_steps", "num_train_epochs"),
    *("per_device_train_batch_size", "gradient_accumulation_steps", "world_size", "dataloader_drop_last"),
    *("optim", "optim_args", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm"),
    *("seed", "data_seed", "bf16", "fp16", "label_smoothing_factor", "neftune_noise_alpha"),
)
_DECISIVE_SETTINGS = {
    *("model_lora_path", "pretrained_projectors_path", "dataset_weights", "bits", "streaming", "distill"),
    *("prompt", "media_column", "answer_column"),
}


class Interrupted(MultiTokenError):
    """A signal stopped the run, after a save."""


def check_data(values: Mapping[str, Any]) -> list[Report]:
    """The checks that training makes, on the same settings, without the LM's weights."""
    settings, _ = split_values(values)
    processor = load_processor(make_plan(settings).blueprint, hardware.choose_device())
    _attach_cache(processor, settings, writers=1)
    datasets = _training_data(settings, processor)
    return [data.check() for data in (*datasets, *_evaluation_data(settings, processor))]


def train(values: Mapping[str, Any]) -> Path:
    """`values` are the flags of `multi-token train`, by name."""
    settings, given = split_values(values)
    if not settings.output_dir:
        raise MultiTokenError("Give --output_dir, the folder for the trained model.")
    output = Path(settings.output_dir).expanduser()
    run_folder.check_may_write(output, overwrite=settings.overwrite_output_dir)
    for start in filter(None, (settings.model_lora_path, settings.pretrained_projectors_path)):
        if Path(start).resolve().is_relative_to(output.resolve()):
            raise MultiTokenError(
                f"The run starts from {start}, so it cannot write there. Choose another --output_dir."
            )
    plan = make_plan(settings)
    settings.output_dir = str(output)
    arguments = build_arguments(settings, given, learning_rate=_RATES[plan.lm])
    trainer = _build_trainer(settings, arguments, plan, rate_given="learning_rate" in given)
    with run_folder.lock(output) if arguments.should_save else contextlib.nullcontext():
        if settings.overwrite_output_dir and arguments.should_save:
            run_folder.clear(output)
        trainer.accelerator.wait_for_everyone()
        resume = _resume_point(settings, arguments)
        with trainer.interruption.listening():
            trainer.train(resume_from_checkpoint=resume and str(resume))
            if trainer.interruption.received and trainer.state.global_step < trainer.state.max_steps:
                raise Interrupted(f"Stopped and saved at step {trainer.state.global_step}. The same command resumes.")
            trainer.save_final()
    logger.info("Saved the model in %s.", output)
    return output


def _resume_point(settings: TrainSettings, arguments: Any) -> Path | None:
    asked = str(arguments.resume_from_checkpoint)
    if asked.lower() not in ("none", "true"):
        return Path(asked)
    saved = [] if settings.overwrite_output_dir else run_folder.saved_checkpoints(Path(arguments.output_dir))
    return saved[-1] if saved else None


def _build_trainer(settings: TrainSettings, arguments: Any, plan: Plan, *, rate_given: bool) -> MultimodalTrainer:
    # Under ZeRO-3 transformers would shard whatever it loads, frozen encoders included.
    unset_hf_deepspeed_config()
    processor = load_processor(plan.blueprint, arguments.device)
    check_model_class(settings, plan.blueprint)
    _attach_cache(processor, settings, writers=arguments.world_size)
    datasets, rows_digest = _checked_datasets(settings, arguments, processor, plan)

    new_projector = bool(plan.blueprint.untrained) and not rate_given
    projector_rate = settings.projector_learning_rate or (
        _NEW_PROJECTOR_RATE if new_projector else arguments.learning_rate
    )
    described = [modality.settings.model_dump() for modality in processor.modalities.values()]
    run_settings = {
        "trained": [f"{name} projector" for name in sorted(plan.projectors)]
        + [f"LM ({plan.lm})"] * (plan.lm != "frozen"),
        "datasets": [Path(name).name if Path(name).exists() else name for name in settings.dataset_path],
        "rows": rows_digest,
        "model": [
            plan.blueprint.base.name,
            plan.blueprint.base.revision,
            described,
            processor.prompter.tokenizer.chat_template,
        ],
        "projector_learning_rate": projector_rate,
        **settings.model_dump(include=_DECISIVE_SETTINGS),
        **(settings.model_dump(include={"lora_r", "lora_alpha", "lora_dropout"}) if plan.lm == "lora" else {}),
        **({"distill_temperature": settings.distill_temperature} if settings.distill else {}),
        **{key: getattr(value := getattr(arguments, key), "value", value) for key in _DECISIVE_ARGUMENTS},
    }
    if resume := _resume_point(settings, arguments):
        run_folder.check_same_settings(resume, run_settings)
        logger.info("Resuming from %s.", resume)

    dtype, bits = lm_dtype(plan, settings, arguments), settings.bits if settings.bits in (4, 8) else None
    sharded = is_sharded(arguments) and not bits
    home = hardware.choose_device("cpu") if sharded else arguments.device  # The engine moves its own share.
    language_model.check_memory(language_model.read_config(plan.blueprint), bits or dtype.itemsize * 8, home)
    set_seed(arguments.seed)
    model = assemble(plan.blueprint, processor, home, dtype, quantize_bits=bits, train_adapter=plan.lm == "lora")
    make_trainable(model, plan, settings)
    count = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    logger.info(
        "Training %s: %s parameters, on %s.", ", ".join(run_settings["trained"]), f"{count:,}", arguments.device
    )
    if arguments.deepspeed:
        set_hf_deepspeed_config(arguments.hf_deepspeed_config)
    return MultimodalTrainer(
        model,
        arguments,
        plan=plan,
        settings=settings,
        run_settings=run_settings,
        projector_rate=projector_rate,
        **datasets,
    )


def _attach_cache(processor: Processor, settings: TrainSettings, *, writers: int) -> None:
    if not settings.streaming if settings.feature_cache is None else settings.feature_cache:
        folder = Path(settings.feature_cache_dir).expanduser() if settings.feature_cache_dir else None
        processor.store = FeatureCache(folder, int(settings.feature_cache_gb * 1e9), writers=writers)


def _training_data(settings: TrainSettings, processor: Processor) -> list[Conversations]:
    if settings.dataset_weights and len(settings.dataset_weights) != len(settings.dataset_path):
        raise MultiTokenError(
            f"--dataset_weights needs one number for each of the {len(settings.dataset_path)} datasets."
        )
    options: dict[str, Any] = {"max_length": settings.model_max_length, "need_transcripts": settings.distill}
    return [
        Conversations(name, processor, settings, usual_splits=TRAIN_SPLITS, streaming=settings.streaming, **options)
        for name in settings.dataset_path
    ]


def _evaluation_data(settings: TrainSettings, processor: Processor) -> list[Conversations]:
    if not settings.eval_dataset_path:
        return []
    table = settings.model_copy(update={"dataset_split": settings.eval_dataset_split})
    options: dict[str, Any] = {"max_length": settings.model_max_length, "need_transcripts": settings.distill}
    return [Conversations(settings.eval_dataset_path, processor, table, usual_splits=VALIDATION_SPLITS, **options)]


def _checked_datasets(
    settings: TrainSettings, arguments: Any, processor: Processor, plan: Plan
) -> tuple[dict[str, Any], str]:
    """Trainer's dataset arguments, and a digest of the training rows."""

    def checked(datasets: Sequence[Conversations]) -> tuple[CheckedRows, list[Report]]:
        reports = [data.check() for data in datasets]
        for report in reports:
            report.enforce(settings.max_bad_rows)
        return CheckedRows(datasets, reports), reports

    training, evaluation = _training_data(settings, processor), _evaluation_data(settings, processor)
    held_out = {"eval_dataset": checked(evaluation)[0]} if evaluation else {}
    if settings.streaming:
        if arguments.dataloader_num_workers:
            raise MultiTokenError(
                "With --streaming each worker would repeat the rows. Remove --dataloader_num_workers."
            )
        weights = settings.dataset_weights or [1.0] * len(training)
        stream = StreamedRows(training, weights, seed=arguments.seed, max_bad_rows=settings.max_bad_rows)
        return {"train_dataset": stream, **held_out}, ""
    rows, reports = checked(training)
    if unseen := [name for name in plan.blueprint.untrained if not any(report.items[name] for report in reports)]:
        own = processor.modalities[unseen[0]].settings
        raise MultiTokenError(f"No row has {own.placeholder} and {own.data_key}, so {own.name} could learn nothing.")
    logger.info("%d rows, of %d tokens at most.", len(rows), max(rows.lengths))
    digest = hashlib.sha256("".join(report.digest for report in reports).encode()).hexdigest()
    return {"train_dataset": rows, **held_out}, digest
