"""Keeps validation rows apart from training rows: finds the rows that show the same thing, and cuts between them."""

import functools
import hashlib
import itertools
import logging
import math
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from multi_token.data.dataset import Conversations
from multi_token.data.records import Record
from multi_token.data.report import Report
from multi_token.digests import digest, file_digest
from multi_token.errors import InputError, MultiTokenError
from multi_token.inputs.conversation import items_of
from multi_token.inputs.messages import is_blank
from multi_token.media.excerpt import Excerpt
from multi_token.media.image import decode_image
from multi_token.media.source import Access
from multi_token.media.tables import cell_of, column_key

logger = logging.getLogger(__name__)
Row = tuple[int, int]  # A dataset, and a record in it.
_LONE_SHARE = 0.1  # With more answers than this that occur only once, they are free text and not labels.
_TOUCHING_SECONDS = 1e-3  # One stretch may start where another ends, as far as rounded times tell.


class _Stretch(NamedTuple):
    source: str
    start: float = 0.0
    end: float = math.inf


def link_shared_media(datasets: Sequence[Conversations], reports: Sequence[Report]) -> None:
    """Gives rows one more entry of `Report.media` in common, where their pixels are equal or their times overlap."""
    by_source = defaultdict(list)
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1), "overlap") as threads:
        for data, report in zip(datasets, reports, strict=True):
            records = list(itertools.islice(data.records(), max(report.good, default=-1) + 1))
            found = threads.map(functools.partial(_stretches, data), (records[index] for index in report.good))
            for row, stretches in enumerate(found):
                for stretch in stretches:
                    by_source[stretch.source].append((stretch, report, row))
    for source, entries in by_source.items():
        _link(source, sorted(entries, key=lambda entry: entry[0]))


def _link(source: str, entries: list[tuple[_Stretch, Report, int]]) -> None:
    """Each stretch is linked with the earlier one of each dataset that reaches furthest, if it overlaps that."""
    furthest: dict[int, tuple[_Stretch, Report, int]] = {}
    for stretch, report, row in entries:
        for earlier, other, other_row in furthest.values():
            if stretch.start < earlier.end - _TOUCHING_SECONDS:
                link = f"{source} {earlier.start} {id(other)}"
                for holder, place in ((report, row), (other, other_row)):
                    holder.media[place] += () if link in holder.media[place] else (link,)
        if id(report) not in furthest or stretch.end > furthest[id(report)][0].end:
            furthest[id(report)] = stretch, report, row


def _stretches(data: Conversations, record: Record) -> list[_Stretch]:
    found = []
    for item in items_of(data.parse(record)):
        modality = data.processor.modalities[item.modality]
        if modality.is_built_in() and (modality.takes_times or modality.media_type == "image"):
            content = modality.read(item.given, Access(item.root))
            if modality.media_type == "image":
                picture = decode_image(content)
                found.append(_Stretch(f"{picture.size} {_digest(picture.tobytes())}"))
            elif isinstance(content, Excerpt):
                found.append(_Stretch(_digest(content.source), content.start, content.end))
            elif isinstance(content, bytes):
                found.append(_Stretch(_digest(content)))
    return found


def _digest(source: Path | bytes) -> str:
    return file_digest(source) if isinstance(source, Path) else hashlib.sha256(source).hexdigest()


def link_groups(data: Conversations, report: Report, column: str) -> None:
    """Likewise for rows with the same value in a column."""
    for row, index in enumerate(report.good):
        if is_blank(value := cell_of(data[index].parsed(), column_key(column))):
            problem = InputError(f"It has nothing under {column}, which --validation_group names.")
            raise data.blame(data[index], problem)
        report.media[row] += (f"group {str(value).strip()}",)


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
