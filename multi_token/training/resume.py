"""A run's folder: its saves, and whether a run there may start, go on or be replaced."""

import contextlib
import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from pydantic import JsonValue
from transformers import TrainerState, TrainingArguments

from multi_token.checkpoints.manifest import (
    CARD,
    CHECKPOINT_NAMES,
    LOSS_PLOT,
    MANIFEST,
    TRAINER_STATE,
    UNFINISHED,
    UNFINISHED_OVERWRITE,
    own_files,
    read_manifest,
    verify_files,
)
from multi_token.digests import checksum, digest, file_hash, path_digest
from multi_token.errors import MultiTokenError, summary
from multi_token.loading.builder import ResolvedModel
from multi_token.loading.description import ModelDescription
from multi_token.modalities.base import Modality
from multi_token.outputs import Inputs, OutputFolder, claim_folder, refuse_inputs
from multi_token.projectors import ProjectorSettings
from multi_token.settings.text import read_json_object
from multi_token.settings.training import TrainSettings
from multi_token.training import migrations
from multi_token.training.data import Defaults, RunData
from multi_token.training.migrations import defaults_of, half_moved_files
from multi_token.training.objectives import Objective
from multi_token.training.sampling import LazyRows
from multi_token.training.trainable import LORA_SETTINGS, LearningRates, TrainableParts
from multi_token.training.validation import Selection

