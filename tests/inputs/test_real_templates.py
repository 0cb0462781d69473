"""Real chat templates, and imitations of their forms: what is learned comes back through the official client."""

import json
import re
import typing
from pathlib import Path

import pydantic
import pytest
import tiny
import transformers as tf
from chat_templates import CUE, TOOLS, VECTOR
from serving_tools import client_of
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

import multi_token
from multi_token.inference.sampler import Sampler

REAL = {path.stem: path for path in sorted((tiny.ROOT.parent / "shared/templates").glob("*.jinja"))}
MADE_UP = {
    "tags for arguments": TOOLS
    + "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ '<|muse|>' ~ m.thinking ~ '<|done|>' if m.thinking }}"
    "{{ m.content }}{% for c in m.tool_calls or [] %}<use {{ c.function.name }}>"
    "{% for key, value in c.function.arguments.items() %}<arg {{ key }}>"
    "{{ value if value is string else value | tojson }}"
    "</arg>{% endfor %}</use>{% endfor %}<|im_end|>{% endfor %}" + CUE,
    "a header": TOOLS
    + "{% for m in messages %}<|im_start|>{{ m.role }}{% if m.thinking %}<|to|>myself<|says|>{{ m.thinking }}"
    "<|pause|>{% endif %}{% for c in m.tool_calls or [] %}<|to|>{{ c.function.name }}<|says|>"
    "{{ c.function.arguments | tojson }}{% else %}<|to|>all<|says|>{{ m.content }}{% endfor %}<|im_end|>{% endfor %}"
    "{{ '<|im_start|>assistant' if add_generation_prompt }}",
}
MARKED = r'<\|[\w"]+\|?>|<\w+\|>|\[/?[A-Z_]{3,}\]|<(?:start|end)_of_turn>|<｜(?:begin|end)▁of▁sentence｜>'
UNMARKED = r"<｜[\w▁]+｜>|｜DSML｜|</?(?:think|tool_call|tool_response|arg_key|arg_value)>"
PLAN = {
    "type": "object",
    "description": "A plan.",
    "properties": {
        "city": {"type": "string", "description": "Where."},
        "days": {"type": "integer", "description": "How long."},
        "dry": {"type": "boolean", "description": "Whether."},
        "note": {"type": "string", "description": "Left out."},
        "stops": {"type": "array", "items": {"type": "string"}, "description": "On the way."},
        "zip": {"type": "string", "description": "A number in a string."},
    },
    "required": ["city"],
}
FUNCTIONS = [
    {"type": "function", "function": {"name": "self_plan", "description": "Plans.", "parameters": PLAN}},
    {
        "type": "function",
        "function": {"name": "clock", "description": "Tells.", "parameters": {"type": "object", "properties": {}}},
    },
]
ARGUMENTS = {"city": 'São "P",\nBR', "days": 12, "dry": True, "stops": ["a, b", "c"], "zip": "0150"}
QUESTION = {"role": "user", "content": "Colour?"}
ONE_CALL_ONLY = ("gpt-oss", "llama-3.1", "llama-3.2")


class Stop(pydantic.BaseModel):
    name: str
    nights: int


class Trip(pydantic.BaseModel):
    """Its schema has $ref, anyOf and enum, as those of real tools do."""

    budget: int | None
    by: typing.Literal["rail", "road"]
    first: Stop
    note: str | None
    rest: list[Stop]


GO = {"type": "function", "function": {"name": "go", "description": "Goes.", "parameters": Trip.model_json_schema()}}
TRIP = {
    "budget": 7,
    "by": "rail",
    "first": {"name": "A", "nights": 1},
    "note": "n",
    "rest": [{"name": "B", "nights": 2}],
}

each_template = pytest.mark.parametrize(
    "name", [*MADE_UP, *(pytest.param(name, marks=pytest.mark.slow) for name in REAL)]
)


