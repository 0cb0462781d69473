"""`predict`, into a list and into a file, and choices."""

import csv
import json
import random
import shutil

import pytest
import tiny
import torch

import multi_token
from multi_token.cli.main import main
from multi_token.errors import MultiTokenError
from multi_token.evaluation.predictions import Predictor
from multi_token.inference.model_runner import ModelRunner
from multi_token.modalities.image import Picture


@pytest.fixture(scope="module")
def model(trained):
    return multi_token.load(trained)


@pytest.fixture
def folder(tmp_path):
    (photos := tmp_path / "photos/inner").mkdir(parents=True)
    for number in range(9):
        (photos / f"{number}.png").write_bytes(tiny.png(("red", "blue")[number % 2]))
    (photos.parent / "=cut.png").write_bytes(tiny.png()[:30])
    (photos.parent / "ö.wav").write_bytes(tiny.wav(200, 0.7))
    for clutter in (".DS_Store", "notes.txt"):
        (photos.parent / clutter).write_text("x")
    return photos.parent


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_a_plain_folder_needs_no_labels_and_a_bad_file_gets_its_reason(trained, folder, capsys, caplog):
    command = ["predict", "--model_lora_path", trained, "--dataset_path", folder, "--output_path", folder / "test.csv"]
    for _ in range(2):  # The second run finds its own file in the folder, and nothing left to do.
        assert main([*map(str, command), "--prompt", "What is this?"]) == 0
        assert "has 11 rows. 1 could not be answered" in capsys.readouterr().out
    bad, *photos, _ = table(folder / "test.csv")
    assert (bad["file"], bad["prediction"], "image" in bad["error"]) == ("'=cut.png", "", True)
    assert photos == [{"file": f"inner/{n}.png", "prediction": ("red", "blue")[n % 2], "error": ""} for n in range(9)]
    assert "notes.txt, are not read" in caplog.text


def test_each_kind_of_file_is_asked_what_training_asked(model, data):
    assert model.processor.questions == {"image": "<image> What is this?", "audio_whisper": "What is this? <speech>"}
    answers = model.predict([{"file": data / name} for name in ("low.wav", "red.png")])
    assert [answer.text for answer in answers] == ["low", "red"]


def test_a_row_keeps_its_own_columns_as_they_were_spelled(model, data, tmp_path):
    (tmp_path / "in.csv").write_text("File Name,Note,Prediction\nred.png,=1+1,-5\nblue.png,007,@x\nred.png,a,b,c\n")
    flags = {"prompt": "<image> What is this?", "media_root": data}
    for name in ("out.csv", "out.jsonl"):
        multi_token.predict(model, tmp_path / "in.csv", output_path=tmp_path / name, **flags)
    first, second, bad = table(tmp_path / "out.csv")
    assert first == {
        "File Name": "red.png",
        "Note": "'=1+1",
        "input_Prediction": "-5",
        "prediction": "red",
        "error": "",
    }
    assert (second["Note"], second["input_Prediction"], "line 4" in bad["error"]) == ("007", "'@x", True)
    line = json.loads((tmp_path / "out.jsonl").read_text().splitlines()[0])
    assert line == {**first, "Note": "=1+1", "error": None}


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_a_run_that_is_cut_anywhere_ends_with_the_same_file(model, folder, tmp_path, monkeypatch, name):
    flags = {"output_path": tmp_path / name, "prompt": "What is this?", "choices": ["red", "blue"], "batch_size": 1}
    multi_token.predict(model, folder, **flags)
    output, journal = tmp_path / name, tmp_path / f".{name}.progress"
    whole, noted, chooser = output.read_bytes(), journal.read_bytes(), random.Random(0)
    answered, real = [], Predictor.answer
    monkeypatch.setattr(
        Predictor, "answer", lambda self, data, rows, **seed: answered.extend(rows) or real(self, data, rows, **seed)
    )
    for cut in (*chooser.sample(range(len(whole)), 5), len(whole) - 1):
        output.write_bytes(whole[:cut])
        answered.clear()
        assert multi_token.predict(model, folder, **flags).errors == 1
        assert (output.read_bytes(), journal.read_bytes()) == (whole, noted)
    assert len(answered) == 3  # Only the last chunk.


