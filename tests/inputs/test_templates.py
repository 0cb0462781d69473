"""Training sees what serving sees. The templates are our own, written to behave as the families that they name."""

import datetime
import random
import re
import shutil

import pytest
import tiny
import torch
from chat_templates import TEMPLATES, VECTOR
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from training_tools import count_steps, weights

import multi_token
from multi_token import MultiTokenError
from multi_token.inputs import template

TOOL = {"name": "look", "description": "Looks.", "parameters": {"type": "object", "properties": {}}}


def random_row(chooser):
    def words(mark):
        return " ".join([*chooser.choices(["red", "blue", "你好", "<|im_end|>", "a\nb"], k=2), mark])

    messages, vectors = [{"role": "system", "content": "rules"}] * chooser.randint(0, 1), []
    with_tools = chooser.random() < 0.3
    for turn in range(chooser.randint(1, 3)):
        own = [[turn, index] for index in range(chooser.randint(0, 2))]
        messages, vectors = (
            [*messages, {"role": "user", "content": "<vector>" * len(own) + words(f"Q{turn}")}],
            vectors + own,
        )
        if with_tools and chooser.random() < 0.7:
            call = {"name": "look", "arguments": {"at": f"C{turn}"}}
            messages += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": words(f"R{turn}")}]
        answer = {"role": "assistant", "content": words(f"A{turn}")}
        inline = {"content": f"<think>\nT{turn}\n</think>\n\n{answer['content']}"}
        messages.append(
            {**answer, **chooser.choice([{}, {}, inline, {"reasoning_content": f"T{turn}"}, {"weight": 0}])}
        )
    messages[-1].pop("weight", None)
    return {"messages": messages, "vectors": vectors, **({"tools": [TOOL]} if with_tools else {})}


def training_prompts(model, row):
    """For each labelled stretch, all the tokens before it, and its own."""
    batch = model.prepare([row])
    for ids, labels in zip(batch["input_ids"].tolist(), batch["labels"].tolist(), strict=True):
        for start in (at for at in range(1, len(ids)) if labels[at] != -100 == labels[at - 1]):
            yield ids[:start], ids[start : (labels + [-100]).index(-100, start)]


@pytest.mark.parametrize(("family", "thinking"), [*((family, False) for family in TEMPLATES), ("qwen3", True)])
def test_each_answer_is_learned_after_the_prompt_that_the_server_builds(tmp_path, family, thinking):
    base = tiny.make_lm(tmp_path, max_position_embeddings=2048)
    model = multi_token.create(base, [VECTOR], chat_template=TEMPLATES[family], enable_thinking=thinking)
    chooser = random.Random(family)
    for _ in range(40):
        row = random_row(chooser)
        learned = [
            index for index, turn in enumerate(row["messages"]) if turn["role"] == "assistant" and "weight" not in turn
        ]
        found = {tuple(before): answer for before, answer in training_prompts(model, row)}
        assert len(found) == len(learned)
        for index in learned:
            earlier, turn = row["messages"][:index], row["messages"][index]
            count = sum(one.get("content", "").count("<vector>") for one in earlier)
            served = tiny.prompt_of(model, {**row, "messages": earlier, "vectors": row["vectors"][:count]})
            *body, end = found[tuple(served.ids)]
            assert end in model.processor.prompt_builder.stop_ids and not model.processor.prompt_builder.stop_ids & set(
                body
            )
            wanted = [turn.get("reasoning_content", ""), *re.sub("</?think>", "", turn.get("content", "look")).split()]
            assert all(part in model.tokenizer.decode(body) for part in wanted), (row, index)


@pytest.mark.parametrize("family", TEMPLATES)
def test_labelling_in_one_pass_gives_what_labelling_each_answer_gives(tmp_path, monkeypatch, family):
    base = tiny.make_lm(tmp_path, max_position_embeddings=8192)
    model, chooser = multi_token.create(base, [VECTOR], chat_template=TEMPLATES[family]), random.Random(family)
    for _ in range(6):
        parts = [random_row(chooser) for _ in range(4)]
        row = {
            "messages": [turn for part in parts for turn in part["messages"] if turn["role"] != "system"],
            "vectors": [vector for part in parts for vector in part["vectors"]],
            "tools": [TOOL],
        }
        monkeypatch.setattr(template, "_MANY_ANSWERS", 0)
        in_one_pass = list(training_prompts(model, row))
        monkeypatch.setattr(template, "_MANY_ANSWERS", 1_000)
        assert in_one_pass == list(training_prompts(model, row)) != []


def shown(lm, template, *rows, **flags):
    settings = {"model_name_or_path": lm(), "modalities": [VECTOR], "chat_template": template}
    (report,) = multi_token.check_data(rows=list(rows), **settings, **flags)
    return report, [row.as_json() for row in report.previews]


def test_the_system_message_is_where_serving_has_it(lm):
    _, (row,) = shown(lm, TEMPLATES["mistral v0.3"], {**tiny.row("Colour?", "rouge"), "system": "In French."})
    assert (row["text"], row["learned"]) == ("<s>[INST] In French.\n\nColour?[/INST] rouge</s>", [" rouge</s>"])
    spaced = TEMPLATES["mistral v0.3"].replace("if rules and loop.last", "if loop.last")  # Also with no system message.
    assert shown(lm, spaced, tiny.row("Colour?", "rouge"))[1][0]["learned"] == [" rouge</s>"]


