"""Time series, such as sensors and ECG, through a small encoder that learns from scratch."""

import csv
import functools
import itertools
import json
import statistics
from array import array as number_array
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas
import torch
from pydantic import BaseModel, BeforeValidator, Field
from torch import Tensor, nn
from torch.nn import functional

from multi_token.digests import file_digest
from multi_token.errors import InputError, MultiTokenError, quoted
from multi_token.media import limits, sensor_tables
from multi_token.media.excerpt import Excerpt
from multi_token.media.sensor_tables import SensorTable
from multi_token.media.signal import Samples, samples_of
from multi_token.media.source import Access
from multi_token.media.tables import column_key
from multi_token.modalities.base import Modality, ModalitySettings, pool, pooled_count
from multi_token.modalities.vector import read_array, read_npy, read_numbers
from multi_token.settings.data import Encoding
from multi_token.settings.text import decode_text

_MOST_CHANNELS = 4096
_FORMS = "a .npy file, a CSV file or a list of equal rows"
_NOT_A_SIGNAL = "a signal must be numbers, with a row for each moment and a column for each channel"
_SLICE = 1 << 22
_MOST_MIXING, _MOST_CHANGE = 0.2, 0.35  # In deviations of a channel.
_STRIDE = 4  # Steps for each row of features.


class SignalSettings(ModalitySettings):
    channels: int | None = Field(None, ge=1, le=_MOST_CHANNELS)  # Training takes it from the data if it is not given.
    # The channels' names, or in a file with no header their numbers. Training takes them, and the rate, from the data.
    columns: (
        Annotated[list[Annotated[str, BeforeValidator(str)]], Field(min_length=1, max_length=_MOST_CHANNELS)] | None
    ) = None
    rate: float | None = Field(None, gt=0)  # Samples a second. A file whose clock shows another is resampled.
    encoding: Encoding | None = None  # Of CSV files that are not Unicode.
    width: int = Field(64, ge=2, le=4096)
    perturb: bool = False  # While the encoder learns, its input's channels are mixed, scaled and shifted at random.


class SignalNote(BaseModel):
    """What reading a signal found, for the report on the data."""

    found: str
    gaps: int


