"""Records as a container gives them, each with its place, and with values as plain as in a line of JSON."""

import bisect
import datetime
import decimal
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import datasets
import numpy as np
import pandas
from torch import Tensor

from multi_token.errors import InputError
from multi_token.settings.text import parse_json

_LONGEST_ANSWER = 100  # A longer list of numbers is media, which are left as they are.


@dataclass(frozen=True, slots=True)
class Record:
    place: str  # Such as "line 3".
    content: object  # A mapping, a line of JSON, or the InputError met in reading it.
    root: Path  # Where its relative paths start.

    def parsed(self) -> object:
        """The mapping, or else the error."""
        try:
            return parse_json(self.content) if isinstance(self.content, str) else self.content
        except InputError as error:
            return error

    def columns(self) -> Mapping[str, object]:
        return content if isinstance(content := self.parsed(), Mapping) else {}


Records = Iterable[Record]  # A sequence, unless it is streamed.


class Streamed:
    """Can be read again from its start."""

    def __init__(self, start: Callable[[], Iterator[Record]]) -> None:
        self.start = start

    def __iter__(self) -> Iterator[Record]:
        return self.start()


class Selection(Sequence[Record]):
    """Some records of a sequence, which are changed by `finish` only when they are read."""

    def __init__(self, records: Sequence[Record], indices: Sequence[int], finish: Callable[[Record], Record]) -> None:
        self.records, self.indices, self.finish = records, indices, finish

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Record:  # type: ignore[override]
        return self.finish(self.records[self.indices[index]])


class Joined(Sequence[Record]):
    """Several files' records, one after another, with the file's name in each place."""

    def __init__(self, parts: dict[str, Sequence[Record]]) -> None:
        self.names, self.parts = list(parts), list(parts.values())
        self.starts = [0, *itertools.accumulate(map(len, self.parts))]

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: int) -> Record:  # type: ignore[override]
        part = bisect.bisect_right(self.starts, index) - 1
        return in_file(self.names[part], self.parts[part][index - self.starts[part]])


def in_file(name: str, record: Record) -> Record:
    return replace(record, place=f"{name}, {record.place}")


class ArrowRecords(Sequence[Record]):
    """Rows stay on disk until they are asked for, media columns stay undecoded, and class labels become their names."""

    def __init__(self, dataset: datasets.Dataset | datasets.IterableDataset, root: Path, *, plain: bool = True) -> None:
        features, self.root, self.plain = dataset.features or {}, root, plain
        self.features, self.counted = features, list[str]()
        self.labels = {name: kind.names for name, kind in features.items() if isinstance(kind, datasets.ClassLabel)}
        if getattr(dataset, "format", {}).get("type") != "custom":  # A transform expects decoded media.
            dataset = dataset.with_format(None)
            for column, feature in features.items():
                if _undecoded(feature) != feature and re.search(r"\b(Image|Audio|Video)\(", repr(feature)):
                    dataset = dataset.cast_column(column, _undecoded(feature))
            floats = [
                name
                for name, kind in features.items()
                if getattr(kind, "dtype", "").startswith("float") and isinstance(kind, datasets.Value)
            ]
            most = None if isinstance(dataset, datasets.Dataset) else 1000
            self.counted = [name for name in floats if plain and were_whole(itertools.islice(dataset[name], most))]
        self.dataset = dataset

    def only(self, columns: Sequence[str]) -> Iterable[Record]:
        """The rows with just these columns, which is quick to read."""
        return ArrowRecords(self.dataset.with_format(None).select_columns(columns), self.root) if columns else ()

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Record:  # type: ignore[override]
        return self._record(index, self.dataset[index])

    def __iter__(self) -> Iterator[Record]:
        return itertools.starmap(self._record, enumerate(self.dataset))

    def _record(self, index: int, row: dict[str, object]) -> Record:
        for column, names in self.labels.items():
            if isinstance(label := row.get(column), int):
                row[column] = names[label] if label in range(len(names)) else None
        if not self.plain:
            return Record(f"row {index + 1}", row, self.root)
        for column in self.counted:
            if isinstance(number := row[column], float) and number.is_integer():
                row[column] = int(number)
        return Record(f"row {index + 1}", plain_row(by_feature(row, self.features), typed=True), self.root)


