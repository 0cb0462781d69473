"""The half of our Trainer that saves, resumes and keeps the best model. Its saves survive a kill."""

import json
import logging
from pathlib import Path

import torch
from peft import set_peft_model_state_dict
from safetensors.torch import load_file
from transformers import Trainer, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import ExportableState

from multi_token import compat
from multi_token.checkpoints.card import render_card
from multi_token.checkpoints.folder import LOSS_PLOT
from multi_token.checkpoints.manifest import ADAPTER, MANIFEST, PROJECTORS, WEIGHTS_FOLDER, read_manifest, verify_files
from multi_token.checkpoints.read import read_tuned_encoders
from multi_token.checkpoints.write import copy_checkpoint, write_checkpoint
from multi_token.errors import MultiTokenError
from multi_token.loading.adapter import is_adapter_weight
from multi_token.loading.builder import load_projector
from multi_token.model import MultimodalLM
from multi_token.training import saves
from multi_token.training.decisions import Run
from multi_token.training.loss_plot import plot_losses
from multi_token.training.objectives import Preference, choose_objective
from multi_token.training.selection import Entry
from multi_token.training.sharding import gather_weights, is_sharded

logger = logging.getLogger(__name__)


class SavingTrainer(compat.TrainerHooks, Trainer):
    optimizer: torch.optim.Optimizer
    control: TrainerControl
    state: TrainerState

    def __init__(self, model: MultimodalLM, arguments: TrainingArguments, run: Run, **options: object) -> None:
        self.multimodal, self.run = model, run
        self.objective = choose_objective(model, run.job.settings, arguments)
        super().__init__(model, arguments, **options)
        self.output = Path(arguments.output_dir)
        # Trainer would remove saves by its own rule, and leave half of one if it were killed.
        self.kept_saves, arguments.save_total_limit = arguments.save_total_limit, None

    def stop_diverged(self, what: str) -> None:
        saved = saves.saved_checkpoints(self.output)
        kept = f"The last good checkpoint is {saved[-1]}." if saved else "Nothing had been saved yet."
        raise MultiTokenError(
            f"At step {self.state.global_step + 1} the {what} is not finite. {kept} "
            "Lower the learning rates, or use --bf16 in place of --fp16."
        )

    def _validation_at(self, step: int | None) -> Entry | None:
        return next(
            (one for one in self.run.selection.validations(self.state.log_history) if one["step"] == step), None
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
            whole = next((place for place in places if not saves.find_damage(place)), None)
            self.state.best_model_checkpoint = str(whole) if whole else None
            if not whole and self.run.selection.keeps_best:
                logger.warning("The best save so far, %s, is lost or damaged. A later one will be kept.", places[0])
                self.state.best_metric = self.state.best_global_step = None

    def _card(self, step: int, *, picture: str = "") -> str:
        history = [entry for entry in self.state.log_history if entry["step"] <= step]
        last = {key: value for entry in history for key, value in entry.items() if key == "loss" or "eval_" in key}
        steps = {"steps": step, **({"steps_run": self.state.global_step} if step < self.state.global_step else {})}
        settings = {key: value for key, value in self.run.identity.settings.items() if value}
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
        card = self._card(step, picture=LOSS_PLOT)
        with self.run.folder.output.staging(owner=self.args.should_save) as staging:
            if self.args.should_save:
                plot_losses(self.state.log_history, staging, kept_step=step if best else None)
            if not best:
                self._write_model(staging, card)
            elif self.args.should_save:
                logger.info(
                    "Keeping step %d, whose %s is %.4g.", step, self.run.selection.metric, self.state.best_metric
                )
                copy_checkpoint(Path(best), staging, card=card)
            if self.args.should_save:
                self.state.save_to_json(str(staging / "trainer_state.json"))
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
            self.accelerator.wait_for_everyone()
            if self.args.should_save:
                for callback in self.callback_handler.callbacks:
                    if isinstance(callback, ExportableState):
                        self.state.stateful_callbacks[type(callback).__name__] = callback.state()
                self.state.save_to_json(str(staging / "trainer_state.json"))
                (staging / saves.RUN_SETTINGS).write_text(self.run.identity.to_json())
                if isinstance(self.objective, Preference):
                    (staging / saves.REFERENCE).write_text(json.dumps(self.objective.reference))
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
        for name in self.run.plan.projectors:
            load_projector(self.multimodal.named_projectors()[name], name, projectors)
        if self.run.plan.lm == "lora" or self.run.plan.end_token:
            set_peft_model_state_dict(
                self.multimodal.lm, load_file(folder / ADAPTER), self.multimodal.lm.active_adapter
            )
        elif self.run.plan.lm == "full":  # Through transformers, which may store weights under other names.
            lm = self.multimodal.lm
            saved = type(lm).from_pretrained(folder / WEIGHTS_FOLDER, dtype=lm.dtype).state_dict()
            if not self.is_fsdp_enabled:
                lm.load_state_dict(saved)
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
            if state.global_step >= state.max_steps or self.run.selection.has_stalled(state.log_history):
                self.state = state
                self.find_best_save()
                best = self.run.selection.keeps_best and state.best_model_checkpoint
                return self._load_weights(Path(best or resume_from_checkpoint))
            if isinstance(self.objective, Preference):
                self.objective.reference = json.loads(Path(resume_from_checkpoint, saves.REFERENCE).read_text())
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
