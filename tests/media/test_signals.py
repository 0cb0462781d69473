"""A signal is a table with names and a clock, however it was exported."""

import io
import random

import numpy as np
import pandas
import pytest
import tiny
from row_tools import damaged, put, report_of

import multi_token
from multi_token import MultiTokenError
from multi_token.media.source import Access

MONDAY = 1_772_442_000


def motion(rate=50, seconds=2):
    time = np.arange(rate * seconds) / rate
    return pandas.DataFrame({"x": np.sin(6 * time), "y": np.cos(9 * time) / 2, "z": 9.8 + time / 7}).round(6)


def stamped(table, rate=50, start=MONDAY, unit=1, name="timestamp"):
    ticks = (start + np.arange(len(table)) / rate) * unit
    return table.assign(**{name: ticks if unit == 1 else ticks.astype(int)})[[name, *table]]


def csv(table, **options):
    return table.to_csv(**{"index": False, **options}).encode()


def with_gap(steps):
    table = motion()
    table.loc[20 : 19 + steps, "y"] = None
    return csv(table)


DATES = pandas.date_range("2026-03-02 09:00", periods=100, freq="20ms")
EXPORTS = {
    "another day": csv(stamped(motion(), start=MONDAY + 86_400)),
    "milliseconds, last": csv(stamped(motion(), unit=1000, name="t")[["x", "y", "z", "t"]]),
    "a watch": csv(stamped(stamped(motion(), start=0, name="seconds_elapsed"), unit=10**9, name="time")),
    "pandas' index": csv(motion(), index=True),
    "another order": csv(motion()[["z", "y", "x"]]),
    "other letter case": csv(motion().rename(columns=str.upper)),
    "a frame": motion()[["z", "y", "x"]],
    "a frame by time": motion().set_index(DATES),
    "an array": motion().to_numpy(),
    "dates": csv(motion().assign(when=DATES)),
    "labels": csv(motion().assign(activity="walk", subject=7)),
    "comments": b"Logger 3\n# Sampling rate (Hz): 50\n\n" + csv(motion()),
    "units": csv(motion()).replace(b"z\n", b"z\nm/s^2,m/s^2,m/s^2\n"),
    "start and rate": f"{MONDAY},{MONDAY},{MONDAY}\n50,50,50\n".encode() + csv(motion(), header=False),
    "no header": csv(motion(), header=False),
    "decimal commas": csv(stamped(motion()), sep=";", decimal=","),
    "UTF-16": csv(motion(), sep="\t").decode().encode("utf-16"),
    "newest first": csv(stamped(motion())[::-1]),
    "four times the rate": csv(stamped(motion(200), 200)),
    "a lost time": csv(stamped(motion())).replace(f"{MONDAY}.4,".encode(), b","),
    "a short gap": with_gap(2),
    "two lost samples": csv(stamped(motion()).drop([30, 31])),
}


@pytest.fixture
def sensor():
    modality = tiny.modality(builder="signal")
    modality.fit(iter([modality.decode(csv(stamped(motion())))]))
    return modality


@pytest.mark.parametrize("name", EXPORTS)
def test_every_export_gives_the_same_motion(sensor, name):
    assert (sensor.settings.columns, sensor.settings.rate) == (["x", "y", "z"], 50)
    np.testing.assert_allclose(sensor.decode(sensor.read(EXPORTS[name], Access())), motion(), atol=0.02)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            csv(motion().set_axis(["pressure", "humidity", "light"], axis=1)),
            "are pressure, humidity, light, and.*x, y, z",
        ),
        (with_gap(30), "from line 22 on, y is empty for 30 samples"),
        (csv(stamped(motion()).drop(range(30, 60))), "before line 32 its clock skips 30 samples"),
        (csv(motion().astype(str).replace("9.8", "ERR")), "line 2 holds 'ERR'"),
        (csv(motion()).replace(b"\n0.0,", b"\n#DIV/0!,"), "line 2 holds '#DIV/0!'"),
        ("x,y,z,°C\n1,2,3,4\n".encode("cp1252"), "give the modality its `encoding`"),
    ],
    ids=range(6),
)
def test_what_cannot_be_read_is_refused_with_its_cause(sensor, content, message):
    with pytest.raises(MultiTokenError, match=message):
        sensor.decode(content)


