"""A sense that is learned from labels, and a language model that stays whole."""

import csv
import json
import random
import shutil

import numpy as np
import pytest
import tiny
import torch
from serving_tools import client_of, post, running
from training_tools import SGD, history, weights

import multi_token
from multi_token import MultiTokenError
from multi_token.modalities.transcriber import Transcriber
from multi_token.model import MultimodalLM
from multi_token.projectors.description import UNFAMILIAR, fill
from multi_token.training import labels

COLOURS, KINDS = ["red", "blue", "high"], ["low", "this one", "What"]
FAR = [40.0, -30, 0, 0, 9, 0]


def vector(colour, kind, rng=None):
    noise = rng.normal(0, 0.08, 6) if rng else 0
    return (np.concatenate([np.eye(3)[COLOURS.index(colour)], np.eye(3)[KINDS.index(kind)]]) + noise).tolist()


def table(count=90, seed=0, without=(), answer="{colour}"):
    rng = np.random.default_rng(seed)
    pairs = [(colour, kind) for colour in COLOURS for kind in KINDS if (colour, kind) not in without]
    rows = [{"colour": colour, "kind": kind} for colour, kind in (pairs * count)[:count]]
    return [
        {**row, "vectors": [vector(*row.values(), rng)], "prompt": "Which? <vector>"}
        | ({"answer": answer.format(**row)} if answer else {})
        for row in rows
    ]


@pytest.fixture
def align(lm, tmp_path):
    flags = {"model_name_or_path": lm(), "modalities": ["vector"], "disable_tqdm": True}
    return lambda rows, name="out", **more: multi_token.train(rows=rows, output_dir=tmp_path / name, **flags | more)


@pytest.fixture(scope="module")
def aligned(lm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("aligned") / "out"
    flags = {"model_name_or_path": lm(), "modalities": ["vector"], "describe": "{colour} {kind}"}
    return tiny.train({**flags, "rows": table(without=[("red", "low")]), "output_dir": folder})


def objective_of(run):
    return next(line for line in (run.output_dir / "README.md").read_text().splitlines() if "objective" in line)[11:]


def test_labels_are_learned_and_answered_with_no_pass_through_the_lm(align, monkeypatch, caplog):
    with monkeypatch.context() as patch, caplog.at_level("INFO", "multi_token"):
        patch.setattr(MultimodalLM, "run_lm", None)
        run = align(table())
    assert "the objective is align" in caplog.text
    assert weights(run.output_dir).keys() >= {"vector.heads.0.weight"}
    assert not run.model.has_adapter
    run.model.chat("Starts the engine.", max_new_tokens=1)
    monkeypatch.setattr(MultimodalLM, "run_lm", None)
    scores = multi_token.evaluate(run.model, table(27, seed=1))
    assert (scores["exact_match"], scores["unfamiliar"], scores["text_drift"]) == (1, 0, {"kl": 0, "same_token": 1})
    assert scores["calibration_error"] < 0.05
    assert scores["loss"] < 0.05 < 0.3 < 1 - scores["shuffled"]["exact_match"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"lora_enable": True}, "sft"),
        ({"pretrain_projectors": True}, "sft"),
        ({"lora_r": 4}, "anchored"),
        ({"modalities": [{"builder": "vector", "projector": "resampler"}]}, "anchored"),
        ({"more": [tiny.row("Hello", "Hi")]}, "anchored"),
        ({"more": [tiny.row("Hello", "Hi")] * 12}, "sft"),
        ({"more": [{**row, "prompt": "Kind? <vector>"} for row in table(30, answer="{kind}")]}, "anchored"),
        ({"more": [{**row, "prompt": "Colour? <vector>"} for row in table(30, seed=1)]}, "align"),
    ],
)
def test_the_objective_follows_from_the_rows_and_the_flags(align, flags, expected):
    more = flags.get("more", [])
    others = {name: value for name, value in flags.items() if name != "more"}
    assert objective_of(align(table(30) + more, max_steps=1, **others)) == expected


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma"])
def test_any_other_prompt_gives_the_logits_of_reading_the_descriptions(align, lm, family):
    model = align(table(), describe="{colour} {kind}", model_name_or_path=lm(family)).model
    chooser, pieces = random.Random(0), ["What is", " ", " this?", "\n", "red", "é", ", ", "<vector>", " <vector>"]
    for _ in range(40):
        text = "Say " + "".join(chooser.choices(pieces, k=6)) + " <vector>."
        pairs = [(chooser.choice(COLOURS), chooser.choice(KINDS)) for _ in range(text.count("<vector>"))]
        heard = tiny.row(text, vectors=[vector(*pair) for pair in pairs])
        read = tiny.row(text.replace("<vector>", "{}").format(*map(" ".join, pairs)))
        assert tiny.prompt_of(model, heard).ids != tiny.prompt_of(model, read).ids
        torch.testing.assert_close(tiny.logits_of(model, heard), tiny.logits_of(model, read))


