"""Which rows a run sees, and in what order. Loader workers read and decode; the trainer does the rest."""

import bisect
import contextlib
import hashlib
import itertools
import json
import logging
import os
import random
import re
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self, cast

import numpy as np
from accelerate.utils import gather_object
from torch.utils.data import Dataset, IterableDataset, Sampler

from multi_token.data.augmentation import Augmenter
from multi_token.data.dataset import Conversations, Example
from multi_token.data.records import Record
from multi_token.data.report import Report, allowed_bad_rows
from multi_token.data.sources import SAMPLE_ROWS
from multi_token.digests import digest
from multi_token.errors import InputError, MultiTokenError
from multi_token.media.source import Access, content_hash

logger = logging.getLogger(__name__)
_BATCHES_A_GROUP = 50
_SHUFFLE_BUFFER = 1_000
MANY_ROWS = 20_000
_LEDGER = "checked_rows.npz"
_UNREAD, _BAD = 0, 1  # In the ledger. Any other entry is a digest of the row and its media.
_FILE_NAME = re.compile(r"[^\n]{1,1000}\.\w{1,5}|\S{0,500}/\S{1,500}")


class Sample(NamedTuple):
    place: int  # Among the rows.
    seed: int  # For the random changes to its media.


class CheckedRows(Dataset[Example]):
    """The good rows of several datasets, one after another."""

    def __init__(
        self, datasets: Sequence[Conversations], reports: Sequence[Report], augmenter: Augmenter | None = None
    ) -> None:
        self.augmenter = augmenter
        self.places = [(data, place) for data, report in zip(datasets, reports, strict=True) for place in report.places]
        self.sizes = [len(report.places) for report in reports]
        self.longest_answer = max(report.longest_answer for report in reports)
        self.lengths = [length for report in reports for length in report.lengths]

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, sample: Sample | int) -> Example:
        index, seed = sample if isinstance(sample, Sample) else (sample, None)
        data, place = self.places[index]
        if self.augmenter and seed is not None:
            with contextlib.suppress(InputError):  # Slowed down, a clip may no longer fit.
                return data.example(place, self.augmenter.draw(seed))
        return data.example(place)


