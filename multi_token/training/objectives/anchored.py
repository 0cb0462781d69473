"""Cross-entropy on the answers, while the model's predictions on plain text are held to those that it began with."""

import logging
import random
from collections.abc import Mapping, Sequence
from typing import cast

import torch
from accelerate.utils import extract_model_from_parallel
from torch import Tensor, nn

from multi_token.data.dataset import Example
from multi_token.evaluation.predictions import in_batches
from multi_token.inputs import collation
from multi_token.inputs.collation import Packer
from multi_token.inputs.plain_text import plain_prompts
from multi_token.inputs.prompt import Prompt
from multi_token.settings.training import AnchoredSettings
from multi_token.training.objectives.base import ObjectiveData, TrainingBatch, register_objective
from multi_token.training.objectives.sft import NextToken

logger = logging.getLogger(__name__)
_KEPT_TOKENS = 32  # The likeliest at each place. All the others count as one.
_PROMPTS_A_BATCH = 8


class AnchoredBatch(TrainingBatch):
    anchors: list[int]  # They follow the rows' own prompts.
    weights: list[float]


@register_objective("anchored")
class Anchored(NextToken):
    Settings = AnchoredSettings
    settings: AnchoredSettings

    def __init__(self, settings: AnchoredSettings) -> None:
        super().__init__(settings)
        self.tokens = self.logprobs = torch.empty(0)  # (the anchors' places, _KEPT_TOKENS)
        self.prompts: list[Prompt] = []

    @torch.no_grad()
    def setup(self, model: nn.Module, data: ObjectiveData) -> None:
        inner = extract_model_from_parallel(model, keep_torch_compile=False)
        self.prompts, self.step = plain_prompts(inner.processor, "anchors"), data.step
        if self.prompts and not len(self.tokens):
            model.eval()
            inner.training = True  # So that every rank calls every projector, as in a step.
            likeliest = []
            logger.info("Scoring %d plain answers with the model that the run begins with.", len(self.prompts))
            for prompts in in_batches(self.prompts, len(self.prompts), _PROMPTS_A_BATCH, "Anchors"):
                logits = model(**data.packer.arrange(prompts)).logits
                likeliest.append(logits.float().log_softmax(-1).topk(_KEPT_TOKENS))
            self.logprobs, self.tokens = (torch.cat(part).cpu() for part in zip(*likeliest, strict=True))
        self.places = torch.arange(len(self.tokens)).split(collation.target_counts(self.prompts) or [0])

    def collate(self, examples: Sequence[Example], packer: Packer) -> AnchoredBatch:
        """A row's anchor follows from the row and the step alone, however the rows are shared among batches."""
        prompts = [example.prompt for example in examples]
        anchors, weights = [], []
        for example, count in zip(examples, collation.target_counts(prompts), strict=True):
            chooser = random.Random(f"{example.digest} {self.step()}")
            if self.prompts and chooser.random() < self.settings.anchor_share:
                anchors.append(chooser.randrange(len(self.prompts)))
                weights.append(self.settings.anchor_weight * count / self.settings.anchor_share)
        labels = collation.targets(prompts)
        inputs = packer.arrange([*prompts, *(self.prompts[anchor] for anchor in anchors)])
        return {"count": len(labels), "inputs": inputs, "labels": labels, "anchors": anchors, "weights": weights}

    def loss(self, model: nn.Module, batch: TrainingBatch) -> Tensor:
        batch = cast(AnchoredBatch, batch)
        places = [self.places[anchor] for anchor in batch["anchors"]]
        answers, *anchors = model(**batch["inputs"]).logits.split([batch["count"], *map(len, places)])
        loss = self.cross_entropy(answers, batch["labels"])
        for logits, place, weight in zip(anchors, places, batch["weights"], strict=True):
            now = logits.float().log_softmax(-1).gather(1, self.tokens[place].to(logits.device))
            now, then = _with_the_rest(now), _with_the_rest(self.logprobs[place].to(now))
            loss = loss + weight * (then.exp() * (then - now)).sum(1).mean()
        return loss

    def measure(self, model: nn.Module, batch: TrainingBatch) -> dict[str, Tensor]:
        return {"loss": self.cross_entropy(model(**batch["inputs"]).logits[: batch["count"]], batch["labels"])}

    def state_dict(self) -> Mapping[str, Tensor]:
        return {"tokens": self.tokens, "logprobs": self.logprobs} if len(self.tokens) else {}


def _with_the_rest(logprobs: Tensor) -> Tensor:
    return torch.cat([logprobs, (1 - logprobs.exp().sum(1, keepdim=True)).clamp(min=1e-6).log()], 1)