def _undecoded(feature: object) -> object:
    if isinstance(feature, datasets.Image | datasets.Audio | datasets.Video):
        return type(feature)(decode=False)
    return datasets.List(_undecoded(feature.feature)) if isinstance(feature, datasets.List) else feature


def arrow_records(dataset: datasets.Dataset | datasets.IterableDataset, root: Path, plain: bool) -> Records:
    records = ArrowRecords(dataset, root, plain=plain)
    return Streamed(records.__iter__) if isinstance(dataset, datasets.IterableDataset) else records


def plain_row(row: object, *, typed: bool = False) -> object:
    """`typed` is for Arrow, which gives every object in a column the keys of all, and one type of number to a key."""
    return {key: plain_value(value, typed) for key, value in row.items()} if isinstance(row, Mapping) else row


def plain_value(value: object, typed: bool = False, *, is_field: bool = False) -> object:
    if value is pandas.NA or value is pandas.NaT:
        return None
    if isinstance(value, Tensor) and not value.ndim:
        value = (
            value.detach().cpu().float().numpy() if value.is_floating_point() and value.itemsize < 8 else value.item()
        )
    if isinstance(value, np.ndarray) and (not value.ndim or value.dtype.kind in "OU" or value.shape == (0,)):
        value = list(value) if value.ndim else value[()]
    if isinstance(value, np.datetime64):
        value = pandas.Timestamp(value)
    if isinstance(value, np.generic):  # A narrow float prints as the shortest decimal that it stands for.
        value = float(str(value)) if isinstance(value, np.floating) else value.item()
    if isinstance(value, float) and typed and is_field and value.is_integer():
        return int(value)
    if isinstance(value, datetime.datetime):
        is_day = value.time() == datetime.time() and not value.tzinfo
        return value.date().isoformat() if is_day else value.isoformat(" ")
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal):
        return str(value)
    if isinstance(value, Mapping):
        fields = ((key, plain_value(entry, typed, is_field=True)) for key, entry in value.items())
        return {key: entry for key, entry in fields if entry is not None or not typed}
    if isinstance(value, list) and not (len(value) > _LONGEST_ANSWER and type(value[0]) in (int, float)):
        return [plain_value(entry, typed) for entry in value]
    return value


def by_feature(value: object, feature: object) -> object:
    """A class label as its name, and a narrow float in its own type, at any depth."""
    if isinstance(feature, datasets.ClassLabel) and isinstance(value, int):
        return feature.names[value] if value in range(len(feature.names)) else None
    if isinstance(feature, datasets.Value) and feature.dtype in ("float16", "float32") and isinstance(value, float):
        return np.dtype(feature.dtype).type(value)
    if isinstance(feature, Mapping) and isinstance(value, Mapping):
        return {key: by_feature(entry, feature.get(key)) for key, entry in value.items()}
    inner = getattr(feature, "feature", None)
    if isinstance(value, list) and inner and (len(value) <= _LONGEST_ANSWER or not isinstance(inner, datasets.Value)):
        return [by_feature(entry, inner) for entry in value]
    return value


def were_whole(column: Iterable[float | None]) -> bool:
    """Whether these floats were whole numbers until a table needed a way to mark the empty cells among them."""
    numbers = np.array(list(column), float)
    is_empty = np.isnan(numbers)
    return bool(is_empty.any() and np.isfinite(present := numbers[~is_empty]).all() and (present % 1 == 0).all())


def frame_rows(frame: pandas.DataFrame) -> list[object]:
    columns = []
    for _, series in frame.items():
        is_counted = series.dtype.kind == "f" and were_whole(series.to_numpy(float, na_value=np.nan))
        cells = zip(series.array, series.isna(), strict=True)
        columns.append([None if is_empty else int(cell) if is_counted else cell for cell, is_empty in cells])
    # Arrow hands pandas its lists as arrays.
    typed = any(isinstance(cell, np.ndarray) and cell.dtype == object for column in columns for cell in column)
    return [
        plain_row(dict(zip(frame.columns, cells, strict=True)), typed=typed) for cells in zip(*columns, strict=True)
    ]
