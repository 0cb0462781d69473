"""A CSV or JSONL file that is written a chunk at a time, and that a later run can continue.

A hidden journal beside it has a line for each chunk, written before the chunk: what it answers, and what was written.
A file that replaces an earlier one grows under a hidden name, until it is whole.
"""

import contextlib
import csv
import io
import json
import os
import re
import secrets
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

from pydantic import JsonValue

from multi_token.errors import MultiTokenError
from multi_token.outputs import OutputFile, claim_file, writing_to

Line = Mapping[str, JsonValue]
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?")


class _Entry(NamedTuple):
    question: str  # A digest of the model, the settings and the chunk's rows.
    size: int
    checksum: int
    errors: int
    seed: int = 0  # Of its sampling, so that a chunk which a kill has cut comes out the same again.


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in (".csv", ".jsonl") or path.is_dir():
        raise MultiTokenError(f"--output_path must be a file that ends in .csv or .jsonl, not {path}.")


def as_cell(value: JsonValue) -> str:
    """With an apostrophe before what a spreadsheet would run as a formula."""
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


class ResumableFile:
    def __init__(
        self, path: Path, file: BinaryIO, journal: BinaryIO, columns: Sequence[str], *, may_restart: bool
    ) -> None:
        self.path, self.columns, self._file, self._journal = path, columns, file, journal
        self.may_restart = may_restart  # What does not fit is dropped, and not refused.
        self.errors = 0  # Rows so far that have one.
        self.seed = secrets.randbits(62)  # For the chunk that must now be appended.

    def holds(self, digests: Collection[str]) -> bool:
        """Whether the next chunk, known by any of these, is in the file already. Otherwise it must now be appended."""
        start, noted = self._file.tell(), self._journal.tell()
        self.seed += 2**20  # Each row of a chunk counts its own up from this.
        if (line := self._journal.readline()).endswith(b"\n"):
            entry = _Entry(*json.loads(line))
            self.seed = entry.seed
            if entry.question not in digests:
                self._refuse("was written with another model, other settings or other rows")
            elif len(content := self._file.read(entry.size)) == entry.size:
                if zlib.crc32(content) == entry.checksum:
                    self.errors += entry.errors
                    return True
                self._refuse("has been edited since it was written")
        self._file.seek(start)
        self._journal.seek(noted)
        return False

    def append(self, question: str, lines: Sequence[Line]) -> None:
        start = self._file.tell()
        errors = sum(bool(line["error"]) for line in lines)
        content = self._encode(lines, is_first=not start)
        if not content.startswith(self._file.read(len(content) + 1)):  # A kill leaves the start of these very lines.
            self._refuse("has been edited since it was written")
        entry = _Entry(question, len(content), zlib.crc32(content), errors, self.seed)
        self._file.seek(start)
        with writing_to(self.path):
            for file, written in ((self._journal, json.dumps(entry).encode() + b"\n"), (self._file, content)):
                file.write(written)
                file.truncate()
                file.flush()
                os.fsync(file.fileno())
        self.errors += errors

    def check_end(self) -> None:
        end = self._file.tell()
        if self._file.read(1):
            self._refuse("holds more than these rows")
            self._file.truncate(end)
            self._journal.truncate()

    def _encode(self, lines: Sequence[Line], *, is_first: bool) -> bytes:
        text = io.StringIO()
        if self.path.suffix.lower() == ".jsonl":
            text.writelines(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
        else:
            text.write("\ufeff" * is_first)  # Without it Excel does not read UTF-8.
            header = [[as_cell(name) for name in self.columns]] if is_first else []
            csv.writer(text).writerows(header + [[as_cell(line.get(name)) for name in self.columns] for line in lines])
        return text.getvalue().encode(errors="backslashreplace")  # A file's name need not be Unicode.

    def _refuse(self, reason: str) -> None:
        if not self.may_restart:
            raise MultiTokenError(f"{self.path} {reason}. Choose another --output_path, or give --overwrite.")


def _journal_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.progress")


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


@contextlib.contextmanager
def claim(path: Path, *, overwrite: bool) -> Iterator[OutputFile]:
    with claim_file(path, lambda target: _journal_of(target).exists()) as output:
        if _has_content(output.target) and not output.is_ours(output.target) and not overwrite:
            raise MultiTokenError(f"{path} exists. Choose another --output_path, or give --overwrite.")
        yield output


@contextlib.contextmanager
def open_resumable(output: OutputFile, columns: Sequence[str], *, overwrite: bool) -> Iterator[ResumableFile]:
    is_replacement = overwrite and _has_content(output.target)
    path = output.beside(".partial") if is_replacement else output.target
    mode = "r+b" if _has_content(path) and _journal_of(path).exists() else "w+b"
    with writing_to(output.path):
        journal, file = _journal_of(path).open(mode), path.open(mode)
    try:
        yield ResumableFile(output.path, cast(BinaryIO, file), cast(BinaryIO, journal), columns, may_restart=overwrite)
    finally:
        for opened in (file, journal):
            with contextlib.suppress(OSError):  # Each chunk has been flushed, or its failure has been reported.
                opened.close()
    if is_replacement:
        with writing_to(output.path):
            output.replace_with(path)
            _journal_of(path).replace(_journal_of(output.target))
