"""The one boundary at which a container's values become plain Python, as they would be in a line of JSON."""

import datetime
import decimal
from collections.abc import Iterable, Mapping

import datasets
import numpy as np
import pandas
from torch import Tensor

_LONGEST_ANSWER = 100  # A longer list of numbers is media, which are left as they are.


def plain_row(row: object, *, typed: bool = False) -> object:
    """`typed` is for Arrow, which gives every object in a column the keys of all, and one type of number to a key."""
    return {key: plain_value(value, typed) for key, value in row.items()} if isinstance(row, Mapping) else row


def plain_value(value: object, typed: bool = False, *, is_field: bool = False) -> object:
    if value is pandas.NA or value is pandas.NaT:
        return None
    if isinstance(value, Tensor) and not value.ndim:
        value = (
            value.detach().cpu().float().numpy() if value.is_floating_point() and value.itemsize < 8 else value.item()
        )
    if isinstance(value, np.ndarray) and (not value.ndim or value.dtype.kind in "OU" or value.shape == (0,)):
        value = list(value) if value.ndim else value[()]
    if isinstance(value, np.datetime64):
        value = pandas.Timestamp(value)
    if isinstance(value, np.generic):  # A narrow float prints as the shortest decimal that it stands for.
        value = float(str(value)) if isinstance(value, np.floating) else value.item()
    if isinstance(value, float) and typed and is_field and value.is_integer():
        return int(value)
    if isinstance(value, datetime.datetime):
        is_day = value.time() == datetime.time() and not value.tzinfo
        return value.date().isoformat() if is_day else value.isoformat(" ")
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal):
        return str(value)
    if isinstance(value, Mapping):
        fields = ((key, plain_value(entry, typed, is_field=True)) for key, entry in value.items())
        return {key: entry for key, entry in fields if entry is not None or not typed}
    if isinstance(value, list) and not (len(value) > _LONGEST_ANSWER and type(value[0]) in (int, float)):
        return [plain_value(entry, typed) for entry in value]
    return value


def by_feature(value: object, feature: object) -> object:
    """A class label as its name, and a narrow float in its own type, at any depth."""
    if isinstance(feature, datasets.ClassLabel) and isinstance(value, int):
        return feature.names[value] if value in range(len(feature.names)) else None
    if isinstance(feature, datasets.Value) and feature.dtype in ("float16", "float32") and isinstance(value, float):
        return np.dtype(feature.dtype).type(value)
    if isinstance(feature, Mapping) and isinstance(value, Mapping):
        return {key: by_feature(entry, feature.get(key)) for key, entry in value.items()}
    inner = getattr(feature, "feature", None)
    if isinstance(value, list) and inner and (len(value) <= _LONGEST_ANSWER or not isinstance(inner, datasets.Value)):
        return [by_feature(entry, inner) for entry in value]
    return value


def were_whole(column: Iterable[float | None]) -> bool:
    """Whether these floats were whole numbers until a table needed a way to mark the empty cells among them."""
    numbers = np.array(list(column), float)
    is_empty = np.isnan(numbers)
    return bool(is_empty.any() and np.isfinite(present := numbers[~is_empty]).all() and (present % 1 == 0).all())


def frame_rows(frame: pandas.DataFrame) -> list[object]:
    columns = []
    for _, series in frame.items():
        is_counted = series.dtype.kind == "f" and were_whole(series.to_numpy(float, na_value=np.nan))
        cells = zip(series.array, series.isna(), strict=True)
        columns.append([None if is_empty else int(cell) if is_counted else cell for cell, is_empty in cells])
    # Arrow hands pandas its lists as arrays.
    typed = any(isinstance(cell, np.ndarray) and cell.dtype == object for column in columns for cell in column)
    return [
        plain_row(dict(zip(frame.columns, cells, strict=True)), typed=typed) for cells in zip(*columns, strict=True)
    ]