def test_every_way_of_asking_gives_the_label_and_goes_on_as_on_reading(aligned):
    model, item = multi_token.load(aligned), [vector("blue", "low")]
    for question in ("Which? <vector>", "<vector>", "<vector> which"):
        assert model.chat(question, vectors=item) == "".join(model.stream(question, vectors=item)) == "blue"
    rows = [tiny.row("Which? <vector>", vectors=item), tiny.row("Spell <vector>", vectors=item)]
    read = model.chat("Spell blue low", max_new_tokens=6)
    assert [answer.text for answer in model.predict(rows, max_new_tokens=6)] == ["blue", read]
    batch = model.prepare(rows)
    ids = model.generate(**batch, max_new_tokens=6)[:, batch["input_ids"].shape[1] :]
    assert [model.processor.prompt_builder.decode(row).strip() for row in ids.tolist()][0] == "blue"
    assert (
        ids[1].tolist()
        == model.generate(**model.prepare([tiny.row("Spell blue low")]), max_new_tokens=6)[0, -6:].tolist()
    )
    schema = {"type": "json_schema", "json_schema": {"schema": {"enum": [7]}}}
    assert model.chat("Which? <vector>", vectors=item, response_format=schema) == "7"
    (chosen,) = model.predict(rows[:1], choices=["red", "blue"])
    assert (chosen.text, chosen.probabilities["blue"] > 0.95) == ("blue", True)


def test_an_unfamiliar_item_is_marked_everywhere_and_the_lm_gets_no_label(aligned, tmp_path):
    model = multi_token.load(aligned)
    rows = [{"vectors": [vector("red", "What")]}, {"vectors": [FAR]}]
    known, odd = model.predict(rows)
    assert (known.text, known.confidence > 0.95, known.unfamiliar, odd.unfamiliar) == ("red", True, False, True)
    heard, read = tiny.row("Spell <vector>", vectors=[FAR]), tiny.row(f"Spell {UNFAMILIAR}")
    torch.testing.assert_close(tiny.logits_of(model, heard), tiny.logits_of(model, read))
    assert model.predict([read], max_new_tokens=1)[0].unfamiliar is None

    multi_token.predict(aligned, rows, output_path=tmp_path / "answers.csv")
    first, second = csv.DictReader((tmp_path / "answers.csv").read_text("utf-8-sig").splitlines())
    assert float(first["confidence"]) == pytest.approx(known.confidence, abs=1e-5)
    assert (first["unfamiliar"].lower(), second["unfamiliar"].lower()) == ("false", "true")

    with running(aligned) as server:
        reply = post(server, "/generate", tiny.row("<vector>", **rows[0]))[1]
        assert (reply["output"], reply["confidence"], reply["unfamiliar"]) == ("red", known.confidence, False)
        assert "unfamiliar" not in post(server, "/generate", read)[1]
        asked = {"model": "any", "messages": heard["messages"], "extra_body": {"vectors": [FAR]}}
        assert client_of(server).chat.completions.create(**asked).unfamiliar
        assert list(client_of(server).chat.completions.create(**asked, stream=True))[-1].unfamiliar


def test_confidence_is_calibrated_where_labels_are_noisy(align):
    def noisy(count, seed):
        chooser = random.Random(seed)
        return [{**row, "answer": chooser.choice([*COLOURS, *[row["answer"]] * 3])} for row in table(count, seed)]

    answers = align(noisy(450, 0)).model.predict(table(27, seed=1))
    assert np.mean([answer.confidence for answer in answers]) == pytest.approx(2 / 3, abs=0.05)


