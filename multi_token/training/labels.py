"""Finds what the rows say of their items, and a fitting head for each thing that they say."""

import contextlib
import json
import re
import statistics
import string
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from multi_token.data.dataset import Conversations
from multi_token.data.records import Record
from multi_token.digests import digest
from multi_token.errors import InputError, MultiTokenError, quoted
from multi_token.inputs.conversation import asked_text, items_of
from multi_token.inputs.messages import is_blank
from multi_token.media.tables import cell_of, column_key
from multi_token.projectors.description import (
    NUMBER,
    Head,
    LabelHead,
    NumberHead,
    TagsHead,
    fill,
    question_key,
    split_tags,
)

ANSWER, DESCRIPTION = "answer", "description"
MOST_LABELS = 10_000
_FEWEST_ROWS, _ROWS_A_LABEL, _LONGEST_LABEL, _MOST_QUESTIONS = 20, 4, 8, 5
_FEW_NUMBERS = 10  # So many different whole numbers, or fewer, are taken as names of classes.


@dataclass(frozen=True)
class LabelledRow:
    """A row that asks one question about one item."""

    item: str | None  # Tells one file from another. An item in memory has none.
    question: str
    questions: tuple[str, ...]  # Its keys: with its system message, and without.
    answer: str
    columns: Mapping[str, object]


def labelled_rows(data: Conversations, records: Iterable[Record]) -> dict[str | None, list[LabelledRow | None]]:
    """By modality. Every other row that can be parsed stands as a None under None."""
    found: defaultdict[str | None, list[LabelledRow | None]] = defaultdict(list)
    for record in records:
        with contextlib.suppress(InputError):  # The check reports it.
            *asked, answer = data.parse(record)
            items = items_of(asked)
            is_plain = [turn.role for turn in asked] in (["user"], ["system", "user"]) and answer.is_learned
            if not is_plain or len(items) != 1 or items_of([answer]) or answer.tool_calls or answer.reasoning:
                found[None].append(None)
                continue
            keys = question_key(asked_text(asked)), question_key(asked_text(asked[-1:]))
            item = digest((str(record.root), given)) if isinstance(given := items[0].given, str) else None
            columns = {key: value for key, value in record.columns().items() if _is_plain_value(value)}
            for text in data.references(record):
                found[items[0].modality].append(LabelledRow(item, keys[0], keys, text.strip(), columns))
    return found


def _is_plain_value(value: object) -> bool:
    """Media in memory are not kept."""
    parts = value if isinstance(value, list | tuple) else [value]
    return len(parts) <= 100 and all(
        isinstance(part, str | int | float | None) and len(str(part)) < 1000 for part in parts
    )


def are_labels(rows: Sequence[LabelledRow], total: int) -> bool:
    """For a sample of `total` rows: whether they ask one thing, and answer with labels, tags or numbers."""
    answers = [row.answer for row in rows]
    if total < _FEWEST_ROWS or len(set(answers)) < 2 or not ask_one_thing(rows):
        return False
    if not isinstance(head := choose_head(answers, ""), LabelHead):
        return isinstance(head, NumberHead) or _are_few_and_short(head.tags, len(rows))
    return _are_few_and_short(head.labels, len(rows))


def _are_few_and_short(labels: Sequence[str], rows: int) -> bool:
    return len(labels) <= rows // _ROWS_A_LABEL and all(len(label.split()) <= _LONGEST_LABEL for label in labels)


def ask_one_thing(rows: Sequence[LabelledRow]) -> bool:
    """Several questions are one in other words if they get the same answers. Yes and no would suit any question."""
    questions, answers = Counter(row.question for row in rows), {row.answer for row in rows}
    if len(questions) == 1:
        return True
    askers = defaultdict(set)
    for row in rows:
        askers[row.answer].add(row.question)
    shared = sum(len(askers[row.answer]) == len(questions) for row in rows)
    is_alike = len(questions) <= _MOST_QUESTIONS and len(answers) > 2 and 2 * shared > len(rows)
    return is_alike and not contradiction(rows)


def contradiction(rows: Sequence[LabelledRow]) -> tuple[LabelledRow, LabelledRow] | None:
    """Two rows that ask different things of one item, and get different answers."""
    first: dict[str, LabelledRow] = {}
    for row in rows:
        other = first.setdefault(row.item, row) if row.item else row
        if other.question != row.question and other.answer != row.answer:
            return other, row
    return None


def template_fields(template: str) -> dict[str, str]:
    """Each column that a --describe template names, with its format."""
    try:
        fields = {name: form or "" for _, name, form, _ in string.Formatter().parse(template) if name is not None}
    except ValueError as error:
        raise MultiTokenError(f"--describe: {error}. Write a brace that is text twice.") from error
    if not fields or "" in fields:
        raise MultiTokenError('--describe must name columns in braces, such as "a {colour} {kind}".')
    if odd := [form for form in fields.values() if not re.fullmatch(r"|s|\.\d{1,2}f", form)]:
        raise MultiTokenError(f"--describe: {quoted(odd[0])} is no format. Give s for a label, or .1f for a number.")
    return fields


def value_of(name: str, answer: str, columns: Mapping[str, object]) -> str:
    """A list becomes its entries, with commas between them."""
    if name == ANSWER:
        return answer.strip()
    cell = cell_of(columns, column_key(name))
    if isinstance(cell, str) and cell.startswith("["):
        with contextlib.suppress(ValueError):
            cell = json.loads(cell)
    if isinstance(cell, list | tuple):
        return ", ".join(map(str, cell))
    if is_blank(cell):
        raise ValueError(f"It has nothing under {name}, which describes its item.")
    return str(cell).strip()


