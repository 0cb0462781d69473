"""Nothing in a row vanishes, whichever framework it was written for."""

import copy
import json
import random

import numpy as np
import pytest
import tiny
from row_tools import report_of

from multi_token.inputs.messages import parse_conversation


@pytest.fixture(scope="module")
def omni(lm, senses, encoder):
    return tiny.build(lm(), *senses, {"builder": "video", "encoder": encoder("clip"), "frames": 3, "tokens": 1})


def read(model, row):
    """The text, with [[ ]] round what is learned and the template's frame made short."""
    report = report_of(model, [row])
    report.enforce(0)
    text = "".join(f"[[{text}]]" if learned else text for text, learned in report.previews[-1].stretches)
    return text.replace("<|im_start|>", "").replace("<|im_end|>", "").replace("\n", "|")


def turns(*pairs, role="from", content="value"):
    return [{role: who, content: what, **(rest[0] if rest else {})} for who, what, *rest in pairs]


CALL, TOOL = {"name": "f", "arguments": {"x": 1}}, {"name": "f"}
CALLED = (
    'system|You may call these tools:|<tools>|{"type": "function", "function": {"name": "f"}}|</tools>|'
    'user|Q|assistant|[[<tool_call>|{"name": "f", "arguments": {"x": 1}}|</tool_call>]]|'
    "user|<tool_response>|7|</tool_response>|assistant|[[A]]|"
)
FORMS = {
    "alpaca": (
        {"system": "S", "history": [["H", "I"]], "instruction": "Q", "input": "R", "output": "A", "images": ["a.png"]},
        "system|S|user|H|assistant|[[I]]|user|<image> Q|R|assistant|[[A]]|",
    ),
    "sharegpt": (
        {"system": "S", "conversations": turns(("human", "<audio>Q"), ("chatgpt", "A")), "audios": ["a.wav"]},
        "system|S|user|<speech>Q|assistant|[[A]]|",
    ),
    "sharegpt tools": (
        {
            "tools": json.dumps([TOOL]),
            "conversations": turns(
                ("human", "Q"), ("function_call", json.dumps(CALL)), ("observation", "7"), ("gpt", "A")
            ),
        },
        CALLED,
    ),
    "openai tools": (
        {
            "tools": [{"type": "function", "function": TOOL}],
            "messages": [
                {"role": "user", "content": "Q"},
                {
                    "role": "assistant",
                    "content": None,
                    "tool_calls": [{"id": "c", "function": {**CALL, "arguments": '{"x": 1}'}}],
                },
                {"role": "tool", "tool_call_id": "c", "content": "7"},
                {"role": "assistant", "content": "A"},
            ],
        },
        CALLED,
    ),
    "reasoning": (
        {"conversations": turns(("human", "Q"), ("gpt", "A", {"reasoning_content": "T"}))},
        "user|Q|assistant|[[<think>|T|</think>||A]]|",
    ),
    "swift": ({"query": "<image>Q", "response": "A", "images": "a.png"}, "user|<image>Q|assistant|[[A]]|"),
    "xtuner": (
        {"conversation": [{"system": "S", "input": "Q", "output": "A"}, {"input": "R", "output": "B"}]},
        "system|S|user|Q|assistant|[[A]]|user|R|assistant|[[B]]|",
    ),
    "qwen-vl": (
        {"conversations": turns(("user", "1: <img>a.png</img>Q"), ("assistant", "A"))},
        "user|1: <image>Q|assistant|[[A]]|",
    ),
    "nemo": (
        {"audio_filepath": "talk.wav", "offset": 2.0, "duration": 1.0, "question": "Q", "text": "A"},
        "user|<speech> Q|assistant|[[A]]|",
    ),
    "nemo turns": (
        {
            "conversations": turns(
                ("User", "Q", {"type": "text"}),
                ("User", "talk.wav", {"type": "audio", "offset": 2, "duration": 1}),
                ("Assistant", "A", {"type": "text"}),
            )
        },
        "user|Q<speech>|assistant|[[A]]|",
    ),
    "frames": (tiny.row("<video>", "A", videos=[["a.png", "b.png"]]), "user|<video>|assistant|[[A]]|"),
    "parts": (
        tiny.row(
            [{"type": "video", "video": "a.mp4", "video_start": 1, "video_end": 1.5}, {"type": "text", "text": "Q"}],
            "A",
        ),
        "user|<video>Q|assistant|[[A]]|",
    ),
    **{
        f"masked by {key}": (
            {"conversations": turns(("human", "Q"), ("gpt", "A", {key: value}), ("human", "R"), ("gpt", "B"))},
            "user|Q|assistant|A|user|R|assistant|[[B]]|",
        )
        for key, value in (("weight", 0), ("loss", False), ("train", False), ("masked", True), ("step_loss_mask", 0))
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_read_whole(omni, here, form):
    row, expected = FORMS[form]
    assert (read(omni, row), report_of(omni, [row]).unused) == (expected, set())


SYNONYMS = {
    ("response", "text"),
    ("output", "text"),
    ("query", "input"),
    ("question", "input"),
    ("video_start", "offset"),
    ("video_end", "end"),
    *((old, new) for old in ("weight", "loss", "train", "step_loss_mask") for new in ("weight", "loss")),
}


def objects_in(value):
    """Those whose keys are ours to read. A tool's schema and a call's arguments reach the model as they are."""
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [value] * isinstance(value, dict) + [one for child in children for one in objects_in(child)]


@pytest.mark.slow
def test_a_changed_key_changes_what_is_read_or_is_named(omni, here):
    chooser = random.Random(0)
    names = ["note", "input", "context", "weight", "loss", "tools", "offset", "end", "text", "system", "images", "name"]
    for form, (row, _) in [*FORMS.items()] * 30:
        changed = copy.deepcopy(row)
        target, action, new = (
            chooser.choice(objects_in(changed)),
            chooser.choice(["add", "drop", "rename"]),
            chooser.choice(names),
        )
        old = chooser.choice(list(target))
        if new in target:
            continue
        value = chooser.choice(["x", 3.5, ["x"]]) if action == "add" else target.pop(old)
        if action != "drop":
            target[new] = value
        before, after = report_of(omni, [row]), report_of(omni, [changed])
        # These say again what their neighbours say, so that dropping one loses nothing.
        redundant = action != "add" and (old in ("type", "tool_call_id") or value is None)
        redundant |= action == "rename" and (old, new) in SYNONYMS
        named = after.problems or any(name.endswith(new) for name in after.unused)
        assert named or after.digests != before.digests or redundant, (form, changed)


@pytest.mark.parametrize("key", ["rejected_response", "objects", "history", "kto_tag"])
def test_a_column_that_could_change_the_meaning_is_refused_until_it_is_ignored(seeing, key):
    row = {"id": 7, **tiny.row("Q", "A"), key: False if key == "kto_tag" else "x"}
    assert f"--ignore_columns {key}" in report_of(seeing, [row]).problems[0]
    assert report_of(seeing, [row] * 2, ignore_columns=key).describe().count("unused: id\n") == 1


def test_each_row_of_a_manifest_hears_its_own_stretch(omni, here):
    rows = [
        {"audio_filepath": "talk.wav", "text": "x", **times}
        for times in ({"duration": 1}, {"offset": 2.5, "duration": 1}, {"start": "0:01.5", "end": 2})
    ]
    clips = [row[0]["media"]["inputs"] for row in omni.prepare(rows, prompt="Q")["spans"]]
    assert [(len(clip), np.abs(np.fft.rfft(clip, 16_000)).argmax()) for clip in clips] == [
        (16_000, 200),
        (16_000, 900),
        (8_000, 200),
    ]
    assert (
        "does not last from 3 to 9"
        in report_of(omni, [{**rows[1], "offset": 3, "duration": 6}], prompt="Q").problems[0]
    )


@pytest.mark.parametrize(
    ("role", "names"),
    [
        ("user", "human prompter"),
        ("assistant", "gpt model bot chatgpt bing bard ai"),
        ("system", "developer"),
        ("tool", "observation function tool_response function_response ipython"),
    ],
)
def test_other_datasets_names_for_a_role_are_read(role, names):
    turns = parse_conversation({"messages": [{"role": name, "content": "x"} for name in names.split()]}, {})
    assert {turn.role for turn in turns} == {role}


def said(*messages, **more):
    return {"messages": [{"role": "user", "content": "Q"}, *messages], **more}


def answer(**more):
    return {"role": "assistant", "content": "A", **more}


def part(**fields):
    return tiny.row([fields], "A")


BAD_ROWS = {
    "It has messages twice": {**said(answer()), "Messages": [answer()]},
    "messages: it is not valid JSON": {"messages": "[{"},
    "messages must be a list, not 7": {"messages": 7},
    "list of [question, answer] pairs": {"history": [["H"]], "instruction": "Q", "output": "A"},
    "must be a list of objects": {"messages": ["Q"]},
    "has no role or from, only: speaker": {"messages": [{"speaker": "Q"}]},
    "has value beside role or content": said(answer(value="B")),
    "mask is not supported on a turn": said(answer(mask=True)),
    "weight and train disagree": said(answer(weight=1, train=False)),
    "role must be user, assistant, system or tool, not 'narrator'": said({"role": "narrator", "content": "N"}),
    "reasoning must be a text": said(answer(reasoning_content=["T"])),
    "each call needs a name": said(answer(tool_calls=[{"arguments": {}}])),
    "must be a text or a list of parts": said(answer(content={"a": 1})),
    "has no modality 'imag'. Did you mean image": part(type="media", modality="imag", item="a.png"),
    "a lower detail is not supported": part(type="image_url", image_url={"url": "a.png", "detail": "low"}),
    "the index of exactly one part": {**part(type="image", index=1), "images": ["a.png"]},
    "starts with an answer": {"messages": [answer()]},
    "both reasoning_content and a <think> block": said(answer(content="<think>T</think>A", reasoning_content="T")),
    "one offset for 2 clips": {**tiny.row("<speech><speech>", "A", audios=["a.wav"] * 2), "offset": 0.1},
    "it ends before it starts": {"audio": "talk.wav", "start": 2, "end": 1, "prompt": "Q", "answer": "A"},
    "applies only to sound, video and signals": tiny.row("<image>", "A", images=[{"path": "a.png", "offset": 1}]),
    "times apply only to a file": tiny.row("<speech>", "A", audios=[{"array": [0.1], "sampling_rate": 8000, "end": 1}]),
    "has both rejected and rejected_response": {
        "prompt": "Q",
        "chosen": "A",
        "rejected": "B",
        "rejected_response": "C",
    },
    "though messages already ends in an answer": said(answer(), chosen="A", rejected="B"),
    "so prompt must be a list of messages too": {"prompt": "Q", "chosen": [answer(weight=0)], "rejected": "B"},
    "rejected must end in the assistant's answer": said(chosen="A", rejected=said()["messages"]),
}


@pytest.mark.parametrize("message", BAD_ROWS)
def test_a_bad_row_is_named_with_its_cause(omni, here, message):
    row = BAD_ROWS[message]
    (problem,) = report_of(omni, [row], objective="dpo" if "rejected" in row else "sft").problems
    assert problem.startswith("rows, row 1: ") and message in problem


def test_a_prompt_and_a_completion_may_both_be_messages(omni):
    assert read(omni, {"prompt": said()["messages"], "completion": [answer()]}) == "user|Q|assistant|[[A]]|"
