"""Supervised fine-tuning: cross-entropy on the tokens of the answers."""

from torch import Tensor, nn
from torch.nn import functional

from multi_token.settings.objectives import SftSettings
from multi_token.training.objectives.base import Objective, TrainingBatch, register_objective


@register_objective("sft")
class NextToken(Objective):
    Settings = SftSettings
    settings: SftSettings

    def loss(self, model: nn.Module, batch: TrainingBatch) -> Tensor:
        logits, smoothing = model(**batch["inputs"]).logits.float(), self.settings.label_smoothing_factor
        return functional.cross_entropy(logits, batch["labels"], reduction="sum", label_smoothing=smoothing)
