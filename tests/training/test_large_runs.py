"""A large run starts before all its rows are checked, and is no less safe for it."""

import os
import shutil

import av
import numpy as np
import pytest
import tiny
import torch
from row_tools import put
from training_tools import weights

import multi_token
from multi_token import MultiTokenError
from multi_token.data.dataset import Conversations
from multi_token.inputs import template
from multi_token.media import container
from multi_token.media.audio import decode_audio
from multi_token.media.excerpt import Excerpt
from multi_token.training import data, sampling


def photo(number):
    return tiny.png((number, 0, 0), format="BMP")


@pytest.fixture
def train(lm, senses, here, monkeypatch):
    monkeypatch.setattr(sampling, "MANY_ROWS", 10)
    monkeypatch.setattr(data, "SAMPLE_ROWS", 4)
    put({f"set/{n}.bmp": photo(n) for n in range(24)})
    put({"set/rows.jsonl": [{"image": f"{n}.bmp", "question": "?", "answer": f"row {n}"} for n in range(24)]})
    model = {"model_name_or_path": lm(), "modalities": senses[1:], "objective": "sft", "disable_tqdm": True}
    steps = {"max_steps": 6, "save_steps": 3, "per_device_train_batch_size": 4}
    return lambda out="out", rows="set/rows.jsonl", **flags: (
        multi_token.train(rows=rows, output_dir=out, **{**model, **steps, **flags}).output_dir
    )


@pytest.fixture
def read(monkeypatch):
    places, real = [], Conversations.examples
    monkeypatch.setattr(
        Conversations, "examples", lambda self, row, *a, **k: places.append(row.place) or real(self, row, *a, **k)
    )
    return places


def test_only_the_first_rows_are_read_before_they_are_needed_and_an_epoch_reads_all(train, read):
    train("short", max_steps=1)
    assert len(set(read)) <= 4 + 8  # The loader is one batch ahead.
    train()
    assert len(set(read)) == 24


def test_bad_rows_are_named_and_counted_across_a_resume(train, here, caplog):
    for number in (9, 10, 20):
        (here / f"set/{number}.bmp").write_bytes(b"damaged")
    out = train(max_bad_rows=3, max_steps=12, save_steps=9)
    tiny.unfinish(out, 9)
    train(max_bad_rows=3, max_steps=12, save_steps=9)
    assert [caplog.text.count(f"line {line}: ") for line in (10, 11, 21)] == [1, 1, 1]
    with pytest.raises(MultiTokenError, match="3 rows are bad, and --max_bad_rows allows 2.*rows.jsonl, line"):
        train("strict", max_bad_rows=2)


def test_a_resume_reads_no_old_row_and_a_moved_run_ends_as_an_unbroken_one(train, here, read):
    unbroken = weights(out := train())
    tiny.unfinish(out, 3)
    read.clear()
    torch.testing.assert_close(weights(train()), unbroken, atol=0, rtol=0)
    assert len(read) <= 4 + 1 + 12
    tiny.unfinish(out, 3)
    shutil.copytree(here / "set", here / "moved", copy_function=shutil.copy)
    torch.testing.assert_close(weights(train(rows="moved/rows.jsonl")), unbroken, atol=0, rtol=0)


@pytest.mark.parametrize("change", ["any text", "any file's size", "the pixels of a row that was learned"])
def test_changed_data_refuse_a_resume(train, here, change):
    tiny.unfinish(out := train(), 3)
    ledger = np.load(out / "checkpoint-3/checked_rows.npz")["ledger"]
    number = np.flatnonzero(ledger if "learned" in change else ledger == 0)[-1]
    rows, file = here / "set/rows.jsonl", here / f"set/{number}.bmp"
    if change == "any text":
        rows.write_text(rows.read_text().replace(f"row {number}", "other"))
    else:
        before = file.stat()
        file.write_bytes(photo(200) if "pixels" in change else tiny.png())
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(MultiTokenError, match="has changed"):
        train()


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma"])
def test_a_long_conversation_is_labelled_as_a_short_one_is_from_far_less_rendering(lm, senses, monkeypatch, family):
    model = tiny.build(lm(family), senses[1])
    model.processor.context = 10_000
    turns = [
        {"role": role, "content": text, **({"weight": 0} if role == "assistant" and n % 7 == 2 else {})}
        for n in range(60)
        for role, text in (("user", "<image> red" if n == 5 else "red"), ("assistant", "red" * (1 + n % 2)))
    ]
    renderer, rendered = model.processor.prompt_builder.renderer, []
    monkeypatch.setattr(
        renderer, "apply", lambda turns, *a, real=renderer.apply: rendered.append(len(turns)) or real(turns, *a)
    )
    quick = tiny.prompt_of(model, row := {"messages": turns, "images": [tiny.png()]})
    assert len(quick.answers) == 51 and sum(rendered) < 10 * len(turns)
    monkeypatch.setattr(template, "_MANY_ANSWERS", 1_000)
    exact = tiny.prompt_of(model, row)
    assert (quick.ids, quick.labels, quick.answers) == (exact.ids, exact.labels, exact.answers)


@pytest.mark.parametrize(("codec", "format"), [("libmp3lame", "mp3"), ("aac", "adts")])
def test_a_late_stretch_of_a_file_with_no_index_is_the_one_that_ffmpeg_finds(tmp_path, monkeypatch, codec, format):
    time = np.arange(80 * 8_000) / 8_000
    with av.open(str(file := tmp_path / "long"), "w", format=format) as out:
        stream = out.add_stream(codec, rate=8_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.float32([np.sin(1_000 * time + 20 * time**2) / 2]), "fltp", "mono")
        frame.sample_rate = 8_000
        out.mux([*stream.encode(frame), *stream.encode()])
    landed, real = [], container._seek_by_bytes
    monkeypatch.setattr(container, "_seek_by_bytes", lambda *a: landed.append(real(*a)) or landed[-1])
    quick = decode_audio(Excerpt(file, 70.3, 72), 8_000)
    assert 68 < landed[0] < 70.3
    np.testing.assert_allclose(
        quick, decode_audio(Excerpt(file.read_bytes(), 70.3, 72), 8_000), atol=1e-2 if codec == "aac" else 1e-6
    )


def test_augmented_rows_that_are_checked_late_are_drawn_again_alike(train):
    plain, changed, again = (train(name, augment=name != "plain") for name in ("plain", "changed", "again"))
    torch.testing.assert_close(weights(changed), weights(again), atol=0, rtol=0)
    assert any(not torch.equal(weight, weights(plain)[key]) for key, weight in weights(changed).items())