@pytest.mark.parametrize(("answer", "expected"), [("a {kind}, {colour}!", "a low, red!"), (None, "red low")])
def test_a_pair_that_training_never_had_is_named(align, answer, expected):
    model = align(table(without=[("red", "low")], answer=answer), describe="{colour} {kind}").model
    assert model.chat("<vector>", vectors=[vector("red", "low")]) == expected


def test_a_description_column_is_read_and_the_answer_is_given(align):
    rows = [{**row, "description": f"a {row['colour']} thing"} for row in table()]
    model = align([{**row, "answer": str(COLOURS.index(row["colour"]))} for row in rows]).model
    item = [vector("blue", "low")]
    assert model.chat("<vector>", vectors=item) == "1"
    heard, read = tiny.row("Spell <vector>", vectors=item), tiny.row("Spell a blue thing")
    torch.testing.assert_close(tiny.logits_of(model, heard), tiny.logits_of(model, read))


def test_tags_and_numbers_get_heads_of_their_own(align):
    points = np.random.default_rng(0).integers(0, 2, (120, 4))
    names = np.array(["sun", "rain", "wind", "fog"])
    tagged = [
        {"vectors": [point.tolist()], "answer": ", ".join(names[point > 0])} for point in points if 0 < sum(point) < 4
    ]
    assert align(tagged, "tags").model.chat("<vector>", vectors=[[1, 1, 1, 1]]) == "sun, rain, wind, fog"
    measured = [{"vectors": [[x, 1]], "answer": f"{3 * x + 1:.1f} kg"} for x in range(40)]
    (answer,) = align(measured, "number").model.predict([{"vectors": [[10.5, 1]]}])
    assert (answer.text, answer.confidence) == ("32.5 kg", None)


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([str(digit) for digit in range(10)] * 5, "label"),
        ([f"{code:03}" for code in range(5, 45)], "label"),
        ([f"speaker {number}" for number in range(3, 40)], "label"),
        (["tench, Tinca tinca", "cat, Felis catus"], "label"),
        ([str(age) for age in range(18, 70)] * 5, "number"),
        (["0.5", "1.5"] * 20, "number"),
        (["$4.20", "$17.05", "$3.00"], "number"),
        (["a; b", "b", "a; c", "c; b"], "tags"),
    ],
)
def test_the_kind_of_a_column(values, kind):
    assert labels.choose_head(values, "").kind == kind
    assert labels.choose_head(values, "s").kind == "label"


def test_a_template_reaches_no_attribute():
    assert fill("{{{a.__class__}}}", {"a.__class__": "text"}) == "{text}"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"describe": "{color}"}, "nothing under color"),
        ({"describe": "{colour"}, "--describe"),
        ({"describe": "plain"}, "columns in braces"),
        ({"objective": "align", "lora_enable": True}, "does not go with --lora_enable"),
        ({"objective": "align", "more": [tiny.row("Hello", "Hi")]}, "row 31.*one item a row"),
    ],
)
def test_mistakes_are_named(align, flags, message):
    others = {name: value for name, value in flags.items() if name != "more"}
    with pytest.raises(MultiTokenError, match=message):
        align(table(30) + flags.get("more", []), **others)


def photos(colours=("red", "blue")):
    return [{"image": tiny.png(name, (size, 30)), "answer": name} for name in colours for size in range(20, 32)]


def test_a_sense_is_added_beside_others_and_can_be_aligned_again(trained, encoder, lm, data, tmp_path):
    before = multi_token.load(trained).predict(data / "train.jsonl", max_new_tokens=4)
    model = multi_token.create(trained, [{"builder": "vector", "size": 6}])
    for answer, expected in (("{colour}", "red"), ("{kind}", "low")):
        multi_token.train(model, table(answer=answer))
        assert model.chat("<vector>", vectors=[vector("red", "low")]) == expected
    model.save_pretrained(tmp_path / "saved")
    again = multi_token.train(tmp_path / "saved", table(answer="{colour} {kind}"), output_dir=tmp_path / "again")
    assert again.model.chat("<vector>", vectors=[vector("red", "low")]) == "red low"
    assert multi_token.load(tmp_path / "again").predict(data / "train.jsonl", max_new_tokens=4) == before


