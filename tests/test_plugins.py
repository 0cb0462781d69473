"""Projectors, objectives and metrics from outside the package."""

import json
import runpy
import shutil

import pytest
import tiny
import torch
from training_tools import history, weights

import multi_token
from multi_token import MultiTokenError
from multi_token.evaluation.metrics import METRICS
from multi_token.projectors import PROJECTORS
from multi_token.training.objectives import OBJECTIVES

PLUGIN = str(tiny.ROOT / "examples/own_projector_and_loss.py")
GATED = {"builder": "vector", "size": 2, "projector": "gated"}
ROWS = [tiny.row("<vector>", answer, vectors=[[index, 1]]) for index, answer in enumerate("abab")]


@pytest.fixture(autouse=True)
def no_plugins(monkeypatch):
    for registry in (PROJECTORS, OBJECTIVES, METRICS):
        monkeypatch.setattr(
            registry,
            "entries",
            {name: registry.entries[name] for name in registry.entries if name in registry.built_in},
        )


@pytest.fixture
def train(lm, tmp_path):
    flags = {"model_name_or_path": lm(), "modalities": [GATED], "plugin": PLUGIN, "rows": ROWS, "max_steps": 4}
    return lambda name="out", **more: tiny.train({**flags, "output_dir": tmp_path / name, **more})


def test_a_run_resumes_with_its_buffers_and_its_objectives_state(train, tmp_path):
    @multi_token.register_objective("counting")
    class Counting(OBJECTIVES["sft"]):
        calls = torch.tensor(0)

        def loss(self, model, batch):
            self.calls = self.calls + 1
            return super().loss(model, batch) ** (1 / self.calls)

        def state_dict(self):
            return {"calls": self.calls}

    flags = {"objective": "counting", "save_steps": 2}
    straight = train("straight", **flags)
    shutil.copytree(straight / "checkpoint-2", tmp_path / "out/checkpoint-2")
    with pytest.raises(MultiTokenError, match="`objective` was counting and is now focal"):
        train(**{**flags, "objective": "focal"})
    torch.testing.assert_close(weights(train(**flags)), weights(straight), atol=0, rtol=0)


def test_a_checkpoint_names_its_projector_and_needs_no_objective(train):
    folder = train(objective="focal")
    assert "own_projector" not in (folder / "multi_token.json").read_text()
    del OBJECTIVES.entries["focal"]
    multi_token.load(folder)
    del PROJECTORS.entries["gated"]
    with pytest.raises(MultiTokenError, match="no projector 'gated'.*--plugin"):
        multi_token.load(folder)
    multi_token.load(folder, plugin=PLUGIN)


def test_an_entry_point_serves_as_a_plugin_does(train, tmp_path, monkeypatch):
    (info := tmp_path / "site/gates-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: gates\nVersion: 1\n")
    groups = {"projectors": "gated = gates:Gated", "objectives": "focal = gates:Focal", "metrics": "cost = gates:cost"}
    (info / "entry_points.txt").write_text("".join(f"[multi_token.{key}]\n{line}\n" for key, line in groups.items()))
    shutil.copy(PLUGIN, tmp_path / "site/gates.py")
    monkeypatch.syspath_prepend(tmp_path / "site")
    rows = [{**row, "penalty": 2} for row in ROWS]
    folder = train(plugin=[], objective="focal", eval_rows=rows, metric_for_best_model="cost", eval_steps=4)
    assert history(folder, "eval_cost") == [2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"objective": "focl"}, "no objective 'focl'. Did you mean"),
        ({"focal_gamma": 1}, "--focal_gamma needs --objective focal"),
        ({"objective": "focal", "focal_gamma": "much"}, "focal_gamma: Input should be a valid number"),
        ({"distill": True}, "Give --objective distill"),
        ({"modalities": [{**GATED, "projector_options": {"momentun": 1}}]}, "momentun.*Did you mean"),
    ],
)
def test_mistakes_are_named(train, flags, message):
    with pytest.raises(MultiTokenError, match=message):
        train(**flags)


def test_an_objective_refuses_a_row_by_its_columns(train):
    @multi_token.register_objective("weighted")
    class Weighted(OBJECTIVES["sft"]):
        def check_row(self, example):
            if "penalty" not in example.row:
                raise ValueError("It has no penalty.")

    with pytest.raises(MultiTokenError, match="row 2.*It has no penalty"):
        train(objective="weighted", rows=[{**ROWS[0], "penalty": 1}, ROWS[1]])


def test_a_projector_that_would_not_load_is_neither_saved_nor_trained(lm, tmp_path):
    model = tiny.build(lm(), {"builder": "vector", "size": 2})
    model.projectors[0] = torch.nn.Sequential(model.projectors[0])
    for call in (lambda: model.save_pretrained(tmp_path / "out"), lambda: multi_token.train(model, ROWS)):
        with pytest.raises(MultiTokenError, match="register_projector"):
            call()
    assert not (tmp_path / "out").exists()


def test_a_projector_that_miscounts_its_tokens_is_named(lm):
    names = runpy.run_path(PLUGIN)
    names["Gated"].count_tokens = classmethod(lambda *_: 2)
    with pytest.raises(MultiTokenError, match="count_tokens"):
        tiny.logits_of(tiny.build(lm(), GATED), ROWS[0])


@pytest.mark.parametrize(
    ("kind", "name"), [("projector", "mlp"), ("objective", "dpo"), ("metric", "wer"), ("metric", "loss")]
)
def test_nothing_built_in_is_replaced(kind, name):
    with pytest.raises(MultiTokenError, match="built-in"):
        getattr(multi_token, f"register_{kind}")(name)(type("Mine", (), {}))


@pytest.mark.parametrize(
    ("short", "long"),
    [
        ({"max_steps": 2}, {"max_steps": 5}),
        ({"max_steps": -1, "num_train_epochs": 2}, {"max_steps": -1, "num_train_epochs": 5}),
    ],
)
def test_a_finished_run_is_given_more_steps(train, short, long):
    flags = {"lr_scheduler_type": "constant", "warmup_steps": 0}
    train(**flags, **short)
    for refused in ({**long}, {**short, "resume_from_checkpoint": True}):
        with pytest.raises(MultiTokenError, match="finished model.*--resume_from_checkpoint True and more steps"):
            train(**flags, **refused)
    with pytest.raises(MultiTokenError, match="`seed` was"):
        train(**flags, **long, resume_from_checkpoint=True, seed=1)
    longer = train(**flags, **long, resume_from_checkpoint=True)
    assert json.loads((longer / "trainer_state.json").read_text())["global_step"] == 5
    torch.testing.assert_close(weights(longer), weights(train("straight", **flags, **long)), atol=0, rtol=0)


def test_the_modules_that_the_manual_names_keep_their_places():
    """Plugins import from them, and the owner of an unfinished run cannot edit its plugin."""
    from multi_token.modalities.image import Picture
    from multi_token.modalities.segments import FeatureRows

    assert issubclass(Picture, multi_token.Modality) and FeatureRows(0, 2).stop == 2
