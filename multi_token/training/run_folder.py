"""The output folder: whether a run there may start, resume or be replaced."""

import contextlib
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from multi_token.checkpoints.folder import (
    CHECKPOINT_NAMES,
    LOSS_PLOT,
    TRAINER_STATE,
    UNFINISHED,
    UNFINISHED_OVERWRITE,
    own_files,
)
from multi_token.checkpoints.manifest import MANIFEST
from multi_token.errors import MultiTokenError
from multi_token.outputs import Inputs, OutputFolder, claim_folder, refuse_inputs
from multi_token.settings.text import read_json_object
from multi_token.training import saves
from multi_token.training.defaults import Defaults
from multi_token.training.identity import Identity
from multi_token.training.migrations import defaults_of, half_moved_files
from multi_token.training.saves import RUN_SETTINGS, find_damage, saved_checkpoints, step_of

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def claim_run_folder(path: Path, *, overwrite: bool) -> Iterator["RunFolder"]:
    """Locks the folder, and only then looks at what it holds. Of several ranks the first does so."""
    if os.environ.get("RANK", "0") != "0":
        yield RunFolder(OutputFolder(path), overwrite=overwrite)
        return
    with claim_folder(path, create=True) as output:
        folder = RunFolder(output, overwrite=overwrite)
        folder.check_may_write()
        yield folder


class RunFolder:
    """An earlier model stays until the new one is whole, and an earlier run's saves until the new run has one."""

    def __init__(self, output: OutputFolder, *, overwrite: bool) -> None:
        self.output, self.path, self.overwrite = output, output.path, overwrite
        self._superseded: list[Path] = []

    @property
    def has_model(self) -> bool:
        return (self.path / MANIFEST).exists()

    def check_may_write(self) -> None:
        # A run that was killed just as it finished may finish again.
        was_finishing = (self.path / UNFINISHED).exists() and not (self.path / UNFINISHED_OVERWRITE).exists()
        if not was_finishing:
            self._keep_finished_model()
        self.output.refuse_foreign([*CHECKPOINT_NAMES, LOSS_PLOT, TRAINER_STATE], self._model_files())
        numbered = [path for path in self.path.glob("checkpoint-*") if saves.is_numbered(path)]
        self.output.refuse_foreign([path.name for path in numbered], [one.name for one in saved_checkpoints(self.path)])

    def _model_files(self) -> list[str]:
        return own_files(self.path) or half_moved_files(self.path)

    def _keep_finished_model(self) -> None:
        if self.has_model and not self.overwrite:
            raise MultiTokenError(
                f"{self.path} already holds a finished model. "
                "Choose another --output_dir, or pass --overwrite_output_dir."
            )

    def spare(self, inputs: Inputs) -> None:
        replaced = [self.path / name for name in self._model_files()] + saved_checkpoints(self.path)
        refuse_inputs(replaced, inputs)

    def _unfinished_saves(self) -> list[Path]:
        is_marked = any((self.path / mark).exists() for mark in (UNFINISHED, UNFINISHED_OVERWRITE))
        return saved_checkpoints(self.path) if is_marked or not self.has_model else []

    def stored_defaults(self, asked: object) -> Defaults:
        """Those of the run that would be resumed, or else today's."""
        unfinished = [] if str(asked).lower() == "false" else self._unfinished_saves()
        for save in [Path(str(asked)), *reversed(unfinished)]:
            with contextlib.suppress(MultiTokenError, OSError):
                return defaults_of(read_json_object(save / RUN_SETTINGS))
        return Defaults()

    def resume_point(self, identity: Identity, asked: object) -> Path | None:
        """The save to go on from. Refuses if the run would have to remove what is not ours."""
        resume = self._find_resume_point(identity, asked)
        if resume is None:
            self._keep_finished_model()
        reached = read_json_object(resume / TRAINER_STATE)["global_step"] if resume else -1
        self._superseded = [save for save in saved_checkpoints(self.path) if step_of(save) > int(str(reached))]
        for save in self._superseded:
            self.output.refuse_foreign([save.name], saves.own_names(save))
        return resume

    def _find_resume_point(self, identity: Identity, asked: object) -> Path | None:
        """Even with `overwrite` an unfinished run of the same settings goes on, so that no work is lost."""
        choice = str(asked).lower()
        if choice not in ("none", "true", "false"):
            _check_same_run(Path(str(asked)), identity, insisting=True)
            return Path(str(asked))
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
            _check_same_run(saved[-1], identity, insisting=False)
        except MultiTokenError:
            if self.overwrite:
                return None
            raise
        return saved[-1]

    def publish_save(self, staging: Path, step: int, *, most: int | None, best: int | None) -> None:
        """`staging` holds the folder of this step's save. All but the `most` latest saves and the best then go."""
        saves.record_state_files(staging / f"checkpoint-{step}")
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
                self.output.refuse_foreign([save.name], saves.own_names(save))
                yield save.name


def _check_same_run(checkpoint: Path, identity: Identity, *, insisting: bool) -> None:
    if not (checkpoint / RUN_SETTINGS).is_file():
        raise MultiTokenError(
            f"{checkpoint} is not a mid-run checkpoint. To start from a model, use --model_lora_path."
        )
    if insisting and (damage := find_damage(checkpoint)):
        raise MultiTokenError(f"{checkpoint} is damaged: {damage}. Resume from an earlier one.")
    if change := identity.difference(checkpoint, insisting=insisting):
        raise MultiTokenError(
            f"{checkpoint} cannot be resumed, because {change}. Restore it, "
            "or start afresh with another --output_dir or with --overwrite_output_dir."
        )
