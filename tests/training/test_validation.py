"""Defaults from the rows, the validation cut, the best checkpoint and early stopping."""

import json
import random
import shutil
from collections import Counter

import pytest
import tiny
import torch
from tiny import train
from training_tools import count_steps, history, weights

import multi_token
from multi_token.data.report import Place, Report
from multi_token.data.validation_split import cut_validation
from multi_token.errors import MultiTokenError
from multi_token.training.validation import Validator


def colours(count):
    return [
        {"image": tiny.png((255 - n, 0, n) if n % 2 else (n, 0, 255 - n)), "label": "red" if n % 2 else "blue"}
        for n in range(count)
    ]


def report_of(rows):
    """Each row is its answer and the names of its media."""
    good = list(range(len(rows)))
    texts, media = [answer for answer, _ in rows], [tuple(items) for _, items in rows]
    places, digests = [Place(index) for index in good], [repr(row) for row in rows]
    return Report("rows", good, places=places, lengths=good, texts=texts, digests=digests, media=media)


@pytest.mark.parametrize("seed", range(20))
def test_the_cut_keeps_shared_media_together_and_rare_answers_on_both_sides(seed):
    chooser = random.Random(seed)
    rows = [
        (chooser.choice("aaabbc"), [f"{chooser.randrange(900)}" for _ in range(chooser.choice([1, 1, 2]))])
        for _ in range(300)
    ]
    rows += [("rare", ["x"]), ("rare", ["y"]), ("once", ["z"])]
    (kept,), (held_out,) = cut_validation([report_of(rows)], 0.1, seed)
    assert sorted(kept.good + held_out.good) == list(range(len(rows)))
    assert 30 <= len(held_out.good) <= 45
    assert not {item for media in kept.media for item in media} & {item for media in held_out.media for item in media}
    assert (set(kept.texts), set(held_out.texts)) == ({*"abc", "rare", "once"}, {*"abc", "rare"})
    chooser.shuffle(rows)
    assert Counter(cut_validation([report_of(rows)], 0.1, seed)[1][0].digests) == Counter(held_out.digests)
    assert set(cut_validation([report_of(rows)], 0.1, seed + 1)[1][0].digests) != set(held_out.digests)


def test_free_text_is_cut_too_and_every_dataset_keeps_a_row():
    reports = [report_of([(f"caption {n}", [str(n)]) for n in range(50)]), report_of([("alone", ["x"])])]
    kept, held_out = cut_validation(reports, 0.5, 0)
    assert [len(one.good) for one in (*kept, *held_out)] == [24, 1, 26, 0]
    with pytest.raises(MultiTokenError, match="all share their media"):
        cut_validation([report_of([(str(n % 2), ["same", str(n)]) for n in range(50)])], 0.1, 0)


@pytest.fixture
def run(lm, encoder, tmp_path):
    flags = {"model_name_or_path": lm(), "encoder_name_or_path": encoder("clip"), "disable_tqdm": True}
    return lambda name="out", **more: train({**flags, "rows": colours(40), "output_dir": tmp_path / name, **more})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "layout"),
    [
        (
            {"validation_fraction": 0.1, "metric_for_best_model": "exact_match", "early_stopping_patience": 3},
            ("cls", "description", None),
        ),
        ({"objective": "sft", "max_steps": 60, "learning_rate": 5e-3}, ("cls", "expand", 4)),
    ],
)
def test_a_base_an_encoder_and_labelled_media_are_enough(run, flags, layout):
    model = multi_token.load(run(**flags))
    settings = model.modalities["image"].settings
    assert (settings.pooling, settings.projector, settings.tokens) == layout
    assert model.processor.questions == {"image": "<image> What is this?"}
    assert [answer.text for answer in model.predict([{"image": tiny.png(name)} for name in ("red", "blue")])] == [
        "red",
        "blue",
    ]


@pytest.mark.parametrize(
    ("kind", "builder"), [("whisper", "speech"), ("clap", "sound"), ("bert", "document"), ("xclip", "video")]
)
def test_the_builder_follows_from_the_encoder(lm, encoder, kind, builder):
    assert list(multi_token.create(lm(), encoder_name_or_path=encoder(kind)).modalities) == [builder]


