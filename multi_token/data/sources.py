"""Opens a dataset in any supported container, and gives the records of one split."""

import glob
import itertools
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

import datasets
import pandas

from multi_token.data import folders
from multi_token.data.files import file_records, holds_rows
from multi_token.data.records import (
    ArrowRecords,
    Joined,
    Record,
    Records,
    Selection,
    Streamed,
    arrow_records,
    frame_rows,
    in_file,
    plain_row,
)
from multi_token.data.splits import SPLIT_COLUMNS, Splits, kind_of, split_of
from multi_token.errors import InputError, MultiTokenError, summary
from multi_token.media.tables import cell_of, column_key
from multi_token.settings.data import DataSettings

Rows = str | os.PathLike[str] | Iterable[Mapping[str, object]]  # Whatever --dataset_path takes, or rows in memory.
SAMPLE_ROWS = 1_000  # Decisions for a whole dataset are made from so many rows, so that they hold for a stream too.
_SPLIT_KEY = re.compile(rf'({"|".join(name for name in SPLIT_COLUMNS if "_" not in name)})[\s-]*"\s*:')
_NO_SPLIT = InputError("It names no split, though other rows do.")


def several_datasets(rows: Rows | Sequence[Rows]) -> list[Rows]:
    """A list of datasets as it is, and one dataset as a list of one."""
    kinds = (
        str | os.PathLike | list | datasets.Dataset | datasets.IterableDataset | datasets.DatasetDict | pandas.DataFrame
    )
    if isinstance(rows, list | tuple) and rows and all(isinstance(part, kinds) for part in rows):
        return cast(list[Rows], list(rows))
    return [cast(Rows, rows)]


def given_rows(rows: Rows | None, dataset_path: str | None) -> Rows:
    if rows is not None and dataset_path:
        raise MultiTokenError("Give rows or dataset_path, not both.")
    if (chosen := dataset_path if rows is None else rows) is None:
        raise MultiTokenError("--dataset_path is required. In Python, give rows.")
    return chosen


