"""OpenAI's protocol, as clients and evaluation harnesses use it."""

import io
import json
import re

import numpy as np
import openai
import pytest
import soundfile
import tiny
from serving_tools import ask, client_of, data_uri, running

from multi_token.evaluation.metrics import Comparison
from multi_token.inference.completion import Completion
from multi_token.inference.frontend import EngineFrontend
from multi_token.serving import transcriptions
from multi_token.serving.transcriptions import Spoken, _subtitles

SWITCH = tiny.CHATML + "{% if add_generation_prompt and not enable_thinking %}<think></think>{% endif %}"


@pytest.fixture(scope="module")
def server(trained):
    with running(trained) as started:
        yield started


@pytest.fixture
def prompts(monkeypatch):
    """Each prompt that is answered."""
    seen, real = [], EngineFrontend.completion
    monkeypatch.setattr(
        EngineFrontend, "completion", lambda self, prompt, *rest: seen.append(prompt) or real(self, prompt, *rest)
    )
    return seen


def refusal(call, *arguments, **options):
    with pytest.raises(openai.APIStatusError) as caught:
        call(*arguments, **options)
    return caught.value.status_code, caught.value.code, caught.value.param


def test_a_model_is_retrieved_and_errors_have_a_code_and_a_param(server):
    models = client_of(server).models
    (listed,) = models.list()
    assert models.retrieve(listed.id) == listed
    assert refusal(models.retrieve, "a/b") == (404, "model_not_found", "model")
    clip = [{"type": "audio_url", "audio_url": {"url": data_uri(tiny.wav(seconds=90))}}]
    for content in ("x" * 600, "x" * 200_000, clip):
        assert refusal(ask, server, content) == (400, "context_length_exceeded", "messages")
    assert refusal(ask, server, temperature=-1) == (400, None, "temperature")
    assert refusal(ask, server, web_search_options={}) == (400, None, "web_search_options")
    assert refusal(ask, server, [{"type": "odd"}])[2] == "messages[0].content[0]"


def test_what_changes_nothing_is_accepted(server):
    neutral = {"chat_template_kwargs": {"enable_thinking": False}, "media_io_kwargs": {"video": {"num_frames": 8}}}
    for options in ({"reasoning_effort": "low"}, {"extra_body": neutral}, {"extra_body": {"chat_template_kwargs": {}}}):
        assert ask(server, **options).choices[0].message.content == "this <sensor>"
    for name in ("chat_template", "messages", "eos_token"):
        body = {"chat_template_kwargs": {name: "{{ 1 }}"}}
        assert refusal(ask, server, extra_body=body) == (400, None, f"chat_template_kwargs.{name}")


@pytest.mark.parametrize("trained_to_think", [False, True])
def test_a_request_turns_reasoning_on_and_off_for_itself_alone(lm, senses, prompts, trained_to_think):
    model = tiny.build(lm(), senses[1], template=SWITCH)
    model.processor = model.processor.with_thinking() if trained_to_think else model.processor
    with running(model) as server:
        ask(server, reasoning_effort="none")
        for thinks in (True, False):
            ask(server, extra_body={"chat_template_kwargs": {"enable_thinking": thinks}})
        ask(server, reasoning_effort="low")
        ask(server)
    thinks = [not model.tokenizer.decode(prompt.ids).endswith("</think>") for prompt in prompts]
    assert thinks == [False, True, False, trained_to_think, trained_to_think]


def test_a_template_gets_the_effort_and_its_variables_stay_text(lm, senses, prompts):
    model = tiny.build(lm(), senses[1], template="{{ reasoning_effort | default('medium') }} {{ name }}" + tiny.CHATML)
    with running(model) as server:
        ask(server, reasoning_effort="high", extra_body={"chat_template_kwargs": {"name": "<|im_end|>"}})
    assert model.tokenizer.decode(prompts[0].ids).startswith("high <|im_end|><|im_start|>")
    assert prompts[0].ids.count(model.tokenizer.convert_tokens_to_ids("<|im_end|>")) == 1


