"""Nothing that is read is replaced, and a kill or a full disk leaves the old result or the new one."""

import errno
import itertools
import json
import os
import random
import resource
import shutil
import sys
from pathlib import Path

import pytest
import tiny

import multi_token
from multi_token import MultiTokenError
from multi_token.checkpoints.read import read_checkpoint
from multi_token.cli.main import main
from multi_token.evaluation.predictions import Predictor
from multi_token.training.trainer import MultimodalTrainer

KILLED = 137
CHANGES = ("os.rename", "os.link", "os.remove", "os.mkdir", "os.rmdir", "os.truncate")


def in_a_child(work, folder, *, kill_at=None, full_at=None, most_bytes=None):
    """Gives the exit status, and the number of changes under the folder. One of them is where the fault strikes."""
    reading, writing = os.pipe()
    if pid := os.fork():
        os.close(writing)
        with open(reading, "rb") as changes:
            count = len(changes.read())
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), count
    numbers = itertools.count()

    def before(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in CHANGES) and str(folder) in str(arguments[:2]):
            os.write(writing, b".")
            if (number := next(numbers)) == kill_at:
                os._exit(KILLED)
            if full_at is not None and number >= full_at and event not in ("os.remove", "os.rmdir"):
                raise OSError(errno.ENOSPC, "No space left on device")

    try:
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
        if most_bytes:
            resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))
        sys.addaudithook(before)
        work()
        os._exit(0)
    except MultiTokenError:
        os._exit(1)
    finally:
        os._exit(2)


def model_in(folder):
    """Reading it verifies every file."""
    description = read_checkpoint(str(folder))
    return sum(float(weight.sum()) for weight in description.projectors.values()), description.adapter is None


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*") if path.is_file()}


@pytest.fixture(scope="module")
def commands(trained, lm, data):
    """For each: what writes an old result, what writes a new one over it, and how a result is read."""
    model, rows = multi_token.load(trained), data / "train.jsonl"
    other = tiny.build(lm(), {"builder": "vector", "size": 2})
    vectors = [tiny.row("<vector>", "red", vectors=[[0, 1]])]
    flags = {"model_name_or_path": lm(), "modalities": ["vector"], "rows": vectors, "save_steps": 1, "max_steps": 3}
    flags |= {"save_total_limit": 1, "disable_tqdm": True, "lora_r": 1, "lora_target_modules": "q_proj"}
    few = {"max_new_tokens": 3, "feature_cache": False}
    sampled = {**few, "batch_size": 1, "overwrite": True}

    def scores(folder):
        return json.loads((folder / "result.json").read_text())

    return {
        "train": (
            lambda out: multi_token.train(**flags, output_dir=out, pretrain_projectors=True),
            lambda out: multi_token.train(**flags, output_dir=out, overwrite_output_dir=True),
            model_in,
        ),
        "save_pretrained": (model.save_pretrained, other.save_pretrained, model_in),
        "export": (
            lambda _: None,
            lambda out: multi_token.export(trained, out),
            lambda out: model_in(out) if out.exists() else None,
        ),
        "evaluate": (
            lambda out: multi_token.evaluate(model, rows, output_json=out / "result.json", **few, no_shuffled=True),
            lambda out: multi_token.evaluate(model, rows, output_json=out / "result.json", **few),
            scores,
        ),
        "check-data": (
            lambda out: multi_token.check_data(model, rows, output_json=out / "result.json", show=0),
            lambda out: multi_token.check_data(model, rows, output_json=out / "result.json"),
            scores,
        ),
        "predict": (
            lambda out: multi_token.predict(model, rows, output_path=out / "result.csv", **sampled, stop="e"),
            lambda out: multi_token.predict(model, rows, output_path=out / "result.csv", **sampled),
            files_in,
        ),
    }


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("command", ["train", "save_pretrained", "export", "evaluate", "check-data", "predict"])
@pytest.mark.slow
def test_a_kill_or_a_full_disk_leaves_the_old_result_or_the_new_and_the_command_then_works(commands, tmp_path, command):
    write_old, write_new, read = commands[command]
    (tmp_path / "old").mkdir()
    write_old(tmp_path / "old/out")
    old, work = read(tmp_path / "old/out"), tmp_path / "work"

    def attempt(**fault):
        shutil.rmtree(work, ignore_errors=True)
        shutil.copytree(tmp_path / "old", work)
        return in_a_child(lambda: write_new(work / "out"), work, **fault)

    status, changes = attempt()
    new = read(work / "out")
    assert (status, new != old) == (0, True)
    chooser = random.Random(0)
    points = {*chooser.sample(range(changes), min(changes, 5)), *range(changes)[-30::4]}
    faults = [{"kill_at": point} for point in points] + [{"full_at": point} for point in sorted(points)[::3]]
    for fault in [*faults, {"most_bytes": 200}, {"most_bytes": 5_000}]:
        status, _ = attempt(**fault)
        assert status in ((KILLED,) if "kill_at" in fault else (0, 1)), fault
        found = read(work / "out")
        assert found == new if status == 0 else found in (old, new), fault
        if (command, found) != ("export", new):  # A finished export is never replaced.
            write_new(work / "out")
            assert read(work / "out") == new, fault


