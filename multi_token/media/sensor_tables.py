"""A sensor's export as a table of named columns, with its clock and with what is no measurement set apart."""

import contextlib
import csv
import itertools
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas

from multi_token.errors import InputError, quoted
from multi_token.media import limits
from multi_token.media.tables import column_key, read_lines

_DELIMITERS = ";\t,| "  # A comma may also be a decimal mark, so a semicolon goes first.
_HEAD_LINES = 200
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_EMPTY = ("", "nan", "na", "n/a", "#n/a", "null", "none", "-")
_CLOCK_WORDS = {"time", "timestamp", "timestamps", "datetime", "date", "epoch", "elapsed", "clock", "utc", "uptime"}
_UNITS = {  # In a second.
    **dict.fromkeys(("s", "sec", "secs", "seconds"), 1.0),
    **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), 1e3),
    **dict.fromkeys(("us", "µs", "usec", "micros", "microseconds"), 1e6),
    **dict.fromkeys(("ns", "nanos", "nanoseconds"), 1e9),
}
_INDEX_WORDS = {"index", "idx", "n", "no", "nr", "sample", "row", "frame", "packet", "counter", "step", "seq", "number"}
_LABEL_WORDS = {"label", "class", "activity", "target", "subject", "user", "participant", "session", "trial", "id"}
_YEARS = 6e8, 4.2e9  # From 1989 to 2103, in seconds since 1970.


@dataclass(frozen=True)
class Clock:
    ticks: np.ndarray  # From the first sample on.
    per_second: float | None  # None where nothing tells the unit.


@dataclass(frozen=True)
class SensorTable:
    columns: Sequence[np.ndarray] | np.ndarray  # NaN in an empty cell, and in all of a column of text.
    names: Sequence[str] | None
    lines: np.ndarray  # For messages.
    clock: Clock | None = None
    set_apart: dict[int, str] = field(default_factory=dict)  # For each column that is no channel, what it is.
    faults: dict[int, str] = field(default_factory=dict)  # Why a column could not be a channel.
    is_file: bool = False

    def name_of(self, column: int) -> str:
        return (self.names[column] if self.names else "") or f"column {column + 1}"


def from_csv(text: str) -> SensorTable:
    delimiter, first, names = _layout(text.split("\n", _HEAD_LINES)[:_HEAD_LINES])
    lines, rows = [], []
    for line, cells in read_lines(text, delimiter, first):
        cells = _trimmed(cells)
        if cells and cells != names and not _is_comment(cells):  # Files that were joined repeat the header.
            lines.append(line)
            rows.append(cells)
    width = len(names) if names else max(map(len, rows[:_HEAD_LINES]))
    limits.enforce(len(rows) * width, limits.MAX_NUMBERS, "numbers")
    if (longer := next((index for index, cells in enumerate(rows) if len(cells) > width), None)) is not None:
        raise InputError(f"line {lines[longer]} has {len(rows[longer])} cells, and the table has {width} columns")
    columns = [pandas.Series(cells, dtype=object) for cells in itertools.zip_longest(*rows, fillvalue="")]
    columns += [pandas.Series([""] * len(rows), dtype=object)] * (width - len(columns))
    if not names and (rate := _rate_in_second_line(rows)):
        table = _classified([cells[2:] for cells in columns], None, np.array(lines[2:]))
        return replace(table, clock=Clock(np.arange(len(rows) - 2.0), rate))
    return _classified(columns, names, np.array(lines))


def from_frame(frame: pandas.DataFrame) -> SensorTable:
    names = None if isinstance(frame.columns, pandas.RangeIndex) else [str(name) for name in frame.columns]
    if names and (isinstance(frame.index, pandas.DatetimeIndex | pandas.TimedeltaIndex) or frame.index.name):
        return from_frame(frame.reset_index(names=frame.index.name or "time", allow_duplicates=True))
    return _classified([series for _, series in frame.items()], names, np.arange(1, len(frame) + 1))


def _is_comment(cells: list[str]) -> bool:
    """A spreadsheet's #DIV/0! is a damaged cell."""
    return bool(cells) and cells[0].startswith("#") and not re.fullmatch(r"#[A-Z/0]+[!?]|#N/A", cells[0])


