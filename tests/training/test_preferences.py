"""DPO, and the other ways to shape an adapter."""

import json
import math
import shutil

import datasets
import peft
import pytest
import tiny
import torch
import transformers as tf
from tiny import train
from training_tools import SGD, VECTOR, history, pairs_of, weights

import multi_token
from multi_token.errors import MultiTokenError

USER, GOOD, BAD = (
    {"role": role, "content": text} for role, text in (("user", "Hi?"), ("assistant", "red"), ("assistant", "blue low"))
)
FORMS = {
    "TRL, plain": {"prompt": "Hi?", "chosen": "red", "rejected": "blue low"},
    "TRL, with a prompt": {"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]},
    "TRL, whole": {"chosen": [USER, GOOD], "rejected": [USER, BAD]},
    "UltraFeedback": {"prompt": "Hi?", "chosen": [USER, GOOD], "rejected": [USER, BAD], "messages": [USER, GOOD]},
    "LLaMA-Factory, Alpaca": {"instruction": "Hi?", "input": "", "chosen": "red", "rejected": "blue low"},
    "LLaMA-Factory, ShareGPT": {
        "conversations": [{"from": "human", "value": "Hi?"}],
        "chosen": {"from": "gpt", "value": "red"},
        "rejected": {"from": "gpt", "value": "blue low"},
    },
    "ms-swift": {"messages": [USER, GOOD], "rejected_response": "blue low"},
    "ms-swift, whole": {"messages": [USER, GOOD], "rejected_messages": [USER, BAD]},
    "ms-swift, plain": {"query": "Hi?", "response": "red", "rejected_response": "blue low"},
}


def test_every_form_of_a_pair_is_the_same_row(lm):
    model = tiny.build(lm(), VECTOR)
    other = {"prompt": "Hi?", "chosen": "red", "rejected": "high"}
    reports = multi_token.check_data(model, [[row] for row in (*FORMS.values(), other)], objective="dpo")
    assert [report.problems for report in reports] == [[]] * len(reports)
    assert [report.digests == reports[0].digests for report in reports] == [True] * len(FORMS) + [False]


@pytest.mark.parametrize(
    ("row", "objective", "message"),
    [
        (FORMS["ms-swift"], "sft", "--objective dpo"),
        ({"messages": [USER, GOOD]}, "dpo", "no rejected answer"),
        ({"chosen": [USER, GOOD], "rejected": [{**USER, "content": "Ho?"}, BAD]}, "dpo", "before its last answer"),
        ({"messages": [USER], "rejected_response": "x"}, "dpo", "one chosen answer"),
        ({**FORMS["ms-swift"], "rejected_images": ["a.png"]}, "dpo", "rejected_images"),
    ],
)
def test_a_faulty_pair_is_a_bad_row(lm, row, objective, message):
    (report,) = multi_token.check_data(tiny.build(lm(), VECTOR), [row], objective=objective)
    assert message in report.problems[0]


@pytest.mark.parametrize(("losses", "ours"), [(["sigmoid", "sft"], {}), (["sigmoid"], {"dpo_sft_weight": 0})])
def test_the_loss_and_the_gradients_are_those_of_trl(lm, tmp_path, losses, ours):
    """A step of plain SGD at a rate of 1 is the gradient. The second step's also depends on the reference."""
    trl = pytest.importorskip("trl")
    earlier = [USER, {"role": "assistant", "content": "high"}, {"role": "user", "content": "What is this?"}]
    rows = [FORMS["TRL, with a prompt"], {"prompt": earlier, "chosen": [BAD], "rejected": [GOOD]}]
    if "sft" in losses:  # The two means agree where the chosen answers have one length.
        rows[1] |= {"chosen": [GOOD], "rejected": [BAD]}
    flags = {**SGD, "learning_rate": 1.0, "max_steps": 2, "logging_steps": 1, "warmup_steps": 0, "use_cpu": True}
    flags |= {"per_device_train_batch_size": 2, "disable_tqdm": True}
    config = trl.DPOConfig(str(tmp_path / "trl"), **flags, beta=0.025, loss_type=losses, bf16=False, save_strategy="no")
    stock, reference = (tf.AutoModelForCausalLM.from_pretrained(lm()) for _ in range(2))
    tokenizer = tf.AutoTokenizer.from_pretrained(lm())
    theirs = trl.DPOTrainer(
        stock, reference, config, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer
    )
    theirs.train()

    tiny.build(lm(), VECTOR, save_to=tmp_path / "start")
    model = multi_token.load(tmp_path / "start")
    log = multi_token.train(
        model, rows, **flags, objective="dpo", dpo_beta=0.025, **ours, lora_enable=False
    ).log_history
    losses = [[entry["loss"] for entry in own if "loss" in entry] for own in (log, theirs.state.log_history)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)
    assert abs(losses[0][1] - losses[0][0]) > 0.05
    torch.testing.assert_close(model.lm.state_dict(), stock.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_preferences_are_learned_from_the_media_and_a_resume_keeps_the_reference(lm, tmp_path):
    rows = pairs_of(48)
    flags = {
        "model_name_or_path": lm(),
        "modalities": [VECTOR],
        "objective": "dpo",
        "learning_rate": 3e-3,
        "dpo_sft_weight": 0,
    }
    flags |= {"rows": rows[:16], "eval_rows": rows[16:24], "max_steps": 16, "save_steps": 8, "logging_steps": 1}
    folder = train({**flags, "output_dir": tmp_path / "out"})
    assert history(folder)[0] == pytest.approx(math.log(2), abs=1e-4)
    assert history(folder, "eval_preference_accuracy")[-1] == 1
    scores = multi_token.evaluate(folder, rows[24:], max_new_tokens=2)
    assert (scores["preference_accuracy"], scores["shuffled"]["preference_accuracy"] < 0.8) == (1, True)
    shutil.copytree(folder / "checkpoint-8", tmp_path / "resumed/checkpoint-8")
    torch.testing.assert_close(
        weights(train({**flags, "output_dir": tmp_path / "resumed"})), weights(folder), atol=0, rtol=0
    )
    again = train({**flags, "model_lora_path": folder, "max_steps": 1, "output_dir": tmp_path / "again"})
    assert history(again) == pytest.approx([math.log(2)], abs=1e-4)  # The reference has the adapter and the projector.


@pytest.mark.parametrize("option", ["use_dora", "use_rslora"])
def test_kinds_of_lora_are_saved_as_peft_reads_them_and_merged_alike(recipe, lm, tmp_path, option):
    flags = {option: True, "lora_target_modules": ["q_proj,down_proj"], "learning_rate": 2e-2}
    folder = train({**recipe, **flags, "output_dir": tmp_path / "out"})
    config = json.loads((folder / "adapter_config.json").read_text())
    assert (config[option], sorted(config["target_modules"])) == (True, ["down_proj", "q_proj"])
    base, ids = tf.AutoModelForCausalLM.from_pretrained(lm()), torch.arange(9)[None]
    plain = base(ids).logits
    expected = peft.PeftModel.from_pretrained(base, folder)(ids).logits
    assert (expected - plain).abs().max() > 0.5
    for bits, tolerance in ((32, 1e-4), (16, 2e-2)):
        torch.testing.assert_close(
            multi_token.load(folder, load_bits=bits)(ids).logits, expected, atol=tolerance, rtol=0
        )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"lora_target_modules": ["q_proj", "v_porj"]}, "v_porj is not a layer.*v_proj"),
        ({"dpo_beta": 0.2}, "needs --objective dpo"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(recipe, tmp_path, flags, message):
    with pytest.raises(MultiTokenError, match=message):
        train({**recipe, **flags, "output_dir": tmp_path / "out"})