@dataclass
class Source:
    rows: Rows
    splits: Splits
    settings: DataSettings
    known_columns: Collection[str]
    streaming: bool = False
    plain: bool = True  # A run of release 0.2 goes on with values as its containers gave them.
    files: list[Path] = field(init=False, default_factory=list)  # Of rows, where they are local.

    def __post_init__(self) -> None:
        in_memory = not isinstance(self.rows, str | os.PathLike)
        self.name = "rows" if in_memory else str(self.rows)
        self._container_has_splits = False
        try:
            self.records = self._by_split_column(self._in_memory(self.rows) if in_memory else self._named())
        except InputError as error:
            raise MultiTokenError(f"{self.name}: {error}.") from error
        except Exception as error:  # Arrow, datasets and the decompressors raise many types.
            raise MultiTokenError(f"{self.name}: it cannot be read: {summary(error)}") from error

    def _in_memory(self, rows: Rows) -> Records:
        if isinstance(rows, datasets.DatasetDict | datasets.IterableDatasetDict):
            return self._joined({name: self._in_memory(rows[name]) for name in self._choose(list(rows))})
        if isinstance(rows, datasets.Dataset | datasets.IterableDataset):
            records = arrow_records(rows, Path.cwd(), self.plain)
            return records if self.streaming or isinstance(records, Sequence) else list(records)
        if isinstance(rows, pandas.DataFrame):
            cells = frame_rows(rows) if self.plain else rows.astype(object).where(rows.notna(), None).to_dict("records")
            rows = cast(Rows, cells)
        if isinstance(rows, Mapping) or not isinstance(rows, Iterable):
            raise InputError(
                f"give a list of rows, a dataset or a path, not a {type(rows).__name__}. "
                "For one row write [row], and for part of a dataset, dataset.select(range(N))"
            )
        return [
            Record(f"row {number}", plain_row(row) if self.plain else row, Path.cwd())
            for number, row in enumerate(rows, start=1)
        ]

    def _named(self) -> Records:
        path = Path(self.name).expanduser()
        if path.is_file():
            return self._from_files([path])
        if path.is_dir():
            return self._from_folder(path)
        if glob.escape(self.name) != self.name:
            files = sorted(Path(match) for match in glob.glob(str(path), recursive=True) if Path(match).is_file())
            if not files:
                raise InputError("no file matches it")
            files, self._container_has_splits = folders.files_in_split(files, self.splits, self.name)
            return self._from_files(files)
        if not re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?", self.name) or holds_rows(path):
            raise InputError("there is no such file or folder")
        return self._from_hub()

    def _from_hub(self) -> Records:
        repo, _, config = self.name.partition(":")
        try:
            names = self._choose(datasets.get_dataset_split_names(repo, config or None))
            parts = {
                name: datasets.load_dataset(repo, config or None, split=name, streaming=self.streaming)
                for name in names
            }
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"it is not a file or folder, and the hub did not supply it: {summary(error)}") from error
        return self._joined({name: arrow_records(part, Path.cwd(), self.plain) for name, part in parts.items()})

    def _from_folder(self, folder: Path) -> Records:
        if (folder / "state.json").is_file():
            return arrow_records(datasets.load_from_disk(str(folder)), folder, self.plain)
        if (folder / "dataset_dict.json").is_file():
            saved = datasets.load_from_disk(str(folder))
            return self._joined(
                {name: arrow_records(saved[name], folder, self.plain) for name in self._choose(list(saved))}
            )
        if files := folders.row_files(folder):
            files, self._container_has_splits = folders.files_in_split(files, self.splits, self.name, folder)
            return self._from_files(files)
        self._container_has_splits = True  # Or a split that was asked for has been refused.
        return folders.class_records(folder, self.splits, top_is_answer=bool(self.settings.answer_column))

    def _from_files(self, files: Sequence[Path]) -> Records:
        self.files, parts = list(files), {}
        for file in files:
            try:
                records = file_records(
                    file, self.known_columns, self.settings.encoding, streaming=self.streaming, plain=self.plain
                )
            except InputError as error:
                raise InputError(f"{file}: {error}" if len(files) > 1 else str(error)) from error
            parts[str(file)] = _with_folder_splits(records) if file.name.startswith("metadata.") else records
        return self._joined(parts)

    def _choose(self, present: Sequence[str]) -> list[str]:
        self._container_has_splits, chosen = True, self.splits.choose(present, self.name)
        return [name for name in present if name in chosen]

    def _joined(self, parts: dict[str, Records]) -> Records:
        if len(parts) == 1:
            return next(iter(parts.values()))
        if all(isinstance(part, Sequence) for part in parts.values()):
            return Joined(cast(dict[str, Sequence[Record]], parts))
        return Streamed(lambda: (in_file(name, record) for name, part in parts.items() for record in part))

    def _by_split_column(self, records: Records) -> Records:
        if not self.splits.usual and not self.splits.asked:
            return records
        names = self._split_names(records)
        if not (present := set(filter(None, names))) and not self._container_has_splits:
            self.splits.refuse_asked()
        chosen = self.splits.choose(present, self.name) if present else set()

        finish = self._needing_a_split if present else _unchanged
        if isinstance(records, Sequence):
            kept = [index for index, name in enumerate(names) if name is None or name in chosen]
            return Selection(records, kept, finish) if present else records

        def is_kept(record: Record) -> bool:
            return (name := self._split_of(record)) is None or name in chosen or bool(self.splits.find([name]))

        return Streamed(lambda: map(finish, filter(is_kept, records)))

    def _needing_a_split(self, record: Record) -> Record:
        is_unnamed = isinstance(record.parsed(), Mapping) and not self._split_of(record)
        return replace(record, content=_NO_SPLIT) if is_unnamed else record

    def _split_of(self, record: Record) -> str | None:
        if isinstance(record.content, str) and not _SPLIT_KEY.search(
            record.content.lower()
        ):  # Quicker than parsing it.
            return None
        return split_of(record.parsed(), [column_key(name) for name in self.settings.ignore_columns])

    def _split_names(self, records: Records) -> list[str | None]:
        """For each record. Of a stream, for as many as it takes to find the split or to doubt that there are any."""
        if isinstance(records, ArrowRecords):
            records = list(
                records.only([name for name in records.dataset.column_names if column_key(name) in SPLIT_COLUMNS])
            )
        if isinstance(records, Sequence):
            return [self._split_of(record) for record in records]
        names = map(self._split_of, records)
        found = list(itertools.islice(names, SAMPLE_ROWS))
        present = set(filter(None, found))
        while present and not self.splits.find(present) and (more := list(itertools.islice(names, SAMPLE_ROWS))):
            present.update(filter(None, more))
        return [*present]


def _unchanged(record: Record) -> Record:
    return record


def _with_folder_splits(records: Records) -> Records:
    """One metadata file may list files in train/ and in test/."""

    def with_split(record: Record) -> Record:
        row = record.parsed()
        folder = (
            re.split(r"[/\\]", str(cell_of(row, "file_name")).removeprefix("./"))[:-1] if isinstance(row, dict) else []
        )
        if not folder or cell_of(row, "split") is not None:
            return replace(record, content=row)
        return replace(record, content={"split": folder[0], **cast(dict[str, object], row)})

    marked = [with_split(record) for record in records]
    kinds = {kind_of(split_of(record.content, ()) or "") for record in marked}
    return marked if len(kinds - {None}) > 1 else records
