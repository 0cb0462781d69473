"""Text and JSON as people save them."""

import json
from pathlib import Path

from pydantic import JsonValue

from multi_token.errors import InputError, MultiTokenError, TooLargeError

MAX_NESTING = 32


def decode_text(data: bytes, encoding: str | None = None, *, cure: str = "") -> str:
    """Without a byte order mark, and with every line ending in \\n. Only Unicode can be told from its bytes."""
    try:
        text = data.decode(encoding or json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line} is not valid {encoding or 'Unicode'} text. Save it as UTF-8{cure}") from error
    if "\0" in text:
        raise InputError("it is not a text file")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def parse_json(text: str | bytes) -> JsonValue:
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError as error:
        raise TooLargeError(f"the JSON is nested more than {MAX_NESTING} deep") from error
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}" if error.lineno > 1 else f"column {error.colno}"
        raise InputError(f"it is not valid JSON: {error.msg} at {place}") from error
    except ValueError as error:
        raise InputError("it is not valid JSON in UTF-8") from error
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [part for part in level if isinstance(part, dict | list)]
        if not containers:
            return value
        level = [child for part in containers for child in (part.values() if isinstance(part, dict) else part)]
    raise TooLargeError(f"the JSON is nested more than {MAX_NESTING} deep")


def _without_repeats(pairs: list[tuple[str, JsonValue]]) -> dict[str, JsonValue]:
    record: dict[str, JsonValue] = {}
    for key, value in pairs:
        if key in record:
            raise InputError(f"the key {key[:100]!r} appears twice in one JSON object")
        record[key] = value
    return record


def read_json_object(path: Path) -> dict[str, JsonValue]:
    try:
        values = parse_json(decode_text(path.read_bytes()))
    except InputError as error:
        raise MultiTokenError(f"{path}: {error}.") from error
    if not isinstance(values, dict):
        raise MultiTokenError(f"{path} must hold a JSON object.")
    return values
