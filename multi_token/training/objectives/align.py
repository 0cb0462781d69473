"""Alignment: the projector learns to recognise each item's description. The language model is never run."""

import logging
import os
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from multi_token.data.dataset import Conversations, Example
from multi_token.errors import MultiTokenError, quoted
from multi_token.inputs.collation import Batch, Packer
from multi_token.inputs.original_template import OriginalPromptBuilder
from multi_token.inputs.processor import Processor, encode_media
from multi_token.inputs.prompt import Media
from multi_token.modalities.base import Modality
from multi_token.modalities.image import Picture
from multi_token.modalities.signal import Signal
from multi_token.model import MultimodalLM
from multi_token.projectors.description import DescriptionProjector, DescriptionSettings
from multi_token.settings.base import Settings
from multi_token.settings.training import TrainSettings
from multi_token.training import labels, probe
from multi_token.training.objectives.base import Objective, ObjectiveData, TrainingBatch, register_objective
from multi_token.training.sampling import CheckedRows, Sample

logger = logging.getLogger(__name__)
_USUAL_PROTOTYPES, _MOST_PROTOTYPES, _ITEMS_A_PROTOTYPE = 32, 1024, 4
_AUGMENTED_COPIES = 2
_STEP_FLAGS = ("max_steps", "num_train_epochs", "learning_rate", "projector_learning_rate", "early_stopping_patience")


class ItemBatch(TrainingBatch):
    media: list[Media]
    targets: list[list[Tensor]]  # For each item, one for each head of its projector.


