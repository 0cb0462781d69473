"""The records in one file.

`datasets` reads the binary containers. JSON and tables are read here, because it would give each column one type and
refuse a whole file for one bad row, where we keep cells as they were typed and name the line.
"""

import functools
import glob
import io
import json
import re
import zipfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import datasets
import fsspec
from pydantic import JsonValue

from multi_token.data.records import Record, Records, Streamed, arrow_records
from multi_token.data.splits import kind_of
from multi_token.errors import InputError, TooLargeError, require_package
from multi_token.media.tables import read_table
from multi_token.settings.text import decode_text, parse_json

MAX_UNPACKED_BYTES = 2 * 1024**3
_COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip")
_BUILDERS = {".parquet": "parquet", ".arrow": "arrow", ".feather": "arrow", ".tar": "webdataset"}
_LINES = (".jsonl", ".ndjson")
_TEXT = (*_LINES, ".json", ".csv", ".tsv")
_HEAD_BYTES = 1 << 16


def suffix_of(path: Path) -> str:
    """The one under any compression."""
    return (path.with_suffix("") if path.suffix.lower() in _COMPRESSIONS else path).suffix.lower()


def holds_rows(path: Path) -> bool:
    return suffix_of(path) in (*_TEXT, *_BUILDERS)


def file_records(
    path: Path, known_columns: Collection[str], encoding: str | None, *, streaming: bool, plain: bool
) -> Records:
    with _open(path) as file:
        head = file.read(_HEAD_BYTES)
    if builder := _BUILDERS.get(suffix_of(path)):
        files = [glob.escape(str(path))]
        return arrow_records(
            datasets.load_dataset(builder, data_files=files, split="train", streaming=streaming), path.parent, plain
        )
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError("it is a workbook or an archive. Save the table as CSV, or unpack it")
    if streaming:
        encoding = encoding or json.detect_encoding(head)
        if suffix_of(path) in _LINES or _is_json_lines(head.decode(encoding, "ignore")):
            return Streamed(functools.partial(_streamed_lines, path, encoding))
    text = _read_text(path, encoding)
    is_document = re.match(r"\s*(\[|\{\s*\n)", text)  # As when a .json file was only renamed.
    if (suffix_of(path) in _LINES and not is_document) or _is_json_lines(text):
        return list(_lines(io.StringIO(text), path.parent))
    if text.lstrip().startswith(("{", "[")) or suffix_of(path) in (".json", ".jsonl"):
        rows = _document_rows(parse_json(text))
        return [Record(f"row {number}", row, path.parent) for number, row in enumerate(rows, start=1)]
    return [Record(f"line {line}", row, path.parent) for line, row in read_table(text, known_columns)]


def _open(path: Path) -> BinaryIO:
    if path.suffix.lower() == ".zip" and len(names := zipfile.ZipFile(path).namelist()) != 1:
        raise InputError(f"it is an archive of {len(names)} files. Unpack it")
    if path.suffix.lower() == ".zst":
        require_package("zstandard", needed_for="a .zst file", install="zstandard")
    return fsspec.filesystem("file").open(str(path), "rb", compression="infer")


def _read_text(path: Path, encoding: str | None) -> str:
    content = bytearray()
    limit = max(MAX_UNPACKED_BYTES, path.stat().st_size)
    with _open(path) as file:
        while block := file.read(1 << 24):
            content += block
            if len(content) > limit:
                raise TooLargeError(f"it unpacks to more than {limit:,} bytes. Unpack it, or use --streaming")
    if not (text := decode_text(bytes(content), encoding, cure=", or give its --encoding, such as cp1252")).strip():
        raise InputError("it is empty")
    return text


def _is_json_lines(text: str) -> bool:
    """A .json file often holds an object on each line, and is then no valid document."""
    return bool(re.match(r"\s*\{.*\}\s*\n\s*\S", text.lstrip("\ufeff")))


def _lines(lines: Iterable[str], root: Path) -> Iterator[Record]:
    stripped = (line.strip().lstrip("\ufeff") for line in lines)
    return (Record(f"line {number}", line, root) for number, line in enumerate(stripped, start=1) if line)


def _streamed_lines(path: Path, encoding: str) -> Iterator[Record]:
    with io.TextIOWrapper(_open(path), encoding, errors="surrogateescape") as file:  # A damaged row then fails alone.
        yield from _lines(file, path.parent)


def _document_rows(document: JsonValue) -> list[JsonValue]:
    if isinstance(document, list):
        return document
    if not isinstance(document, dict):
        raise InputError("it must hold a list of rows, or one row a line")
    lists = {key: rows for key, value in document.items() if (rows := _objects(value))}
    if "annotations" in lists and "images" in lists:
        return _coco_rows(lists["images"], lists["annotations"])
    if lists and all(map(kind_of, lists)):
        return [{"split": split, **row} for split, rows in lists.items() for row in rows]
    wrapped = [value for key in ("data", "rows") if isinstance(value := document.get(key), list)]
    return wrapped[0] if wrapped else [document]


def _objects(value: JsonValue) -> list[dict[str, JsonValue]]:
    objects = [entry for entry in value if isinstance(entry, dict)] if isinstance(value, list) else []
    return objects if objects == value else []


def _coco_rows(images: list[dict[str, JsonValue]], annotations: list[dict[str, JsonValue]]) -> list[JsonValue]:
    captions: defaultdict[str, list[JsonValue]] = defaultdict(list)
    for annotation in annotations:
        if "caption" not in annotation:
            raise InputError("it is in COCO's layout, but an annotation has no caption. Only captions can be learned")
        captions[str(annotation.get("image_id"))].append(annotation["caption"])
    rows: list[JsonValue] = [{**image, "caption": captions.pop(str(image.get("id")), None)} for image in images]
    if captions:
        raise InputError(f"a caption has the image_id {min(captions)}, which is not among its images")
    return rows
