"""A container never changes the data."""

import json
import random
from pathlib import Path

import datasets
import numpy as np
import pandas
import pytest
import tiny
import torch
from row_tools import put, report_of

import multi_token
from multi_token import MultiTokenError


def prompts(model, rows, **flags):
    batch = model.prepare(rows, **flags)
    media = [[(span["start"], span["media"]["digest"]) for span in row] for row in batch["spans"]]
    return batch["input_ids"].tolist(), batch["labels"].tolist(), media


def in_every_container(rows):
    put({"r.jsonl": rows, "r.json": json.dumps(rows)})
    dataset = datasets.Dataset.from_list(rows)
    dataset.to_parquet("r.parquet")
    pandas.read_parquet("r.parquet").to_feather("r.feather")
    loaded = datasets.load_dataset("json", data_files="r.jsonl", split="train", cache_dir="cache")
    frames = [pandas.DataFrame(rows), pandas.read_parquet("r.parquet")]
    return ["r.jsonl", "r.json", "r.parquet", "r.feather", dataset, loaded, dataset.with_format("numpy"), *frames]


def random_row(form, chooser):
    def words():
        return " ".join(chooser.choices(["red", "blue", "é", "007", '"a"', "1,5", "null"], k=chooser.randint(1, 3)))

    photo, question = chooser.choice(["a.png", "b.png"]), f"<image> {words()}"
    if form == "tools":
        name, key, value = chooser.choice([("double", "factor", chooser.randrange(9)), ("spell", "word", words())])
        parameters = {"type": "object", "properties": {key: {"type": "string"}}}
        call = {"type": "function", "function": {"name": name, "arguments": {key: value}}}
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": "", "tool_calls": [call]}]
        tools = [{"type": "function", "function": {"name": name, "parameters": parameters}}]
        return {"messages": turns, "images": [photo], "tools": tools}
    parts = [{"type": "image_url", "image_url": {"url": photo}}, {"type": "text", "text": words()}]
    said = [{"type": "text", "text": words()}]
    return {
        "messages": tiny.row(question, words(), images=[photo]),
        "parts": {"messages": [{"role": "user", "content": parts}, {"role": "assistant", "content": said}]},
        "llava": {
            "image": photo,
            "conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": words()}],
        },
        "alpaca": {
            "instruction": question,
            "input": words(),
            "output": words(),
            "images": [photo],
            "history": [[words(), words()]],
        },
        "xtuner": {"image": photo, "conversation": [{"input": question, "output": words()}]},
        "whole numbers": {"file": photo, "prompt": question, "answer": chooser.randrange(-5, 10**6)},
        "fractions": {"file": photo, "prompt": question, "answer": chooser.randrange(999) / 10 + 0.25},
        "dates": {"file": photo, "prompt": question, "answer": f"2026-03-{chooser.randint(10, 28)}"},
        "lists": {"file": photo, "prompt": question, "answer": [words() for _ in range(chooser.randint(1, 3))]},
        "objects": {
            "file": photo,
            "prompt": question,
            "answer": {"a": chooser.randrange(9), **chooser.choice([{}, {"b": words()}])},
        },
    }[form]


@pytest.mark.parametrize(
    "form",
    [
        "messages",
        "parts",
        "llava",
        "alpaca",
        "xtuner",
        "tools",
        "whole numbers",
        "fractions",
        "dates",
        "lists",
        "objects",
    ],
)
def test_random_rows_give_the_same_batch_from_every_container(seeing, here, form):
    chooser = random.Random(form)
    rows = [random_row(form, chooser) for _ in range(6)]
    model = seeing.prepare.processor.with_context(None)
    model.context = 4096
    collator = type("Prepared", (), {"prepare": type(seeing.prepare)(model)})
    expected = prompts(collator, rows)
    containers = in_every_container(rows)
    if form == "objects":  # Nothing in pandas' table tells the nulls that Parquet has added from written ones.
        containers.pop()
    for container in containers:
        assert prompts(collator, container) == expected, type(container)


def answers(model, rows, **flags):
    return report_of(model, rows, prompt="Q", **flags).texts


