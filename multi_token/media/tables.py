"""CSV and TSV files as spreadsheets, loggers and people write them. Every cell stays the text that was typed."""

import csv
import functools
import io
import itertools
from collections.abc import Collection, Iterator, Mapping

from multi_token.errors import InputError
from multi_token.media import limits

_DELIMITERS = ",;\t|"
_TITLE_LINES = 50
csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_CHARACTERS))


@functools.lru_cache(maxsize=1024)
def column_key(name: str) -> str:
    return "_".join(name.replace("\ufeff", "").replace("-", " ").lower().split())


def cell_of(record: object, key: str) -> object:
    """What a row has in this column, however it spells the name."""
    cells = record.items() if isinstance(record, Mapping) else ()
    return next((value for name, value in cells if column_key(str(name)) == key), None)


def _find_header(text: str, known: Collection[str]) -> tuple[str, int]:
    """The delimiter and the line number under which a row holds the most known column names."""
    candidates = []
    for number, line in enumerate(text.split("\n", _TITLE_LINES)[:_TITLE_LINES]):
        for delimiter in _DELIMITERS:
            cells: list[str] = next(
                csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=delimiter != "\t"), []
            )
            candidates.append((len({column_key(cell) for cell in cells} & set(known)), -number, len(cells), delimiter))
    matches, number, _, delimiter = max(candidates, key=lambda candidate: candidate[:3])
    if not matches:
        raise InputError(
            "no header row names a known column, such as file and answer. "
            "Add one, or name the columns with --media_column and --answer_column"
        )
    return delimiter, -number


def _quotes_are_text(text: str) -> bool:
    """In TSV as programs write it, such as Common Voice, a line is a row and nothing is quoted."""
    if '"' not in text:
        return False
    rows = [line.split("\t") for line in text.split("\n") if line.strip()]
    with_quotes = (cell.strip() for row in rows for cell in row if '"' in cell)
    is_grid = len(rows[0]) > 1 and len(set(map(len, rows))) == 1
    return is_grid and any(
        cell[0] != '"' or cell[-1] != '"' or cell == '"' or '"' in cell[1:-1].replace('""', "") for cell in with_quotes
    )


def read_lines(text: str, delimiter: str, skipped: int = 0) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row after the first `skipped` lines, with the line that it starts on."""
    text = text.split("\n", skipped)[-1]
    if delimiter == "\t" and _quotes_are_text(text):
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, quoting=csv.QUOTE_NONE)
    else:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t", strict=True)
    line = skipped + 1
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f'line {line}: a quoted cell does not end properly ({error}). Write a " inside one as ""'
        ) from error


def read_table(text: str, known: Collection[str]) -> Iterator[tuple[int, dict[str, str] | InputError]]:
    """Each row with the line that it starts on. Lines above the header are a title."""
    delimiter, skipped = _find_header(text, known)
    header: list[str] = []
    for line, cells in read_lines(text, delimiter, skipped):
        keys = [column_key(cell) for cell in cells]
        if not header:
            header = keys
            if repeated := [key for key in header if key in known and header.count(key) > 1]:
                raise InputError(f"line {line}: the column {repeated[0]} appears twice")
            names = _column_names(cells)
        elif any(cells) and keys != header:  # Files that were joined repeat the header.
            if any(cells[len(names) :]):
                problem = f"It has {len(cells)} cells under {len(names)} columns. Quote cells that hold {delimiter!r}."
                yield line, InputError(problem)
            else:
                yield line, dict(itertools.zip_longest(names, cells[: len(names)], fillvalue=""))


def _column_names(header: list[str]) -> list[str]:
    """As they are spelled. A column with no name of its own gets its number."""
    keys = [column_key(name) for name in header]
    count = max(index for index, key in enumerate(keys) if key) + 1
    return [
        header[index] if key and keys.index(key) == index else f"{key}_column_{index + 1}".lstrip("_")
        for index, key in enumerate(keys[:count])
    ]
