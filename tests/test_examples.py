"""The programs in examples/, on tiny models."""

import runpy

import pytest
import tiny
import torch
from row_tools import put
from serving_tools import post, running
from training_tools import weights

import multi_token


@pytest.fixture
def example(tmp_path, monkeypatch):
    """A tiny random model needs a higher rate than a real one."""
    monkeypatch.chdir(tmp_path)
    real = multi_token.train
    monkeypatch.setattr(multi_token, "train", lambda *given, **flags: real(*given, **{"learning_rate": 1e-2} | flags))
    return lambda name: runpy.run_path(str(tiny.ROOT / "examples" / name))


@pytest.mark.slow
def test_photos(example, lm, encoder, capsys):
    put({f"photos/{name}/{size}.png": tiny.png(name, (size, 30)) for name in ("red", "blue") for size in range(20, 42)})
    put({"new.png": tiny.png("blue")})
    example("photos.py")["main"]("photos", "new.png", lm(), encoder("clip"))
    assert capsys.readouterr().out.endswith("blue\n")


@pytest.mark.slow
def test_sensor(example, lm, capsys):
    example("sensor.py")["main"](lm())
    assert capsys.readouterr().out.endswith("Exact match: 1.0\n")


@pytest.mark.slow
def test_own_encoder(example, lm, capsys):
    example("own_encoder.py")["main"](lm())
    assert capsys.readouterr().out.endswith("blue\n")


@pytest.mark.slow
def test_own_projector_loss_and_metric(example, lm, tmp_path):
    names = example("own_projector_and_loss.py")
    result, folder = names["main"](lm()), tmp_path / "runs/gated"
    validations = [entry for entry in result.log_history if "eval_cost" in entry]
    best = min(validations, key=lambda entry: (entry["eval_cost"], entry["eval_loss"]))
    assert best["eval_cost"] < max(entry["eval_cost"] for entry in validations)
    torch.testing.assert_close(weights(folder), weights(folder / f"checkpoint-{best['step']}"))
    (projector,) = multi_token.load(folder).projectors
    assert (projector.settings.momentum, bool(projector.mean.any())) == (0.2, True)
    torch.testing.assert_close(projector.mean, result.model.projectors[0].mean)
    scores = multi_token.evaluate(folder, names["readings"](5, seed=1), metrics="cost", max_new_tokens=8)
    assert (scores["cost"], scores["baseline"]["cost"]) == (best["eval_cost"], 0.5)
    question = tiny.row("<vector> Is it hot?", vectors=[[3, 1]])
    with running(folder) as server:
        assert post(server, "/generate", question)[1]["output"] == result.model.predict([question])[0].text


@pytest.mark.slow
def test_rewards(example, lm, capsys, monkeypatch):
    real = multi_token.train
    changes = {  # A random model has no words until all of its weights have learned some.
        "sft": {"pretrain_projectors": False, "lora_enable": False, "learning_rate": 3e-3},
        "grpo": {"projector_learning_rate": 1e-2},
    }
    monkeypatch.setattr(multi_token, "train", lambda *given, **own: real(*given, **own | changes[own["objective"]]))
    example("rewards.py")["main"](lm())
    assert float(capsys.readouterr().out.split()[-1]) > 0.8
