"""What is on disk, or on the hub, is checked before it is trusted."""

import functools
import json
import os
import runpy
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import tiny
import torch
from serving_tools import mock_server
from tiny import train, unfinish
from training_tools import count_steps, weights

import multi_token
from multi_token import MultiTokenError
from multi_token.inputs.feature_cache import FeatureCache
from multi_token.modalities import pretrained
from multi_token.training import preparation


@pytest.fixture(scope="module")
def finished(recipe, tmp_path_factory):
    return train({**recipe, "save_steps": 1, "save_total_limit": 4, "output_dir": tmp_path_factory.mktemp("finished")})


@pytest.fixture
def stopped(finished, recipe, tmp_path):
    """Flags that resume a run which has saved three of its four steps."""
    unfinish(shutil.copytree(finished, tmp_path / "run"), 3)
    return {**recipe, "save_steps": 1, "output_dir": tmp_path / "run"}


@pytest.mark.parametrize("damage", ["missing", "empty", "zeroed"])
@pytest.mark.parametrize(
    "name",
    [
        "optimizer.pt",
        "scheduler.pt",
        "trainer_state.json",
        "rng_state.pth",
        "run_settings.json",
        "projectors.safetensors",
    ],
)
@pytest.mark.slow
def test_a_damaged_save_gives_way_to_the_newest_whole_one(stopped, finished, monkeypatch, caplog, name, damage):
    content = (file := stopped["output_dir"] / "checkpoint-3" / name).read_bytes()
    file.unlink()
    if damage != "missing":
        file.write_bytes(b"" if damage == "empty" else content[:-40] + bytes(8) + content[-32:])
    steps = count_steps(monkeypatch)
    torch.testing.assert_close(weights(train(stopped)), weights(finished), atol=0, rtol=0)
    assert (steps, name in caplog.text, "Going back to checkpoint-2" in caplog.text) == ([2, 3], True, True)


def test_moved_renamed_and_touched_files_resume(stopped, finished, lm, senses, data, tmp_path, monkeypatch):
    base, encoder, rows = (
        shutil.copytree(old, tmp_path / str(n)) for n, old in enumerate((lm(), senses[1]["encoder"], data))
    )
    (encoder / ".DS_Store").write_text("x")
    (encoder / "config.json").touch()
    moved = {
        "model_name_or_path": base,
        "modalities": [senses[0], {**senses[1], "encoder": encoder}],
        "dataset_path": (rows / "train.jsonl").rename(rows / "renamed.jsonl"),
    }
    with pytest.raises(MultiTokenError, match="`base` has changed"):
        train({**stopped, "model_name_or_path": tiny.make_lm(tmp_path / "other", seed=1)})
    steps = count_steps(monkeypatch)
    torch.testing.assert_close(
        weights(train({**stopped, **moved, "overwrite_output_dir": True})), weights(finished), atol=0, rtol=0
    )
    assert steps == [3]


def test_resume_false_starts_afresh_only_when_told_to_overwrite(stopped, monkeypatch):
    with pytest.raises(MultiTokenError, match="unfinished run.*--overwrite_output_dir"):
        train({**stopped, "resume_from_checkpoint": "False"})
    steps = count_steps(monkeypatch)
    train({**stopped, "resume_from_checkpoint": False, "overwrite_output_dir": True})
    assert steps == [0, 1, 2, 3]