class EpochSampler(Sampler[Sample]):
    """The order depends only on the seed and the epoch, so a resumed run sees what an unbroken one would."""

    def __init__(
        self,
        sizes: Sequence[int],
        weights: Sequence[float],
        *,
        seed: int,
        epoch: Callable[[], int],
        group_size: int | None = None,
        lengths: Sequence[int] = (),
    ) -> None:
        """With a `group_size`, batches of that size hold rows of similar `lengths`."""
        self.sizes, self.seed, self.epoch, self.group_size, self.lengths = sizes, seed, epoch, group_size, lengths
        self.counts = [max(1, round(size * weight)) for size, weight in zip(sizes, weights, strict=True)]

    def __len__(self) -> int:
        return sum(self.counts)

    def __iter__(self) -> Iterator[Sample]:
        draws = enumerate(self._order(), start=1 + self.epoch() * len(self))
        return (Sample(index, seed=index + draw * sum(self.sizes)) for draw, index in draws)

    def _order(self) -> Iterator[int]:
        shuffler = random.Random(f"{self.seed} {self.epoch()}")
        order = []
        start = 0
        for size, count in zip(self.sizes, self.counts, strict=True):
            indices = range(start, start + size)
            order += [*indices] * (count // size) + shuffler.sample(indices, count % size)
            start += size
        shuffler.shuffle(order)
        if not self.group_size:
            return iter(order)
        size = self.group_size
        whole = len(order) - len(order) % self.group_size
        batches = []
        for first in range(0, whole, size * _BATCHES_A_GROUP):
            group = sorted(order[first : min(first + size * _BATCHES_A_GROUP, whole)], key=self.lengths.__getitem__)
            batches += [group[index : index + size] for index in range(0, len(group), size)]
        shuffler.shuffle(batches)
        return iter([index for batch in batches for index in batch] + order[whole:])


class StreamedRows(IterableDataset[Example]):
    """Draws from the datasets by weight, without end. Rows are checked as they come."""

    def __init__(
        self,
        datasets: Sequence[Conversations],
        weights: Sequence[float],
        *,
        seed: int,
        max_bad_rows: float,
        augmenter: Augmenter | None,
    ) -> None:
        self.augmenter = augmenter
        self.datasets, self.weights, self.seed, self.max_bad_rows = datasets, weights, seed, max_bad_rows

    def __iter__(self) -> Iterator[Example]:
        chooser = random.Random(self.seed)
        streams = [self._good_rows(data, random.Random(f"{self.seed} {n}")) for n, data in enumerate(self.datasets)]
        while True:
            yield next(chooser.choices(streams, self.weights)[0])

    def _good_rows(self, data: Conversations, shuffler: random.Random) -> Iterator[Example]:
        draws = itertools.count(self.datasets.index(data), len(self.datasets))
        while True:
            seen = bad = 0
            for record in _shuffled(data.records(), shuffler):
                seen += 1
                try:
                    alternatives = data.examples(record)
                except InputError as error:
                    bad += 1
                    # A fraction says little about fewer rows than were checked before the first step.
                    if bad > allowed_bad_rows(self.max_bad_rows, max(seen, SAMPLE_ROWS)):
                        raise MultiTokenError(
                            f"{bad} of {seen} rows were bad, which is past --max_bad_rows. {error}"
                        ) from error
                    logger.warning("Skipping bad row %d of %d read: %s", bad, seen, error)
                    continue
                if self.augmenter:
                    with contextlib.suppress(InputError):
                        alternatives = data.examples(record, change=self.augmenter.draw(next(draws)))
                yield from (example for examples in alternatives for example in examples)
            if seen == bad:
                raise MultiTokenError(f"{data.source.name} has no usable rows.")


def _shuffled(records: Iterator[Record], shuffler: random.Random) -> Iterator[Record]:
    """`datasets` shuffles in another order, and a run that was saved unfinished must go on in this one."""
    buffer: list[Record] = []
    for record in records:
        buffer.append(record)
        if len(buffer) > _SHUFFLE_BUFFER:
            yield buffer.pop(shuffler.randrange(len(buffer)))
    shuffler.shuffle(buffer)
    yield from buffer


class Draw(NamedTuple):
    examples: list[Example]
    checked: dict[int, int]  # For the ledger.
    problems: dict[int, str]


def is_large(datasets: Sequence[Conversations]) -> bool:
    return sum(map(_count, datasets)) > MANY_ROWS


def _count(data: Conversations) -> int:
    return len(cast(Sequence[Record], data.source.records))


class LazyRows(Dataset[Draw]):
    """The rows of a large run. Each is checked as it is drawn, so that the first step need not wait for them all.

    A row has a place in an epoch for each of its examples. The next good row stands in for a bad one.
    """

    def __init__(
        self,
        datasets: Sequence[Conversations],
        first: Sequence[Report],
        max_bad_rows: float,
        augmenter: Augmenter | None,
    ) -> None:
        self.datasets, self.augmenter = datasets, augmenter
        self.examples_a_row = [len(report.places) // len(set(report.good)) for report in first]
        self.sizes = [_count(data) * count for data, count in zip(datasets, self.examples_a_row, strict=True)]
        self.first_places = [0, *itertools.accumulate(self.sizes)]
        self.first_rows = [0, *itertools.accumulate(map(_count, datasets))]
        self.allowed = allowed_bad_rows(max_bad_rows, self.first_rows[-1])
        self.ledger, self.bad = np.zeros(self.first_rows[-1], np.int64), 0
        self.digest, self.file_times = _outline(datasets)

    @classmethod
    def after(
        cls,
        datasets: Sequence[Conversations],
        first: Sequence[Report],
        max_bad_rows: float,
        augmenter: Augmenter | None,
    ) -> Self | None:
        """None where the check of the `first` rows leaves a doubt that only a check of all can settle."""
        for report in first:
            counts = {len(list(places)) for _, places in itertools.groupby(report.places, lambda place: place.record)}
            if len(counts) != 1 or len(report.problems) > allowed_bad_rows(max_bad_rows, report.rows):
                return None
        return cls(datasets, first, max_bad_rows, augmenter)

    def __len__(self) -> int:
        return self.first_places[-1]

    def __getitem__(self, sample: Sample) -> Draw:
        part = bisect.bisect_right(self.first_places, sample.place) - 1
        data, count, draw = self.datasets[part], self.examples_a_row[part], Draw([], {}, {})
        first, slot = divmod(sample.place - self.first_places[part], count)
        for index in ((first + ahead) % _count(data) for ahead in itertools.count()):
            row = self.first_rows[part] + index
            try:
                examples = list(itertools.chain(*data.examples(data[index])))
                break
            except InputError as error:
                draw.checked[row], draw.problems[row] = _BAD, str(error)
                if len(draw.problems) > self.allowed:
                    return draw
        draw.checked[row] = _entry(examples)
        if self.augmenter:
            with contextlib.suppress(InputError):  # Slowed down, a clip may no longer fit.
                examples = list(itertools.chain(*data.examples(data[index], change=self.augmenter.draw(sample.seed))))
        return Draw(examples[slot % len(examples) :: count], draw.checked, draw.problems)

    def accept(self, draw: Draw) -> list[Example]:
        """In the process that trains. It names and counts each bad row once."""
        for row, problem in draw.problems.items():
            if self.ledger[row] != _BAD:
                self.bad += 1
                if self.bad > self.allowed:
                    raise MultiTokenError(
                        f"{self.bad} rows are bad, and --max_bad_rows allows {self.allowed}. "
                        f"`multi-token check-data` lists them all. The latest is {problem}"
                    )
                logger.warning("Skipping bad row %d of the %d that are allowed: %s", self.bad, self.allowed, problem)
        self.ledger[list(draw.checked)] = list(draw.checked.values())
        return draw.examples

    def save(self, checkpoint: Path | None) -> None:
        """Every rank calls it, and one of them with the folder."""
        self._take(np.maximum.reduce(gather_object([self.ledger])))
        if checkpoint:
            np.savez_compressed(checkpoint / _LEDGER, ledger=self.ledger, file_times=self.file_times)

    def load(self, checkpoint: Path) -> None:
        self._take(np.load(checkpoint / _LEDGER)["ledger"])

    def _take(self, ledger: np.ndarray) -> None:
        self.ledger, self.bad = ledger, int((ledger == _BAD).sum())

    def changed_row(self, checkpoint: Path) -> str | None:
        """One that the run has read, and that now reads otherwise. None is read if no file has been written to."""
        saved = np.load(checkpoint / _LEDGER)
        ledger = saved["ledger"]
        for row in np.flatnonzero(ledger != _UNREAD).tolist() if saved["file_times"] != self.file_times else ():
            part = bisect.bisect_right(self.first_rows, row) - 1
            data, entry = self.datasets[part], _BAD
            record = data[row - self.first_rows[part]]
            with contextlib.suppress(InputError):
                entry = _entry(list(itertools.chain(*data.examples(record))))
            if entry != ledger[row]:
                return f"{data.source.name}, {record.place}"
        return None


def _entry(examples: Sequence[Example]) -> int:
    return 2 + int(digest([example.digest for example in examples])[:15], 16)


def _outline(datasets: Sequence[Conversations]) -> tuple[str, str]:
    """A digest of every row with each file's size in place of its name, and one of the files' names and times."""
    content, times = hashlib.sha256(), hashlib.sha256()
    for record in itertools.chain.from_iterable(data.records() for data in datasets):
        leaves = _strings_and_rest(row) if isinstance(row := record.content, str) else list(_leaves(row, 32))
        for place, leaf in enumerate(leaves):
            if ("." in leaf or "/" in leaf) and _FILE_NAME.fullmatch(leaf) and (status := _status(record.root, leaf)):
                leaves[place] = str(status.st_size)
                times.update(f"{leaf!r} {status.st_mtime_ns} {status.st_ctime_ns}".encode())
        content.update("\0".join(leaves).encode(errors="backslashreplace") + b"\n")
    return content.hexdigest(), times.hexdigest()


def _strings_and_rest(line: str) -> list[str]:
    """A line of JSON with no escapes need not be parsed, which takes several times as long."""
    if "\\" in line:
        with contextlib.suppress(ValueError, RecursionError):
            return list(_leaves(json.loads(line), 32))
    return line.split('"')


def _leaves(value: object, depth: int) -> Iterator[str]:
    if isinstance(value, str | os.PathLike | int | float | None):
        yield str(value)
    elif isinstance(value, Mapping | list | tuple) and depth:
        for part in itertools.chain(*value.items()) if isinstance(value, Mapping) else value:
            yield from (part,) if type(part) is str else _leaves(part, depth - 1)
    else:
        with contextlib.suppress(InputError):
            yield content_hash(value)


def _status(root: Path, name: str) -> os.stat_result | None:
    try:
        status = os.stat(name if os.path.isabs(name) else f"{root}/{name}")
    except (OSError, ValueError):
        return next((file.stat() for file in Access(root).files_of(name)), None)  # It knows other spellings.
    return status if stat.S_ISREG(status.st_mode) else None