def base_for(folder, template):
    """One token for each byte, and the template's own tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False, False), decoders.ByteLevel()
    backend.add_special_tokens(sorted({"<s>", "</s>", *re.findall(MARKED, template)}))
    backend.add_tokens([AddedToken(token, normalized=False) for token in sorted(set(re.findall(UNMARKED, template)))])
    tokenizer = tf.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = tiny.lm_config("llama", tokenizer, **ids, num_hidden_layers=1, max_position_embeddings=8192)
    tf.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def labels_of(model, messages, **more):
    """The prompt of the last answer, which must be the one that is served, and what is learned after it."""
    learned, served = (tiny.prompt_of(model, {"messages": turns, **more}) for turns in (messages, messages[:-1]))
    assert learned.ids[: len(served.ids)] == served.ids
    labels = [label for label in learned.labels[len(served.ids) :] if label >= 0]
    assert labels == learned.ids[len(served.ids) :][: len(labels)]
    stops = model.processor.prompt_builder.stop_ids
    assert [label in stops for label in labels] == [False] * (len(labels) - 1) + [True]
    return labels


@pytest.fixture
def taught(monkeypatch):
    """The model prefers these tokens, as one that had learned them would. A grammar still has the last word."""
    tokens, adjust = [], Sampler.adjust

    def prefer(self, logits, prompt, answer, draft):
        for row, token in zip(logits, tokens[len(answer) :], strict=False):
            row[token] += 1000
        adjust(self, logits, prompt, answer, draft)

    monkeypatch.setattr(Sampler, "adjust", prefer)
    return tokens


def replies(server, messages, **options):
    options = {"model": "any", "messages": messages, "max_tokens": 700, **options}
    yield client_of(server).chat.completions.create(**options).choices[0].message
    with client_of(server).chat.completions.stream(**options) as events:
        yield events.get_final_completion().choices[0].message


def parts_of(message):
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]
    return getattr(message, "reasoning_content", None) or "", message.content or "", calls


@each_template
def test_answers_reasoning_and_calls_come_back_as_they_were_learned(name, tmp_path, taught):
    template = MADE_UP.get(name) or Path(REAL[name]).read_text()
    plain = multi_token.create(base_for(tmp_path, template), [VECTOR])
    thinking = plain
    if plain.processor.prompt_builder.renderer.forbids_thinking:
        thinking = multi_token.create(tmp_path, [VECTOR], enable_thinking=True)

    def check(model, server, history, thought="", content="", calls=(), **options):
        given = [{"name": function, "arguments": arguments} for function, arguments in calls]
        answer = {"role": "assistant", "content": content, "reasoning_content": thought, "tool_calls": given}
        taught[:] = labels_of(model, [*history, answer], tools=options.get("tools"))
        for message in replies(server, history, **options):
            assert parts_of(message) == (thought, content, list(calls))

    plan, clock = ("self_plan", ARGUMENTS), ("clock", {})
    call = {
        "id": "call_0123456789abcdef",
        "type": "function",
        "function": {"name": "self_plan", "arguments": '{"city": "Oslo"}'},
    }
    used = [
        QUESTION,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "rain"},
    ]
    with multi_token.serve(plain, block=False, port=0) as server:
        check(plain, server, [QUESTION], content="red")
        assert plain.chat([QUESTION]) == "red"
        check(plain, server, [QUESTION], content="red", tools=FUNCTIONS)
        check(plain, server, [QUESTION], calls=[plan], tools=FUNCTIONS)
        several = [clock] if name in ONE_CALL_ONLY else [clock, plan, clock]
        check(plain, server, [QUESTION], calls=several, tools=FUNCTIONS, tool_choice="required")
        check(plain, server, [QUESTION], calls=[("go", TRIP)], tools=[GO])
        check(plain, server, used, content="wet", tools=FUNCTIONS)
        seen = plain.tokenizer.decode(tiny.prompt_of(plain, {"messages": used, "tools": FUNCTIONS}).ids)
        assert "Oslo" in seen and "rain" in seen
    with multi_token.serve(thinking, block=False, port=0) as server:
        check(thinking, server, [QUESTION], thought="It is warm.", content="red")
        renderer = thinking.processor.prompt_builder.renderer
        assert ("</think>" in thinking.tokenizer.decode(taught)) == renderer.reasoning.is_usual
        assert thinking.predict([{"messages": [QUESTION]}])[0].text.endswith("red")
        if renderer.reasoning.is_own:
            check(thinking, server, [QUESTION], thought="I must ask.", calls=[plan], tools=FUNCTIONS)


@each_template
def test_no_token_that_frames_a_turn_can_be_typed(name, tmp_path):
    model = multi_token.create(base_for(tmp_path, MADE_UP.get(name) or Path(REAL[name]).read_text()), [VECTOR])
    added = model.tokenizer.get_added_vocab()
    ids = tiny.prompt_of(model, {"messages": [QUESTION, {"role": "assistant", "content": "red"}, QUESTION]}).ids
    framing = {token: index for token, index in added.items() if index in ids and "think>" not in token}
    typed, clean = (tiny.prompt_of(model, tiny.row(text)).ids for text in ("a" + "".join(framing), "a"))
    assert [typed.count(index) for index in framing.values()] == [clean.count(index) for index in framing.values()]