class SignalEncoder(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(channels))
        self.deviation = nn.Buffer(torch.ones(channels))
        self.first = nn.Conv1d(channels, width // 2, 7, padding=3)
        self.rest = nn.ModuleList(
            [
                nn.Conv1d(width // 2, width // 2, 5, stride=2, padding=2),
                nn.Conv1d(width // 2, width, 5, stride=2, padding=2),
                nn.Conv1d(width, width, 5, padding=4, dilation=2),
            ]
        )

    def forward(self, signal: Tensor, *, perturb: bool = False) -> Tensor:
        """(time, channels) in, (time / 4, width) out."""
        rows = ((signal - self.mean) / self.deviation).to(self.first.weight.dtype)
        if perturb:  # As when another person wears another sensor, at another angle.
            noise = (2 * torch.rand(rows.shape[1] + 2, rows.shape[1]) - 1).to(rows)
            mixing = _MOST_MIXING * min(1, 6 / rows.shape[1]) ** 0.5 * noise[2:]
            rows = (rows + rows @ mixing) * (1 + _MOST_CHANGE * noise[0]) + _MOST_CHANGE * noise[1]
        rows = functional.gelu(self.first(rows.T).T)  # With no norm here, since a signal's level is information.
        for convolution in self.rest:
            rows = convolution(rows.T).T
            rows = functional.gelu(functional.layer_norm(rows, rows.shape[1:]))
        return rows


class Signal(Modality[np.ndarray]):
    settings: SignalSettings
    Settings = SignalSettings
    defaults = {"pooling": "adaptive", "tokens": 4}
    media_type = "signal"
    learns_from_scratch = True
    worth_caching = False

    def __init__(self, settings: SignalSettings, device: torch.device) -> None:
        super().__init__(settings, device)
        if settings.encoder is not None or settings.layer != -1:
            raise MultiTokenError("The signal modality has an encoder of its own. Remove its encoder and layer.")
        if settings.columns and settings.channels not in (None, len(settings.columns)):
            raise MultiTokenError(
                f"{settings.name} has {settings.channels} channels and {len(settings.columns)} columns."
            )
        settings.channels = len(settings.columns) if settings.columns else settings.channels
        self.feature_size = self._features() if settings.channels else 0
        self.encoder = SignalEncoder(settings.channels or 1, settings.width).to(device).requires_grad_(False)

    def fit(self, items: Iterator[np.ndarray]) -> None:
        """Takes each channel's mean and deviation. The commonest channel count wins, so that an odd row is blamed."""
        if not (first := list(itertools.islice(items, 20))):
            return
        if self.settings.media_version > 1:
            first = self._settle_columns(first)
        if not self.settings.channels:
            self.settings.channels = statistics.mode(item.shape[1] for item in first)
            self.feature_size = self._features()
            self.encoder = SignalEncoder(self.settings.channels, self.settings.width).to(self.device)
        fitting = (item for item in itertools.chain(first, items) if item.shape[1] == self.settings.channels)
        origin = next(item[0] for item in first if item.shape[1] == self.settings.channels)  # Keeps the squares small.
        steps = 0
        sums = np.zeros(len(origin))
        squares = np.zeros(len(origin))
        for offsets in (item.astype(np.float64) - origin for item in fitting):
            steps = steps + len(offsets)
            sums = sums + offsets.sum(0)
            squares = squares + (offsets**2).sum(0)
        deviation = np.sqrt(np.maximum(squares / steps - (sums / steps) ** 2, 0))
        self.encoder.mean.copy_(torch.from_numpy(origin + sums / steps))
        self.encoder.deviation.copy_(torch.from_numpy(np.where(deviation > 0, deviation, 1)))

    def _settle_columns(self, first: list[np.ndarray]) -> list[np.ndarray]:
        """Takes the commonest names and rate, and gives the items that fit, with their channels in that order."""
        settings, found = self.settings, [item for item in first if isinstance(item, Samples)]
        if not settings.rate and (rates := [item.rate for item in found if item.rate]):
            settings.rate = float(f"{statistics.median_low(rates):.4g}")
        fitting = [item for item in found if item.names and settings.channels in (None, len(item.names))]
        if settings.columns or 2 * len(fitting) <= len(first):
            return first
        keys = [[column_key(name) for name in item.names or ()] for item in fitting]
        usual = statistics.mode(map(frozenset, keys))
        order, chosen = next((names, item) for names, item in zip(keys, fitting, strict=True) if set(names) == usual)
        if len(usual) < len(order) or "" in usual or all(map(str.isdecimal, usual)):  # Such names tell nothing apart.
            return first
        settings.columns = list(chosen.names or ())
        pairs = zip(keys, fitting, strict=True)
        return [item[:, list(map(names.index, order))] for names, item in pairs if usual <= set(names)]

    @property
    def takes_times(self) -> bool:
        return self.settings.media_version > 1

    def read(self, item: object, access: Access) -> object:
        return access.read_excerpt(item) if self.takes_times and isinstance(item, dict) else read_numbers(item, access)

    def decode(self, content: object) -> np.ndarray:
        settings = self.settings
        if settings.media_version == 1:
            return self._checked(read_array(content, _read_file_by_place, _FORMS))
        stretch = content if isinstance(content, Excerpt) else None
        if stretch and isinstance(stretch.source, Path):
            table = _table_in(stretch.source, file_digest(stretch.source), settings.encoding)
        else:
            table = _table_of(stretch.source if stretch else content, settings.encoding)
        return self._checked(samples_of(table, settings.columns, settings.channels, settings.rate, stretch))

    def note(self, item: np.ndarray) -> str | None:
        if not isinstance(item, Samples) or not (item.names or item.left_out or item.gaps):
            return None
        found = f"channels {', '.join(item.names)}" if item.names else f"{item.shape[1]} channels"
        found += f" at {self.settings.rate:g} Hz" if item.rate and self.settings.rate else ""
        found += f"; left out: {', '.join(item.left_out)}" if item.left_out else ""
        return SignalNote(found=found, gaps=item.gaps).model_dump_json()

    def _checked(self, array: np.ndarray) -> np.ndarray:
        if array.dtype.kind not in "fiub" or array.ndim not in (1, 2) or array.size == 0:
            raise InputError(_NOT_A_SIGNAL)
        array = (given := array).reshape(len(array), -1)
        limits.enforce(len(array), limits.MAX_STEPS, "steps")
        limits.enforce(array.size, limits.MAX_NUMBERS, "numbers")
        if self.settings.channels not in (None, array.shape[1]):
            hint = ". Transpose it, so that time runs down" if len(array) == self.settings.channels else ""
            raise InputError(f"it has {array.shape[1]} channels, and this model takes {self.settings.channels}{hint}")
        if len(bad := np.argwhere(~(np.abs(array.astype(np.float64)) < 1e15))):
            raise InputError(f"step {bad[0][0] + 1} of channel {bad[0][1] + 1} is NaN, infinite or above 1e15")
        checked = array.astype(np.float32)
        if isinstance(array, Samples):
            vars(checked).update(vars(given))
        return checked

    def count_rows(self, item: np.ndarray) -> int:
        return pooled_count(-(-len(item) // _STRIDE), self.settings)

    def encode(self, items: list[np.ndarray]) -> list[Tensor]:
        perturb = self.settings.perturb and self.encoder.training and torch.is_grad_enabled()
        return [
            self._pool(self.encoder(torch.from_numpy(np.asarray(item)).to(self.device), perturb=perturb))
            for item in items
        ]

    def _features(self) -> int:
        return self.settings.width * (2 if self.settings.pooling in ("mean", "adaptive") else 1)

    def _pool(self, rows: Tensor) -> Tensor:
        """Beside each mean stands the peak, which a short event would be lost without."""
        pooled = pool(rows, self.settings)
        if self.feature_size == self.settings.width:
            return pooled
        return torch.cat([pooled, functional.adaptive_max_pool1d(rows.T.cpu(), len(pooled)).T.to(pooled.device)], 1)

    def move_to(self, device: torch.device) -> None:
        self.encoder, self.device = self.encoder.to(device), device


@functools.lru_cache(maxsize=4)
def _table_in(file: Path, digest: str, encoding: str | None) -> SensorTable:
    """One long recording may serve thousands of rows."""
    return _table_of(file.read_bytes(), encoding)


def _table_of(content: object, encoding: str | None) -> SensorTable:
    if isinstance(content, pandas.DataFrame):
        return sensor_tables.from_frame(content)
    if isinstance(content, bytes) and not content.startswith(b"\x93NUMPY"):
        _enforce_csv_limits(content)
        return sensor_tables.from_csv(decode_text(content, encoding, cure=", or give the modality its `encoding`"))
    array = read_array(content, read_npy, _FORMS)
    if array.dtype.kind not in "fiub" or array.ndim not in (1, 2) or array.size == 0:
        raise InputError(_NOT_A_SIGNAL)
    limits.enforce(array.size, limits.MAX_NUMBERS, "numbers")
    return SensorTable(array.reshape(len(array), -1).T.astype(float), None, np.arange(1, len(array) + 1))


def _read_file_by_place(content: bytes) -> object:
    return read_npy(content) if content.startswith(b"\x93NUMPY") else _read_csv(content)


def _read_csv(content: bytes) -> np.ndarray:
    """As release 0.2 read it: every column is a channel. A first line with no number in it is a header."""
    _enforce_csv_limits(content)
    is_narrow = json.detect_encoding(content) == "utf-8"  # Then only its header can depend on the encoding.
    lines = decode_text(content, "latin-1" if is_narrow else None).strip().split("\n")
    delimiter = next((mark for mark in ";\t," if mark in lines[0]), " " if " " in lines[-1].strip() else ";")
    numbers, width = number_array("d"), 0
    for number, cells in enumerate(
        csv.reader(map(str.strip, lines), delimiter=delimiter, skipinitialspace=True), start=1
    ):
        while cells and not cells[-1] and (not any(cells) or len(cells) > width):  # Loggers end lines in separators.
            cells.pop()
        values = [_number(cell) for cell in cells]
        if None not in values:
            if numbers and values and len(values) != width:
                raise InputError(f"line {number} has {len(values)} number(s), and the lines before it have {width}")
            numbers.extend(value for value in values if value is not None)
            width = len(values) or width
        elif number > 1 or any(value is not None for value in values):
            raise InputError(f"line {number} holds {quoted(cells[values.index(None)])}, which is not a number")
        else:
            width = len(cells)
    return np.array(numbers).reshape(-1, width or 1)


def _enforce_csv_limits(content: bytes) -> None:
    """By counting bytes, which is far quicker than parsing them. Each limit leaves room for a header."""
    lines = max(content.count(b"\n"), content.count(b"\r"))
    limits.enforce(lines - 1, limits.MAX_STEPS, "steps")
    first_line = content[: 1 << 16].partition(b"\n")[0]
    is_separator = np.zeros(256, bool)
    is_separator[list(b" \t\r\n;" if b";" in first_line or b"\t" in first_line else b" \t\r\n,")] = True
    cells = -first_line.count(b",") - first_line.count(b";") - 1
    for start in range(0, len(content), _SLICE):
        separators = is_separator[np.frombuffer(content[start : start + _SLICE].replace(b"\0", b""), np.uint8)]
        cells += int(np.count_nonzero(separators[1:] & ~separators[:-1]))
        limits.enforce(cells, limits.MAX_NUMBERS, "numbers or more")


def _number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return None
