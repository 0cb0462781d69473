"""Which rows a run sees, and in what order. Loader workers read and decode; the trainer does the rest."""

import contextlib
import itertools
import logging
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch.utils.data import Dataset, IterableDataset, Sampler

from multi_token.data.augmentation import Augmenter
from multi_token.data.dataset import Conversations, Example
from multi_token.data.records import Record
from multi_token.data.report import Report, allowed_bad_rows
from multi_token.data.sources import SAMPLE_ROWS
from multi_token.digests import digest
from multi_token.errors import InputError, MultiTokenError

logger = logging.getLogger(__name__)
_BATCHES_A_GROUP = 50
_SHUFFLE_BUFFER = 1_000
Row = tuple[int, int]  # A dataset, and a record in it.
_LONE_SHARE = 0.1  # With more answers than this that occur only once, they are free text and not labels.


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


@dataclass(eq=False)
class _Group:
    """Rows that must stay on one side."""

    rows: set[Row] = field(default_factory=set)
    answers: set[str] = field(default_factory=set)
    digests: set[str] = field(default_factory=set)

    @property
    def datasets(self) -> set[int]:
        return {dataset for dataset, _ in self.rows}


def cut_validation(reports: Sequence[Report], fraction: float, seed: int) -> tuple[list[Report], list[Report]]:
    """For each dataset, the report of the rows that stay, and that of the rows which are held out."""
    groups = sorted(_groups(reports), key=lambda group: digest((seed, min(group.digests))))
    total = sum(len(group.rows) for group in groups)
    wanted = max(1, round(fraction * total))
    left = Counter[str | int](answer for group in groups for answer in group.answers)  # And by dataset.
    left.update(dataset for group in groups for dataset in group.datasets)
    lone = sum(any(left[answer] == 1 for answer in group.answers) for group in groups)
    are_labels = lone <= _LONE_SHARE * len(groups)
    held_out: set[Row] = set()
    for turn, group in _in_turn(groups, left) if are_labels else ((1.0, group) for group in groups):
        if len(held_out) >= wanted and turn > 0:
            break
        needed: list[str | int] = [*group.datasets, *(group.answers if are_labels else ())]
        is_too_large = turn > 0 and held_out and len(held_out) + len(group.rows) > 1.5 * wanted
        if all(left[key] > 1 for key in needed) and not is_too_large and 2 * len(group.rows) <= total:
            held_out |= group.rows
            left.subtract(needed)
    if not held_out:
        raise MultiTokenError(
            "No validation rows can be cut: there are too few rows, or they all share their media, overlap or "
            "are of one group. "
            "Remove --validation_fraction, and give --eval_dataset_path."
        )
    logger.info("%d of %d rows are held out for validation.", len(held_out), total)
    cut = [{record for dataset, record in held_out if dataset == index} for index in range(len(reports))]
    kept = [report.only(set(report.good) - records) for report, records in zip(reports, cut, strict=True)]
    return kept, [report.only(records) for report, records in zip(reports, cut, strict=True)]


def _in_turn(groups: list[_Group], counts: Counter[str | int]) -> list[tuple[float, _Group]]:
    """One group of each answer at turn 0, and then each answer's groups evenly spread up to turn 1."""
    by_answer = defaultdict(list)
    for group in groups:
        by_answer[min(group.answers, key=lambda answer: (counts[answer], answer))].append(group)
    turns = [
        ((index + 0.5) / len(records) if index else 0, group)
        for records in by_answer.values()
        for index, group in enumerate(records)
    ]
    return sorted(turns, key=lambda pair: pair[0])


def _groups(reports: Sequence[Report]) -> list[_Group]:
    """Rows are joined by a media item, or by being equal."""
    leaders: dict[Row | str, Row | str] = {}

    def leader(member: Row | str) -> Row | str:
        while leaders.setdefault(member, member) != member:
            leaders[member] = leaders[leaders[member]]
            member = leaders[member]
        return member

    for dataset, report in enumerate(reports):
        for record, content, media in zip(report.good, report.digests, report.media, strict=True):
            for shared in (content, *media):
                leaders[leader(shared)] = leader((dataset, record))
    groups: defaultdict[Row | str, _Group] = defaultdict(_Group)
    for dataset, report in enumerate(reports):
        for record, content, answer in zip(report.good, report.digests, report.texts, strict=True):
            group = groups[leader((dataset, record))]
            group.rows.add((dataset, record))
            group.answers.add(answer)
            group.digests.add(content)
    return list(groups.values())