def test_the_folder_is_locked_before_anything_loads_and_a_refusal_leaves_nothing(recipe, tmp_path, monkeypatch):
    def rival(*_):
        monkeypatch.undo()
        train({**recipe, "output_dir": tmp_path / "out"})

    monkeypatch.setattr(preparation, "describe_new_model", rival)
    with pytest.raises(MultiTokenError, match="Another run is writing"):
        train({**recipe, "output_dir": tmp_path / "out"})
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("length", [10, 1_500])
@pytest.mark.slow
def test_a_stream_gets_the_same_checks(lm, tmp_path, length):
    def stream(rows):
        flags = {"model_name_or_path": lm(), "modalities": [{"builder": "vector", "size": 1}], "streaming": True}
        return train(
            {
                **flags,
                "dataset_path": tiny.write_jsonl(tmp_path / "rows.jsonl", rows),
                "max_steps": 2,
                "save_steps": 1,
                "output_dir": tmp_path / "out",
            }
        )

    good, plain = tiny.row("<vector>", "red", vectors=[1]), tiny.row("?", "red")
    with pytest.raises(MultiTokenError, match="rows are bad"):
        stream([good, *[tiny.row("?")] * 4] * (length // 5))
    with pytest.raises(MultiTokenError, match="vector could learn nothing"):
        stream([plain] * length)
    unfinish(stream([*[plain] * length, good]), 1)
    with pytest.raises(MultiTokenError, match="`rows` has changed"):
        stream([*[plain] * length, {**good, "vectors": [2]}])


def test_any_damage_to_a_cache_entry_is_a_miss(tmp_path):
    (cache := FeatureCache(tmp_path)).put("key", torch.ones(2, 4), "said")
    (file,) = tmp_path.rglob("*.features")
    content = file.read_bytes()
    for place in range(len(content)):
        file.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
        assert cache.get("key") is None, place
    file.write_bytes(content)
    assert cache.get("key")[1] == "said"


def test_evaluate_evicts_only_when_it_is_told_a_size(trained, recipe, tmp_path, monkeypatch):
    monkeypatch.setattr("multi_token.inputs.feature_cache.DEFAULT_GB", 1e-5)
    FeatureCache(tmp_path, 10**6).put("old", torch.ones(5_000), None)
    os.utime(old := next(tmp_path.rglob("*.features")), (0, 0))
    evaluate = functools.partial(multi_token.evaluate, trained, recipe["dataset_path"], feature_cache_dir=tmp_path)
    evaluate()
    train({**recipe, "feature_cache_dir": tmp_path, "output_dir": tmp_path / "run"})
    assert old.exists()
    evaluate(feature_cache_gb=1e-5)
    assert not old.exists()


NOTEBOOK = """
import multi_token, numpy as np
scale = np.ones(2)
encoded = []
@multi_token.register_modality("scaled")
class Scaled(multi_token.Modality):
    media_type, feature_size, defaults = "value", 2, {"normalize_features": False}
    def encode(self, items):
        encoded.extend(items)
        return [np.array(item) * scale for item in items]
@multi_token.register_modality("vouched")
class Vouched(Scaled):
    def fingerprint(self):
        return super().fingerprint() + str(scale)
"""


@pytest.mark.parametrize("builder", ["scaled", "vouched"])
def test_a_plugins_features_outlast_a_call_only_if_it_writes_a_fingerprint(lm, builder):
    exec(NOTEBOOK, notebook := {"__name__": "__main__"})
    model, rows = tiny.build(lm(), builder), [tiny.row(f"<{builder}>", "red", **{f"{builder}s": [[1, 2]]})]

    def ask():
        choice = model.predict(rows, choices=["red", "blue"])[0]
        return multi_token.evaluate(model, rows, max_new_tokens=1, no_shuffled=True)["loss"], choice.probabilities[
            "red"
        ]

    first = ask()
    notebook["encoded"].clear()
    assert (ask(), bool(notebook["encoded"])) == (pytest.approx(first, abs=1e-4), builder == "scaled")
    notebook["scale"] = np.array([-3.0, 1.0])
    assert all(after != pytest.approx(before, abs=1e-3) for before, after in zip(first, ask(), strict=True))


def test_a_plugins_fingerprint_covers_its_file(tmp_path):
    fingerprints = set()
    for text in (NOTEBOOK, NOTEBOOK, NOTEBOOK.replace("* scale", "+ scale")):
        (tmp_path / "plugin.py").write_text(text)
        runpy.run_path(str(tmp_path / "plugin.py"))
        fingerprints.add(tiny.modality(builder="vouched").fingerprint())
    assert len(fingerprints) == 2


def test_a_revision_that_is_gone_gives_way_only_to_the_same_weights(lm, encoder, tmp_path, monkeypatch):
    folders = {"me/base": Path(lm()), "me/encoder": Path(encoder("vit"))}
    tiny.build(lm(), {"builder": "image", "encoder": encoder("vit")}, save_to=tmp_path / "model")
    manifest = json.loads((file := tmp_path / "model/multi_token.json").read_text())
    manifest["base"] |= {"name": "me/base", "revision": "a" * 40}
    manifest["modalities"][0] |= {"encoder": "me/encoder", "revision": "a" * 40}
    file.write_text(json.dumps(manifest))

    def locate(name, revision, role):
        if revision:
            raise pretrained.RevisionGoneError(f"{name} is gone")
        return name, None

    monkeypatch.setattr(pretrained, "locate", locate)

    def in_folders(real):
        return lambda *given, **options: real(
            *(str(folders[one]) if one in folders else one for one in given), **options
        )

    for function in ("find_file", "load_part"):
        monkeypatch.setattr(pretrained, function, in_folders(getattr(pretrained, function)))
    multi_token.load(tmp_path / "model")
    del manifest["files"]["encoders.json"]  # As in format 1, which leaves nothing to compare.
    file.write_text(json.dumps(manifest))
    with pytest.raises(MultiTokenError, match="me/encoder is gone"):
        multi_token.load(tmp_path / "model")
    multi_token.load(tmp_path / "model", encoder_name_or_path="me/encoder")
    folders["me/base"] = tiny.make_lm(tmp_path / "other", seed=1)
    with pytest.raises(MultiTokenError, match="not those of the base"):
        multi_token.load(tmp_path / "model", encoder_name_or_path="me/encoder")


def test_an_encoder_whose_weights_have_changed_is_refused_until_it_is_named(lm, encoder, tmp_path, caplog):
    folder = shutil.copytree(encoder("vit"), tmp_path / "encoder")
    tiny.build(lm(), {"builder": "image", "encoder": folder}, save_to=tmp_path / "model")
    multi_token.load(tmp_path / "model", encoder_name_or_path=shutil.copytree(folder, tmp_path / "copy"))
    assert not caplog.text
    changed = tiny.tf.ViTForImageClassification.from_pretrained(folder)
    changed.vit.layernorm.bias.data[0] += 0.1
    changed.save_pretrained(folder)
    with pytest.raises(MultiTokenError, match="not those of the encoder.*--encoder_name_or_path"):
        multi_token.load(tmp_path / "model")
    multi_token.load(tmp_path / "model", encoder_name_or_path=folder)
    assert "not those of the encoder that was trained with" in caplog.text


@pytest.mark.parametrize("status", [429, 503, 404, "once"])
def test_only_a_real_404_is_taken_for_absence(tmp_path, monkeypatch, caplog, status):
    def respond(request):
        if "/main/config" in request.path or (status == "once" and request.server.seen.count(request.path) > 2):
            commit = "b" * 40 if "/main/" in request.path else "a" * 40
            return request.reply(200, b"{}", **{"X-Repo-Commit": commit, "ETag": "c" * 40})
        code = "RevisionNotFound" if "config" in request.path else "EntryNotFound"
        request.reply(503 if status == "once" else status, **({"X-Error-Code": code} if status == 404 else {}))

    monkeypatch.setattr("time.sleep", lambda _: None)
    with mock_server(respond) as hub:
        download = functools.partial(huggingface_hub.hf_hub_download, endpoint=hub.url, cache_dir=tmp_path, token=False)
        monkeypatch.setattr(pretrained, "hf_hub_download", download)
        locate = functools.partial(pretrained.locate, "me/model", "a" * 40, role="encoder")
        find = functools.partial(pretrained.find_file, "me/model", "chat_template.jinja")
        if status == 404:
            with pytest.raises(MultiTokenError, match="no longer has revision a+ .*--encoder_name_or_path"):
                locate()
            assert (pretrained.locate_pinned(*locate.args, role="encoder", may_move=True)[1], find()) == (
                "b" * 40,
                None,
            )
        elif status == "once":
            assert (locate()[1], Path(find()).name) == ("a" * 40, "chat_template.jinja")
        else:
            for call in (locate, find):
                with pytest.raises(MultiTokenError, match=f"answered {status}"):
                    call()
