"""What a folder holds: files of rows, or a folder of media for each answer. Either may be in splits."""

import logging
import mimetypes
import os
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from multi_token.data.files import holds_rows, suffix_of
from multi_token.data.records import Record
from multi_token.data.splits import Splits, kind_of
from multi_token.errors import InputError

logger = logging.getLogger(__name__)
_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx"}
_NOT_ROWS = {"dataset_info.json", "dataset_infos.json"}


def _entries(folder: Path) -> list[Path]:
    return sorted(
        path for path in folder.iterdir() if not path.name.startswith(".") and path.name.lower() not in _CLUTTER
    )


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in _entries(folder) if path.is_dir()]


def _files_under(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Follows links, unless they lead back up. A broken one is given too, and so becomes a bad row."""
    if (real := folder.resolve()) not in above:
        for path in _entries(folder):
            yield from _files_under(path, above | {real}) if path.is_dir() else [path]


def row_files(folder: Path) -> list[Path]:
    """The files of rows that make up the dataset in a folder. None for a folder of class folders."""
    subfolders = _subfolders(folder)
    near = [path for place in (folder, *subfolders) for path in _entries(place) if holds_rows(path) and path.is_file()]
    near = [path for path in near if path.name not in _NOT_ROWS]
    if metadata := [path for path in near if path.name.lower().startswith("metadata.") and suffix_of(path) != ".json"]:
        return metadata
    tables = [path for path in near if path.parent == folder or path.parent.name == "data" or kind_of(path.parent.name)]
    if in_splits := [path for path in tables if _split_name(path, folder)]:
        if others := [path.name for path in tables if path not in in_splits]:
            logger.info("%s: files that name no split, such as %s, are not read.", folder, others[0])
        return in_splits
    if len(subfolders) > 1 or not tables:
        return []
    if len({re.sub(r"\d+", "", path.name) for path in tables}) > 1:
        raise InputError(f"its files are not shards of one dataset. Give one, such as {tables[0]}, or a pattern with *")
    return tables


def media_files(folder: Path, media_types: Collection[str], *, besides: Path | None) -> list[Path] | None:
    """Every file under a plain folder that such modalities might take. None for a folder that holds a dataset."""
    if (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file():
        return None
    left_out = besides.resolve() if besides else None
    files = [
        file
        for file in _files_under(folder)
        if not (left_out and file.name == left_out.name and file.resolve() == left_out)
    ]
    tables = [file for file in files if holds_rows(file) and len(file.relative_to(folder).parts) <= 2]
    takes_text = bool({"text", "signal", "file"} & set(media_types))
    if any(file.name.lower().startswith("metadata.") or kind_of(file.name) for file in tables):
        return None
    media = [file for file in files if takes_text or not _is_text(file)]
    if tables and not media:
        return None
    if others := sorted(set(files) - set(media)):
        logger.warning("%s: %d file(s) of text, such as %s, are not read.", folder, len(others), others[0].name)
    return [file.relative_to(folder) for file in media]


def _is_text(file: Path) -> bool:
    return holds_rows(file) or file.suffix.lower() == ".md" or str(mimetypes.guess_type(file)[0]).startswith("text/")


def _split_name(file: Path, top: Path) -> str | None:
    """From the nearest part of its path that names one, without a shard's number."""
    parts = [file.name.partition(".")[0], *file.name.split(".")[1:], *reversed(file.parent.relative_to(top).parts)]
    return next((re.sub(r"[-_]\d+(-of-\d+.*)?$", "", part) for part in parts if kind_of(part)), None)


def files_in_split(
    files: Sequence[Path], splits: Splits, name: str, top: Path | None = None
) -> tuple[list[Path], bool]:
    """Those of the split, and whether their names said so. A pattern that matches one split has chosen it."""
    common = top or Path(os.path.commonpath([file.parent for file in files]))
    named = {file: split for file in files if (split := _split_name(file, common))}
    if not named or (top is None and len(set(map(kind_of, named.values()))) == 1 and not splits.asked):
        return list(files), False
    if nameless := [file for file in files if file not in named]:
        raise InputError(f"{nameless[0]} names no split, though other files do")
    chosen = splits.choose(set(named.values()), name)
    return [file for file in files if named[file] in chosen], True


def class_records(folder: Path, splits: Splits, *, top_is_answer: bool) -> list[Record]:
    by_split = _class_folders(folder, top_is_answer=top_is_answer)
    if None in by_split:
        splits.refuse_asked()
        classes = by_split[None]
    else:
        chosen = splits.choose([str(split) for split in by_split], str(folder))
        classes = [name for split, found in by_split.items() if split in chosen for name in found]
    if len(classes) < 2:
        tables = [path for path in _entries(folder) if holds_rows(path)]
        hint = f"Give a file in it, such as {tables[0]}" if tables else "It needs one folder for each answer"
        raise InputError(f"it is neither a dataset nor a folder of class folders. {hint}")
    if loose := [path for place in {path.parent for _, path in classes} for path in _entries(place) if path.is_file()]:
        logger.warning(
            "%s: %d file(s) outside the class folders, such as %s, are not read.", folder, len(loose), min(loose).name
        )
    records = []
    for label, path in classes:
        for file in (file.relative_to(folder) for file in _files_under(path)):
            # macOS stores accents decomposed, and people type them composed.
            records.append(Record(str(file), {"file": file, "label": unicodedata.normalize("NFC", label)}, folder))
    return records


def _class_folders(folder: Path, *, top_is_answer: bool) -> dict[str | None, list[tuple[str, Path]]]:
    """For each split, or for None, each answer with its folder."""
    tops = _subfolders(folder)
    inside = {top: [path.name for path in _subfolders(top)] for top in tops}
    kinds = {kind_of(top.name) for top in tops}
    repeated = len(tops) > 1 and len(set.intersection(*map(set, inside.values()))) > 1
    if tops and all(names and all(map(kind_of, names)) for names in inside.values()):  # cat/train, cat/test, ...
        names = sorted({name for names in inside.values() for name in names})
        return {name: [(top.name, top / name) for top in tops if name in inside[top]] for name in names}
    named_as_splits = any(inside.values()) and (None not in kinds or len(kinds - {None}) > 1)
    if named_as_splits or (repeated and not top_is_answer):
        if not kinds - {None}:
            logger.warning(
                "%s: its folders repeat the same subfolders, so they are splits. "
                "If they are the answers, give --answer_column label.",
                folder,
            )
        return {top.name: [(name, top / name) for name in inside[top]] for top in tops}
    if {"train", "test"} <= kinds or {"train", "validation"} <= kinds:
        raise InputError("its folders are splits, with no answers. Add a folder for each answer, or a metadata.csv")
    return {None: [(top.name, top) for top in tops]}
