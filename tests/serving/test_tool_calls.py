"""OpenAI's protocol as agents use it: fields that change nothing, tool calls, reasoning, and transcriptions."""

import json
import random
import typing

import openai
import pytest
import tiny
from chat_templates import CUE, TEMPLATES, TOOLS, VECTOR
from openai.types.chat.completion_create_params import CompletionCreateParamsBase
from serving_tools import CHAT, RED, ask, client_of, post, running

import multi_token
from multi_token.inference import structured
from multi_token.inference.tool_calls import CallForm
from multi_token.serving.openai_replies import AnswerReader, Call, Parts

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "北京"]}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
NEUTRAL = {
    **dict.fromkeys(("audio", "moderation", "web_search_options", "seed", "stop", "max_tokens", "logit_bias")),
    **{"frequency_penalty": 0, "presence_penalty": 0, "temperature": 0, "top_p": 1, "n": 1, "max_completion_tokens": 9},
    **{"tools": [], "tool_choice": "auto", "parallel_tool_calls": False, "functions": [], "function_call": "none"},
    **{"store": False, "metadata": {"a": "b"}, "service_tier": "flex", "user": "u", "safety_identifier": "s"},
    **{"prompt_cache_key": "k", "prompt_cache_options": {"mode": "implicit"}, "prompt_cache_retention": "24h"},
    **{"modalities": ["text"], "reasoning_effort": "none", "verbosity": "medium", "logprobs": False, "top_logprobs": 0},
    **{"response_format": {"type": "text"}, "stream_options": {"include_obfuscation": False}, "model": "any"},
    "prediction": {"type": "content", "content": "blue"},
}


def with_calls(calls):
    return TOOLS + (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.tool_calls %}" + calls + "{% else %}{{ m.content }}"
        "{% endif %}<|im_end|>{% endfor %}" + CUE
    )


NAMED = '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}'
FORMS = {
    "none of its own": tiny.CHATML,
    "tags": with_calls("{% for c in m.tool_calls %}<call>\n" + NAMED + "}\n</call>{% endfor %}"),
    "a control token and a list": with_calls(
        "<start_of_turn>[{% for c in m.tool_calls %}"
        + NAMED
        + ', "id": "{{ c.id }}"}{{ ", " if not loop.last }}{% endfor %}]'
    ),
    "bare, and one only": with_calls(
        "{{ raise_exception('one') if m.tool_calls | length > 1 }}{% set c = m.tool_calls[0] %}" + NAMED + "}"
    ),
}


@pytest.fixture(scope="module")
def server(trained):
    with running(trained) as started:
        yield started


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.make_lm(tmp_path_factory.mktemp("base"), max_position_embeddings=2048, hidden_size=64)


def test_every_field_of_the_official_client_is_accepted_where_it_changes_nothing(server):
    assert NEUTRAL.keys() | {"messages"} == typing.get_type_hints(CompletionCreateParamsBase).keys()
    messages = [{**RED["messages"][0], "name": "ann", "refusal": None}]
    assert post(server, CHAT, {**RED, **NEUTRAL, "messages": messages})[1]["choices"][0]["message"]["content"] == "red"


def complete(server, messages, *, stream, **options):
    options = {"model": "any", "messages": messages, "max_tokens": 200, **options}
    if not stream:
        return client_of(server).chat.completions.create(**options).choices[0]
    with client_of(server).chat.completions.stream(**options) as events:
        return events.get_final_completion().choices[0]


