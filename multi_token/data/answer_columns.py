"""Several columns of answers as one JSON object."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence

from pydantic import JsonValue

from multi_token.errors import InputError, quoted
from multi_token.inputs.messages import is_blank
from multi_token.media.tables import cell_of, column_key

Schema = dict[str, JsonValue]
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?")  # With a leading zero it is a name.


def _typed(cell: object) -> JsonValue:
    """What a cell holds, whether or not its container has types."""
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if isinstance(cell, str):
        cell = cell.strip()
        if _NUMBER.fullmatch(cell) or cell.lower() in ("true", "false"):
            cell = json.loads(cell.lower())
    if isinstance(cell, float) and cell.is_integer():
        return int(cell)
    return None if is_blank(cell) else json.loads(json.dumps(cell, default=str))


def _type_of(value: JsonValue) -> str:
    kinds = {bool: "boolean", int: "number", float: "number", list: "array", dict: "object", type(None): "null"}
    return kinds.get(type(value), "string")


def schema_of(names: Sequence[str], rows: Iterable[object]) -> Schema:
    """A column of several types is one of strings. One with an empty cell may be null."""
    types: dict[str, set[str]] = {name: set() for name in names}
    for row in rows:
        for name in names:
            types[name].add(_type_of(_typed(cell_of(row, column_key(name)))))
    properties: Schema = {}
    for name, found in types.items():
        kind = min(filled) if len(filled := found - {"null"}) == 1 else "string"
        properties[name] = {"type": [kind, "null"] if "null" in found else kind}
    return {"type": "object", "properties": properties, "required": list(names), "additionalProperties": False}


def columns_of(schema: Schema) -> Mapping[str, Schema]:
    return schema["properties"]  # type: ignore[return-value]


def take_answer(cells: dict[str, object], schema: Schema) -> str:
    answer: Schema = {}
    for name, field in columns_of(schema).items():
        kind = field["type"][0] if isinstance(field["type"], list) else field["type"]
        value = _typed(cell := cells.pop(column_key(name), None))
        if value is not None and kind == "string":
            value = cell.strip() if isinstance(cell, str) else value if isinstance(value, str) else json.dumps(value)
        elif value is not None and _type_of(value) != kind:
            raise InputError(f"{name} holds {quoted(cell)}, where the other rows have a value of the type {kind}.")
        answer[name] = value
    if all(value is None for value in answer.values()):
        raise InputError(f"It has nothing under {' or '.join(answer)}, the columns of answers.")
    return json.dumps(answer, ensure_ascii=False)
