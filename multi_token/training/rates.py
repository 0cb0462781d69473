"""The learning rate of each part."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from transformers import TrainingArguments

from multi_token.loading.resolve import ResolvedModel
from multi_token.settings.training import TrainSettings
from multi_token.training.job import Job
from multi_token.training.plan import Plan

logger = logging.getLogger(__name__)
NEW_PROJECTOR_RATE = 1e-3
_ENCODER_RATES = {"lora": 3e-4, "full": 2e-5}
_RATES = {"frozen": NEW_PROJECTOR_RATE, "lora": 2e-4, "full": 2e-5}
_PREFERENCE_RATES = {"frozen": 1e-4, "lora": 2e-5, "full": 1e-6}


@dataclass(frozen=True)
class LearningRates:
    """Those that differ from the language model's."""

    projector: float
    encoders: Mapping[str, float]


def default_rate(plan: Plan, settings: TrainSettings) -> float:
    return (_PREFERENCE_RATES if settings.objective == "dpo" else _RATES)[plan.lm]


def learning_rates(job: Job, plan: Plan, resolved: ResolvedModel, arguments: TrainingArguments) -> LearningRates:
    projector, encoders = _projector_rate(job, plan, arguments), {}
    for name, tuning in plan.encoders.items():
        usual = projector if resolved.processor.modalities[name].learns_from_scratch else _ENCODER_RATES[tuning]
        encoders[name] = job.settings.encoder_learning_rate or usual
    if job.settings.encoder_learning_rate and not encoders:
        logger.warning("No encoder learns in this run, so --encoder_learning_rate has no effect. See --train_encoder.")
    return LearningRates(projector, encoders)


def _projector_rate(job: Job, plan: Plan, arguments: TrainingArguments) -> float:
    if job.settings.projector_learning_rate:
        return job.settings.projector_learning_rate
    if plan.new_projectors and "learning_rate" not in job.trainer_flags:
        return NEW_PROJECTOR_RATE
    return arguments.learning_rate