def test_columns_settle_what_is_ambiguous():
    content = csv(stamped(motion(), start=0), header=False)
    with pytest.raises(MultiTokenError, match="column 1 may be a clock or a channel.*`columns`"):
        tiny.modality(builder="signal").decode(content)
    np.testing.assert_allclose(tiny.modality(builder="signal", columns=[2, 3, 4]).decode(content), motion(), atol=1e-6)


def test_a_window_is_cut_from_a_long_recording(sensor, here):
    put({"long.csv": csv(stamped(motion(seconds=20)))})
    window = sensor.decode(sensor.read({"path": "long.csv", "offset": 4, "duration": 2}, Access()))
    np.testing.assert_allclose(window, motion(seconds=20)[200:300], atol=1e-6)
    with pytest.raises(MultiTokenError, match="does not last"):
        sensor.decode(sensor.read({"path": "long.csv", "offset": 30, "duration": 2}, Access()))


def test_the_report_and_the_checkpoint_keep_names_and_rate(lm, here):
    put(
        {
            "a.csv": csv(stamped(motion()).assign(activity="walk")),
            "b.csv": csv(stamped(pandas.read_csv(io.BytesIO(with_gap(2))))),
        }
    )
    rows, model = (
        [{"file": "a.csv", "label": "a"}, {"file": "b.csv", "label": "b"}],
        tiny.build(lm(), {"builder": "signal", "channels": 3}),
    )
    described = report_of(model, rows).describe()
    assert "channels x, y, z at 50 Hz; left out: timestamp (time), activity (text)" in described
    assert "1 short gap(s) in 1 signal(s) are bridged, such as in row 2" in described
    multi_token.train(model, rows, max_steps=1, output_dir="out")
    loaded = multi_token.load("out")
    first, second = (
        tiny.logits_of(loaded, tiny.row("<signal>", signals=[EXPORTS[name]]))
        for name in ("another day", "another order")
    )
    assert first.equal(second)


def test_a_damaged_file_gives_finite_numbers_or_a_message(sensor):
    chooser = random.Random(0)
    for _ in range(300):
        content = damaged(chooser.choice([file for file in EXPORTS.values() if isinstance(file, bytes)]), chooser)
        try:
            assert np.isfinite(sensor.decode(content)).all()
        except MultiTokenError as error:
            assert str(error)


@pytest.mark.parametrize(
    "content",
    [b"1,2.5\n3,4\n", b"t;x\r\n1;2,5;\r\n\r\n3;4;\r\n", b"1  2.5\n3  4\n", "°C\tx\n1\t2.5\n3\t4".encode("cp1252")],
)
def test_a_checkpoint_of_release_0_2_still_reads_every_column_by_its_place(content):
    sensor = tiny.modality(builder="signal", media_version=1)
    assert sensor.decode(content).tolist() == [[1, 2.5], [3, 4]]


@pytest.mark.parametrize(
    ("settings", "content", "message"),
    [
        ({"media_version": 1}, b"1,2\n3\n", "line 2 has 1 number"),
        ({"media_version": 1}, b"1,2\n3,x\n", "line 2 holds 'x'"),
        ({}, b"x,y\n1,2\n" + b"3,4\n" * 300 + b"5,6,7\n", "has 3 cells, and the table has 2 columns"),
        ({}, b"time,label\n0.1,a\n0.2,b\n", "none of its columns is a measurement"),
        ({}, b"time,x\n1,5\n3,6\n2,7\n", "at line 4 the time under time is no number, or goes back"),
        ({}, [["a"]], "a signal must be numbers"),
        ({}, [[1.0], [np.inf]], "step 2 of channel 1 is NaN, infinite"),
        ({"columns": ["x"]}, b"x,X\n1,2\n", "two columns called x"),
        ({"columns": [3]}, b"1,2\n3,4\n", "no column 3"),
    ],
    ids=range(9),
)
def test_a_table_that_is_no_signal_is_refused_with_its_cause(settings, content, message):
    with pytest.raises(MultiTokenError, match=message):
        tiny.modality(builder="signal", **settings).decode(content)