def test_reasoning_is_learned_and_switches_the_cue_on(lm, tmp_path):
    row, learned = tiny.row("?", "<think>\nwarm\n</think>\n\nred"), "<think>\nwarm\n</think>\n\nred<|im_end|>"
    report, (example,) = shown(lm, TEMPLATES["qwen3"], row, enable_thinking=False)
    assert (example["learned"], "--enable_thinking" in report.warnings[0]) == ([learned], True)
    report, (example,) = shown(lm, TEMPLATES["qwen3"], row)
    assert (example["text"].endswith(f"assistant\n{learned}\n"), report.warnings) == (True, [])
    multi_token.create(lm(), [VECTOR], chat_template=TEMPLATES["qwen3"], enable_thinking=True).save_pretrained(tmp_path)
    saved = multi_token.load(tmp_path)
    assert saved.tokenizer.decode(tiny.prompt_of(saved, tiny.row("?")).ids).endswith("assistant\n")
    _, (example,) = shown(lm, TEMPLATES["deepseek"], row)
    assert example["text"].endswith(f"assistant\n{learned}\n")


def test_a_row_is_split_only_where_it_must_be_and_trains_so(lm):
    row = {
        "messages": [*tiny.row("<vector>", "red")["messages"], *tiny.row("Sure?", "yes")["messages"]],
        "vectors": [[1, 2]],
    }
    two_ends = tiny.CHATML.replace(
        "<|im_end|>\n", "{{ '<end_of_turn>' if loop.last and m.role == 'assistant' else '</s>' }}"
    )
    assert [one["learned"] for one in shown(lm, two_ends, row)[1]] == [["red</s>", "yes<end_of_turn>"]]
    report, examples = shown(lm, TEMPLATES["gpt-oss"], row)
    assert [one["learned"] for one in examples] == [[" final: red</s>"], [" final: yes</s>"]]
    assert (report.rows, "split" in report.warnings[0]) == (1, True)
    model = tiny.build(lm(), VECTOR, template=TEMPLATES["gpt-oss"])
    expected = float(model(**model.prepare([row])).loss.detach())
    assert multi_token.train(model, [row], max_steps=1, logging_steps=1).log_history[0]["loss"] == pytest.approx(
        expected, abs=1e-3
    )


def test_an_answer_after_a_joined_cue_gets_no_space_from_sentencepiece(tmp_path):
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.train_from_iterator(["user: red assistant: red\n"], trainers.BpeTrainer(special_tokens=tiny.SPECIAL))
    tiny.make_lm(tmp_path)
    tiny.tf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(tmp_path)
    model = tiny.build(str(tmp_path), VECTOR, template=TEMPLATES["a space after the cue"])
    ((before, answer),) = training_prompts(model, tiny.row("red", "red"))
    assert before == tiny.prompt_of(model, tiny.row("red")).ids
    assert model.tokenizer.decode(before + answer).endswith("assistant: red</s>")


@pytest.mark.parametrize(
    ("family", "turn", "message"),
    [
        ("gemma", {"role": "system", "content": "late"}, r"drops messages\[2\], a system message"),
        (
            "mistral v0.3",
            {"role": "assistant", "content": "Wait.", "tool_calls": [{"name": "look"}]},
            "drops the content",
        ),
    ],
)
def test_what_a_template_drops_is_refused(lm, family, turn, message):
    row = {"messages": [*tiny.row("a", "b")["messages"], turn, *tiny.row("c", "d")["messages"]]}
    with pytest.raises(MultiTokenError, match=message):
        shown(lm, TEMPLATES[family], row)[0].enforce(0)


def test_a_run_keeps_the_date_of_its_first_day_when_it_is_resumed_and_served(recipe, tmp_path, monkeypatch):
    flags = {**recipe, "chat_template": TEMPLATES["llama 3.2"], "save_steps": 2, "output_dir": tmp_path}
    learned = tiny.prompt_of(multi_token.train(**flags).model, tiny.row("?")).ids
    tiny.unfinish(tmp_path, 2)

    class Later(datetime.datetime):
        @classmethod
        def now(cls):
            return cls(2099, 1, 1)

        @classmethod
        def today(cls):
            return datetime.date(2099, 1, 1)

    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Later)
    monkeypatch.setattr("multi_token.training.data.date", Later)
    steps = count_steps(monkeypatch)
    model = multi_token.load(multi_token.train(**flags).output_dir)
    assert (steps, tiny.prompt_of(model, tiny.row("?")).ids) == ([2, 3], learned)


@pytest.mark.parametrize(("flags", "tied"), [({}, False), ({"pretrain_projectors": True}, False), ({}, True)])
@pytest.mark.slow
def test_a_base_that_never_learned_its_end_of_turn_learns_to_stop(tmp_path, flags, tied):
    base = tiny.make_lm(tmp_path / "base", tie_word_embeddings=tied)
    tiny.forget_end_of_turn(base)
    rows = [tiny.row("<vector>", "red", vectors=[[0, 1]])]
    flags = {**flags, "rows": rows, "learning_rate": 1e-2, "max_steps": 80, "save_steps": 70, "disable_tqdm": True}
    folder = multi_token.train(
        model_name_or_path=base, modalities=[VECTOR], output_dir=tmp_path / "one", **flags
    ).output_dir
    for bits in (32, 16):
        (answer,) = multi_token.load(folder, load_bits=bits).predict(rows)
        assert (answer.text, answer.finish_reason) == ("red", "stop")
    shutil.copytree(folder / "checkpoint-70", tmp_path / "resumed/checkpoint-70")
    multi_token.train(model_name_or_path=base, modalities=[VECTOR], output_dir=tmp_path / "resumed", **flags)
    torch.testing.assert_close(weights(tmp_path / "resumed"), weights(folder), atol=0, rtol=0)
    second = multi_token.train(folder, rows, max_steps=1, output_dir=tmp_path / "two").model
    assert (second.lm.active_peft_config.r, second.predict(rows)[0].finish_reason) == (16, "stop")
