"""Goes through a dataset as training will, and reports what a user should know of it."""

import functools
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from accelerate.utils import gather_object
from tqdm.auto import tqdm

from multi_token.data.dataset import Conversations, Example
from multi_token.data.records import Record
from multi_token.data.report import Place, Report, RowPreview, preview_row
from multi_token.digests import digest
from multi_token.errors import InputError, MissingFileError
from multi_token.inputs.collation import target_counts
from multi_token.inputs.conversation import END_THINK
from multi_token.inputs.feature_cache import FeatureCache, KnownLengths
from multi_token.modalities.signal import Signal, SignalNote

_MOST_THREADS = 8
_REMARKS = {
    "no media": "{count} row(s) have no media, such as {place}.",
    "split": "{count} row(s), such as {place}, are split by answer, because the chat template rewrites earlier turns.",
    "thinking": (
        "{count} row(s), such as {place}, have reasoning, but the template's generation prompt says not to reason. "
        "Give --enable_thinking."
    ),
}


class _Counted(NamedTuple):
    """One of a row's answers."""

    answers: list[tuple[int, ...]]  # For each of its examples, the turns that it learns.
    lengths: list[int]
    longest_answer: int
    items: list[tuple[str, str]]  # Each one's modality and digest.
    text: str
    digest: str
    notes: list[tuple[str, SignalNote]]  # Each signal's modality, and what reading it found.


class _Finding(NamedTuple):
    """What one row adds to the report. It holds no media, so that ranks can exchange it."""

    place: str
    counted: Sequence[_Counted] = ()
    remarks: Sequence[str] = ()
    unused: Sequence[str] = ()
    problem: str | None = None
    missing: Path | None = None  # Where a file that is missing was sought.


def check(
    data: Conversations, *, preview_rows: int = 0, limit: int | None = None, ranks: tuple[int, int] = (0, 1)
) -> Report:
    """`ranks` is this process's index and the number of processes that share the work."""
    lengths = _known_lengths(data)
    findings = _check_share(data, lengths, limit, ranks)
    if ranks[1] > 1:
        findings = [
            finding for group in itertools.zip_longest(*gather_object([findings])) for finding in group if finding
        ]
        if lengths:
            lengths.seen = dict(gather_object(list(lengths.seen.items())))
    if lengths and not ranks[0]:
        lengths.save()
    report, remarks = Report(data.source.name), defaultdict(list)
    for index, finding in enumerate(findings):
        _add(report, index, finding)
        for remark in finding.remarks:
            remarks[remark].append(finding.place)
    _note_signals(report, findings)
    report.previews = _previews(data, report.good[:preview_rows], lengths)
    if not report.items:
        remarks.pop("no media", None)
    report.warnings += [_REMARKS[kind].format(count=len(places), place=places[0]) for kind, places in remarks.items()]
    missing = [finding.missing for finding in findings if finding.missing]
    if 2 * len(missing) > len(missing) + sum(map(bool, report.media)):
        report.warnings.append(
            f"Most files are missing. They were sought in {missing[0].absolute()}. "
            "Give the folder where their paths start as --media_root."
        )
    return report


def _note_signals(report: Report, findings: Sequence[_Finding]) -> None:
    notes = [
        (finding.place, name, note)
        for finding in findings
        for counted in finding.counted[:1]
        for name, note in counted.notes
    ]
    layouts = Counter(f"{name}: {note.found}" for _, name, note in notes)
    report.notes += [f"{layout} ({count} items)" for layout, count in layouts.most_common(5)]
    if bridged := [(place, note.gaps) for place, _, note in notes if note.gaps]:
        report.warnings.append(
            f"{sum(gaps for _, gaps in bridged)} short gap(s) in {len(bridged)} signal(s) are bridged, "
            f"such as in {bridged[0][0]}."
        )


def _known_lengths(data: Conversations) -> KnownLengths | None:
    if not isinstance(data.store, FeatureCache):
        return None
    name = digest((os.path.abspath(data.source.name), data.source.splits, sorted(data.processor.modalities)))
    return KnownLengths(data.store.folder / "lengths" / f"{name}.json.gz")