def calls_of(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or []]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_a_model_that_has_learned_a_call_makes_it_and_reads_the_result(base, form):
    model, tools = multi_token.create(base, [VECTOR], chat_template=FORMS[form]), [WEATHER]
    question, call = {"role": "user", "content": "Rain?"}, {"name": "weather", "arguments": {"city": "北京"}}
    messages = [question, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "low"}]
    rows = [{"messages": [*messages, {"role": "assistant", "content": "blue"}], "tools": tools}]
    rows += [tiny.row("<vector>", "red", vectors=[[0, 1]]), {**tiny.row("What is this?", "high"), "tools": tools}]
    multi_token.train(model, rows, lora_enable=False, max_steps=70, learning_rate=1e-2, disable_tqdm=True)
    with multi_token.serve(model, block=False, port=0) as server:
        for stream in (False, True):
            first = complete(server, [question], stream=stream, tools=tools)
            assert (calls_of(first), first.finish_reason) == ([("weather", {"city": "北京"})], "tool_calls")
            assert not first.message.content
            first.message.tool_calls[0].id = "call00000"  # The only id that so small a model has seen.
            result = {"role": "tool", "tool_call_id": "call00000", "content": "low"}
            second = complete(server, [question, first.message, result], stream=stream, tools=tools)
            assert (second.message.content, calls_of(second), second.finish_reason) == ("blue", [], "stop")
        assert complete(server, rows[2]["messages"][:1], stream=False, tools=tools).message.content == "high"


@pytest.mark.parametrize("form", [*FORMS, "not JSON"])
def test_a_random_model_still_honours_required_and_a_named_tool(base, form):
    others = {"not JSON": with_calls("{% for c in m.tool_calls %}<f={{ c.function.name }}>{% endfor %}")}
    model, question = (
        multi_token.create(base, [VECTOR], chat_template={**others, **FORMS}[form]),
        tiny.row("?")["messages"],
    )
    options = {"tools": [WEATHER, CLOCK], "temperature": 1, "stream": False}
    allowed = [("clock", {}), *(("weather", {"city": city}) for city in ("Oslo", "北京"))]
    with multi_token.serve(model, block=False, port=0) as server:
        for seed in range(4):
            (call,) = calls_of(
                complete(server, question, tool_choice="required", parallel_tool_calls=False, seed=seed, **options)
            )
            assert call in allowed
            assert calls_of(complete(server, question, tool_choice=CLOCK, seed=seed, **options)) == [("clock", {})]
        assert not calls_of(complete(server, question, tool_choice="none", **options))
        if form == "not JSON":
            with pytest.raises(openai.BadRequestError, match="cannot be read"):
                complete(server, question, **options)


@pytest.mark.slow
def test_reasoning_comes_back_apart_from_the_answer(base):
    model = multi_token.create(base, [VECTOR], chat_template=TEMPLATES["qwen3"], enable_thinking=True)
    call = {"role": "assistant", "reasoning_content": "high", "tool_calls": [{"name": "clock", "arguments": {}}]}
    rows = [tiny.row("?", "<think>\nlow low\n</think>\n\nred"), tiny.row("<vector>", "red", vectors=[[0, 1]])]
    rows.append({"messages": [*tiny.row("?")["messages"], call], "tools": [CLOCK]})
    multi_token.train(model, rows, lora_enable=False, max_steps=70, learning_rate=1e-2, disable_tqdm=True)
    with multi_token.serve(model, block=False, port=0) as server:
        for stream in (False, True):
            message = complete(server, tiny.row("?")["messages"], stream=stream).message
            assert (message.reasoning_content, message.content) == ("low low", "red")
            choice = complete(server, tiny.row("?")["messages"], stream=stream, tools=[CLOCK], tool_choice="required")
            assert (choice.message.reasoning_content, calls_of(choice)) == ("high", [("clock", {})])


TAGGED = CallForm('<c>{"n": "', '", "a": ', "}</c>", '}</c><c>{"n": "')
BARE = CallForm('{"n": "', '", "a": ', "}", None)
TRICKY = '{"x": "get\\", \\"a\\": </c>"}'