def test_lora_learns_free_text_over_an_aligned_sense(aligned, tmp_path):
    rows = [
        tiny.row("Rhyme <vector>", word, vectors=[vector(colour, "What")])
        for colour, word in (("red", "bed"), ("blue", "glue"))
    ]
    run = multi_token.train(aligned, rows, output_dir=tmp_path, max_steps=40, learning_rate=1e-2)
    assert [answer.text for answer in run.model.predict(rows)] == ["bed", "glue"]
    assert run.model.chat("<vector>", vectors=[vector("blue", "low")]) == "blue"


@pytest.mark.slow
def test_an_encoder_learns_resumes_and_is_calibrated_on_rows_that_it_did_not_see(align, encoder, tmp_path):
    flags = {"modalities": [{"builder": "image", "encoder": encoder("vit")}], "train_encoder": "lora", "augment": True}
    flags |= {"max_steps": 4, "save_steps": 2, "load_best_model_at_end": False}
    straight = align(photos(), "straight", **flags)
    assert objective_of(straight) == "align"
    assert any(value.any() for key, value in weights(straight.output_dir).items() if "lora_B" in key)
    assert history(straight.output_dir, "eval_exact_match")[-1] == 1
    shutil.copytree(straight.output_dir / "checkpoint-2", tmp_path / "out/checkpoint-2")
    torch.testing.assert_close(weights(align(photos(), **flags).output_dir), weights(straight.output_dir))
    assert multi_token.load(tmp_path / "out").chat("<image>", images=[tiny.png("blue")]) == "blue"


@pytest.mark.parametrize("kind", ["clip", "whisper", "wav2vec2", "clap", "xclip", "bert"])
@pytest.mark.slow
def test_every_kind_of_encoder_aligns(align, encoder, kind):
    items = {
        "clip": ("image", [tiny.png("red"), tiny.png("blue")]),
        "xclip": ("video", [tiny.video(8), tiny.video(30)]),
        "bert": ("document", ["aaa aaa", "zebra quiz"]),
    }
    column, pair = items.get(kind, ("audio", [tiny.wav(200), tiny.wav(2000)]))
    rows = [{column: item, "answer": answer} for item, answer in zip(pair, ["low", "high"], strict=True)]
    run = align(rows * 10, modalities=[], encoder_name_or_path=encoder(kind))
    assert objective_of(run) == "align"
    assert [answer.text for answer in multi_token.load(run.output_dir).predict(rows)] == ["low", "high"]


@pytest.mark.slow
def test_an_aligned_model_is_served_beside_another_and_is_not_exported_unfaithfully(align, aligned, encoder, tmp_path):
    modality = {"builder": "image", "encoder": encoder("vit")}
    folder = align(photos(), "photos", modalities=[modality]).output_dir
    with running([aligned, folder]) as server:
        heard = post(server, "/generate", tiny.row("Spell <vector>", vectors=[vector("blue", "low")]))[1]
        assert heard["output"] == post(server, "/generate", tiny.row("Spell blue low"))[1]["output"]
    with pytest.raises(MultiTokenError, match="--target"):
        multi_token.export(folder, tmp_path / "export", format="transformers")
    assert objective_of(align(photos(), modalities=[modality], target="transformers", max_steps=1)) == "anchored"
    multi_token.export(tmp_path / "out", tmp_path / "export", format="transformers")


@pytest.mark.slow
def test_an_aligned_model_runs_in_llama_cpp():
    pytest.importorskip("llama_cpp")
    model, clip = multi_token.load("smol-digits", backend="llama.cpp"), [tiny.wav()]
    (found,) = model.predict([{"speech_audios": clip}])
    heard = model.chat("Spell <speech>.", speech_audios=clip, max_new_tokens=8)
    assert heard == model.chat(f"Spell {UNFAMILIAR if found.unfamiliar else found.text}.", max_new_tokens=8)


def free_text(count):
    return [
        tiny.row("<vector>", f"This is item {index} of them all", vectors=[[index % 2, 1]]) for index in range(count)
    ]