def test_a_file_is_never_continued_wrongly_or_lost(model, folder, tmp_path, lm, senses):
    output = tmp_path / "out.csv"
    flags = {"output_path": output, "prompt": "What is this?", "max_new_tokens": 4}

    def refuses(message, **changes):
        before = output.read_bytes()
        with pytest.raises(MultiTokenError, match=f"{message}.*--overwrite"):
            multi_token.predict(model, folder, **{**flags, **changes})
        assert output.read_bytes() == before

    output.write_text("mine")
    refuses("exists")
    multi_token.predict(model, folder, **flags, overwrite=True)
    refuses("other settings", prompt="Which?")
    whole = output.read_bytes()
    for edited, message in (
        (whole.replace(b"red", b"RED"), "edited"),
        (whole.replace(b"red", b"r"), "edited"),
        (whole + b"x", "more than"),
    ):
        output.write_bytes(edited)
        refuses(message)
    output.write_bytes(whole)
    shutil.copy(folder / "inner/1.png", folder / "inner/0.png")
    refuses("other rows")
    with pytest.raises(MultiTokenError, match="1 of 11 rows were not answered"):
        multi_token.predict(model, folder, **flags, overwrite=True, max_bad_rows=0)
    with pytest.raises(MultiTokenError, match="No row can be answered.*--prompt"):
        multi_token.predict(tiny.build(lm(), *senses), folder, output_path=tmp_path / "other.csv")


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2"])  # The last runs without our engine.
def test_the_probabilities_of_choices_are_those_of_whole_answers(lm, senses, family, monkeypatch):
    model, choices = tiny.build(lm(family), *senses), ["red", "red low", "blue", "a much longer answer"]
    question = "Look at this, and then tell me: <image> What is this?"
    rows = [tiny.row(question, images=[tiny.png(colour)]) for colour in ("red", "blue")]
    model.chat("Start the engine.", max_new_tokens=1)
    encoded, fed, real = tiny.count_encoded(model), [], ModelRunner.forward
    monkeypatch.setattr(
        ModelRunner, "forward", lambda self, feeds: fed.extend(len(feed.ids) for feed in feeds) or real(self, feeds)
    )
    predictions = model.predict(rows, choices=choices)
    assert len(encoded) == 2
    assert sum(fed) < 2 * (len(tiny.prompt_of(model, rows[0]).ids) + 40)
    for row, prediction in zip(rows, predictions, strict=True):
        batches = [model.prepare([tiny.row(question, choice, images=row["images"])]) for choice in choices]
        logprobs = torch.stack([-model(**batch).loss * (batch["labels"] != -100).sum() for batch in batches])
        found = torch.tensor(list(prediction.probabilities.values()), dtype=torch.float64).log()
        torch.testing.assert_close(found, logprobs.detach().double().log_softmax(0), atol=2e-3, rtol=0)
        assert prediction.text == choices[logprobs.argmax()]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"choices": ["a,b"]}, "two or more"),
        ({"choices": ["a", "a "]}, "given twice"),
        ({"choices": ["a", "b"], "temperature": 1}, "Remove --temperature"),
        ({"output_path": "out.xlsx"}, "ends in .csv or .jsonl"),
    ],
)
def test_mistakes_are_refused_before_the_model_is_opened(folder, flags, message):
    with pytest.raises(MultiTokenError, match=message):
        multi_token.predict("no such model", folder, **{"output_path": folder / "out.csv", **flags})


def test_a_row_that_fails_in_its_encoder_or_is_too_long_fails_alone(trained, tmp_path, monkeypatch):
    def encode(self, items, real=Picture.encode):
        if any(item[1].mean() > item[0].mean() + 1 for item in items):
            raise ValueError("it is green")
        return real(self, items)

    model = multi_token.load(trained)
    monkeypatch.setattr(Picture, "encode", encode)
    rows = [{"image": tiny.png(colour), "prompt": "What is this?"} for colour in ("red", "lime", "blue", "red")]
    rows[3]["prompt"] = "x" * 600
    written = multi_token.predict(model, rows, output_path=tmp_path / "out.csv")
    red, green, blue, long = table(written.path)
    assert (red["prediction"], blue["prediction"], written.errors) == ("red", "blue", 2)
    assert "it is green" in green["error"] and "the context holds 512" in long["error"]
    with pytest.raises(MultiTokenError, match="row 2: .*it is green"):
        model.predict(rows)