@pytest.mark.slow
def test_only_labels_with_no_settings_of_the_users_get_one_vector_an_item(lm, encoder):
    def tokens(rows, **own):
        model = multi_token.create(lm(), [{"builder": "image", "encoder": encoder("clip"), **own}])
        (report,) = multi_token.check_data(model, rows, objective="sft")
        multi_token.train(model, rows, objective="sft", max_steps=1)
        assert [span["length"] for span in model.prepare(rows[:1])["spans"][0]] == report.previews[0].media_tokens
        assert model.chat("<image>", images=[tiny.png()], max_new_tokens=1) is not None
        return report.previews[0].media_tokens[0]

    captions = [{**row, "label": f"picture {n}"} for n, row in enumerate(colours(40))]
    assert [tokens(colours(40)), tokens(captions), tokens(colours(40), tokens=9)] == [4, 16, 9]


def scripted(monkeypatch, scores):
    """The n-th validation's exact match, by its step."""
    real = Validator.text_scores
    steps = count_steps(monkeypatch)
    monkeypatch.setattr(
        Validator, "text_scores", lambda *args: {**real(*args), "exact_match": scores[min(steps[-1], len(scores) - 1)]}
    )
    return steps


CHOOSING = {
    "validation_fraction": 0.2,
    "metric_for_best_model": "exact_match",
    "eval_steps": 1,
    "max_steps": 50,
    "objective": "sft",
}


@pytest.mark.slow
def test_the_run_stops_by_itself_and_keeps_the_best_also_after_a_resume(run, tmp_path, monkeypatch):
    steps = scripted(monkeypatch, [0.1, 0.9, 0.5, 0.6, 0.7, 1.0])
    settings = {**CHOOSING, "early_stopping_patience": 3, "save_steps": 1, "save_total_limit": 9, "lora_dropout": 0.1}
    folder = run(**settings)
    state = json.loads((folder / "trainer_state.json").read_text())
    assert (state["global_step"], state["best_global_step"], state["best_metric"]) == (5, 2, 0.9)
    torch.testing.assert_close(weights(folder), weights(folder / "checkpoint-2"), atol=0, rtol=0)
    assert all(line in (folder / "README.md").read_text() for line in ("eval_exact_match: 0.9", "steps: 2", "eval_wer"))
    for stop, rest in ((3, [3, 4]), (5, [])):
        for step in (2, stop):
            shutil.copytree(folder / f"checkpoint-{step}", tmp_path / f"at{stop}" / f"checkpoint-{step}")
        steps.clear()
        resumed = run(f"at{stop}", **settings)
        assert (steps, history(resumed, "eval_loss")) == (rest, history(folder, "eval_loss"))
        torch.testing.assert_close(weights(resumed), weights(folder), atol=0, rtol=0)


@pytest.mark.slow
def test_a_lost_best_save_is_said_and_a_later_one_is_kept(run, tmp_path, monkeypatch, caplog):
    scripted(monkeypatch, [0.1, 0.9, 0.5, 0.7, 0.6])
    settings = {**CHOOSING, "max_steps": 5, "save_steps": 1, "save_total_limit": 9}
    folder = run(**settings)
    shutil.copytree(folder / "checkpoint-3", tmp_path / "lost/checkpoint-3")
    torch.testing.assert_close(weights(run("lost", **settings)), weights(folder / "checkpoint-4"), atol=0, rtol=0)
    assert "checkpoint-2, is lost or damaged" in caplog.text


@pytest.mark.slow
def test_a_model_in_memory_ends_as_its_best_and_validation_scores_as_evaluate_does(lm, encoder):
    model, rows = tiny.build(lm(), {"builder": "image", "encoder": encoder("clip")}), colours(12)
    flags = {
        "max_steps": 12,
        "eval_steps": 2,
        "learning_rate": 0.02,
        "metric_for_best_model": "cer",
        "greater_is_better": True,
    }
    log = multi_token.train(model, rows[:8], eval_rows=rows[8:], **flags).log_history
    worst = max((entry for entry in log if "eval_cer" in entry), key=lambda entry: entry["eval_cer"])
    assert worst["step"] < 12
    scores = multi_token.evaluate(model, rows[8:], max_new_tokens=7)
    assert (scores["loss"], scores["cer"]) == pytest.approx((worst["eval_loss"], worst["eval_cer"]), abs=1e-3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"early_stopping_patience": 2}, "needs rows to score"),
        ({"metric_for_best_model": "wer"}, "needs validation"),
        ({"validation_fraction": 0.1, "metric_for_best_model": "exact"}, "Did you mean exact_match"),
        ({"validation_fraction": 0.1, "eval_rows": colours(2)}, "not both"),
        ({"validation_fraction": 0.1, "streaming": True}, "from a stream"),
        ({**CHOOSING, "prediction_loss_only": True}, "needs generated answers"),
    ],
)
def test_what_cannot_be_chosen_is_refused(run, flags, message):
    with pytest.raises(MultiTokenError, match=message):
        run(**flags)