def labelled(*labels):
    return [{"file": "a.png", "label": label} for label in labels]


def test_an_empty_cell_does_not_make_the_others_fractions(seeing, here):
    for container in in_every_container(labelled(3, None, 12)):
        assert answers(seeing, container) == ["3", "12"]


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_scalars_of_numpy_and_torch(seeing, here, kind):
    assert answers(seeing, labelled(*kind([3, 12]))) == ["3", "12"]
    assert answers(seeing, labelled(*kind(np.float32([0.1, 2.7])))) == ["0.1", "2.7"]


def test_narrow_floats_and_lists_of_class_labels(seeing, here):
    names = datasets.List(datasets.ClassLabel(names=["warm", "cold", "plain"]))
    for labels, feature, expected in (
        ([0.1, 2.7], datasets.Value("float32"), ["0.1", "2.7"]),
        ([[0, 2], [1]], names, ["warm", "plain", "cold"]),
    ):
        dataset = datasets.Dataset.from_list(labelled(*labels)).cast_column("label", feature)
        dataset.to_parquet("r.parquet")
        assert answers(seeing, dataset) == answers(seeing, "r.parquet") == expected


def test_a_null_that_is_written_stays(seeing, here):
    put({"r.jsonl": labelled({"a": None})})
    assert answers(seeing, "r.jsonl") == ['{"a": null}']


@pytest.mark.parametrize("kind", [np.int16, np.int32, np.uint8])
def test_integer_samples_are_scaled_or_refused(model, kind):
    half = 2 ** (8 * np.dtype(kind).itemsize - 1)
    samples = (tiny.tone().astype(float) * half + half * (kind is np.uint8)).astype(kind)
    speech = next(iter(model.modalities.values()))
    assert np.abs(speech.decode({"array": samples, "sampling_rate": 16_000})).max() == pytest.approx(0.5, abs=0.01)
    with pytest.raises(MultiTokenError, match="samples are integers"):
        speech.decode({"array": samples.tolist(), "sampling_rate": 16_000})


def test_pictures_as_numbers(seeing):
    def pixels(rows):
        return np.asarray(seeing.prepare(rows, prompt="Q")["spans"][0][0]["media"]["inputs"][0])

    grey = np.full((8, 8, 3), 100, np.uint8)
    rows = [{"image": grey, "label": "a"}]
    features = datasets.Features(image=datasets.Array3D((8, 8, 3), "uint8"), label=datasets.Value("string"))
    for other in (
        [{"image": np.full((8, 8), 100.0), "label": "a"}],
        datasets.Dataset.from_list(rows),
        datasets.Dataset.from_list(rows, features),
    ):
        assert np.array_equal(pixels(other), pixels(rows))


def test_several_answer_columns_are_one_object_that_comes_back_as_columns(lm, senses, here):
    put({"r.csv": "file,colour,size\n" + "a.png,red,12\nb.png,blue,3\n" * 2, "new.csv": "file\nb.png\n"})
    model = tiny.build(lm(), senses[1])
    flags = {"answer_column": ["colour", "size"], "prompt": "What?", "objective": "sft", "output_dir": "out"}
    multi_token.train(model, "r.csv", **flags, max_steps=120, learning_rate=1e-2, disable_tqdm=True)
    scores = multi_token.evaluate("out", "r.csv", no_shuffled=True, no_text_drift=True)
    assert (scores["answer_kind"], scores["valid_json"], scores["field_accuracy"]) == ("json", 1, 1)
    multi_token.predict("out", "new.csv", output_path="answers.csv")
    (row,) = pandas.read_csv("answers.csv").to_dict("records")
    assert (row["colour"], row["size"], json.loads(row["prediction"])) == ("blue", 3, {"colour": "blue", "size": 3})
    # Even a model that would write something else is held to the schema.
    assert json.loads(model.chat("<image> What?", images=["a.png"], temperature=2, max_new_tokens=300)).keys() == {
        "colour",
        "size",
    }
    assert Path("out/multi_token.json").read_text().count('"required"') == 1