def _trimmed(cells: list[str]) -> list[str]:
    """Loggers end lines in separators."""
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _layout(lines: list[str]) -> tuple[str, int, list[str] | None]:
    """The delimiter that gives a line the most numbers, the first line of samples, and the header above it."""

    def split(delimiter: str) -> list[list[str]]:
        rows = (next(csv.reader([line], delimiter=delimiter, skipinitialspace=delimiter != "\t"), []) for line in lines)
        return [_trimmed([cell.strip() for cell in cells]) for cells in rows]

    def numbers(cells: list[str]) -> int:
        return 0 if _is_comment(cells) else sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)

    def evidence(delimiter: str) -> tuple[int, int]:
        late = split(delimiter)[len(lines) // 2 - 1 :] if len(lines) > 3 else split(delimiter)
        return max((numbers(cells), numbers(cells) - len(cells)) for cells in late)

    delimiter = max(_DELIMITERS, key=evidence)
    rows = split(delimiter)
    if not (most := max(map(numbers, rows))):
        raise InputError("no line of it holds numbers")
    first = next(index for index, cells in enumerate(rows) if numbers(cells) == most)
    numeric = [bool(_NUMBER.fullmatch(cell)) for cell in rows[first]]

    def is_sample(cells: list[str]) -> bool:
        measured = itertools.compress(cells, numeric)
        fits = all(_NUMBER.fullmatch(cell) or cell.lower() in _EMPTY for cell in measured)
        has_a_fault = 2 * numbers(cells) > sum(numeric)  # It is named later.
        return (fits or has_a_fault) and numbers(cells) > 0 and len(numeric) / 2 < len(cells) <= len(numeric)

    while first and is_sample(rows[first - 1]):
        first -= 1
    counted = [cell for cell in rows[first] if cell]
    if (
        counted[1:]
        and counted == list(map(str, range(len(counted))))
        and re.search(r"\.\d", "".join(lines[first + 1 :]))
    ):
        is_indexed = not rows[first][0]  # As pandas writes a table that has no names.
        return delimiter, first + 1, rows[first] if is_indexed else None
    above = [cells for cells in rows[:first] if cells][-2:]
    if len(above) == 2 and len(above[0]) >= len(numeric) and all(map(_is_unit, above[1])):
        above.pop()
    if above and len(above[-1]) >= len(numeric) and not (above[-1][0].startswith("#") and len(numeric) == 1):
        if 2 * numbers(above[-1]) >= len(numeric) and numbers(above[-1]):
            return delimiter, rows.index(above[-1]), None  # A sample with a fault, which is then named.
        return delimiter, first, [above[-1][0].lstrip("#% "), *above[-1][1:]]
    if above and len(above[-1]) == 1 and delimiter == "," and re.fullmatch(r"-?\d+,\d+", lines[first]):
        raise InputError(f"its header names one column and line {first + 1} has two. Write decimals with a point")
    return delimiter, first, None


def _is_unit(cell: str) -> bool:
    return bool(re.fullmatch(r"-?|[\[(].*[\])]|.*[/°%].*|[mµun]?[sgTV]|G|Hz|deg|rad|dps|h?Pa", cell))


def _rate_in_second_line(rows: list[list[str]]) -> float | None:
    """Some wearables write the start in every column, and then the rate."""
    if len(rows) < 3 or any(len(set(cells)) != 1 or not _NUMBER.fullmatch(cells[0]) for cells in rows[:2]):
        return None
    start, rate, sample = (float(pandas.to_numeric(cells[0], errors="coerce")) for cells in rows[:3])
    return rate if _YEARS[0] < start < _YEARS[1] and 0 < rate < 1e5 and abs(sample) < _YEARS[0] else None


def _classified(cells: Sequence[pandas.Series], names: Sequence[str] | None, lines: np.ndarray) -> SensorTable:
    table = SensorTable([], names, lines, is_file=True)
    columns: list[np.ndarray] = []
    clocks: list[Clock] = []
    for index, series in enumerate(cells):
        name = names[index] if names else None
        numbers, odd = _numbers(series)
        words = set(re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name or "").lower()))
        if np.isnan(numbers).all() or 2 * odd.sum() > len(odd):
            clock = _dates(series)
            table.set_apart[index] = "time" if clock else "text" if odd.any() else "empty"
        else:
            clock = None if odd.any() else _counter(numbers, words)
            if clock:
                table.set_apart[index] = "time"
            elif name is not None and _is_index(numbers, name, words):
                table.set_apart[index] = "index"
            elif words and words <= _LABEL_WORDS:
                table.set_apart[index] = "label"
            elif words and words - _UNITS.keys() and words <= _CLOCK_WORDS | _UNITS.keys():
                if (wrong := ~np.isfinite(numbers) | (np.diff(numbers, prepend=-np.inf) < 0)).any():
                    raise InputError(
                        f"at line {lines[wrong.argmax()]} the time under {name} is no number, or goes back"
                    )
                table.set_apart[index] = "time"
        if odd.any():
            place = int(odd.argmax())
            table.faults[index] = f"line {lines[place]} holds {quoted(series.iloc[place])}, which is not a number"
        clocks += [clock] if clock else []
        columns.append(numbers)
    best = max(clocks, key=lambda clock: (len(np.unique(clock.ticks)), bool(clock.per_second)), default=None)
    if best and best.ticks[-1] < 0:  # The newest sample comes first.
        columns, lines = [column[::-1] for column in columns], lines[::-1]
        best = Clock(best.ticks[::-1] - best.ticks[-1], best.per_second)
    return replace(table, columns=columns, lines=lines, clock=best)


