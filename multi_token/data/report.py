"""What checking a dataset found, with a preview of rows exactly as the model reads them."""

import itertools
import logging
import re
from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import TypedDict

from multi_token.errors import MultiTokenError
from multi_token.inputs.prompt import IGNORE, Prompt
from multi_token.inputs.template import PromptBuilder

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # A terminal would obey it.
logger = logging.getLogger(__name__)
_COMMONEST = 10


@dataclass(frozen=True)
class RowPreview:
    place: str
    stretches: list[tuple[str, bool]]  # Each text, and whether it is learned.
    media_tokens: list[int]

    def as_json(self) -> dict[str, object]:
        return {
            "row": self.place,
            "text": "".join(text for text, _ in self.stretches),
            "learned": [text for text, is_learned in self.stretches if is_learned],
            "media_tokens": self.media_tokens,
        }

    def describe(self) -> str:
        tokens = f" Its media take {' + '.join(map(str, self.media_tokens))} tokens." if self.media_tokens else ""
        text = "".join(f"[[{text}]]" if is_learned else text for text, is_learned in self.stretches)
        text = _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text)
        lines = "".join(f"\n  | {line}" for line in text.rstrip("\n").split("\n"))
        return f"{self.place}, with what is learned in [[ ]].{tokens}{lines}"


def preview_row(place: str, prompt: Prompt, prompt_builder: PromptBuilder) -> RowPreview:
    spans = {
        position: span["start"]
        for span in prompt.spans
        for position in range(span["start"], span["start"] + span["length"])
    }
    by_start = {span["start"]: span for span in prompt.spans}
    media_tokens: list[int] = []
    stretches: list[tuple[str, bool]] = []
    ids: list[int] = []
    decoded = ""
    kinds = itertools.groupby(range(len(prompt.ids)), lambda at: (spans.get(at), prompt.labels[at] != IGNORE))
    for (start, is_learned), positions in kinds:
        if start is None:  # Decoded with all before it, or a leading space would be lost.
            ids += [prompt.ids[position] for position in positions]
            before = decoded
            decoded = prompt_builder.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)
            stretches.append((decoded[len(before) :], is_learned))
            continue
        span = by_start[start]
        space = " " * prompt_builder.decode(span.get("token_ids", [])).startswith(" ")  # A description takes it in.
        stretches.append((space + prompt_builder.modalities[span["media"]["modality"]].placeholder, False))
        media_tokens += [] if span["first_row"] else [0]
        media_tokens[-1] += span["length"]
    return RowPreview(place, stretches, media_tokens)


def allowed_bad_rows(max_bad_rows: float, rows: int) -> int:
    """`max_bad_rows` is a count, or below 1 a fraction of the rows."""
    return int(max_bad_rows if max_bad_rows >= 1 else max_bad_rows * rows)


@dataclass(frozen=True)
class Place:
    """Finds one example again."""

    record: int
    alternative: int = 0  # Which of a row's several answers.
    answers: tuple[int, ...] = ()  # The turns that it learns.