@register_objective("align")
class Alignment(Objective):
    runs_lm = False

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.described: dict[str, DescriptionSettings] = {}

    def check_run(self, settings: TrainSettings, *, augmented: bool) -> None:
        if given := [flag for flag in ("streaming", "target", "lora_enable") if getattr(settings, flag)]:
            raise MultiTokenError(f"--objective align does not go with --{given[0]}. Remove one of the two.")
        if settings.lora_enable is False:
            raise MultiTokenError("--objective align leaves the language model as it is. Remove --lora_enable False.")
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise MultiTokenError("--objective align runs in one process. Start it without a launcher.")
        self.template = settings.describe

    def fit_to_rows(self, datasets: Sequence[Conversations], processor: Processor, names: Collection[str]) -> Processor:
        if isinstance(processor.prompt_builder, OriginalPromptBuilder):
            raise MultiTokenError("A checkpoint of sshh12/multi_token takes no aligned sense. Give --objective sft.")
        rows = defaultdict[str | None, list[labels.LabelledRow]](list)
        for data in datasets:
            for name, found in labels.labelled_rows(data, data.records()).items():
                rows[name] += filter(None, found)
        if not (learning := [name for name in sorted(names) if rows[name]]):
            raise MultiTokenError(
                "--objective align needs rows that each have one item of a new or aligned modality, and one answer."
            )
        for name in learning:
            processor = processor.with_settings(name, self._settings_for(processor.modalities[name], rows[name]))
            self.described[name] = cast(DescriptionSettings, processor.modalities[name].settings.for_projector())
        self.rows = sum(len(rows[name]) for name in learning)
        self.columns = {name for settings in self.described.values() for name in settings.heads}
        return processor.while_aligning(learning)

    def _settings_for(self, modality: Modality, rows: list[labels.LabelledRow]) -> dict[str, object]:
        settings = modality.settings
        if modality.transcribes:
            raise MultiTokenError(f"--objective align would leave the transcript of {settings.name} out. Turn it off.")
        if pair := labels.contradiction(rows):
            raise MultiTokenError(
                f"--objective align learns one answer for each item, and one has both {quoted(pair[0].answer)} and "
                f"{quoted(pair[1].answer)}. Make them columns of one row, and name both in --describe."
            )
        options = labels.describe_rows(rows, self.template)
        kinds = max(_USUAL_PROTOTYPES, len({row.answer for row in rows}))
        options["prototypes"] = max(1, min(kinds, _MOST_PROTOTYPES, len(rows) // _ITEMS_A_PROTOTYPE))
        options["segments"] = 4 if modality.media_type == "video" else 1  # A mean would lose the order of the frames.
        options["by_direction"] = settings.encoder is not None
        tokens = settings.tokens if settings.pooling == "adaptive" else None
        changes: dict[str, object] = {
            "projector": "description",
            "projector_options": options,
            "tokens": tokens,
            "factor": 1,
        }
        if isinstance(modality, Signal) and "perturb" not in settings.model_fields_set:
            changes["perturb"] = True  # The heads are fitted to unchanged items, so a label may still depend on levels.
        if settings.projector == "description" or not modality.is_built_in() or settings.pooling in ("mean", "cls"):
            return changes
        if modality.media_type in ("image", "audio", "signal"):
            has_summary = isinstance(modality, Picture) and modality.has_summary
            changes |= {"pooling": "cls" if has_summary else "mean", "tokens": None}
        return changes

    def usual_flags(self, learning: Sequence[Modality], given: Collection[str]) -> Mapping[str, object]:
        self.takes_steps = bool(learning)
        self.from_scratch = {modality.settings.name for modality in learning if modality.learns_from_scratch}
        if not learning:
            if idle := [flag for flag in _STEP_FLAGS if flag in given]:
                logger.info(
                    "With a frozen encoder the fit is exact and takes no steps, so --%s has no effect.", idle[0]
                )
            return {"per_device_eval_batch_size": 16}
        # An encoder fits the rows that it learns from too well for them to tell how sure it should be.
        flags: dict[str, object] = {"validation_fraction": 0.1, "per_device_train_batch_size": 16}
        if self.from_scratch:
            steps = max(500, 12 * self.rows // 16)
            flags |= {"max_steps": steps, "learning_rate": 3e-3, "load_best_model_at_end": False, "eval_steps": 200}
        return flags

    def check_row(self, example: Example) -> None:
        self._targets(example)

    def _targets(self, example: Example) -> list[Tensor]:
        spans = example.prompt.spans
        if len(spans) != 1 or spans[0]["media"]["modality"] not in self.described:
            raise ValueError(f"--objective align needs one item a row, of {' or '.join(self.described)}.")
        heads = self.described[spans[0]["media"]["modality"]].heads
        return [head.target(labels.value_of(name, example.answer.text, example.row)) for name, head in heads.items()]

    def collate(self, examples: Sequence[Example], packer: Packer) -> ItemBatch:
        return {
            "count": len(examples),
            "inputs": Batch(),
            "labels": torch.empty(0),
            "media": [example.prompt.spans[0]["media"] for example in examples],
            "targets": list(map(self._targets, examples)),
        }

    def setup(self, model: nn.Module, data: ObjectiveData) -> None:
        """A pretrained encoder is disturbed less by heads that already fit it."""
        if not data.step() and self.described.keys() - self.from_scratch:
            for name, features in self._features(cast(MultimodalLM, model), data, augmented=False).items():
                if name not in self.from_scratch:
                    probe.fit_heads(_projector(model, name), features)

    def loss(self, model: nn.Module, batch: TrainingBatch) -> Tensor:
        losses = []
        for name, summary, targets in _summaries(cast(MultimodalLM, model), cast(ItemBatch, batch)):
            heads = zip(self.described[name].heads.values(), _projector(model, name).heads, targets, strict=True)
            losses += [head.loss(layer(summary), target) for head, layer, target in heads]
        return torch.stack(losses).sum()

    def finish(self, model: nn.Module, data: ObjectiveData) -> bool:
        for name, features in self._features(cast(MultimodalLM, model), data, augmented=True).items():
            loss = probe.fit_heads(_projector(model, name), features)
            probe.fit_familiarity(_projector(model, name), features)
            logger.info("The projector of %s is fitted. On held-out rows its loss is %.3g.", name, loss)
        return True

    def _features(self, model: MultimodalLM, data: ObjectiveData, *, augmented: bool) -> dict[str, probe.Features]:
        def encoded(batch: TrainingBatch) -> list[tuple[Media, Tensor, list[Tensor]]]:
            items = cast(ItemBatch, batch)
            summaries = [summary for _, summary, _ in _summaries(model, items)]
            light = [{**media, "inputs": None, "features": None} for media in items["media"]]
            return list(zip(cast(list[Media], light), summaries, items["targets"], strict=True))

        rows, size = cast(CheckedRows, data.training), len(cast(CheckedRows, data.training))
        copies = range(_AUGMENTED_COPIES * size) if augmented and rows.augmenter else ()
        logger.info("Encoding %d items.", size + len(copies))
        found = data.gather(encoded, rows, [*range(size), *(Sample(seed % size, seed) for seed in copies)])
        groups = [found[place % size][0]["digest"] for place in range(len(found))]
        if data.evaluation and self.takes_steps:  # With frozen encoders, every row is held out in its turn.
            found += data.gather(encoded, data.evaluation, range(len(data.evaluation)))
        features = {}
        for name in self.described:
            places = [place for place, (media, _, _) in enumerate(found) if media["modality"] == name]
            summaries = torch.cat([found[place][1] for place in places])
            targets = [torch.stack(part) for part in zip(*(found[place][2] for place in places), strict=True)]
            names = [groups[place] if place < len(groups) else "" for place in places]
            features[name] = probe.Features(summaries, targets, names, held_out=names.count(""))
        return features


def _projector(model: nn.Module, name: str) -> DescriptionProjector:
    return cast(MultimodalLM, model).processor.recognisers[name]


def _summaries(model: MultimodalLM, batch: ItemBatch) -> list[tuple[str, Tensor, list[Tensor]]]:
    """For each item its modality, its summary and its targets, as batches of one."""
    return [
        (
            media["modality"],
            _projector(model, media["modality"]).summarise([cast(Tensor, media["features"])]),
            [target[None] for target in targets],
        )
        for media, targets in zip(encode_media(model.processor.encoders, batch["media"]), batch["targets"], strict=True)
    ]
