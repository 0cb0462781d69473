"""Supervised fine-tuning: cross-entropy on the tokens of the answers."""

from typing import ClassVar

from torch import Tensor, nn
from torch.nn import functional

from multi_token.settings.training import SftSettings
from multi_token.training.objectives.base import Objective, TrainingBatch, register_objective


@register_objective("sft")
class NextToken(Objective):
    Settings: ClassVar[type[SftSettings]] = SftSettings
    settings: SftSettings
    needs_checked_rows = False

    def loss(self, model: nn.Module, batch: TrainingBatch) -> Tensor:
        return self.cross_entropy(model(**batch["inputs"]).logits, batch["labels"])

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        smoothing = self.settings.label_smoothing_factor
        return functional.cross_entropy(logits.float(), labels, reduction="sum", label_smoothing=smoothing)
