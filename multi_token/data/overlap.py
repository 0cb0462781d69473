"""Which rows show the same thing, though their files or their times differ."""

import functools
import hashlib
import itertools
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from multi_token.data.dataset import Conversations
from multi_token.data.records import Record
from multi_token.data.report import Report
from multi_token.digests import file_digest
from multi_token.errors import InputError
from multi_token.inputs.conversation import items_of
from multi_token.inputs.messages import is_blank
from multi_token.media.excerpt import Excerpt
from multi_token.media.image import decode_image
from multi_token.media.source import Access
from multi_token.media.tables import cell_of, column_key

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
