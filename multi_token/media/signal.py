"""A signal as an encoder takes it: the wanted channels, in their order, at one rate, with no gaps."""

import math
from collections.abc import Sequence

import numpy as np

from multi_token.errors import InputError
from multi_token.media import limits
from multi_token.media.excerpt import Excerpt
from multi_token.media.sensor_tables import SensorTable
from multi_token.media.tables import column_key

_SAME_RATE = 0.02  # Clocks differ by this much.
_GAP_STEPS, _GAP_SECONDS = 5, 0.1  # A gap within either is bridged,
_GAP_SHARE = 0.25  # unless it is more than this of the signal.
_FEWEST_EVEN_STEPS = 8


class Samples(np.ndarray):
    """(time, channels), with what was found on the way."""

    names: Sequence[str] | None = None
    rate: float | None = None
    left_out: Sequence[str] = ()
    gaps = 0


def samples_of(
    table: SensorTable,
    names: Sequence[str] | None,
    count: int | None,
    rate: float | None,
    stretch: Excerpt | None = None,
) -> Samples:
    """`names`, `count` and `rate` are those that the model takes, as far as it knows them."""
    chosen = _channels(table, names, count)
    if fault := next((table.faults[column] for column in chosen if column in table.faults), None):
        raise InputError(fault)
    seconds, file_rate = _seconds(table, rate)
    pace = file_rate or rate
    rows = _window(stretch, len(table.lines), seconds, pace)
    values = np.stack([table.columns[column][rows] for column in chosen], 1)
    places = (
        np.arange(len(values), dtype=float)
        if seconds is None or not pace
        else (seconds[rows] - seconds[rows][0]) * pace
    )
    longest = min(max(_GAP_STEPS, _GAP_SECONDS * (pace or 0)), _GAP_SHARE * len(values))
    gaps = sum(
        _bridge(values[:, index], table.lines[rows], table.name_of(column), longest)
        for index, column in enumerate(chosen)
    )
    if len(holes := np.flatnonzero(np.diff(places) > 1.9)):
        worst = holes[np.diff(places)[holes].argmax()]
        if (missing := round(places[worst + 1] - places[worst]) - 1) > longest:
            raise InputError(
                f"before line {table.lines[rows][worst + 1]} its clock skips {missing} samples, which is too long a gap"
            )
        steps = np.arange(round(places[-1]) + 1)
        values = np.stack([np.interp(steps, places, channel) for channel in values.T], 1)
    if file_rate and rate and abs(file_rate / rate - 1) > _SAME_RATE:
        values = _resampled(values, file_rate / rate)
    samples = values.view(Samples)
    samples.names = [table.names[column] for column in chosen] if table.names else None
    samples.rate, samples.gaps = file_rate, gaps + len(holes)
    others = (column for column in range(len(table.columns)) if column not in chosen)
    samples.left_out = [f"{table.name_of(column)} ({table.set_apart.get(column, 'not chosen')})" for column in others]
    return samples


def _channels(table: SensorTable, names: Sequence[str] | None, count: int | None) -> list[int]:
    measured = [column for column in range(len(table.columns)) if column not in table.set_apart]
    if table.names and names and not all(name.isdecimal() for name in names):
        keys = [column_key(name) for name in table.names]
        if any(column_key(name) not in keys for name in names):
            present = ", ".join(table.name_of(column) for column in measured)
            raise InputError(f"its channels are {present or 'none'}, and this model takes {', '.join(names)}")
        if twice := [name for name in names if keys.count(column_key(name)) > 1]:
            raise InputError(f"it has two columns called {twice[0]}")
        return [keys.index(column_key(name)) for name in names]
    if names and all(name.isdecimal() for name in names) and table.is_file:  # Columns by their numbers.
        if beyond := [name for name in names if not 0 < int(name) <= len(table.columns)]:
            raise InputError(f"it has {len(table.columns)} columns, and so no column {beyond[0]}")
        return [int(name) - 1 for name in names]
    if not measured:
        raise InputError("none of its columns is a measurement. Choose some with the modality's `columns`")
    if (
        table.is_file
        and not table.names
        and len(measured) > 1
        and count != len(measured)
        and _rises_evenly(table.columns[measured[0]])
    ):
        if count is None:
            raise InputError(
                f"it has no header, and column {measured[0] + 1} may be a clock or a channel. "
                "Give the numbers of the channels as the modality's `columns`"
            )
        return measured[1:]
    return measured


def _rises_evenly(column: np.ndarray) -> bool:
    steps = np.diff(column)
    return len(steps) >= _FEWEST_EVEN_STEPS and bool(steps.min() > 0 and steps.max() < 1.5 * steps.min())


def _seconds(table: SensorTable, wanted_rate: float | None) -> tuple[np.ndarray | None, float | None]:
    """Each sample's time, and their usual rate. A clock that is coarser than the samples tells neither."""
    if not table.clock or np.mean((steps := np.diff(table.clock.ticks)) == 0) > 0.1:
        return None, None
    usual = steps[steps < 1.9 * np.median(steps)].mean()
    unit = table.clock.per_second
    if not unit and wanted_rate:
        unit = min((1, 1e3, 1e6, 1e9), key=lambda unit: abs(math.log(unit / usual / wanted_rate)))
    return (table.clock.ticks / unit, float(unit / usual)) if unit else (None, None)


def _window(stretch: Excerpt | None, count: int, seconds: np.ndarray | None, rate: float | None) -> slice:
    if stretch is None:
        return slice(None)
    if not rate:
        raise InputError("it has no clock, so its times need the modality's `rate`")
    ends = np.array([stretch.start, stretch.end]) - 0.01 / rate
    first, last = np.ceil(ends * rate).clip(0, count).astype(int) if seconds is None else np.searchsorted(seconds, ends)
    reached = count / rate if seconds is None else seconds[-1] + 1 / rate
    stretch.check_length(min(reached, stretch.end) - stretch.start if first < last else 0)
    return slice(first, last)


def _bridge(channel: np.ndarray, lines: np.ndarray, name: str, longest: float) -> int:
    """Fills the empty stretches in place, and counts them."""
    is_empty = np.isnan(channel)
    starts, ends = np.flatnonzero(np.diff(is_empty, prepend=False, append=False)).reshape(-1, 2).T
    if len(starts):
        worst = (ends - starts).argmax()
        if ends[worst] - starts[worst] > longest or is_empty.all():
            raise InputError(
                f"from line {lines[starts[worst]]} on, {name} is empty for {ends[worst] - starts[worst]} samples, "
                "which is too long a gap"
            )
        channel[is_empty] = np.interp(np.flatnonzero(is_empty), np.flatnonzero(~is_empty), channel[~is_empty])
    return len(starts)


def _resampled(values: np.ndarray, step: float) -> np.ndarray:
    """Takes a sample every `step` of the present ones."""
    limits.enforce(len(values) / step, limits.MAX_STEPS, "steps at the model's rate")
    if step > 1.2 and len(values) > 1:  # What is too quick for the new rate would come back as a slower motion.
        from scipy.signal import butter, sosfiltfilt

        low_pass = butter(8, 0.95 / step, output="sos")
        values = sosfiltfilt(low_pass, values, axis=0, padlen=min(len(values) - 1, round(30 * step)))
    places = np.arange(max(1, round(len(values) / step))) * step
    return np.stack([np.interp(places, np.arange(len(values)), channel) for channel in values.T], 1)