@pytest.mark.slow
def test_the_default_holds_text_answers_nearer_to_the_base_than_sft_does(align):
    flags = {"max_steps": 60, "learning_rate": 3e-3}
    runs = [align(free_text(8), name, **flags, **more) for name, more in (("held", {}), ("free", {"objective": "sft"}))]
    held, free = (multi_token.evaluate(run.output_dir, free_text(2), max_new_tokens=2)["text_drift"] for run in runs)
    assert 0 < held["kl"] < free["kl"] / 3
    assert held["same_token"] > free["same_token"]
    assert history(runs[0].output_dir)[-1] < history(runs[0].output_dir)[0] / 2


def test_anchors_do_not_depend_on_batches_or_on_a_resume(align, tmp_path):
    flags = {**SGD, "max_steps": 4, "save_steps": 2}
    whole = align(free_text(8), "whole", **flags).output_dir
    halves = align(free_text(8), "halves", **flags, per_device_train_batch_size=4, gradient_accumulation_steps=2)
    torch.testing.assert_close(weights(halves.output_dir), weights(whole), atol=1e-5, rtol=1e-3)
    shutil.copytree(whole / "checkpoint-2", tmp_path / "out/checkpoint-2")
    torch.testing.assert_close(weights(align(free_text(8), **flags).output_dir), weights(whole), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("setting", "flags", "expected"),
    [({}, {}, True), ({"transcript": False}, {}, False), ({}, {"objective": "sft"}, False)],
)
def test_open_speech_gets_its_transcript(align, encoder, setting, flags, expected):
    rows = [{"audio": tiny.wav(200 + 100 * index), "answer": f"These are {index} more words"} for index in range(3)]
    modality = {"builder": "speech", "encoder": encoder("whisper"), **setting}
    folder = align(rows, modalities=[modality], max_steps=1, **flags).output_dir
    assert json.loads((folder / "multi_token.json").read_text())["modalities"][0]["transcript"] == expected
    assert multi_token.load(folder).modalities["speech"].transcribes == expected


@pytest.mark.slow
@pytest.mark.parametrize(("capitals", "shown"), [(0, [0, 0, 0]), (1, [1, 0, 0]), (3, [1, 1, 1])])
def test_a_transcript_is_in_capitals_where_the_answer_is(align, encoder, monkeypatch, capitals, shown):
    monkeypatch.setattr(Transcriber, "transcribe", lambda self, clips, language: ["said"] * len(clips))
    texts = [f"These are {index} more words" for index in range(3)]
    texts[:capitals] = map(str.upper, texts[:capitals])
    rows = [{"audio": tiny.wav(700 + 100 * index), "answer": text} for index, text in enumerate(texts)]
    modality = {"builder": "speech", "encoder": encoder("whisper")}
    model = multi_token.load(align(rows, modalities=[modality], max_steps=1, feature_cache=False).output_dir)
    asked = [rows[0], rows[2], {"audio": rows[0]["audio"]}]
    prompts = [model.tokenizer.decode(model.prepare([row])["input_ids"][0]) for row in asked]
    assert [("SAID" in prompt, "said" in prompt) for prompt in prompts] == [(upper, not upper) for upper in shown]


@pytest.mark.slow
def test_a_signal_is_perturbed_only_while_its_encoder_learns(align):
    rng = np.random.default_rng(0)
    rows = [{"signal": rng.normal(n % 2, 1, (16, 2)).tolist(), "answer": COLOURS[n % 2]} for n in range(40)]
    plain = align(
        rows, "plain", modalities=[{"builder": "signal", "perturb": False}], max_steps=2, logging_steps=1
    ).output_dir
    default = align(rows, modalities=["signal"], max_steps=2, logging_steps=1).output_dir
    assert history(default, "loss") != history(plain, "loss")
    assert len({multi_token.load(default).predict(rows[:1])[0].confidence for _ in range(3)}) == 1


def test_rows_with_no_answer_are_answered_with_their_description(align):
    model = align(table(answer=None), describe="{colour} {kind}").model
    assert model.chat("Which? <vector>", vectors=[vector("blue", "low")]) == "blue low"