def choose_head(values: Sequence[str], form: str, *, are_lists: bool = False) -> Head:
    distinct = set(values)
    if form != "s" and not are_lists and (numbers := _number_head(values, form)):
        return numbers
    sets = [split_tags(value) for value in distinct]
    tags = Counter(tag for tags in sets for tag in set(tags))
    are_combined = 2 * sum(count > 1 for count in tags.values()) > len(tags) and max(map(len, sets)) > 1
    if form == "s" or not tags or not (are_lists or are_combined):
        return LabelHead(labels=sorted(distinct))
    separators = Counter(separator for value in values for separator in re.findall(r"\s*[,;|]\s*", value))
    separator = separators.most_common(1)[0][0] if separators else ", "
    return TagsHead(tags=_in_written_order(sets), separator=separator, may_be_empty=not all(sets))


def _in_written_order(sets: list[list[str]]) -> list[str]:
    """Each tag after those that are mostly written before it."""
    before = Counter((first, later) for tags in sets for place, first in enumerate(tags) for later in tags[place + 1 :])
    leads = defaultdict[str, set[str]](set)
    for (first, later), count in before.items():
        if count > before[later, first]:
            leads[later].add(first)
    order, left = [], sorted({tag for tags in sets for tag in tags})
    while left:
        order.append(tag := min(left, key=lambda tag: len(leads[tag])))
        left.remove(tag)
        for others in leads.values():
            others.discard(tag)
    return order


def _number_head(values: Sequence[str], form: str) -> NumberHead | None:
    """A few odd values among numbers become bad rows, and do not turn the others into labels."""
    matches = [match for value in values if (match := NUMBER.fullmatch(value))]
    units = Counter((match["before"], match["after"]) for match in matches)
    if not matches or (not form and units.most_common(1)[0][1] < 0.99 * len(values)):
        return None
    numbers = [float(match["value"]) for match in matches]
    decimals = int(form[1:-1]) if form else min(6, max(len(match["decimals"] or "") for match in matches))
    (before, after), distinct = units.most_common(1)[0][0], set(numbers)
    if not form:
        is_name = any(re.match(r"0\d", match["value"]) for match in matches) or bool(re.search(r"[^\W\d]", before))
        is_count = min(numbers) in (0, 1) and max(numbers) - min(numbers) + 1 == len(distinct)
        are_classes = (len(distinct) <= _FEW_NUMBERS or is_count) and len(distinct) <= len(values) // _ROWS_A_LABEL
        if is_name or (are_classes and all(number.is_integer() for number in distinct)):
            return None
    mean, deviation = statistics.fmean(numbers), statistics.pstdev(numbers) or 1.0
    return NumberHead(mean=mean, deviation=deviation, decimals=decimals, before=before, after=after)


def describe_rows(rows: Sequence[LabelledRow], template: str | None) -> dict[str, object]:
    """The options of the `description` projector for these rows."""
    if template is None:
        is_described = 2 * sum(not is_blank(cell_of(row.columns, DESCRIPTION)) for row in rows) > len(rows)
        template = f"{{{DESCRIPTION if is_described else ANSWER}}}"
    fields = template_fields(template)
    described, problem = [], None
    for row in rows:
        try:
            described.append((row, {name: value_of(name, row.answer, row.columns) for name in fields}))
        except ValueError as error:  # The check reports it.
            problem = error
    if not described:
        raise MultiTokenError(f"--describe fits no row. {problem}")
    heads = {}
    for name, form in fields.items():
        are_lists = any(isinstance(cell_of(row.columns, column_key(name)), list) for row in rows) and name != ANSWER
        heads[name] = choose_head([values[name] for _, values in described], form, are_lists=are_lists)
    answer, answers = _answer_template([(row.answer, values) for row, values in described], heads)
    if answer == f"{{{ANSWER}}}" and ANSWER not in heads:
        heads[ANSWER] = choose_head([row.answer for row in rows], "")
    for name, head in heads.items():
        if head.size > MOST_LABELS or (isinstance(head, LabelHead) and head.size == len(described) > _FEWEST_ROWS):
            raise MultiTokenError(
                f"The rows have {head.size} different values of {name}, which is free text and not labels. "
                "Describe the items with --describe, or learn the text with --objective anchored."
            )
    return {
        "heads": {name: head.model_dump() for name, head in heads.items()},
        "description": template,
        "answer": answer,
        "answers": answers,
        "questions": sorted({key for row in rows for key in row.questions}),
    }


def _answer_template(
    rows: Sequence[tuple[str, dict[str, str]]], heads: Mapping[str, Head]
) -> tuple[str, dict[str, str]]:
    """How an answer follows from the description's values: as a template, by a table, or else by a head of its own."""
    if ANSWER in heads:
        return f"{{{ANSWER}}}", {}
    for answer, values in rows[:: len(rows) // 20 + 1]:
        names = {text: name for name, text in values.items() if text}
        pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        pieces = re.split(f"({pattern})", answer) if names else [answer]
        template = "".join(
            f"{{{names[piece]}}}" if place % 2 else piece.replace("{", "{{").replace("}", "}}")
            for place, piece in enumerate(pieces)
        )
        if len(pieces) > 1 and all(fill(template, values) == answer for answer, values in rows):
            return template, {}
    for name, head in heads.items():
        table = {values[name]: answer for answer, values in rows}
        if isinstance(head, LabelHead) and all(table[values[name]] == answer for answer, values in rows):
            return f"{{{name}}}", table
    return f"{{{ANSWER}}}", {}
