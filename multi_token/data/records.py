"""Records as a container gives them, each with the place where it stands."""

import bisect
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import datasets

from multi_token.data.values import by_feature, plain_row, were_whole
from multi_token.errors import InputError
from multi_token.settings.text import parse_json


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
