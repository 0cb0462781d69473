"""What a run minimises. A loss is a sum over tokens or pairs, which the trainer divides by their count in the step."""

import contextlib
from collections.abc import Sequence
from typing import NotRequired, TypedDict

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import TrainingArguments

from multi_token.data.dataset import Example
from multi_token.errors import MultiTokenError
from multi_token.evaluation.predictions import answer_logprobs
from multi_token.inputs import collation
from multi_token.inputs.collation import Packer
from multi_token.inputs.processor import features_by_key
from multi_token.inputs.prompt import Prompt
from multi_token.model import MultimodalLM
from multi_token.settings.training import TrainSettings


class TrainingBatch(TypedDict):
    count: int  # Of what its loss sums over.
    labels: Tensor
    student: collation.Batch
    teacher: NotRequired[collation.Batch]
    lengths: NotRequired[list[int]]  # Of each answer: a chosen one, its rejected one, and so on.
    pairs: NotRequired[list[str]]  # Their digests.


def cross_entropy(logits: Tensor, targets: Tensor, *, smoothing: float = 0.0) -> Tensor:
    return functional.cross_entropy(logits.float(), targets, reduction="sum", label_smoothing=smoothing)


def distillation(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """KL(teacher || student) at every answer position, the end of turn included."""
    student, teacher = ((logits.float() / temperature).log_softmax(-1) for logits in (student, teacher))
    return functional.kl_div(student, teacher, reduction="sum", log_target=True)


class Objective:
    def make_batch(self, prompts: Sequence[Prompt], examples: Sequence[Example], packer: Packer) -> TrainingBatch:
        """`prompts` are those of the `examples`, with their media encoded."""
        labels = collation.targets(prompts)
        return {"count": len(labels), "student": packer.arrange(prompts), "labels": labels}

    def loss(self, model: nn.Module, batch: TrainingBatch) -> Tensor:
        raise NotImplementedError

    def measure(self, model: nn.Module, batch: TrainingBatch) -> dict[str, Tensor]:
        """What validation reports. Each is a sum, as the loss is."""
        return {"loss": self.loss(model, batch)}


class NextToken(Objective):
    def __init__(self, smoothing: float) -> None:
        self.smoothing = smoothing

    def loss(self, model: nn.Module, batch: TrainingBatch) -> Tensor:
        return cross_entropy(model(**batch["student"]).logits, batch["labels"], smoothing=self.smoothing)


class Distillation(Objective):
    """The teacher is the LM without its adapter, reading transcripts where the student hears audio."""

    def __init__(self, model: MultimodalLM, temperature: float) -> None:
        self.as_teacher = model.lm.disable_adapter if model.has_adapter else contextlib.nullcontext
        self.temperature = temperature

    def make_batch(self, prompts: Sequence[Prompt], examples: Sequence[Example], packer: Packer) -> TrainingBatch:
        batch = super().make_batch(prompts, examples, packer)
        encoded = features_by_key(span["media"] for prompt in prompts for span in prompt.spans)
        transcribed = [example.transcribed.with_features(encoded) for example in examples if example.transcribed]
        if not torch.equal(collation.targets(transcribed), batch["labels"]):
            raise MultiTokenError("Distillation needs audio in the user's turns only.")
        return {**batch, "teacher": packer.arrange(transcribed)}

    def loss(self, model: nn.Module, batch: TrainingBatch) -> Tensor:
        with torch.no_grad(), self.as_teacher():
            teacher = model(**batch["teacher"]).logits
        return distillation(model(**batch["student"]).logits, teacher, self.temperature)


class Preference(Objective):
    """DPO. Of the reference model it needs only one number a pair, which is found before the first step."""

    def __init__(self, beta: float, sft_weight: float) -> None:
        self.beta, self.sft_weight = beta, sft_weight
        self.reference: dict[str, float] = {}  # Each pair's margin, by its digest.

    def make_batch(self, prompts: Sequence[Prompt], examples: Sequence[Example], packer: Packer) -> TrainingBatch:
        encoded = features_by_key(span["media"] for prompt in prompts for span in prompt.spans)
        rejected = [example.rejected.with_features(encoded) for example in examples if example.rejected]
        both = [prompt for pair in zip(prompts, rejected, strict=True) for prompt in pair]
        batch = super().make_batch(both, examples, packer)
        digests = [example.digest for example in examples]
        return {**batch, "count": len(examples), "lengths": collation.target_counts(both), "pairs": digests}

    def margins(self, model: nn.Module, batch: TrainingBatch) -> Tensor:
        """How much likelier each chosen answer is than its rejected one, as a logarithm."""
        logprobs = answer_logprobs(model(**batch["student"]).logits, batch["labels"], batch["lengths"])
        return logprobs[::2] - logprobs[1::2]

    def loss(self, model: nn.Module, batch: TrainingBatch) -> Tensor:
        return self.measure(model, batch)["loss"]

    def measure(self, model: nn.Module, batch: TrainingBatch) -> dict[str, Tensor]:
        logprobs = answer_logprobs(model(**batch["student"]).logits, batch["labels"], batch["lengths"])
        margins = logprobs[::2] - logprobs[1::2]
        gains = margins - margins.new_tensor([self.reference[pair] for pair in batch["pairs"]])
        # The gap alone lets both answers grow less likely than a third. As in TRL, this term is a mean over tokens.
        chosen_loss = -logprobs[::2].sum() / sum(batch["lengths"][::2])
        loss = (self.sft_weight * chosen_loss - functional.logsigmoid(self.beta * gains)).sum()
        return {"loss": loss, "preference_accuracy": (margins > 0).sum()}


def choose_objective(model: MultimodalLM, settings: TrainSettings, arguments: TrainingArguments) -> Objective:
    if settings.objective == "distill":
        return Distillation(model, settings.distill_temperature)
    if settings.objective == "dpo":
        return Preference(settings.dpo_beta, settings.dpo_sft_weight)
    return NextToken(arguments.label_smoothing_factor)