@pytest.fixture
def place(trained, lm, senses, data, tmp_path, monkeypatch):
    """Copies of everything that a command can read."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained, "model")
    for name, source in (("base", lm()), ("encoder", senses[1]["encoder"]), ("data", data)):
        shutil.copytree(source, name)
    shutil.copy("data/train.jsonl", "data/test.jsonl")
    Path("data/train.jsonl").write_text(Path("data/train.jsonl").read_text() + "\n")
    shutil.move("data/red.png", "red.png")
    Path("data/red.png").symlink_to("../red.png")
    Path("plugin.py").write_text("import multi_token")
    Path("recipe.yaml").write_text("max_steps: 1")
    Path("template.jinja").write_text(tiny.CHATML)
    return tmp_path


PARTS = "--model_lora_path model --model_name_or_path base --encoder_name_or_path image=encoder --plugin plugin.py"
READ_BY_ALL = ["data/train.jsonl", "data/test.jsonl", "red.png", "data/low.wav", "plugin.py"]
READ_BY_ALL += ["model/multi_token.json", "model/tokenizer.json", "base/config.json", "encoder/model.safetensors"]


@pytest.mark.parametrize(
    ("command", "more_inputs"),
    [
        ("evaluate --output_json", []),
        ("evaluate --predictions_path", []),
        ("evaluate --report", []),
        ("predict --overwrite --output_path", []),
        (
            "check-data --config recipe.yaml --chat_template template.jinja --output_json",
            ["recipe.yaml", "template.jinja"],
        ),
    ],
)
@pytest.mark.slow
def test_no_output_flag_replaces_an_input_by_any_name(place, capsys, command, more_inputs):
    for number, name in enumerate(READ_BY_ALL + more_inputs):
        before, link = Path(name).read_bytes(), Path(f"link{number}.jsonl")
        link.symlink_to(name) if number % 2 or name == "data/test.jsonl" else link.hardlink_to(name)
        takes_its_name = name.endswith(".jsonl") or "predict " not in command
        for output in (link, *[f"data/../{name}"] * takes_its_name):
            assert main([*command.split(), str(output), *PARTS.split(), "--dataset_path", "data/train.jsonl"]) == 1
            assert f"error: {output} " in capsys.readouterr().err
            assert Path(name).read_bytes() == before


@pytest.mark.parametrize("folder", ["model", "base", "encoder"])
def test_no_output_folder_replaces_a_model_that_is_read(place, folder):
    before = files_in(place / folder)
    for command in ("train --dataset_path data/train.jsonl --overwrite_output_dir", "export"):
        assert main([*command.split(), *PARTS.split(), "--output_dir", folder]) == 1
    if folder != "model":
        with pytest.raises(MultiTokenError, match="would be replaced"):
            multi_token.load("model", model_name_or_path="base").save_pretrained(folder)
    assert files_in(place / folder) == before


def test_an_earlier_result_beside_the_inputs_is_replaced(place):
    for rows in (6, 1):
        Path("data/some.jsonl").write_text("".join(Path("data/train.jsonl").read_text().splitlines(True)[:rows]))
        outputs = {"output_json": "model/scores.json", "predictions_path": "data/said.jsonl", "report": "data/r.html"}
        multi_token.evaluate("model", "data/some.jsonl", max_new_tokens=1, **outputs)
        assert json.loads(Path("model/scores.json").read_text())["rows"] == rows


@pytest.mark.parametrize("name", ["questions.json", "loss.png", "lm/notes.txt", "checkpoint-2/notes.txt"])
def test_training_refuses_a_folder_with_someone_elses_file_before_it_starts(recipe, tmp_path, monkeypatch, name):
    (file := tmp_path / name).parent.mkdir(exist_ok=True)
    file.write_text("mine")
    monkeypatch.setattr(MultimodalTrainer, "train", lambda *_, **__: pytest.fail("it started"))
    with pytest.raises(MultiTokenError, match=name):
        multi_token.train(**recipe, output_dir=tmp_path, overwrite_output_dir=True)
    assert file.read_text() == "mine"


def test_an_edited_card_and_a_file_put_into_a_save_are_kept(recipe, tmp_path):
    flags = {**recipe, "output_dir": tmp_path, "overwrite_output_dir": True}
    model = multi_token.train(**flags).model
    (tmp_path / "checkpoint-4/scores.json").write_text("mine")
    with pytest.raises(MultiTokenError, match="checkpoint-4/scores.json"):
        multi_token.train(**flags)
    (tmp_path / "README.md").write_text("My own words.")
    with pytest.raises(MultiTokenError, match="README.md"):
        model.save_pretrained(tmp_path)


def test_a_run_that_fails_leaves_the_old_model(recipe, tmp_path, monkeypatch):
    before = model_in(multi_token.train(**recipe, output_dir=tmp_path).output_dir)
    monkeypatch.setattr(MultimodalTrainer, "compute_loss", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        multi_token.train(**recipe, output_dir=tmp_path, overwrite_output_dir=True, seed=1)
    assert (model_in(tmp_path), model_in(tmp_path / "checkpoint-4")) == (before, before)


@pytest.mark.parametrize("command", ["train", "save_pretrained", "export", "evaluate", "check-data", "predict"])
def test_a_second_writer_is_told_so(commands, tmp_path, monkeypatch, command):
    write, refusals = commands[command][1], []

    def as_it_writes(*arguments, real=os.fsync):
        monkeypatch.setattr(os, "fsync", real)
        with pytest.raises(MultiTokenError, match="Another run is writing") as refusal:
            write(tmp_path / "out")
        refusals.append(refusal)

    monkeypatch.setattr(os, "fsync", as_it_writes)
    write(tmp_path / "out")
    assert len(refusals) == 1


def test_an_output_that_cannot_be_written_is_found_before_the_model_is_opened(tmp_path):
    with pytest.raises(MultiTokenError, match="/proc/scores.json cannot be written"):
        multi_token.evaluate("no such model", [], output_json="/proc/scores.json")


def test_scores_survive_a_disk_that_fills_up_during_the_work(trained, data):
    with pytest.raises(MultiTokenError, match='The scores were.*"exact_match": 1'):
        multi_token.evaluate(trained, data / "train.jsonl", output_json="/dev/full", no_shuffled=True)


def test_sampled_predictions_go_on_from_a_cut_line(trained, data, tmp_path):
    flags = {"output_path": (file := tmp_path / "out.csv"), "temperature": 5, "max_new_tokens": 8, "batch_size": 1}
    multi_token.predict(trained, data / "train.jsonl", **flags)
    whole = file.read_bytes()
    file.write_bytes(whole[:-6])
    multi_token.predict(trained, data / "train.jsonl", **flags)
    assert file.read_bytes() == whole


@pytest.mark.parametrize("loading", [{"load_bits": 8}, {"backend": "llama.cpp"}])
def test_predictions_do_not_go_on_under_another_adapter(trained, data, tmp_path, monkeypatch, loading):
    pytest.importorskip("llama_cpp") if "backend" in loading else None
    changed = multi_token.load(trained, trainable=True)
    next(weight for name, weight in changed.named_parameters() if "lora_B" in name).data += 0.01
    changed.save_pretrained(tmp_path / "changed")
    flags = {"output_path": tmp_path / "out.csv", "max_new_tokens": 2, **loading}
    multi_token.predict(trained, data / "train.jsonl", **flags)
    monkeypatch.setattr(Predictor, "answer", lambda *_, **__: pytest.fail("it began again"))
    multi_token.predict(trained, data / "train.jsonl", **flags)
    with pytest.raises(MultiTokenError, match="another model"):
        multi_token.predict(tmp_path / "changed", data / "train.jsonl", **flags)
