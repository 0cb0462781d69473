import io
import json
import shlex
import socket
import subprocess
import sys

import pytest
import tiny
import yaml
from serving_tools import post
from tiny import train

import multi_token
from multi_token.cli import quickstart
from multi_token.cli.main import COMMANDS, main
from multi_token.settings.recipes import read_recipe, shipped


@pytest.mark.parametrize("command", ["--help", *COMMANDS])
def test_help_does_not_import_torch(command):
    code = "import sys, runpy; sys.modules['torch'] = None; runpy.run_module('multi_token', run_name='__main__')"
    done = subprocess.run([sys.executable, "-c", code, command, "--help"], capture_output=True, text=True)
    assert (done.returncode, done.stdout[:6]) == (0, "usage:"), done.stderr


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("trian", "Did you mean train?"),
        ("serve --model-lora-path x --prot 1", "Did you mean --port?"),
        ("serve", "--model_lora_path is required"),
        ("serve --model_lora_path x --load_bits 7", "load_bits"),
        ("chat --model_lora_path smol-omin hi", "Did you mean smol-omni?"),
        ("train --dataset_path x --lerning_rate 1", "Did you mean --learning_rate?"),
        ("train --config digts", "Did you mean digits?"),
        ("train --dataset_path x --lora_r many", "lora_r"),
        ("train --dataset_path x", "--output_dir"),
        ("train --dataset_path x --output_dir y --model_name_or_path ./nothing", "does not exist"),
        ("upload -r a/b -m .", "has no multi_token.json"),
        ("upload -r a/b -m . --public --private", "not both"),
        ("train stray", "stray follows no flag"),
        ("train --rows x", "There is no flag --rows"),
        ("train --modalities [", "not valid YAML or JSON"),
        ("serve --model_lora_path x --api_key k --no_api_key", "Remove one"),
        ("chat --model_lora_path . hi", "is not a checkpoint"),
    ],
)
def test_a_mistake_gives_one_line_and_a_failure(command, message, capsys):
    assert main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_flags_override_a_recipe_as_windows_saves_it(recipe, tmp_path):
    text = yaml.safe_dump({**recipe, "lora_r": 2}) + "learning_rate: 1e-3\nsave_strategy: no\n"
    (tmp_path / "recipe.yaml").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    assert (
        main(
            [
                "train",
                "--config",
                str(tmp_path / "recipe.yaml"),
                "--lora-r=3",
                "--max-steps",
                "1",
                "--output_dir",
                str(tmp_path / "out"),
            ]
        )
        == 0
    )
    assert json.loads((tmp_path / "out/adapter_config.json").read_text())["r"] == 3
    assert json.loads((tmp_path / "out/trainer_state.json").read_text())["global_step"] == 1
    (tmp_path / "recipe.yaml").write_text(text + "lora_r: 4\n")
    with pytest.raises(multi_token.MultiTokenError, match="lora_r is set twice"):
        read_recipe(str(tmp_path / "recipe.yaml"))


@pytest.mark.parametrize("name", sorted(file.stem for file in shipped("configs").glob("*.yaml")))
@pytest.mark.slow
def test_every_shipped_recipe_trains_on_tiny_models(name, lm, encoder, data, trained, tmp_path):
    recipe = read_recipe(name)
    assert all(1e-6 <= float(value) <= 1e-2 for key, value in recipe.items() if key.endswith("learning_rate"))
    start = {"model_name_or_path": lm()} if "model_name_or_path" in recipe else {"model_lora_path": str(trained)}
    if name == "smol_omni":  # It adds speech to a model that only sees.
        tiny.build(lm(), {"builder": "image", "encoder": encoder("clip")}, save_to=tmp_path / "seeing")
        start = {"model_lora_path": str(tmp_path / "seeing")}
    examples = {
        "speech": ("whisper", tiny.row("<speech>", "low", speech_audios=[str(data / "low.wav")])),
        "image": ("dinov2", tiny.row("<image>", "red", images=[str(data / "red.png")])),
        "video": ("dinov2", tiny.row("<video>", "red", videos=[[str(data / "red.png")] * 2])),
        "signal": (None, tiny.row("<signal>", "low", signals=[[[1, 2], [3, 4]]])),
    }
    examples |= {"audio_whisper": examples["speech"], "vision_clip": ("clip", examples["image"][1])}
    modalities = recipe.get("modalities", [])
    for spec in modalities:
        kind = examples[spec["builder"]][0]
        spec |= {"encoder": encoder(kind), "layer": min(spec.get("layer", -1), 2)} if kind else {}
    builders = [spec["builder"] for spec in modalities] or ["image"]
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [examples[builder][1] for builder in builders])
    places = {key: rows for key in ("dataset_path", "eval_dataset_path") if key in recipe or key == "dataset_path"}
    folder = train(
        {**recipe, **start, **places, "modalities": modalities, "max_steps": 1, "output_dir": str(tmp_path / "out")}
    )
    adapts = not recipe.get("pretrain_projectors") or start.get("model_lora_path") == str(trained)  # It has an adapter.
    assert (folder / "adapter_model.safetensors").exists() == adapts