@dataclass
class Report:
    name: str
    good: list[int] = field(default_factory=list)  # For each usable row, the index of its record.
    problems: list[str] = field(default_factory=list)  # One for each bad row.
    places: list[Place] = field(default_factory=list)  # Of the examples. A row that is split has several.
    lengths: list[int] = field(default_factory=list)  # Their token counts.
    longest_answer: int = 0  # The most tokens that one example learns.
    items: Counter[str] = field(default_factory=Counter)
    texts: list[str] = field(default_factory=list)  # The start of each good row's last answer.
    unused: set[str] = field(default_factory=set)
    previews: list[RowPreview] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # How items were read.
    digests: list[str] = field(default_factory=list)  # Of each good row's text and media.
    media: list[tuple[str, ...]] = field(default_factory=list)  # The digests of each good row's items.

    @property
    def rows(self) -> int:
        return len(self.good) + len(self.problems)

    @property
    def answers(self) -> Counter[str]:
        return Counter(self.texts)

    def only(self, records: Set[int]) -> "Report":
        """With just the rows of these records."""
        rows = [record in records for record in self.good]
        examples = [place.record in records for place in self.places]
        return replace(
            self,
            good=list(compress(self.good, rows)),
            texts=list(compress(self.texts, rows)),
            digests=list(compress(self.digests, rows)),
            media=list(compress(self.media, rows)),
            places=list(compress(self.places, examples)),
            lengths=list(compress(self.lengths, examples)),
        )

    def describe(self) -> str:
        lines = [f"{self.name}: {self.rows} rows, {len(self.good)} good, {len(self.problems)} bad"]
        lines += [f"  {name}: {count} items" for name, count in self.items.items()]
        lines += [f"  {note}" for note in self.notes]
        if ordered := sorted(self.lengths):
            lines.append(f"  tokens a row: min {ordered[0]}, median {ordered[len(ordered) // 2]}, max {ordered[-1]}")
            commonest = ", ".join(
                f"{answer[:60]!r} ({count})" for answer, count in self.answers.most_common(_COMMONEST)
            )
            lines.append(f"  commonest of {len(self.answers)} answers: {commonest}")
        lines += [f"  unused: {', '.join(sorted(self.unused))}"] if self.unused else []
        lines += [f"  {warning}" for warning in self.warnings]
        return "\n".join([*lines, *(row.describe() for row in self.previews), *self.problems])

    def enforce(self, max_bad_rows: float) -> None:
        """Refuses, or logs what a user should know."""
        if not self.rows:
            raise MultiTokenError(f"{self.name} has no rows.")
        first = " ".join([*self.problems[:1], *(warning for warning in self.warnings if "--media_root" in warning)])
        if not self.good:
            raise MultiTokenError(f"All {self.rows} rows are bad. The first is {first}")
        allowed = allowed_bad_rows(max_bad_rows, self.rows)
        if len(self.problems) > allowed:
            raise MultiTokenError(
                f"{len(self.problems)} of {self.rows} rows are bad, and --max_bad_rows allows {allowed}. "
                f"`multi-token check-data` lists them all. The first is {first}"
            )
        for problem in self.problems[:20]:
            logger.warning("Skipping %s", problem)
        if self.problems:
            logger.warning("Skipping %d bad rows of %d in %s.", len(self.problems), self.rows, self.name)
        for note in self.notes:
            logger.info("%s: %s.", self.name, note)
        if self.unused:
            logger.info("%s: unused: %s.", self.name, ", ".join(sorted(self.unused)))
        for warning in self.warnings:
            logger.warning("%s: %s", self.name, warning)

    def note_overlap(self, training: Sequence["Report"]) -> None:
        rows = {digest for report in training for digest in report.digests}
        items = {digest for report in training for digests in report.media for digest in digests}
        same = sum(digest in rows for digest in self.digests)
        sharing = sum(not items.isdisjoint(digests) for digests in self.media)
        if same or sharing:
            self.warnings.append(
                f"Of its {len(self.good)} evaluation rows, {same} also occur in the training rows, and {sharing} have "
                "media that do. Scores on them will flatter the model."
            )


class Summary(TypedDict):
    rows: int
    good: int
    examples: list[dict[str, object]]
    answers: dict[str, int]
    unused: list[str]
    notes: list[str]
    warnings: list[str]
    problems: list[str]


def summarise(reports: Sequence[Report]) -> Summary:
    return {
        "rows": sum(report.rows for report in reports),
        "good": sum(len(report.good) for report in reports),
        "examples": [row.as_json() for report in reports for row in report.previews],
        "answers": dict(sum((report.answers for report in reports), Counter[str]()).most_common(_COMMONEST)),
        "unused": sorted({name for report in reports for name in report.unused}),
        "notes": [f"{report.name}: {note}" for report in reports for note in report.notes],
        "warnings": [f"{report.name}: {warning}" for report in reports for warning in report.warnings],
        "problems": [problem for report in reports for problem in report.problems],
    }
