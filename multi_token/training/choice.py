"""How to train, where the user has not said: which objective, and whether speech comes with its transcript."""

import logging
import os
from collections import defaultdict
from collections.abc import Sequence

from multi_token.data.dataset import Conversations
from multi_token.inputs.processor import Processor
from multi_token.loading.description import ModelDescription
from multi_token.modalities.whisper import Whisper
from multi_token.training import labels
from multi_token.training.config import TrainConfig
from multi_token.training.data import LAYOUT_SETTINGS, Survey, sample
from multi_token.training.trainable import LORA_SETTINGS, TrainableParts

logger = logging.getLogger(__name__)
_TRAINING_CHOICES = {"pretrain_projectors", "pretrained_projectors_path", "streaming", "target", "model_cls"}
_MOSTLY = 0.8
_MOST_TEXT_ROWS = 0.1  # With more rows that have no media, the run is meant to change text answers too.


def _aligning_names(description: ModelDescription) -> frozenset[str]:
    """The new modalities, or where there are none, those that were aligned before."""
    return description.untrained or description.described


def choose_objective(
    config: TrainConfig,
    description: ModelDescription,
    parts: TrainableParts,
    datasets: Sequence[Conversations],
    found: Survey,
) -> str:
    if config.settings.lora_enable is not None:
        return "sft"
    if _may_align(config, description) and (
        config.settings.describe or _has_labels(datasets, _aligning_names(description))
    ):
        logger.info("The answers are labels, so the objective is align. Give --objective to choose another.")
        return "align"
    if parts.lm != "lora":
        return "sft"
    if found.text_share > _MOST_TEXT_ROWS and not any(flag.startswith("anchor_") for flag in config.objective_flags):
        logger.info("Many rows have no media, so text answers are learned from them, and are not held to the base's.")
        return "sft"
    logger.info("The objective is anchored, which holds text answers to the base's. --objective sft does not.")
    return "anchored"


def _may_align(config: TrainConfig, description: ModelDescription) -> bool:
    settings, names = config.settings, _aligning_names(description)
    chosen = {flag for flag in settings.model_fields_set if getattr(settings, flag)}
    if not names or config.objective_flags or chosen & {*_TRAINING_CHOICES, *LORA_SETTINGS}:
        return False
    new = [spec.given() for spec in description.modalities if spec.name in description.untrained]
    layout = {*LAYOUT_SETTINGS, "projector_width", "projector_layers", "sound"} - {"pooling"}
    has_layout = description.max_tiles or any(given.get(key) for given in new for key in layout)
    return not has_layout and description.prompt_style != "original" and int(os.environ.get("WORLD_SIZE", 1)) == 1


def _has_labels(datasets: Sequence[Conversations], names: frozenset[str]) -> bool:
    rows = defaultdict[str | None, list[labels.LabelledRow | None]](list)
    for data in datasets:
        for name, found in labels.labelled_rows(data, sample(data)).items():
            rows[name] += found
    return rows.keys() == names and all(
        labels.are_labels([*filter(None, found)], len(found)) for found in rows.values()
    )


def with_transcripts(
    config: TrainConfig, description: ModelDescription, processor: Processor, found: Survey
) -> Processor:
    """A projector cannot learn open speech from the rows that most people have."""
    settings = config.settings
    if settings.lora_enable is not None or settings.target or settings.train_encoder in ("lora", "full"):
        return processor
    for spec in description.modalities:
        is_speech = spec.builder in ("speech", "audio_whisper") and isinstance(processor.modalities[spec.name], Whisper)
        is_open = "transcript" not in spec.given() and spec.train_encoder not in ("lora", "full")
        if is_speech and is_open and spec.name in description.untrained & found.free_text:
            logger.info(
                "The answers are free text, so %s gets its transcript. `transcript: false` turns it off.", spec.name
            )
            # A small model copies a transcript well, but garbles it when it must also rewrite it in capitals.
            case = "upper" if found.capitals_share > _MOSTLY else "answer" if found.capitals_share else "own"
            processor = processor.with_settings(spec.name, {"transcript": True, "transcript_case": case})
    return processor