@pytest.mark.parametrize(
    ("sense", "file", "key"), [("whisper", "low.wav", "speech_audios"), ("clip", "red.png", "images")]
)
def test_the_7b_recipes_run_in_two_stages_on_tiny_models(lm, encoder, data, tmp_path, monkeypatch, sense, file, key):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").write_text(f"{key},answer\n" + f"{data / file},red\n" * 3)
    small = {
        "model_name_or_path": lm("mistral"),
        "encoder_name_or_path": encoder(sense),
        "dataset_path": "rows.csv",
        "prompt": "What?",
    }
    for stage in (1, 2):
        folder = train({**read_recipe(f"mistral_7b_{sense}_stage{stage}"), **small, "max_steps": 2})
        assert (folder / "adapter_model.safetensors").exists() == (stage == 2)
    assert len(multi_token.load(folder).processor.modalities) == 1


def test_chat_answers_once_or_holds_a_conversation(trained, data, capsys, monkeypatch):
    command = ["chat", "--model_lora_path", str(trained)]
    assert main([*command, "<image><speech>", str(data / "red.png"), str(data / "low.wav")]) == 0
    assert capsys.readouterr().out == "red low\n"
    typed = f"<image> What is this?\nmissing.png\n<image> What is this?\n'{data / 'blue.png'}'\n/new\nWhat is this?\n"
    monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
    assert main(command) == 0
    printed = capsys.readouterr()
    assert "no such file" in printed.err
    assert "blue\n> > this <sensor>\n" in printed.out


def test_the_names_of_release_0_1_are_still_public():
    assert {"Modality", "MultiTokenError", "load", "register_modality"} <= set(multi_token.__all__)
    assert all(getattr(multi_token, name) for name in multi_token.__all__)


def test_the_quickstart_trains_once_scores_and_prints_a_request_that_works(lm, encoder, tmp_path, monkeypatch, capsys):
    (folder := tmp_path / "data").mkdir()
    rows = []
    for number in range(24):
        name, pitch = [("low", 200), ("high", 2000)][number % 2]
        (folder / f"{number}.wav").write_bytes(tiny.wav(pitch + number))
        rows.append(tiny.row("<speech>", name, speech_audios=[f"{number}.wav"]))
    for split in ("train", "test"):  # They stand in for the spoken digits, which are then not made.
        tiny.write_jsonl(folder / f"{split}.jsonl", rows)
    monkeypatch.setattr(quickstart, "_BASE", lm())
    monkeypatch.setattr(quickstart, "_ENCODER", encoder("whisper"))
    command = ["quickstart", "--output_dir", str(tmp_path)]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main([*command, "--port", str(taken.getsockname()[1])]) == 1
    assert "Choose another --port" in capsys.readouterr().err
    assert main([*command, "--no_serve"]) == 0
    assert "Held-out accuracy: 100% of 24" in capsys.readouterr().out

    def ask_and_stop(model, on_ready, serve=multi_token.serve, **flags):
        with serve(model, block=False, **flags) as server:
            on_ready(server)
            request = shlex.split(capsys.readouterr().out.splitlines()[-1])[-1]
            answers.append(post(server, "/generate", request.encode())[1]["output"])

    answers = []
    monkeypatch.setattr(multi_token, "train", None)
    monkeypatch.setattr(multi_token, "serve", ask_and_stop)
    assert (main([*command, "--port", "0"]), answers) == (0, ["high"])