def _check_share(
    data: Conversations, lengths: KnownLengths | None, limit: int | None, ranks: tuple[int, int]
) -> list[_Finding]:
    """Decoders and the tokenizer let other threads run. Encoders, and a plugin's code, get one thread only."""
    total = len(data.source.records) if isinstance(data.source.records, Sequence) else limit
    every = tqdm(itertools.islice(data.records(), limit), "Checking rows", total, leave=False, delay=1, disable=None)
    records = itertools.islice(every, ranks[0], None, ranks[1])
    check_row = functools.partial(_check_row, data, lengths)
    modalities = data.processor.modalities.values()
    if not all(modality.is_built_in() and modality.counts_rows and not modality.transcribes for modality in modalities):
        return list(map(check_row, records))
    findings: list[_Finding] = []
    with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1), "check") as threads:
        while some := list(itertools.islice(records, 16 * _MOST_THREADS)):
            findings += threads.map(check_row, some)
    return findings


def _check_row(data: Conversations, lengths: KnownLengths | None, record: Record) -> _Finding:
    unused: set[str] = set()
    try:
        alternatives = data.examples(record, unused, lengths=lengths)
    except InputError as error:
        missing = record.root if _missing_file(error) else None
        return _Finding(record.place, unused=tuple(unused), problem=str(error), missing=missing)
    return _Finding(
        record.place,
        tuple(_count(data, examples) for examples in alternatives),
        tuple(_remarks(data, alternatives[0])),
        tuple(unused),
    )


def _count(data: Conversations, examples: list[Example]) -> _Counted:
    last = examples[-1]
    prompts = [example.prompt for example in examples]
    items = [
        (span["media"]["modality"], span["media"]["digest"]) for span in last.prompt.spans if not span["first_row"]
    ]
    return _Counted(
        [prompt.answers for prompt in prompts],
        [len(prompt.ids) for prompt in prompts],
        max(target_counts(prompts)),
        items,
        last.answer.answer[:200],
        last.digest,
        [
            (media["modality"], SignalNote.model_validate_json(media["note"]))
            for media in (span["media"] for span in last.prompt.spans)
            if media["note"] and isinstance(data.processor.modalities[media["modality"]], Signal)
        ],
    )


def _add(report: Report, index: int, finding: _Finding) -> None:
    report.unused.update(finding.unused)
    report.problems += [finding.problem] if finding.problem else []
    for alternative, counted in enumerate(finding.counted):
        report.good.append(index)
        report.places += [Place(index, alternative, answers) for answers in counted.answers]
        report.lengths += counted.lengths
        report.longest_answer = max(report.longest_answer, counted.longest_answer)
        report.items.update(modality for modality, _ in counted.items)
        report.texts.append(counted.text)
        report.digests.append(counted.digest)
        report.media.append(tuple(content for _, content in counted.items))


def _previews(data: Conversations, rows: list[int], lengths: KnownLengths | None) -> list[RowPreview]:
    """A row is named once for each of its answers that is to be shown."""
    previews = []
    for index, record in enumerate(itertools.islice(data.records(), max(rows, default=-1) + 1)):
        for examples in data.examples(record, lengths=lengths)[: rows.count(index)] if index in rows else ():
            previews += [
                preview_row(record.place, example.prompt, data.processor.prompt_builder) for example in examples
            ]
    return previews


def _remarks(data: Conversations, examples: list[Example]) -> Iterator[str]:
    if not examples[-1].prompt.spans:
        yield "no media"
    if len(examples) > 1:
        yield "split"
    answer = examples[-1].answer
    if (answer.reasoning or END_THINK in answer.text) and data.processor.prompt_builder.renderer.forbids_thinking:
        yield "thinking"


def _missing_file(error: BaseException | None) -> str | None:
    if isinstance(error, MissingFileError) and error.name:
        return error.name
    return None if error is None else _missing_file(error.__cause__)
