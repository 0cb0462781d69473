"""A run's mid-run saves: which there are, and whether one is whole."""

import json
import zipfile
from pathlib import Path

from multi_token.checkpoints.manifest import CARD, MANIFEST, read_manifest, verify_files
from multi_token.errors import MultiTokenError, summary
from multi_token.media.digests import file_hash
from multi_token.settings.text import read_json_object

RUN_SETTINGS = "run_settings.json"
STATE_FILES = "state_files.json"  # The SHA-256 of each file that the manifest does not list.
REFERENCE = "reference_margins.json"  # For DPO.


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
            return _damage_without_hashes(checkpoint)
        for name, expected in read_json_object(checkpoint / STATE_FILES).items():
            if file_hash(checkpoint / name) != expected:
                return f"{name} is cut or changed"
    except (MultiTokenError, OSError) as error:
        return summary(error).rstrip(".")
    return None


def _damage_without_hashes(checkpoint: Path) -> str | None:
    """Release 0.1 recorded none for these files, but torch's archives hold checksums of their own."""
    read_json_object(checkpoint / "trainer_state.json")
    ranks = int(str(read_json_object(checkpoint / RUN_SETTINGS)["world_size"]))
    needed = ["rng_state.pth"] if ranks == 1 else [f"rng_state_{rank}.pth" for rank in range(ranks)]
    if any(checkpoint.glob("optimizer_*.pt")):  # FSDP
        needed += [f"optimizer_{rank}.pt" for rank in range(ranks)]
    elif not any(checkpoint.glob("global_step*")):  # DeepSpeed keeps its own in there.
        needed += ["optimizer.pt", "scheduler.pt"]
    for file in [*(checkpoint / name for name in needed), *checkpoint.glob("global_step*/*.pt")]:
        try:
            with zipfile.ZipFile(file) as archive:
                if archive.testzip():
                    return f"{file.name} is changed"
        except zipfile.BadZipFile:
            return f"{file.name} is cut or changed"
    return None
