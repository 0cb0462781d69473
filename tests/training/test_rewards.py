"""Learning from rewards."""

import json
import logging
import math

import datasets
import pytest
import tiny
import torch
import transformers as tf
from row_tools import put
from training_tools import SGD, VECTOR, history, weights

import multi_token
from multi_token import MultiTokenError
from multi_token.cli.main import main
from multi_token.inference.model_runner import ModelRunner
from multi_token.training.objectives import grpo

QUIET = {"objective": "grpo", "logging_steps": 1, "warmup_steps": 0, "disable_tqdm": True, "use_cpu": True}
ROWS = [{"vector": [n, 1], "prompt": "Hi?", "shop": f"shop {n}"} for n in range(4)]


def varied(completion_ids, **_):
    return [float(sum(ids) % 5) for ids in completion_ids]


@pytest.fixture
def train(lm, tmp_path):
    def run(name="out", rows=ROWS, **flags):
        usual = {"model_name_or_path": lm(), "modalities": [VECTOR], "reward_funcs": [varied], "max_steps": 4}
        usual |= {"max_completion_length": 5, "learning_rate": 1e-2, "save_steps": 2, "output_dir": tmp_path / name}
        return multi_token.train(rows=rows, **{**QUIET, **usual, **flags}).output_dir

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    "more", [{}, {"beta": 0.5, "temperature": 1.5, "scale_rewards": "none", "reward_weights": [0.3, 2]}]
)
def test_the_loss_and_the_gradients_are_those_of_trl(lm, tmp_path, monkeypatch, more):
    """A step of plain SGD is the gradient. TRL is handed the completions that we sampled."""
    trl = pytest.importorskip("trl")
    rows = [{"prompt": [{"role": "user", "content": text}]} for text in ("red?", "What is this?")]
    sampled = {}

    def sometimes(prompts, completion_ids, trainer_state, **_):
        sampled.setdefault((trainer_state.global_step, prompts[0][0]["content"]), completion_ids)
        return [None if len(ids) % 3 else len(ids) / 9 for ids in completion_ids]

    flags = {
        **SGD,
        "max_steps": 2,
        "logging_steps": 1,
        "warmup_steps": 0,
        "use_cpu": True,
        "disable_tqdm": True,
        **more,
    }
    flags |= {"num_generations": 4, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    flags |= {"max_completion_length": 9, "learning_rate": 0.2}
    tiny.build(lm(), VECTOR, save_to=tmp_path / "start")
    model, real = multi_token.load(tmp_path / "start"), grpo.SamplingOptions.parse
    monkeypatch.setattr(grpo.SamplingOptions, "parse", lambda given: real({**given, "logit_bias": {2: 5}}))  # Some end.
    log = multi_token.train(
        model, rows, objective="grpo", reward_funcs=[varied, sometimes], lora_enable=False, **flags
    ).log_history
    assert len({len(ids) for group in sampled.values() for ids in group}) > 2

    def rollout(prompts, trainer):
        groups = [sampled[trainer.state.global_step, prompt[0]["content"]] for prompt in prompts[::4]]
        asked = tokenizer.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]
        return {"prompt_ids": asked, "completion_ids": [ids for group in groups for ids in group], "logprobs": None}

    stock, tokenizer = tf.AutoModelForCausalLM.from_pretrained(lm()), tf.AutoTokenizer.from_pretrained(lm())
    config = trl.GRPOConfig(str(tmp_path / "trl"), **flags, bf16=False, save_strategy="no")
    theirs = trl.GRPOTrainer(
        stock,
        [varied, sometimes],
        config,
        datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        rollout_func=rollout,
    )
    theirs.train()
    for key in ("loss", "reward", "rewards/varied/mean", "completions/mean_length"):
        ours, expected = ([entry[key] for entry in own if key in entry] for own in (log, theirs.state.log_history))
        assert ours == pytest.approx(expected, abs=1e-4)
    first = tf.AutoModelForCausalLM.from_pretrained(lm()).lm_head.weight
    assert (stock.lm_head.weight - first).abs().max() > 1e-2
    torch.testing.assert_close(model.lm.state_dict(), stock.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("more", [{}, {"beta": 0.1, "use_dora": True}])
def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one(train, more):
    unbroken = weights(out := train(**more, eval_rows=ROWS[:2]))
    assert not torch.equal(*(next(iter(own.values())) for own in (unbroken, weights(out / "checkpoint-2"))))
    tiny.unfinish(out, 2)
    with pytest.raises(MultiTokenError, match="`rows` has changed"):
        train(**more, rows=[{**row, "shop": "other"} for row in ROWS])
    torch.testing.assert_close(weights(train(**more, eval_rows=ROWS[:2])), unbroken, atol=0, rtol=0)


def test_a_group_is_sampled_with_its_steps_weights_from_one_encoding_and_one_prefill(lm, senses, monkeypatch):
    model, fed, batches = tiny.build(lm(), senses[1]), [], []
    rows = [{"image": tiny.png(), "prompt": "What is this? " * 9}]
    encoded, forward, loss = tiny.count_encoded(model), ModelRunner.forward, grpo.Grpo.loss
    length = model.prepare(rows)["input_ids"].shape[1]
    monkeypatch.setattr(ModelRunner, "forward", lambda self, inputs: fed.extend(inputs) or forward(self, inputs))

    def checked(self, wrapped, batch):
        batches.append(batch["inputs"]["input_ids"].numel())
        assert wrapped(**batch["inputs"]).logits.argmax(-1).equal(batch["labels"])  # It was sampled almost greedily.
        return loss(self, wrapped, batch) * 1e-3

    monkeypatch.setattr(grpo.Grpo, "loss", checked)
    flags = {
        "max_steps": 3,
        "max_completion_length": 3,
        "temperature": 1e-3,
        "learning_rate": 0.05,
        "feature_cache": False,
    }
    rewards = [lambda completions, **_: list(range(len(completions)))]
    multi_token.train(model, rows, **QUIET, **flags, reward_funcs=rewards, weight_decay=10)  # So that the weights move.
    assert (len(encoded), sum(len(one.ids) > length / 2 for one in fed), max(batches) <= length + 8 * 3) == (3, 3, True)


def test_rewards_get_the_columns_and_a_plugins_and_a_scores_work_by_name(lm, here, caplog):
    plugin = """import multi_token, json
@multi_token.register_reward("mine")
def mine(prompts, completions, shop):
    json.dump([prompts, completions, shop], open("seen.json", "w"))
    return [len(text) for text in completions]
"""
    put({"mine.py": plugin, "rows.jsonl": [{**row, "answer": "red"} for row in ROWS]})
    flags = "--objective grpo --reward_funcs cer mine --plugin mine.py --dataset_path rows.jsonl --output_dir out"
    flags += " --modality_builder vector --max_steps 2 --logging_steps 1 --max_completion_length 4 --save_steps 1"
    with caplog.at_level(logging.INFO):
        assert main(["train", *flags.split(), "--model_name_or_path", lm(), "--validation_fraction", "0.25"]) == 0
    prompts, completions, shops = json.loads((here / "seen.json").read_text())
    assert (prompts[0], type(completions[0]), shops[0][:4]) == ("Hi?", str, "shop")
    assert max(history(here / "out", "rewards/cer/mean")) < 0 < min(history(here / "out", "rewards/mine/mean"))
    assert history(here / "out", "eval_loss") == [-reward for reward in history(here / "out", "eval_reward")]
    assert history(here / "out", "eval_cer") == pytest.approx(
        [-one for one in history(here / "out", "eval_rewards/cer/mean")]
    )
    assert "Sampled for rows.jsonl, line" in caplog.text


def test_an_answer_that_is_no_number_is_the_worst():
    example = type("Example", (), {"place": "", "row": {}, "references": ["100"]})
    answers = [type("Answer", (), {"text": text}) for text in ("100", "90", "many")]
    assert grpo.Reward("mae").of(example, answers, None) == [0, -10, -21]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: 1 / 0, "raised ZeroDivisionError"),
        (lambda: [1], "not a list of 8"),
        (lambda: [math.nan] * 8, "nan, which is not"),
    ],
)
def test_a_faulty_reward_stops_the_run_at_its_row_and_leaves_the_last_save(train, tmp_path, fault, message):
    def faulty(trainer_state, **given):
        return fault() if trainer_state.global_step == 3 else varied(**given)

    with pytest.raises(MultiTokenError, match=rf"rows, row \d: the reward faulty .*{message}"):
        train(reward_funcs=[faulty])
    multi_token.load(tmp_path / "out/checkpoint-2")


