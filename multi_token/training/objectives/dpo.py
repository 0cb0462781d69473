"""Direct preference optimisation. Of the reference model it needs one number a pair, found before the first step."""

import logging
from collections.abc import Mapping, Sequence
from typing import cast

from pydantic import JsonValue
from torch import Tensor, nn
from torch.nn import functional

from multi_token.data.dataset import Example
from multi_token.errors import MultiTokenError
from multi_token.evaluation.predictions import answer_logprobs
from multi_token.inputs import collation
from multi_token.inputs.collation import Packer
from multi_token.settings.training import DpoSettings, TrainSettings
from multi_token.training.objectives.base import Objective, ObjectiveData, TrainingBatch, register_objective
from multi_token.training.sampling import CheckedRows

logger = logging.getLogger(__name__)


class PairBatch(TrainingBatch):
    lengths: list[int]  # Of each answer: a chosen one, its rejected one, and so on.
    pairs: list[str]  # Their digests.


@register_objective("dpo")
class Preference(Objective):
    Settings = DpoSettings
    settings: DpoSettings
    learning_rates = {"frozen": 1e-4, "lora": 2e-5, "full": 1e-6}
    scores = ("preference_accuracy",)
    reads_pairs = True

    def __init__(self, settings: DpoSettings) -> None:
        super().__init__(settings)
        self.reference: dict[str, float] = {}  # How much likelier each chosen answer was than its rejected one.

    def check_run(self, settings: TrainSettings, *, augmented: bool) -> None:
        if settings.streaming or augmented:
            flag = "--streaming" if settings.streaming else "--augment"
            raise MultiTokenError(f"--objective dpo scores each row once, before the first step. Remove {flag}.")

    def setup(self, model: nn.Module, data: ObjectiveData) -> None:
        def margins(batch: TrainingBatch) -> list[tuple[str, float]]:
            chosen, rejected = _logprobs(model, cast(PairBatch, batch))
            return list(zip(cast(PairBatch, batch)["pairs"], (chosen - rejected).tolist(), strict=True))

        if self.reference:
            return
        logger.info("Scoring %d pairs with the reference model.", len(indices := data.used_indices()))
        self.reference = dict(data.gather(margins, cast(CheckedRows, data.training), indices))
        if data.evaluation:
            self.reference |= data.gather(margins, data.evaluation, range(len(data.evaluation)))

    def collate(self, examples: Sequence[Example], packer: Packer) -> PairBatch:
        both = [prompt for example in examples for prompt in (example.prompt, example.rejected) if prompt]
        return {
            "count": len(examples),
            "inputs": packer.arrange(both),
            "labels": collation.targets(both),
            "lengths": collation.target_counts(both),
            "pairs": [example.digest for example in examples],
        }

    def loss(self, model: nn.Module, batch: TrainingBatch) -> Tensor:
        return self.measure(model, batch)["loss"]

    def measure(self, model: nn.Module, batch: TrainingBatch) -> dict[str, Tensor]:
        pairs = cast(PairBatch, batch)
        if not self.reference.keys() >= set(pairs["pairs"]):
            raise MultiTokenError(
                "The reference model scored only the pairs that the run's first length reached, so this run cannot "
                "be given more steps. Start a new run from its model, with --model_lora_path."
            )
        chosen, rejected = _logprobs(model, pairs)
        margins = chosen - rejected
        gains = margins - margins.new_tensor([self.reference[pair] for pair in pairs["pairs"]])
        # The gap alone lets both answers grow less likely than a third. This term is each answer's mean, where TRL
        # takes the batch's, which would depend on how the pairs are shared among batches.
        chosen_loss = -chosen / chosen.new_tensor(pairs["lengths"][::2])
        losses = self.settings.dpo_sft_weight * chosen_loss - functional.logsigmoid(self.settings.dpo_beta * gains)
        return {"loss": losses.sum(), "preference_accuracy": (margins > 0).sum()}

    def state_dict(self) -> Mapping[str, JsonValue]:
        return {"reference": {**self.reference}}


def _logprobs(model: nn.Module, batch: PairBatch) -> tuple[Tensor, Tensor]:
    """Of each pair's chosen answer, and of its rejected one."""
    logprobs = answer_logprobs(model(**batch["inputs"]).logits, batch["labels"], batch["lengths"])
    return logprobs[::2], logprobs[1::2]
