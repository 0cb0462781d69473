"""Parses a very large body in a process of its own. In the server's, that would stop every other thread.

Long lists of numbers come back as arrays, which are quick to hand over and to hash.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Collection

import numpy as np

from multi_token.errors import InputError, OutOfMemoryError, TooLargeError
from multi_token.settings.text import parse_json

MAX_OTHER_VALUES = 1_000_000  # Besides those in such arrays.
_LONG = 10_000  # More numbers than one moment of a signal has, so an array is always a whole item.
_one_at_a_time = threading.Lock()


def parse_apart(body: bytes, data_keys: Collection[str]) -> object:
    command = [sys.executable, "-P", "-m", __name__, *data_keys]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    with _one_at_a_time, tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as parsed:
        given.write(body)
        given.seek(0)
        if subprocess.run(command, stdin=given, stdout=parsed, env=environment).returncode:
            raise OutOfMemoryError("The process that parses a large request was ended.")
        parsed.seek(0)
        outcome = pickle.load(parsed)
    if isinstance(outcome, InputError):
        raise outcome
    return outcome


def _as_array(item: object) -> object:
    """The item itself, unless it is a long list of numbers in equal rows."""
    first, size = item, 1
    while isinstance(first, list) and first:
        first, size = first[0], size * len(first)
    if size < _LONG or not isinstance(first, int | float):
        return item
    try:
        return np.array(item, np.float64)
    except (TypeError, ValueError, OverflowError):
        return item


def _with_arrays(value: object) -> object:
    """For an item, or for a part of a message."""
    if not isinstance(value, dict):
        return value
    return {key: _with_arrays(_as_array(entry) if key in ("array", "item") else entry) for key, entry in value.items()}


def _count(value: object) -> int:
    inside = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + sum(map(_count, inside))


def _parse(body: bytes, data_keys: Collection[str]) -> object:
    fields: object = parse_json(body)
    if not isinstance(fields, dict):
        return None
    for key in fields.keys() & data_keys:
        items = fields[key]
        fields[key] = (
            [_with_arrays(_as_array(item)) for item in items] if isinstance(items, list) else _with_arrays(items)
        )
    for message in fields["messages"] if isinstance(fields.get("messages"), list) else ():
        if isinstance(message, dict) and isinstance(message.get("content"), list):
            message["content"] = [_with_arrays(part) for part in message["content"]]
    if _count(fields) > MAX_OTHER_VALUES:
        raise TooLargeError(f"it has more than {MAX_OTHER_VALUES:,} values outside its items' arrays")
    return fields


if __name__ == "__main__":
    try:
        result = _parse(sys.stdin.buffer.read(), sys.argv[1:])
    except InputError as error:
        result = error
    pickle.dump(result, sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)
