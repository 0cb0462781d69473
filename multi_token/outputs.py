"""The one way in which results are written. Every command and Python call follows these rules.

- A file that the command reads is never replaced. In an output folder, nor is a file that we did not write.
- The old result stays whole until the new one is.
- There is one writer at a time.
- An output that cannot be written is refused before the work starts.
"""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from multi_token.errors import MultiTokenError, summary

_LOCK = ".multi_token.lock"
_PARTIAL = ".partial"  # A result that is being written.
_COMPLETE = ".complete"  # A whole result that is being moved into its folder.
_OBSOLETE = ".obsolete.json"  # Inside that, the names that it makes obsolete.
_DISCARDED = ".discarded"


@dataclass(frozen=True)
class Inputs:
    """What a command reads. `files` may be lazy, since it is consumed only if something would be replaced."""

    files: Iterable[Path] = ()
    folders: Collection[Path] = ()  # Of datasets and models. Whatever else lies in them is the user's too.


def refuse_inputs(replaced: Collection[Path], inputs: Inputs) -> None:
    """Refuses if a file that would be replaced is an input, under any name or link."""
    files = [file for path in replaced for file in ([path] if path.is_file() else path.rglob("*")) if file.is_file()]
    by_identity = {_identity(file): file for file in files}
    for read in inputs.files if by_identity else ():
        if read.is_file() and (file := by_identity.get(_identity(read))):
            raise MultiTokenError(f"{file} is read by this command, so it cannot be replaced. Choose another output.")