def _numbers(series: pandas.Series) -> tuple[np.ndarray, np.ndarray]:
    """Its values, and where a cell is neither a number nor empty."""
    if series.dtype.kind in "biuf":
        return series.to_numpy(float, na_value=np.nan), np.zeros(len(series), bool)
    with contextlib.suppress(ValueError, TypeError):
        if series.dtype == object:
            return series.to_numpy().astype(float), np.zeros(len(series), bool)
    texts = series.fillna("").astype(str).str.replace("−", "-")
    numbers = pandas.to_numeric(texts.str.replace(",", "."), errors="coerce").to_numpy(float)
    return numbers, np.isnan(numbers) & ~texts.str.lower().isin(_EMPTY).to_numpy()


def _runs_one_way(ticks: np.ndarray) -> bool:
    steps = np.diff(ticks)
    return bool(len(steps) and ticks[-1] != ticks[0] and ((steps >= 0).all() or (steps <= 0).all()))


def _dates(series: pandas.Series) -> Clock | None:
    if series.dtype.kind == "m":
        times = series
    elif not re.search(r"\d:\d\d|\d{4}-\d\d-\d\d", str(series.iloc[0])):
        return None
    else:
        with warnings.catch_warnings(action="ignore"):
            is_iso = re.match(r"\d{4}-", str(series.iloc[0]))
            times = pandas.to_datetime(series, errors="coerce", utc=True, format="ISO8601" if is_iso else None)
    seconds = (times - times.iloc[0]).dt.total_seconds().to_numpy(float)
    return Clock(seconds, 1.0) if _runs_one_way(seconds) else None


def _counter(numbers: np.ndarray, words: set[str]) -> Clock | None:
    """A column of numbers that is a clock, by its name or because it counts from 1970."""
    if 0.9 < (known := ~np.isnan(numbers)).mean() < 1:
        numbers = np.interp(np.arange(len(numbers)), np.flatnonzero(known), numbers[known], np.nan, np.nan)
    if not np.isfinite(numbers).all() or not _runs_one_way(numbers):
        return None
    since_1970 = next((unit for unit in (1, 1e3, 1e6, 1e9) if _YEARS[0] < numbers[0] / unit < _YEARS[1]), None)
    is_named = bool(words & _CLOCK_WORDS) or (bool(words) and words <= {"t", "ts", *_UNITS})
    ticks = numbers - numbers[0]
    if not is_named and not (since_1970 and abs(ticks[-1]) < 0.01 * numbers[0]):
        return None
    unit = next((_UNITS[word] for word in sorted(words) if word in _UNITS), since_1970)
    return Clock(ticks, unit or (1.0 if abs(ticks[-1]) < 0.5 * (len(ticks) - 1) else None))


def _is_index(numbers: np.ndarray, name: str, words: set[str]) -> bool:
    is_named = not column_key(name).strip("#") or words == {"unnamed"} or bool(words and words <= _INDEX_WORDS | {"id"})
    return is_named and not (numbers % 1).any() and bool(np.mean(np.diff(numbers) > 0) > 0.9)
