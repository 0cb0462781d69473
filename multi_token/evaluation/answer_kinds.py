"""What an answer is, whichever way it is written: words, a number, a set of tags, or JSON."""

import contextlib
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from typing import Literal

from pydantic import JsonValue

from multi_token.errors import InputError
from multi_token.inputs.conversation import split_reasoning
from multi_token.projectors.description import split_tags
from multi_token.settings.text import parse_json

Kind = Literal["text", "number", "tags", "json"]
# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han put no spaces between words, so each character counts as one.
UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3005\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_SAME_MARKS = str.maketrans("’‘ʼ−–‐", "'''---")
_MEANINGFUL_MARKS = re.compile(
    r"""
    (?<=\d)[^\w\s](?=\d)  # 12.50, 1/2, 10:30
    | (?<!\w)-(?=[.$€£]?\d)  # -5
    | (?<![\w.])\.(?=\d)  # .5
    | (?<=\w)'(?=\w)  # we're
    | (?<=\w)-(?![\w-])  # A-
    | [%‰\#&@]
    """,
    re.VERBOSE,
)
_NUMBER = re.compile(
    r"(?P<sign>[+-]?)(?P<before>[^\w\s.+-]{0,2}|[A-Z]{2,3} ?)\s?"  # -$, or RM
    r"(?P<digits>[+-]?(?:(?:0|[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d{0,30})(?:\.\d+)?|\.\d+)(?:[eE][+-]?\d{1,2})?)"
    r"\s?(?P<after>[^\d\s.,][^\d\s]{0,7}?)??\.?"
)
_MOSTLY, _LONGEST_TAG = 0.9, 4


def normalise(text: str) -> str:
    """Words in lower case, with one space between them, and only the punctuation that tells two apart."""
    text = unicodedata.normalize("NFC", "".join(map(_plain_form, text))).lower().translate(_SAME_MARKS)
    text = re.sub(f"[{UNSPACED}]", r" \g<0> ", text)
    kept = {match.start() for match in _MEANINGFUL_MARKS.finditer(text)}
    chars = (
        " " if unicodedata.category(char)[0] == "P" and index not in kept else char for index, char in enumerate(text)
    )
    return " ".join("".join(chars).split() or text.split())  # An answer may be nothing but a mark.


def _plain_form(char: str) -> str:
    """Full-width letters and ligatures become plain ones, but 2² must not become 22."""
    keep = unicodedata.decomposition(char).startswith(("<super>", "<sub>", "<fraction>"))
    return char if keep else unicodedata.normalize("NFKC", char)


def final_text(answer: str) -> str:
    """Reasoning is not scored."""
    return split_reasoning(answer)[1].strip()


def number_and_unit(text: str) -> tuple[Decimal, str] | None:
    """With a leading zero, as in 007, it is a name."""
    if not (found := _NUMBER.fullmatch(text.strip().translate(_SAME_MARKS))):
        return None
    value = Decimal(found["digits"].replace(",", ""))
    return -value if found["sign"] == "-" else value, f"{found['before'].strip()}{found['after'] or ''}".lower()


def json_value(text: str) -> JsonValue:
    """An object or an array, or else None."""
    with contextlib.suppress(InputError):
        return parse_json(text) if text.startswith(("{", "[")) else None
    return None


def fields_of(value: JsonValue, path: str = "") -> dict[str, str]:
    """Each value that is no object, under its dotted path, spelled in one way."""
    if isinstance(value, dict) and value:
        inner = (fields_of(entry, f"{path}.{key}" if path else key) for key, entry in value.items())
        return {name: text for fields in inner for name, text in fields.items()}
    return {path or "(all)": spelled_json(value)}


def spelled_json(value: JsonValue) -> str:
    def whole(text: str) -> float:
        return int(number) if (number := float(text)).is_integer() else number

    return json.dumps(json.loads(json.dumps(value), parse_float=whole), sort_keys=True, ensure_ascii=False)


def tags_of(text: str) -> frozenset[str]:
    listed = json_value(text)
    return frozenset(map(normalise, map(str, listed) if isinstance(listed, list) else split_tags(text)))


def kind_of(references: Sequence[str]) -> Kind:
    enough = _MOSTLY * len(references)
    if sum(json_value(text) is not None for text in references) >= enough:
        return "json"
    if usual_unit(references)[1] >= enough:
        return "number"
    lists = [split_tags(text.lower()) for text in set(references)]
    counts = Counter(tag for tags in lists for tag in set(tags))
    are_tags = all(len(tag.split()) <= _LONGEST_TAG and not re.search(r"[.!?]$", tag) for tag in counts)
    are_sets = all(len(set(tags)) == len(tags) for tags in lists) and any(len(tags) > 1 for tags in lists)
    recur = 2 * sum(count for count in counts.values() if count > 1) >= counts.total()
    return "tags" if are_tags and are_sets and recur else "text"


def usual_unit(references: Sequence[str]) -> tuple[str, int]:
    """With the count of the references that are numbers in it."""
    units = Counter(found[1] for found in map(number_and_unit, references) if found)
    return units.most_common(1)[0] if units else ("", 0)


def number_in(text: str, unit: str) -> Decimal | None:
    """The unit may be left out."""
    found = number_and_unit(text)
    return found[0] if found and found[1] in ("", unit) else None


def comparable(text: str, reference: str, kind: Kind, unit: str = "") -> str:
    """Two answers to a row with this reference are the same if this is. Among words, a number is still a number."""
    if kind == "tags":
        return ", ".join(sorted(tags_of(text)))
    if json_value(reference) is not None:
        return f"(not JSON) {text}" if (value := json_value(text)) is None else spelled_json(value)
    if number_in(reference, unit) is not None and (found := number_and_unit(text)) and found[1] in ("", unit):
        return f"{found[0].normalize() + 0:f}{found[1]}"
    return normalise(text)
