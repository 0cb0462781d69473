"""What a release has made must work for good. Never regenerate the files in format_1/ or format_2/: add a migration."""

import json
import os
import runpy
import shutil
from pathlib import Path

import pytest
import tiny
import torch
import transformers as tf
from safetensors.torch import load_file
from training_tools import count_steps, weights

import multi_token
from multi_token.cli.main import main


@pytest.fixture
def released(tmp_path, monkeypatch):
    folder = shutil.copytree(tiny.ROOT / "tests/format_1", tmp_path / "format_1")
    for file in folder.rglob("*"):
        os.utime(file, (0, 0))  # As when the runs were made: release 0.1 knew a local encoder by its files' times.
    monkeypatch.chdir(folder)
    return folder


def test_a_format_1_checkpoint_gives_its_recorded_logits(released):
    expected = json.loads(Path("expected.json").read_text())
    logits = tiny.logits_of(multi_token.load("checkpoint"), expected["request"])
    assert len(logits) == expected["tokens"]
    assert logits[-1].tolist() == pytest.approx(expected["last_logits"], abs=1e-3)


@pytest.mark.parametrize(("run", "flags"), [("unfinished", []), ("unfinished_stream", ["--streaming"])])
def test_a_half_finished_run_with_plugins_ends_as_it_would_have(released, monkeypatch, run, flags):
    steps = count_steps(monkeypatch)
    assert main(["train", "--config", "recipe.yaml", "--output_dir", run, *flags]) == 0
    assert steps == [4, 5, 6, 7]
    torch.testing.assert_close(weights(released / run), load_file(f"{run}_end.safetensors"), atol=1e-4, rtol=0)


def test_a_checkpoint_with_plugins_gives_its_recorded_logits(released):
    runpy.run_path("plugin.py")
    expected = json.loads(Path("plugin_expected.json").read_text())
    logits = tiny.logits_of(multi_token.load("unfinished/checkpoint-4"), expected["request"])
    assert logits[-1].tolist() == pytest.approx(expected["last_logits"], abs=1e-3)


def test_a_half_finished_run_still_knows_its_rows(released, monkeypatch, capsys):
    rows = [line for line in Path("rows.jsonl").read_text().splitlines(True) if "negative" not in line]
    command = "train --config recipe.yaml --modality_builder speech,bands,means --dataset_path fewer.jsonl"
    command, steps = [*command.split(), "--output_dir", "unfinished_plain"], count_steps(monkeypatch)
    Path("fewer.jsonl").write_text("".join(rows).replace('"no"', '"red"'))
    assert main(command) == 1
    assert "`rows` has changed" in capsys.readouterr().err
    Path("fewer.jsonl").write_text("".join(rows))
    assert main(command) == 0
    assert steps == [4, 5, 6, 7]


def test_a_half_finished_run_whose_encoder_was_touched_goes_on_when_it_is_named(released, monkeypatch, capsys):
    rows = [line for line in Path("rows.jsonl").read_text().splitlines(True) if "negative" not in line]
    Path("fewer.jsonl").write_text("".join(rows))
    Path("whisper/config.json").touch()
    command = "train --config recipe.yaml --modality_builder speech,bands,means --dataset_path fewer.jsonl"
    command, steps = [*command.split(), "--output_dir", "unfinished_plain"], count_steps(monkeypatch)
    assert main(command) == 1
    assert "--resume_from_checkpoint" in capsys.readouterr().err
    assert main([*command, "--resume_from_checkpoint", "unfinished_plain/checkpoint-4"]) == 0
    assert steps == [4, 5, 6, 7]


def test_a_format_2_checkpoint_gives_its_recorded_logits(released):
    """It has encoders with LoRA and in full, tiles, and the settings of both export targets."""
    folder = tiny.ROOT / "tests/format_2"
    expected = json.loads((folder / "expected.json").read_text())
    logits = tiny.logits_of(multi_token.load(folder / "checkpoint"), expected["request"])
    assert (len(logits), logits[-1].tolist()) == (expected["tokens"], pytest.approx(expected["last_logits"], abs=1e-3))


@pytest.mark.parametrize("folder", ["spliced", "llava"])
def test_a_model_that_release_0_2_split_gives_its_recorded_logits(monkeypatch, folder):
    """The first is an InternVL, whose processor also takes video."""
    monkeypatch.chdir(tiny.ROOT / "tests/format_2" / folder)
    expected, model = json.loads(Path("expected.json").read_text()), multi_token.load("checkpoint")
    (logits,) = model(**model.prepare([expected["row"]])).logits
    assert (len(logits), logits[-1].tolist()) == (expected["tokens"], pytest.approx(expected["last_logits"], abs=1e-4))


def test_a_llava_that_release_0_2_split_is_exported_as_a_llava_again(monkeypatch, tmp_path):
    monkeypatch.chdir(tiny.ROOT / "tests/format_2/llava")
    multi_token.export("checkpoint", tmp_path, format="transformers")
    expected, processor = json.loads(Path("expected.json").read_text()), tf.AutoProcessor.from_pretrained(tmp_path)
    content = [{"type": "image", "path": expected["row"]["images"][0]}, {"type": "text", "text": "What is this?"}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template([{"role": "user", "content": content}], **options)
    logits = tf.LlavaForConditionalGeneration.from_pretrained(tmp_path)(**inputs).logits[0, -1]
    assert logits.tolist() == pytest.approx(expected["last_logits"], abs=1e-2)  # It resizes with torchvision.
    with pytest.raises(multi_token.MultiTokenError, match="LLaVA's CLIP, whose class token llama.cpp misplaces"):
        multi_token.export("checkpoint", tmp_path / "gguf", format="gguf")


@pytest.mark.parametrize("run", ["default", "dpo", "distill", "augment", "plugin", "mute", "tiles"])
def test_a_run_of_release_0_2_ends_as_it_would_have(released, monkeypatch, run):
    runs = shutil.copytree(tiny.ROOT / "tests/format_2/runs", released / "runs")
    tiny.forget_end_of_turn(shutil.copytree("base", "mute"))
    steps = count_steps(monkeypatch)
    assert main(["train", "--config", f"runs/{run}.yaml", "--output_dir", f"runs/{run}"]) == 0
    assert steps == ([396, 397, 398, 399] if run == "default" else [4, 5, 6, 7])
    torch.testing.assert_close(weights(runs / run), load_file(runs / f"{run}_end.safetensors"), atol=1e-4, rtol=0)