def _identity(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_dev, status.st_ino


class OutputFile:
    """A claimed file. `is_ours` tells an earlier result of the same command from any other file."""

    def __init__(self, path: Path, is_ours: Callable[[Path], bool]) -> None:
        self.path = path
        self.is_ours = is_ours
        self.is_device = path.exists() and not path.is_file()  # Such as /dev/stdout, which cannot be replaced.
        self.target = path if self.is_device else path.resolve()  # A link is followed, and stays a link.

    def beside(self, suffix: str) -> Path:
        return _beside(self.target, suffix)

    def spare(self, inputs: Inputs) -> None:
        if not self.target.is_file():
            return
        refuse_inputs([self.path], inputs)
        if self.target.stat().st_size and not self.is_ours(self.target):
            for folder in inputs.folders:
                if self._lies_in(folder):
                    raise MultiTokenError(
                        f"{self.path} lies in {folder}, which this command reads from, and is not an earlier result. "
                        "Choose another output."
                    )

    def _lies_in(self, folder: Path) -> bool:
        places = (self.target, self.path.absolute().parent.resolve())
        if any(place.is_relative_to(folder.resolve()) for place in places):
            return True
        return folder.is_dir() and any(file.is_file() and file.samefile(self.target) for file in folder.iterdir())

    def write_text(self, text: str) -> None:
        with writing_to(self.path):
            content = text.encode(errors="replace")
            if self.is_device:
                self.path.write_bytes(content)
                return
            partial = self.beside(_PARTIAL)
            try:
                partial.write_bytes(content)
                self.replace_with(partial)
            finally:
                partial.unlink(missing_ok=True)

    def replace_with(self, whole: Path) -> None:
        if self.target.exists():
            shutil.copymode(self.target, whole)
        _flush(whole)
        whole.replace(self.target)
        _flush(self.target.parent)


@contextlib.contextmanager
def claim_file(path: Path, is_ours: Callable[[Path], bool]) -> Iterator[OutputFile]:
    output = OutputFile(path.expanduser(), is_ours)
    if output.path.is_dir():
        raise MultiTokenError(f"{path} is a folder. Give a file to write.")
    if output.is_device:
        yield output
        return
    with _parents_of(output.target), _locked(output.beside(".lock"), path):
        if output.target.exists() and not os.access(output.target, os.W_OK):
            raise MultiTokenError(f"{path} is read-only. Choose another output.")
        yield output


def starts_with(opening: bytes, holding: bytes = b"") -> Callable[[Path], bool]:
    """Recognises an earlier result by how it begins."""

    def is_ours(path: Path) -> bool:
        with path.open("rb") as file:
            head = file.read(1024)
        return head.startswith(opening) and holding in head

    return is_ours


class OutputFolder:
    """A claimed folder. Results are written in `staging`, and then `publish`ed.

    A folder that does not exist yet appears by one rename. In one that does, a result of several files is first
    renamed to `.complete`, where readers find it with `whole_folder`, and is then linked into place. If that is
    interrupted, the next writer finishes it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.recovered: Collection[str] = ()  # The names of a result that an interrupted writer had left complete.

    def refuse_foreign(self, names: Iterable[str], ours: Collection[str]) -> None:
        """Refuses if anything under these names in the folder is not one of `ours`, which are relative paths."""
        for name in names:
            path = self.path / name
            for file in sorted(path.rglob("*")) if path.is_dir() and not path.is_symlink() else [path]:
                relative = file.relative_to(self.path)
                is_ours = any(place.as_posix() in ours for place in (relative, *relative.parents))
                if (file.is_symlink() or file.is_file()) and not is_ours and not file.name.startswith("."):
                    raise MultiTokenError(
                        f"{self.path} holds {relative}, which would be replaced, but is not as we wrote it. "
                        "Move it, or choose another folder."
                    )

    @contextlib.contextmanager
    def staging(self, *, owner: bool = True) -> Iterator[Path]:
        """An empty folder to write in, which is removed if the writing fails. Of several ranks, one is the `owner`."""
        staging = self.path / _PARTIAL if self.path.exists() else _beside(self.path.resolve(), _PARTIAL)
        try:
            with writing_to(self.path):
                if owner:
                    shutil.rmtree(staging, ignore_errors=True)
                    staging.mkdir()
                yield staging
        finally:
            if owner:
                shutil.rmtree(staging, ignore_errors=True)

    def publish(self, staging: Path, *, replacing: Collection[str] = ()) -> None:
        """Makes the staged files the result. `replacing` names what we wrote before, all of which goes."""
        names = sorted(path.name for path in staging.iterdir())
        self.refuse_foreign(names, replacing)
        is_new = staging.parent != self.path
        if not is_new:
            obsolete = [name for name in replacing if name.partition("/")[0] not in names]
            (staging / _OBSOLETE).write_text(json.dumps(obsolete))
        for path in (*staging.rglob("*"), staging):
            _flush(path)
        published = staging.rename(self.path.resolve() if is_new else self.path / _COMPLETE)
        _flush(published.parent)
        self._finish_publishing()

    def _finish_publishing(self) -> list[str]:
        """Each step can be repeated after a kill."""
        complete = self.path / _COMPLETE
        if not complete.exists():
            return []
        for name in json.loads((complete / _OBSOLETE).read_text()):
            self._discard(name)
        entries = sorted(path for path in complete.iterdir() if path.name != _OBSOLETE)
        for entry in entries:  # Old files go first, so that a program that knows no `.complete` never meets a mixture.
            self._discard(entry.name)
        for entry in entries:
            if len(entries) == 1:
                entry.rename(self.path / entry.name)
            elif entry.is_dir():
                shutil.copytree(entry, self.path / entry.name, copy_function=_link)
            else:
                _link(entry, self.path / entry.name)
        _flush(self.path)
        self._discard(_COMPLETE)
        return [entry.name for entry in entries]

    def _discard(self, name: str) -> None:
        """A folder is renamed first, so that a kill leaves no half of it."""
        path, discarded = self.path / name, self.path / _DISCARDED
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(discarded, ignore_errors=True)
            shutil.rmtree(path.rename(discarded), ignore_errors=True)
            return
        path.unlink(missing_ok=True)
        if path.parent != self.path:
            with contextlib.suppress(OSError):
                path.parent.rmdir()  # If that was its last file.

    def contents(self) -> list[str]:
        """The names in the folder, without hidden ones."""
        return sorted(path.name for path in self.path.glob("[!.]*"))


@contextlib.contextmanager
def claim_folder(path: Path, *, create: bool = False) -> Iterator[OutputFolder]:
    """With `create` the folder exists during the work, and is removed again if nothing was written."""
    output = OutputFolder(path.expanduser())
    folder = output.path.resolve()
    if folder.exists() and not folder.is_dir():
        raise MultiTokenError(f"{path} is a file. Give a folder to write in.")
    with contextlib.ExitStack() as stack:
        stack.enter_context(_parents_of(folder))
        if not folder.exists() or (folder.name and os.access(folder.parent, os.W_OK)):
            stack.enter_context(_locked(_beside(folder, ".lock"), path))
        if create:
            stack.enter_context(_parents_of(folder / _LOCK))
        if folder.exists():  # A mounted folder may have another parent for each writer.
            stack.enter_context(_locked(folder / _LOCK, path))
            with writing_to(path):
                output.recovered = output._finish_publishing()
            for leftover in (_PARTIAL, _DISCARDED):
                shutil.rmtree(folder / leftover, ignore_errors=True)
        yield output


def whole_folder(folder: Path, key_file: str) -> Path:
    """Where to read the result that has this file, even if its writer was killed while moving it into place."""
    return folder / _COMPLETE if (folder / _COMPLETE / key_file).is_file() else folder


@contextlib.contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Words a failure to write. On a full disk, torch, safetensors and tokenizers each raise a type of their own."""
    try:
        yield
    except MultiTokenError:
        raise
    except Exception as error:
        is_from_the_disk = isinstance(error, OSError | RuntimeError) or "os error" in str(error)
        if not is_from_the_disk and type(error).__name__ != "SafetensorError":
            raise
        raise MultiTokenError(
            f"{path} cannot be written ({summary(error)}). Any earlier result is whole. "
            "Check the path and that the disk has room, then run the same command again."
        ) from error


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}{suffix}")


@contextlib.contextmanager
def _parents_of(path: Path) -> Iterator[None]:
    """Makes the missing folders, and afterwards removes those that have stayed empty."""
    missing = [folder for folder in path.parents if not folder.exists()]
    try:
        with writing_to(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        with contextlib.suppress(OSError):
            for folder in missing:
                folder.rmdir()


@contextlib.contextmanager
def _locked(lock_file: Path, output: Path) -> Iterator[None]:
    _probe(lock_file.parent, output)
    lock = FileLock(lock_file, timeout=0)
    with writing_to(output):
        try:
            lock.acquire()
        except Timeout as error:
            raise MultiTokenError(
                f"Another run is writing to {output}, or it is named twice. Stop that run, or choose another output."
            ) from error
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            lock_file.unlink()  # While it is held. filelock passes over a file that was removed as it waited.
        lock.release()


def _probe(folder: Path, output: Path) -> None:
    with writing_to(output), tempfile.TemporaryFile(dir=folder, prefix=".", buffering=0) as file:
        file.write(bytes(4096))


def _link(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # Some file systems have no hard links.
        shutil.copyfile(source, target)
        _flush(Path(target))


def _flush(path: Path) -> None:
    if path.is_file() or os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
