"""transformers' Trainer, with our batches, our objectives, our validation, and saves that survive a kill."""

import contextlib
import functools
import logging
import math
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import cast

import torch
from peft import set_peft_model_state_dict
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import ExportableState

from multi_token import compat
from multi_token.checkpoints.manifest import (
    ADAPTER,
    LOSS_PLOT,
    MANIFEST,
    PROJECTORS,
    WEIGHTS_FOLDER,
    read_manifest,
    verify_files,
)
from multi_token.checkpoints.read import read_tuned_encoders
from multi_token.checkpoints.write import copy_checkpoint, render_card, write_checkpoint
from multi_token.data.dataset import Example
from multi_token.errors import MultiTokenError
from multi_token.inputs.collation import Packer
from multi_token.loading.builder import load_projector
from multi_token.loading.description import is_adapter_weight, is_token_row
from multi_token.model import MultimodalLM
from multi_token.training import resume
from multi_token.training.answering import Answerer
from multi_token.training.config import data_seed, rows_a_step
from multi_token.training.distributed import enable_fsdp_on_cpu, gather_weights, is_sharded
from multi_token.training.objectives import TrainingBatch
from multi_token.training.objectives.base import NEW_PROJECTOR_RATE, ObjectiveData
from multi_token.training.plot import plot_log
from multi_token.training.preparation import Run
from multi_token.training.sampling import CheckedRows, Draw, EpochSampler, LazyRows
from multi_token.training.validation import Entry, Validator

logger = logging.getLogger(__name__)


class SaveOnSignal(TrainerCallback):
    """Turns Ctrl-C and SIGTERM into a save at the end of the step. A second signal acts at once."""

    def __init__(self) -> None:
        self.received = 0

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.getsignal(number) for number in numbers}

        def note(number: int, _: object) -> None:
            self.received = number
            logger.warning("Stopping after this step.")
            if not torch.distributed.is_initialized():  # A launcher repeats the signal that its workers already had.
                signal.signal(number, previous[signal.Signals(number)])

        for number in numbers:
            signal.signal(number, note)
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        received = torch.tensor(self.received, device=args.device)
        if torch.distributed.is_initialized():  # All ranks must stop at the same step.
            torch.distributed.all_reduce(received, torch.distributed.ReduceOp.MAX)
        if received:
            self.received = int(received)
            control.should_save = control.should_training_stop = True


def _collate(examples: list[Example]) -> dict[str, list[Example]]:
    return {"examples": examples}


class _AtTheStart(TrainerCallback):
    """By then the training engine has wrapped the model, and a resumed run has its state."""

    def __init__(self, action: Callable[[], None]) -> None:
        self.action = action

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.action()