def test_a_run_that_learns_nothing_says_so(train, monkeypatch, caplog):
    monkeypatch.setattr(grpo, "_LONG_WHILE", 3)
    train("varied")
    assert "nothing is being learned" not in caplog.text
    assert history(train(reward_funcs=[lambda completions: [1] * len(completions)]), "frac_reward_zero_std") == [1] * 4
    assert "nothing is being learned" in caplog.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"reward_funcs": []}, "needs --reward_funcs"),
        ({"reward_funcs": ["exact_mach"]}, "Did you mean exact_match"),
        ({"reward_funcs": ["exact_match"]}, "row 1: It has no answer, which the reward exact_match needs"),
        ({"per_device_train_batch_size": 12}, "multiple of --num_generations"),
        ({"objective": "sft"}, "needs --objective grpo"),
    ],
)
def test_refusals(train, flags, message):
    with pytest.raises(MultiTokenError, match=message):
        train(**flags)


def test_trls_prompt_of_messages_is_read_with_and_without_an_answer(seeing):
    system, question = {"role": "system", "content": "Be red."}, {"role": "user", "content": "What?"}
    ours = {"messages": [system, {"role": "user", "content": "<image> What?"}], "images": [tiny.png()]}
    row = {"prompt": [system, question], "image": tiny.png()}
    assert seeing.prepare([row])["input_ids"].equal(seeing.prepare([ours])["input_ids"])
    answered = {**ours, "messages": [*ours["messages"], answer := {"role": "assistant", "content": "red"}]}
    for other in ({**row, "answer": "red"}, {"prompt": ours["messages"], "completion": [answer], "image": tiny.png()}):
        assert seeing.prepare([other])["labels"].equal(seeing.prepare([answered])["labels"])
