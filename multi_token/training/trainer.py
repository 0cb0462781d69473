"""transformers' Trainer, with our batches, our loss and our validation."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor, nn
from transformers import TrainerCallback, TrainingArguments

from multi_token.data.dataset import Example
from multi_token.inputs.packing import Packer
from multi_token.loading.adapter import is_token_row
from multi_token.model import MultimodalLM
from multi_token.training.arguments import data_seed, rows_a_step
from multi_token.training.decisions import Run
from multi_token.training.examples import CheckedRows, EpochSampler
from multi_token.training.objectives import Preference, TrainingBatch
from multi_token.training.rates import NEW_PROJECTOR_RATE
from multi_token.training.saving_trainer import SavingTrainer
from multi_token.training.sharding import enable_fsdp_on_cpu
from multi_token.training.signals import SaveOnSignal
from multi_token.training.validation import Validator

logger = logging.getLogger(__name__)


def _collate(examples: list[Example]) -> dict[str, list[Example]]:
    return {"examples": examples}


class _AtTheStart(TrainerCallback):
    """By then the training engine has wrapped the model, and a resumed run has its state."""

    def __init__(self, action: Callable[[], None]) -> None:
        self.action = action

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.action()


class MultimodalTrainer(SavingTrainer):
    def __init__(self, model: MultimodalLM, arguments: TrainingArguments, run: Run) -> None:
        self.packer = Packer(model, packing=run.job.settings.packing)
        self.interruption = SaveOnSignal()
        super().__init__(
            model,
            arguments,
            run,
            data_collator=_collate,
            train_dataset=run.data.training,
            eval_dataset=run.data.evaluation,
            callbacks=[self.interruption, _AtTheStart(self._begin), *run.job.callbacks],
        )
        self.model_accepts_loss_kwargs = True  # `compute_loss` divides by the whole step's count itself.

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        enable_fsdp_on_cpu(self.accelerator, self.args)
        self.is_fsdp_enabled = getattr(self.accelerator.state, "fsdp_plugin", None) is not None
        if self.args.world_size > 1:
            engine = "FSDP" if self.is_fsdp_enabled else "DeepSpeed" if self.is_deepspeed_enabled else "DDP"
            logger.info("%d processes, with %s.", self.args.world_size, engine)

    def train_sampler(self) -> EpochSampler:
        rows: CheckedRows = self.train_dataset
        size = self.args.per_device_train_batch_size
        needs_no_padding = size == 1 or self.packer.usually_packs(rows.lengths, size)
        return EpochSampler(
            rows,
            self.run.job.dataset_weights,
            seed=data_seed(self.args),
            epoch=lambda: int(self.state.epoch or 0),
            group_size=None if needs_no_padding else size * self.args.world_size,
            augmented=bool(rows.augmenter),
        )

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        if self.optimizer is None:
            optimizer = super().create_optimizer(*([model] if model is not None else []))
            rates, encoders = self.run.rates, self.multimodal.processor.encoders
            # An end of turn that must learn starts from nothing, as a new projector does.
            rows = [weight for name, weight in self.multimodal.named_parameters() if is_token_row(name)]
            apart = [
                ([*self.multimodal.projectors.parameters()], rates.projector),
                *(([*encoders[name].parameters()], rate) for name, rate in rates.encoders.items()),
                (rows if self.run.plan.end_token else [], max(rates.projector, NEW_PROJECTOR_RATE)),
            ]
            owner = {id(weight): index for index, (weights, _) in enumerate(apart) for weight in weights}
            groups, optimizer.param_groups = optimizer.param_groups, []
            for index in (None, *range(len(apart))):
                for group in groups:
                    if parameters := [weight for weight in group["params"] if owner.get(id(weight)) == index]:
                        rate = group["lr"] if index is None else apart[index][1]
                        optimizer.add_param_group({**group, "params": parameters, "lr": rate})
        return self.optimizer

    def make_batch(self, examples: Sequence[Example]) -> TrainingBatch:
        prompts = self.multimodal.processor.encode(
            [example.prompt for example in examples], self.run.data.store, frozen_only=True
        )
        return self.objective.make_batch(prompts, examples, self.packer)

    def get_batch_samples(
        self, epoch_iterator: Iterator[dict[str, list[Example]]], num_batches: int, device: torch.device
    ) -> tuple[list[TrainingBatch], Tensor]:
        batches = [self.make_batch(batch["examples"]) for batch in islice(epoch_iterator, num_batches)]
        count = torch.tensor(sum(batch["count"] for batch in batches), device=device)
        # Gradients are averaged over ranks, so the mean count makes every target token weigh the same.
        return batches, self.accelerator.gather(count).sum() / self.args.world_size

    def compute_loss(
        self,
        model: nn.Module,
        inputs: TrainingBatch,
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int = 1,
    ) -> Tensor:
        loss = self.objective.loss(model, inputs)
        if not loss.isfinite():
            self.stop_diverged("loss")
        return loss / num_items_in_batch

    def _validator(self) -> Validator:
        def make_batch(examples: Sequence[Example]) -> TrainingBatch:
            return self.inputs_on_device(self.make_batch(examples))

        return Validator(self.multimodal, self.model_wrapped, self.args, make_batch)

    def _begin(self) -> None:
        self.find_best_save()
        if isinstance(objective := self.objective, Preference) and not objective.reference:
            rows, held_out = self.train_dataset, self.eval_dataset
            order = list(self.train_sampler())
            needed = self.state.max_steps * rows_a_step(self.args)
            seen = sorted(set(order[:needed])) if needed <= len(order) else range(len(rows))
            logger.info("Scoring %d pairs with the reference model.", len(seen))
            objective.reference = self._validator().margins(rows, seen, objective)
            if held_out:
                objective.reference |= self._validator().margins(held_out, range(len(held_out)), objective)

    def evaluate(self, *_: object, **__: object) -> dict[str, float]:
        validator, selection = self._validator(), self.run.selection
        scores = validator.losses(self.eval_dataset, self.objective)
        if not math.isfinite(scores["loss"]):
            self.stop_diverged("loss")
        if not self.args.prediction_loss_only:
            scores |= validator.text_scores(self.eval_dataset, selection.metric)
        metrics = {f"eval_{name}": value for name, value in scores.items()}
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        if selection.has_stalled(self.state.log_history) and self.state.global_step < self.state.max_steps:
            logger.info("Stopping, since %s has not improved in %d validations.", selection.metric, selection.patience)
            self.control.should_training_stop = self.control.should_save = True
        return metrics