class MultimodalTrainer(compat.TrainerHooks, Trainer):
    optimizer: torch.optim.Optimizer
    control: TrainerControl
    state: TrainerState

    def __init__(self, model: MultimodalLM, run: Run) -> None:
        self.multimodal, self.run, self.objective, arguments = model, run, run.objective, run.arguments
        self.packer = Packer(model, packing=run.config.settings.packing and run.objective.runs_lm)
        self.interruption = SaveOnSignal()
        super().__init__(
            model,
            arguments,
            data_collator=_collate,
            train_dataset=run.data.training,
            eval_dataset=run.data.evaluation,
            callbacks=[self.interruption, _AtTheStart(self._begin), *run.config.callbacks],
        )
        self.model_accepts_loss_kwargs = True  # `compute_loss` divides by the whole step's count itself.
        self.output = Path(arguments.output_dir)
        # Trainer would remove saves by its own rule, and leave half of one if it were killed.
        self.kept_saves, arguments.save_total_limit = arguments.save_total_limit, None

    def stop_diverged(self, what: str) -> None:
        saved = resume.saved_checkpoints(self.output)
        kept = f"The last good checkpoint is {saved[-1]}." if saved else "Nothing had been saved yet."
        raise MultiTokenError(
            f"At step {self.state.global_step + 1} the {what} is not finite. {kept} "
            "Lower the learning rates, or use --bf16 in place of --fp16."
        )

    def _validation_at(self, step: int | None) -> Entry | None:
        return next(
            (entry for entry in self.run.selection.validations(self.state.log_history) if entry["step"] == step), None
        )

    def note_best(self) -> bool:
        selection, step = self.run.selection, self.state.global_step
        latest = self._validation_at(step)
        best = self._validation_at(self.state.best_global_step)
        if not self.args.metric_for_best_model or not latest or (best and not selection.beats(latest, best)):
            return False
        self.state.best_metric = selection.score(latest)
        self.state.best_global_step = step
        self.state.best_model_checkpoint = str(self.output / f"checkpoint-{step}")
        self.control.should_save |= selection.keeps_best
        return True

    def find_best_save(self) -> None:
        """The folder may have moved since it was saved."""
        if (step := self.state.best_global_step) and self.resumed_from:
            places = [folder / f"checkpoint-{step}" for folder in (self.output, self.resumed_from.parent)]
            whole = next((place for place in places if not resume.find_damage(place)), None)
            self.state.best_model_checkpoint = str(whole) if whole else None
            if not whole and self.run.selection.keeps_best:
                logger.warning("The best save so far, %s, is lost or damaged. A later one will be kept.", places[0])
                self.state.best_metric = self.state.best_global_step = None

    def _card(self, step: int, *, picture: str = "") -> str:
        history = [entry for entry in self.state.log_history if entry["step"] <= step]
        last = {key: value for entry in history for key, value in entry.items() if key == "loss" or "eval_" in key}
        steps = {"steps": step, **({"steps_run": self.state.global_step} if step < self.state.global_step else {})}
        settings = {key: value for key, value in self.run.fingerprint.settings.items() if value}
        if not self.objective.takes_steps:  # The optimizer's settings played no part.
            steps, settings = {}, {key: settings[key] for key in ("trained", "objective", "augment") if key in settings}
        facts = {**steps, **last, "datasets": self.run.data.names, **settings}
        return render_card(self.multimodal, self.run.outcome, facts, picture=picture)

    def _write_model(self, folder: Path, card: str) -> None:
        learning = {
            compat.unwrapped_name(name) for name, weight in self.multimodal.named_parameters() if weight.requires_grad
        }
        whole_lm = self.run.outcome.lm_changed
        weights = gather_weights(
            self.multimodal,
            lambda name: whole_lm or name in learning or name.startswith("projectors.") or is_adapter_weight(name),
            keep=self.args.should_save,
        )
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            self.stop_diverged("model")
        if self.args.should_save:
            write_checkpoint(self.multimodal, self.run.outcome, folder, card=card, weights=weights)
        self.accelerator.wait_for_everyone()

    def save_final(self) -> None:
        best = self.state.best_model_checkpoint if self.run.selection.keeps_best else None
        step = self.state.best_global_step if best else self.state.global_step
        has_log = self.args.should_save and self.objective.takes_steps
        card = self._card(step, picture=LOSS_PLOT if has_log else "")
        with self.run.folder.output.staging(owner=self.args.should_save) as staging:
            if has_log:
                plot_log(
                    self.state.log_history, staging, kept_step=step if best else None, caption=self.objective.remarks
                )
            if not best:
                self._write_model(staging, card)
            elif self.args.should_save:
                logger.info(
                    "Keeping step %d, whose %s is %.4g.", step, self.run.selection.metric, self.state.best_metric
                )
                copy_checkpoint(Path(best), staging, card=card)
            if has_log:
                self.state.save_to_json(str(staging / "trainer_state.json"))
            if self.args.should_save:
                self.run.folder.publish_model(staging)

    def save_checkpoint(self) -> None:
        step = self.state.global_step
        with self.run.folder.output.staging(owner=self.args.should_save) as parent:
            staging = parent / f"checkpoint-{step}"
            if self.args.should_save:
                staging.mkdir()
            self._write_model(staging, self._card(step))  # First, so that its manifest lists no optimizer state.
            self.save_optimizer(staging)
            self.save_scaler_and_random_state(staging)
            if isinstance(self.train_dataset, LazyRows):
                self.train_dataset.save(staging if self.args.should_save else None)
            self.accelerator.wait_for_everyone()
            if self.args.should_save:
                for callback in self.callback_handler.callbacks:
                    if isinstance(callback, ExportableState):
                        self.state.stateful_callbacks[type(callback).__name__] = callback.state()
                self.state.save_to_json(str(staging / "trainer_state.json"))
                (staging / resume.RUN_SETTINGS).write_text(self.run.fingerprint.to_json())
                if objective_state := dict(self.objective.state_dict()):
                    torch.save(objective_state, staging / resume.OBJECTIVE_STATE)
                self.run.folder.publish_save(parent, step, most=self.kept_saves, best=self.state.best_global_step)
        self.accelerator.wait_for_everyone()

    def resume_weights(self, folder: Path) -> None:
        if not self.is_fsdp_enabled:  # There it would come after the sharding, so `train` has done it.
            self._load_weights(folder)

    def _load_weights(self, folder: Path) -> None:
        verify_files(folder, manifest := read_manifest(folder / MANIFEST))
        for name, tuned in read_tuned_encoders(folder, manifest).items():
            self.multimodal.processor.encoders[name].load(tuned)
        projectors = load_file(folder / PROJECTORS)
        for name in self.run.parts.projectors:
            load_projector(self.multimodal.named_projectors()[name], name, projectors)
        if self.run.parts.lm == "lora" or self.run.parts.end_token:
            set_peft_model_state_dict(
                self.multimodal.lm, load_file(folder / ADAPTER), self.multimodal.lm.active_adapter
            )
        elif self.run.parts.lm == "full":  # Through transformers, which may store weights under other names.
            lm = self.multimodal.lm
            saved = type(lm).from_pretrained(folder / WEIGHTS_FOLDER, dtype=lm.dtype).state_dict()
            if not self.is_fsdp_enabled:
                lm.load_state_dict({name: saved[name] for name in lm.state_dict()})
            for name, weight in lm.named_parameters() if self.is_fsdp_enabled else ():
                weight.data = saved[name]  # Only mapped from its file, until it is sharded.

    def load_best_model(self) -> None:
        if not is_sharded(self.args):  # The finished folder is a copy of that save either way.
            self._load_weights(Path(self.state.best_model_checkpoint))

    def train(self, resume_from_checkpoint: str | None = None) -> None:
        self.resumed_from = Path(resume_from_checkpoint) if resume_from_checkpoint else None
        if resume_from_checkpoint:
            state = TrainerState.load_from_json(str(Path(resume_from_checkpoint, "trainer_state.json")))
            # Only the last save was lost. Trainer would take one step more.
            is_done = state.global_step >= state.max_steps and not self.run.folder.lengthens
            if is_done or self.run.selection.has_stalled(state.log_history):
                self.state = state
                self.find_best_save()
                best = self.run.selection.keeps_best and state.best_model_checkpoint
                return self._load_weights(Path(best or resume_from_checkpoint))
            if isinstance(self.train_dataset, LazyRows):
                self.train_dataset.load(Path(resume_from_checkpoint))
            if objective_state := resume.read_objective_state(Path(resume_from_checkpoint)):
                self.objective.load_state_dict(objective_state)
            if self.is_fsdp_enabled:
                self._load_weights(Path(resume_from_checkpoint))
        super().train(resume_from_checkpoint)

    def save_optimizer(self, folder: Path) -> None:
        if not self.is_fsdp_enabled:
            return super().save_optimizer(folder)
        # Each rank saves its own shard. Trainer would gather and write the whole frozen LM as well.
        states = {"optimizer": self.optimizer.state_dict(), "scheduler": self.lr_scheduler.state_dict()}
        torch.save(states, folder / f"optimizer_{self.args.process_index}.pt")

    def load_optimizer(self, folder: Path) -> None:
        if not self.is_fsdp_enabled:
            return super().load_optimizer(folder)
        states = torch.load(folder / f"optimizer_{self.args.process_index}.pt", weights_only=True)
        self.optimizer.load_state_dict(states["optimizer"])
        self.lr_scheduler.load_state_dict(states["scheduler"])

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        enable_fsdp_on_cpu(self.accelerator, self.args)
        self.is_fsdp_enabled = getattr(self.accelerator.state, "fsdp_plugin", None) is not None
        if self.args.world_size > 1:
            engine = "FSDP" if self.is_fsdp_enabled else "DeepSpeed" if self.is_deepspeed_enabled else "DDP"
            logger.info("%d processes, with %s.", self.args.world_size, engine)

    def train_sampler(self) -> EpochSampler:
        rows, size = self.train_dataset, self.args.per_device_train_batch_size
        lengths = rows.lengths if isinstance(rows, CheckedRows) else []
        needs_padding = size > 1 and lengths and not self.packer.usually_packs(lengths, size)
        return EpochSampler(
            rows.sizes,
            self.run.config.dataset_weights,
            seed=data_seed(self.args),
            epoch=lambda: int(self.state.epoch or 0),
            group_size=size * self.args.world_size if needs_padding else None,
            lengths=lengths,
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
                (rows if self.run.parts.end_token else [], max(rates.projector, NEW_PROJECTOR_RATE)),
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
        return self.objective.collate(self._encoded(examples), self.packer)

    def _encoded(self, examples: Sequence[Example]) -> list[Example]:
        prompts = self.multimodal.processor.encode(
            [example.prompt for example in examples], self.run.data.store, frozen_only=True
        )
        return list(map(Example.encoded_as, examples, prompts))

    def _accepted(self, drawn: list[Example]) -> list[Example]:
        if not isinstance(rows := self.train_dataset, LazyRows):
            return drawn
        return [example for draw in cast(list[Draw], drawn) for example in rows.accept(draw)]

    def get_batch_samples(
        self, epoch_iterator: Iterator[dict[str, list[Example]]], num_batches: int, device: torch.device
    ) -> tuple[list[TrainingBatch], Tensor]:
        batches = [self.make_batch(self._accepted(batch["examples"])) for batch in islice(epoch_iterator, num_batches)]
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

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        super().log({**logs, **self.objective.figures()} if "loss" in logs else logs, start_time)
        if "loss" in logs and self.objective.remarks and self.is_world_process_zero():
            logger.info("%s", "\n  ".join(self.objective.remarks))

    @functools.cached_property
    def _answerer(self) -> Answerer:
        return Answerer(self.multimodal, self.model_wrapped, self.args)

    def _validator(self) -> Validator:
        def make_batch(examples: Sequence[Example]) -> TrainingBatch:
            return self.inputs_on_device(self.objective.collate_for_validation(self._encoded(examples), self.packer))

        return Validator(self._answerer, make_batch)

    def _begin(self) -> None:
        self.find_best_save()
        self.objective.setup(self.model_wrapped, self._objective_data())

    def finish(self) -> None:
        if self.objective.finish(self.model_wrapped, self._objective_data()):
            self.state.best_model_checkpoint = None  # No save holds these weights.
            if self.eval_dataset:
                self.evaluate()

    def _objective_data(self) -> ObjectiveData:
        gather, rows = self._validator().gather, self.train_dataset
        return ObjectiveData(
            rows,
            self.eval_dataset,
            self._used_indices,
            gather,
            self.packer,
            lambda: self.state,
            self.args.seed,
            self._answerer,
        )

    def _used_indices(self) -> Sequence[int]:
        order = [sample.place for sample in self.train_sampler()]
        needed = self.state.max_steps * rows_a_step(self.args)
        return sorted(set(order[:needed])) if needed <= len(order) else range(len(self.train_dataset))

    def evaluate(self, *_: object, **__: object) -> dict[str, float]:
        validator, selection = self._validator(), self.run.selection
        scores = validator.losses(self.eval_dataset, self.objective)
        if not math.isfinite(scores["loss"]):
            self.stop_diverged("loss")
        if not self.args.prediction_loss_only:
            scores |= validator.text_scores(self.eval_dataset, selection.metric, self.objective.longest_answer)
        metrics = {f"eval_{name}": value for name, value in scores.items()}
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        if selection.has_stalled(self.state.log_history) and self.state.global_step < self.state.max_steps:
            logger.info("Stopping, since %s has not improved in %d validations.", selection.metric, selection.patience)
            self.control.should_training_stop = self.control.should_save = True
        return metrics