RUN_SETTINGS = "run_settings.json"
STATE_FILES = "state_files.json"  # The SHA-256 of each file that the manifest does not list.
OBJECTIVE_STATE = "objective.pt"
_DECISIVE_ARGUMENTS = (
    *("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "max_steps", "num_train_epochs"),
    *("per_device_train_batch_size", "gradient_accumulation_steps", "world_size", "dataloader_drop_last"),
    *("optim", "optim_args", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm"),
    *("seed", "data_seed", "bf16", "fp16", "neftune_noise_alpha"),
)
_LENGTH = ("max_steps", "num_train_epochs")
_DECISIVE_SETTINGS = {"dataset_weights", "bits", "streaming", "objective", "validation_fraction", "validation_group"}
logger = logging.getLogger(__name__)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def is_numbered(path: Path) -> bool:
    return path.name.removeprefix("checkpoint-").isdecimal()


def saved_checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in folder.glob("checkpoint-*") if is_numbered(path)]
    return sorted(
        (path for path in found if (path / RUN_SETTINGS).exists() or (path / STATE_FILES).exists()), key=step_of
    )


def own_names(checkpoint: Path) -> list[str]:
    """What we wrote of a save, as paths from the run's folder. If its lists of files are lost, that is all of it."""
    try:
        names = [*read_manifest(checkpoint / MANIFEST).files, *read_json_object(checkpoint / STATE_FILES), STATE_FILES]
    except (MultiTokenError, OSError):
        return [checkpoint.name]
    return [f"{checkpoint.name}/{name}" for name in names]


def record_state_files(checkpoint: Path) -> None:
    listed = {CARD, *read_manifest(checkpoint / MANIFEST).files}
    names = sorted(path.relative_to(checkpoint).as_posix() for path in checkpoint.rglob("*") if path.is_file())
    hashes = {name: file_hash(checkpoint / name) for name in names if name not in listed}
    (checkpoint / STATE_FILES).write_text(json.dumps(hashes, indent=2))


def find_damage(checkpoint: Path) -> str | None:
    """What is wrong with the save, in words, if anything is."""
    try:
        verify_files(checkpoint, read_manifest(checkpoint / MANIFEST))
        if "digests" not in read_json_object(checkpoint / RUN_SETTINGS):
            return migrations.damage_without_hashes(checkpoint, read_json_object(checkpoint / RUN_SETTINGS))
        for name, expected in read_json_object(checkpoint / STATE_FILES).items():
            if file_hash(checkpoint / name) != expected:
                return f"{name} is cut or changed"
    except (MultiTokenError, OSError) as error:
        return summary(error).rstrip(".")
    return None


@dataclass(frozen=True)
class RunFingerprint:
    settings: Mapping[str, object]
    digests: Mapping[str, str]
    resolved: ResolvedModel
    data: RunData

    def to_json(self) -> str:
        return json.dumps({**self.settings, "defaults": asdict(self.data.defaults), "digests": self.digests}, indent=2)

    def goes_past(self, checkpoint: Path) -> bool:
        state = TrainerState.load_from_json(str(checkpoint / TRAINER_STATE))
        steps, epochs = (float(str(self.settings[key])) for key in _LENGTH)
        return steps > state.max_steps if steps > 0 else epochs > state.epoch and state.global_step == state.max_steps

    def difference(self, checkpoint: Path, *, insisting: bool, longer: bool) -> str | None:
        """What has changed since the save, in words. With `insisting` the user vouches for what cannot be checked."""
        saved = read_json_object(checkpoint / RUN_SETTINGS)
        present = json.loads(json.dumps(self.settings))
        for key, value in migrations.in_present_terms(saved).items():
            if key in present and not (longer and key in _LENGTH) and value != present[key]:
                return f"`{key}` was {value} and is now {present[key]}"
        if not isinstance(digests := saved.get("digests"), dict):
            return migrations.difference_from_0_1(saved, self.resolved, self.data, insisting=insisting)
        changed = [key for key, value in digests.items() if self.digests.get(key, value) != value]
        has_plugin = not all(modality.is_built_in() for modality in self.resolved.processor.modalities.values())
        if has_plugin and "defaults" not in saved and migrations.has_same_modalities(checkpoint, self.resolved):
            changed = [key for key in changed if key != "modalities"]
        if not changed and isinstance(rows := self.data.training, LazyRows) and (row := rows.changed_row(checkpoint)):
            return f"{row} has changed"
        return f"`{changed[0]}` has changed" if changed else None


def read_objective_state(checkpoint: Path) -> dict[str, JsonValue | torch.Tensor]:
    if (checkpoint / OBJECTIVE_STATE).exists():
        return torch.load(checkpoint / OBJECTIVE_STATE, weights_only=True, map_location="cpu")
    return {**migrations.objective_state(checkpoint)}


def fingerprint_run(
    settings: TrainSettings,
    objective: Objective,
    arguments: TrainingArguments,
    parts: TrainableParts,
    resolved: ResolvedModel,
    data: RunData,
    rates: LearningRates,
    selection: Selection,
) -> RunFingerprint:
    values = {
        "trained": parts.summary(),
        "projector_learning_rate": rates.projector,
        "encoder_learning_rates": dict(rates.encoders),
        "augment": {name: augmentation.in_use() for name, augmentation in data.augmentations.items()},
        **settings.model_dump(include=_DECISIVE_SETTINGS),
        **(settings.model_dump(include=set(LORA_SETTINGS)) if parts.lm == "lora" else {}),
        **objective.settings.model_dump(mode="json"),
        "metric_for_best_model": selection.metric if selection.keeps_best else None,
        **({"eval_steps": arguments.eval_steps} if selection.keeps_best else {}),
        **{key: getattr(value := getattr(arguments, key), "value", value) for key in _DECISIVE_ARGUMENTS},
    }
    name, revision = resolved.description.weights_source
    modalities = resolved.processor.modalities
    digests = {
        "base": path_digest(Path(name)) if Path(name).is_dir() else f"{name}@{revision}",
        "chat_template": digest(resolved.processor.prompt_builder.tokenizer.chat_template),
        "modalities": digest([_modality_digest(modality) for modality in modalities.values()]),
        "rows": data.digest,
    }
    if selection.keeps_best or objective.state_dict():  # Its state may be about those rows.
        digests["validation rows"] = data.evaluation_digest
    if settings.model_lora_path or settings.pretrained_projectors_path:
        digests["starting checkpoint"] = _weights_digest(resolved.description)
    return RunFingerprint(values, digests, resolved, data)


def _modality_digest(modality: Modality) -> str:
    projector = modality.settings.model_dump(include=set(ProjectorSettings.model_fields), exclude_defaults=True)
    return digest((modality.fingerprint(), sorted(projector.items())))


def _weights_digest(description: ModelDescription) -> str:
    adapter = description.adapter.weights if description.adapter else {}
    encoders = [weight for tuned in description.tuned_encoders.values() for weight in tuned.weights.values()]
    return str(checksum([*description.projectors.values(), *adapter.values(), *encoders]))


@contextlib.contextmanager
def claim_run_folder(path: Path, *, overwrite: bool, asked: object) -> Iterator["RunFolder"]:
    """Locks the folder, and only then looks at what it holds. Of several ranks the first does so."""
    if os.environ.get("RANK", "0") != "0":
        yield RunFolder(OutputFolder(path), overwrite=overwrite, asked=asked)
        return
    with claim_folder(path, create=True) as output:
        folder = RunFolder(output, overwrite=overwrite, asked=asked)
        folder.check_may_write()
        yield folder


class RunFolder:
    """An earlier model stays until the new one is whole, and an earlier run's saves until the new run has one.

    `asked` is the value of --resume_from_checkpoint.
    """

    def __init__(self, output: OutputFolder, *, overwrite: bool, asked: object = None) -> None:
        self.output, self.path, self.overwrite, self.asked = output, output.path, overwrite, str(asked)
        self.lengthens = self.asked.lower() == "true" and self._has_finished and not overwrite
        self._superseded: list[Path] = []

    @property
    def has_model(self) -> bool:
        return (self.path / MANIFEST).exists()

    @property
    def _has_finished(self) -> bool:
        return self.has_model and not any((self.path / mark).exists() for mark in (UNFINISHED, UNFINISHED_OVERWRITE))

    def check_may_write(self) -> None:
        # A run that was killed just as it finished may finish again.
        was_finishing = (self.path / UNFINISHED).exists() and not (self.path / UNFINISHED_OVERWRITE).exists()
        if not was_finishing and not self.lengthens:
            self._keep_finished_model()
        self.output.refuse_foreign([*CHECKPOINT_NAMES, LOSS_PLOT, TRAINER_STATE], self._model_files())
        numbered = [path for path in self.path.glob("checkpoint-*") if is_numbered(path)]
        self.output.refuse_foreign(
            [path.name for path in numbered], [save.name for save in saved_checkpoints(self.path)]
        )

    def _model_files(self) -> list[str]:
        return own_files(self.path) or half_moved_files(self.path, saved_checkpoints(self.path))

    def _keep_finished_model(self) -> None:
        if self.has_model and not self.overwrite:
            raise MultiTokenError(
                f"{self.path} already holds a finished model. "
                "Choose another --output_dir, or pass --overwrite_output_dir. "
                "To train it further, give --resume_from_checkpoint True and more steps or epochs."
            )

    def spare(self, inputs: Inputs) -> None:
        replaced = [self.path / name for name in self._model_files()] + saved_checkpoints(self.path)
        refuse_inputs(replaced, inputs)

    def _unfinished_saves(self) -> list[Path]:
        return saved_checkpoints(self.path) if self.lengthens or not self._has_finished else []

    def stored_defaults(self) -> tuple[Defaults, Path | None]:
        """Those of the run that would be resumed, with the save that holds them, or else today's."""
        unfinished = [] if self.asked.lower() == "false" else self._unfinished_saves()
        for save in [Path(self.asked), *reversed(unfinished)]:
            with contextlib.suppress(MultiTokenError, OSError):
                return defaults_of(read_json_object(save / RUN_SETTINGS)), save
        return Defaults(), None

    def resume_point(self, fingerprint: RunFingerprint) -> Path | None:
        """The save to go on from. Refuses if the run would have to remove what is not ours."""
        resume = self._find_resume_point(fingerprint)
        if resume is None:
            self._keep_finished_model()
        reached = read_json_object(resume / TRAINER_STATE)["global_step"] if resume else -1
        self._superseded = [save for save in saved_checkpoints(self.path) if step_of(save) > int(str(reached))]
        for save in self._superseded:
            self.output.refuse_foreign([save.name], own_names(save))
        return resume

    def _find_resume_point(self, fingerprint: RunFingerprint) -> Path | None:
        """Even with `overwrite` an unfinished run of the same settings goes on, so that no work is lost."""
        choice = self.asked.lower()
        if choice not in ("none", "true", "false"):
            _check_same_run(Path(self.asked), fingerprint, insisting=True)
            return Path(self.asked)
        if not (saved := self._unfinished_saves()):
            return None
        if choice == "false":
            if not self.overwrite:
                raise MultiTokenError(
                    f"{self.path} holds an unfinished run. To start it afresh, add --overwrite_output_dir."
                )
            return None
        while saved and (damage := find_damage(saved[-1])):
            damaged = saved.pop()
            logger.warning(
                "%s is damaged: %s. Going back to %s.", damaged, damage, saved[-1].name if saved else "the start"
            )
        if not saved:
            return None
        try:
            _check_same_run(saved[-1], fingerprint, insisting=False, longer=self.lengthens)
        except MultiTokenError:
            if self.overwrite:
                return None
            raise
        if self.lengthens and not fingerprint.goes_past(saved[-1]):
            return None
        return saved[-1]

    def publish_save(self, staging: Path, step: int, *, most: int | None, best: int | None) -> None:
        """`staging` holds the folder of this step's save. All but the `most` latest saves and the best then go."""
        record_state_files(staging / f"checkpoint-{step}")
        earlier = [save for save in saved_checkpoints(self.path) if save not in self._superseded]
        spare = earlier[: max(0, len(earlier) + 1 - most)] if most else []
        self._publish(staging, [], [save for save in spare if step_of(save) != best])

    def publish_model(self, staging: Path) -> None:
        self._publish(staging, self._model_files(), [])
        for mark in (UNFINISHED, UNFINISHED_OVERWRITE):
            (self.path / mark).unlink(missing_ok=True)

    def _publish(self, staging: Path, files: list[str], spare_saves: list[Path]) -> None:
        (self.path / (UNFINISHED_OVERWRITE if self.overwrite and self.has_model else UNFINISHED)).touch()
        self.output.publish(staging, replacing=[*files, *self._wholly_ours([*self._superseded, *spare_saves])])
        self._superseded = []

    def _wholly_ours(self, checkpoints: Iterable[Path]) -> Iterator[str]:
        """A save in which the user has put a file is kept."""
        for save in checkpoints:
            with contextlib.suppress(MultiTokenError):
                self.output.refuse_foreign([save.name], own_names(save))
                yield save.name


def _check_same_run(checkpoint: Path, fingerprint: RunFingerprint, *, insisting: bool, longer: bool = False) -> None:
    if not (checkpoint / RUN_SETTINGS).is_file():
        raise MultiTokenError(
            f"{checkpoint} is not a mid-run checkpoint. To start from a model, use --model_lora_path."
        )
    if insisting and (damage := find_damage(checkpoint)):
        raise MultiTokenError(f"{checkpoint} is damaged: {damage}. Resume from an earlier one.")
    if change := fingerprint.difference(checkpoint, insisting=insisting, longer=longer):
        raise MultiTokenError(
            f"{checkpoint} cannot be resumed, because {change}. Restore it, "
            "or start afresh with another --output_dir or with --overwrite_output_dir."
        )