@pytest.mark.parametrize(
    ("text", "cued", "form", "parts"),
    [
        ("a <think> b </think>", False, None, Parts("", "a <think> b </think>")),
        ("<think> a\n b </think>\n c <", False, None, Parts("a\n b", "c <")),
        ("a </think> b", True, None, Parts("a", "b")),
        ("no thought", True, None, Parts("", "no thought")),
        ("<thin", False, TAGGED, Parts("", "<thin")),
        (f'So. <c>{{"n": "forget", "a": {TRICKY}}}</c><c>{{"n": "get", "a": {{"cut', False, TAGGED, None),
        ('{"n": "get", "a": {}}', False, BARE, Parts("", "", [Call("get", "{}")])),
        ('{"m": 1} {"n": "get", "a": {}}', False, BARE, Parts("", '{"m": 1} {"n": "get", "a": {}}')),
    ],
)
def test_an_answer_is_read_alike_however_it_is_cut_into_pieces(text, cued, form, parts):
    parts, chooser = parts or Parts("", "So.", [Call("forget", TRICKY), Call("get", '{"cut')]), random.Random(0)
    for _ in range(50):
        cuts, reader = (
            sorted(chooser.choices(range(len(text)), k=chooser.randint(0, 12))),
            AnswerReader(in_reasoning=cued, form=form, schemas={"get": {}, "forget": {}}),
        )
        pieces = [reader.add(text[start:end]) for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        pieces.append(reader.add("", "stop"))
        assert (reader.whole, "".join(piece.content for piece in pieces)) == (parts, parts.content)


def test_a_schema_is_compiled_once_for_all_choices(server, monkeypatch):
    made, real = [], structured.LLMatcher
    spy = type(
        "Spy",
        (),
        {
            "__new__": lambda _, *given, **more: made.append(1) or real(*given, **more),
            "grammar_from_json_schema": real.grammar_from_json_schema,
        },
    )
    monkeypatch.setattr(structured, "LLMatcher", spy)
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": [1, 2]}}}
    assert {
        one.message.content for one in ask(server, n=16, temperature=50, seed=0, response_format=schema).choices
    } == {"1", "2"}
    assert len(made) == 1


def test_a_transcription_is_whispers_own_unless_the_model_was_trained_to_give_it(trained, senses, data, tmp_path):
    whisper = tiny.modality(**senses[0], transcript=True)
    (expected,) = whisper.transcribe([whisper.decode((data / "high.wav").read_bytes())])
    assert expected not in ("", "high")
    model = multi_token.load(trained)
    for question, asks_the_model in (("What is this? <speech>", False), ("Transcribe it. <speech>", True)):
        model.processor = model.processor.with_questions({"audio_whisper": question})
        answer = model.chat(question, speech_audios=[data / "high.wav"])
        with running(model) as server:
            transcribe = client_of(server).audio.transcriptions.create
            text = transcribe(model="", file=data / "high.wav").text
            *deltas, done = transcribe(model="", file=data / "high.wav", stream=True)
        assert text == done.text == "".join(event.delta for event in deltas) == (answer if asks_the_model else expected)


def test_a_model_with_no_way_to_transcribe_says_so(lm, encoder, data):
    model = tiny.build(lm(), {"builder": "speech", "encoder": encoder("wav2vec2")})
    with running(model) as server, pytest.raises(openai.BadRequestError, match="not trained to transcribe"):
        client_of(server).audio.transcriptions.create(model="", file=data / "high.wav")


def test_the_official_client_gets_a_transcription(server, data):
    transcribe, clip = client_of(server).audio.transcriptions.create, {"model": "whisper-1", "file": data / "high.wav"}
    asked = {**clip, "prompt": "What is this? <speech>"}
    assert transcribe(**asked, language="en").text == "high"
    assert transcribe(**{**asked, "file": data / "low.wav"}, response_format="text") == "low\n"
    for fault, message in (
        ({"response_format": "xml"}, "response_format"),
        ({"prompt": "<speech><speech>"}, "only once"),
        ({"language": "xx"}, "language: this Whisper does not know"),
        ({"file": data / "red.png"}, "file: .*audio"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities"),
    ):
        with pytest.raises(openai.BadRequestError, match=message):
            transcribe(**{**clip, **fault})
