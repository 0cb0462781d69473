"""Distillation. The teacher is the LM without its adapter, reading transcripts where the student hears audio."""

import contextlib
from collections.abc import Sequence
from typing import cast

import torch
from accelerate.utils import extract_model_from_parallel
from torch import Tensor, nn
from torch.nn import functional

from multi_token.data.dataset import Example
from multi_token.errors import MultiTokenError
from multi_token.inputs import collation
from multi_token.inputs.collation import Packer
from multi_token.settings.training import DistillSettings, TrainSettings
from multi_token.training.objectives.base import Objective, TrainingBatch, register_objective


class DistillBatch(TrainingBatch):
    teacher: collation.Batch


def distillation(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """KL(teacher || student) at every answer position, the end of turn included."""
    student, teacher = ((logits.float() / temperature).log_softmax(-1) for logits in (student, teacher))
    return functional.kl_div(student, teacher, reduction="sum", log_target=True)


@register_objective("distill")
class Distillation(Objective):
    Settings = DistillSettings
    settings: DistillSettings
    reads_transcripts = True
    needs_checked_rows = False

    def check_run(self, settings: TrainSettings, *, augmented: bool) -> None:
        if settings.lora_enable is False and not settings.pretrain_projectors:
            raise MultiTokenError("--objective distill needs the base model frozen. Remove --lora_enable False.")

    def collate(self, examples: Sequence[Example], packer: Packer) -> DistillBatch:
        batch = super().collate(examples, packer)
        transcribed = [example.transcribed for example in examples if example.transcribed]
        if not torch.equal(collation.targets(transcribed), batch["labels"]):
            raise MultiTokenError("Distillation needs audio in the user's turns only.")
        return {**batch, "teacher": packer.arrange(transcribed)}

    def loss(self, model: nn.Module, batch: TrainingBatch) -> Tensor:
        lm = extract_model_from_parallel(model, keep_torch_compile=False).lm
        with torch.no_grad(), getattr(lm, "disable_adapter", contextlib.nullcontext)():
            teacher = model(**cast(DistillBatch, batch)["teacher"]).logits
        return distillation(model(**batch["inputs"]).logits, teacher, self.settings.distill_temperature)