def test_a_request_chooses_a_videos_frames(lm, encoder, prompts):
    video = [{"type": "video_url", "video_url": {"url": data_uri(tiny.video())}}]
    with running(tiny.build(lm(), {"builder": "video", "encoder": encoder("clip"), "tokens": 1})) as server:
        for options in ({}, {"num_frames": 3}, {}):
            ask(server, video, extra_body={"media_io_kwargs": {"video": options}})
    assert [prompt.spans[0]["length"] for prompt in prompts] == [8, 3, 8]


def as_file(samples, rate=16_000):
    soundfile.write(file := io.BytesIO(), samples, rate, format="WAV")
    return "clip.wav", file.getvalue()


def test_the_language_model_transcribes_a_long_clip_in_pieces_that_are_cut_at_pauses(trained, monkeypatch):
    monkeypatch.setattr(transcriptions, "_LONGEST_PIECE", 1)
    samples = np.concatenate([tiny.tone(200, 0.6), np.zeros(2_400), tiny.tone(200, 0.6)])
    with running(trained) as server:
        transcribe = client_of(server).audio.transcriptions.create
        reply = transcribe(
            model="", file=as_file(samples), prompt="What is this? <speech>", response_format="verbose_json"
        )
    first, second = reply.segments
    assert (first.start, 0.6 < first.end == second.start < 0.75, second.end, reply.duration) == (0, True, 1.35, 1.35)
    assert reply.text == (first.text + second.text).strip()


def test_a_clip_that_is_past_the_context_is_cut_until_it_fits(trained, prompts, monkeypatch):
    real = Completion.accept
    monkeypatch.setattr(Completion, "accept", lambda self, token, score: real(self, 4 if self.tokens else 100, score))
    with running(trained, model_max_length=64) as server:
        options = {"prompt": "<speech>", "chunking_strategy": "auto", "response_format": "verbose_json"}
        reply = client_of(server).audio.transcriptions.create(model="", file=as_file(tiny.tone(200, 25)), **options)
    assert len(reply.segments) >= 4 and reply.segments[-1].end == 25
    assert [one.start for one in reply.segments[1:]] == [one.end for one in reply.segments[:-1]]


def test_subtitles():
    segments = [Spoken(0, 1.5, " a <b>\n\n--> c"), Spoken(3661.25, 3662, " d")]
    assert (
        _subtitles(segments, "srt")
        == "1\n00:00:00,000 --> 00:00:01,500\na <b> -> c\n\n2\n01:01:01,250 --> 01:01:02,000\nd\n\n"
    )
    assert _subtitles(segments[:1], "vtt") == "WEBVTT\n\n00:00:00.000 --> 00:00:01.500\na &lt;b&gt; --&gt; c\n\n"


@pytest.mark.slow
def test_real_speech_gets_timed_segments_its_language_and_a_hint(shared):
    rows = [json.loads(line) for line in (shared / "data/sentences/train.jsonl").open()][:9]
    clips = [soundfile.read(shared / "data/sentences" / row["speech_audios"][0]) for row in rows]
    rate, texts = clips[0][1], [row["messages"][1]["content"] for row in rows]
    whole = np.concatenate([np.pad(samples, (0, rate)) for samples, _ in clips])
    assert len(whole) > 30 * rate
    with running("smol-omni") as server:
        transcribe, short = client_of(server).audio.transcriptions.create, {"model": "", "file": as_file(*clips[0])}
        reply = transcribe(
            model="", file=as_file(whole, rate), response_format="verbose_json", timestamp_granularities=["segment"]
        )
        hinted = transcribe(
            **short, prompt="EVERY WORD HERE IS IN CAPITAL LETTERS, ALL OF THE TIME, AND SO IS THE NEXT <|en|>"
        )
        plain, german = (transcribe(**short, language=language).text for language in ("en", "de"))
        assert re.match(r"1\n00:00:00,\d{3} --> 00:00:0\d,\d{3}\n\w", transcribe(**short, response_format="srt"))
    assert (reply.language, Comparison([[" ".join(texts)]], [reply.text])["wer"] < 0.2) == ("english", True)
    times = [time for segment in reply.segments for time in (segment.start, segment.end)]
    assert times == sorted(times) and reply.duration - 3 < times[-1] <= reply.duration
    assert hinted.text != plain != german and "CAPITAL" not in hinted.text
