"""Several checkpoints on one server, and requests that are too heavy."""

import json
import math
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from serving_tools import CHAT, RED, data_uri, gate, post, running, wait_until
from threadpoolctl import threadpool_limits
from tiny import train

from multi_token.errors import MultiTokenError
from multi_token.modalities import document
from multi_token.serving import background, large_json, requests
from multi_token.serving.attachments import inspect_file


@pytest.fixture(scope="module")
def several(trained, recipe, tmp_path_factory):
    folder, flags = tmp_path_factory.mktemp("several"), {**recipe, "learning_rate": 2e-2, "seed": 1}
    narrow = {"lora_target_modules": ["v_proj", "up_proj"], "lora_r": 4, "use_rslora": True, "train_encoder": "lora"}
    return [
        trained,
        train({**flags, **narrow, "output_dir": folder / "narrow"}),
        train({**flags, "pretrain_projectors": True, "output_dir": folder / "bare"}),
    ]


def first_logprobs(server, name, body):
    choice = post(server, CHAT, {**body, "model": name, "logprobs": True, "max_tokens": 4})[1]["choices"][0]
    return choice["message"]["content"], [entry["logprob"] for entry in choice["logprobs"]["content"]]


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.slow
def test_checkpoints_in_one_batch_each_give_their_answers_alone(several, plain):
    asked, alone = [(folder.name, body) for folder in several for body in (RED, tiny.row("What is this?"))], []
    for folder in several:
        with running(folder) as server:
            alone += [first_logprobs(server, *one) for one in asked if one[0] == folder.name]
    assert len({str(answer) for answer in alone}) == len(asked)
    with running(several, plain=plain) as server, ThreadPoolExecutor(len(asked)) as clients:
        permits = gate(server)
        for _ in range(2):  # The second time, each finds the others' prompts in the caches.
            futures = [clients.submit(first_logprobs, server, *one) for one in asked]
            wait_until(lambda: server.service.active == len(asked) or permits._value)
            permits.release(1000)
            for future, (text, logprobs) in zip(futures, alone, strict=True):
                assert future.result() == (text, pytest.approx(logprobs, abs=2e-3))
        trained, tuned, bare = (one.processor.modalities["image"].encoder for one in server.service.frontends.values())
        assert (bare is trained, tuned is trained) == (True, False)
        assert [model["id"] for model in post(server, "/v1/models")[1]["data"]] == ["trained", "narrow", "bare"]
        assert post(server, "/generate", RED)[1]["output"] == "red"
        status, refusal = post(server, "/generate", {**RED, "model": "narow"})
        assert (status, "Did you mean narrow" in refusal["error"]["message"]) == (404, True)


def test_checkpoints_that_cannot_share_are_refused(trained, recipe, lm, senses, tmp_path):
    tiny.build(lm("qwen"), *senses, save_to=tmp_path / "other")
    dora = train({**recipe, "use_dora": True, "output_dir": tmp_path / "dora"})
    for second, message in (
        (tmp_path / "other", "very same base"),
        (dora, "more than plain LoRA"),
        (trained, "are called"),
    ):
        with pytest.raises(MultiTokenError, match=message):
            running([trained, second])


def test_values_are_counted_outside_strings_wherever_the_slices_fall(monkeypatch):
    chooser = random.Random(0)
    for _ in range(300):
        texts = ["".join(chooser.choices('a,"\\[{é', k=chooser.randint(0, 9))) for _ in range(chooser.randint(2, 9))]
        monkeypatch.setattr(requests, "_SLICE", chooser.randint(1, 9))
        body = json.dumps(texts, ensure_ascii=chooser.random() < 0.5).encode()
        assert (requests.has_more_values(body, len(texts) - 1), requests.has_more_values(body, len(texts))) == (
            True,
            False,
        )


@pytest.mark.parametrize("kind", ["bert", "bytes"])
def test_a_long_document_has_the_ids_that_it_would_have_whole(encoder, tmp_path, monkeypatch, kind):
    modality, chooser = tiny.modality(builder="document", encoder=encoder("bert")), random.Random(0)
    if kind == "bytes":
        modality.tokenizer, modality._adds_spaces = tiny.make_tokenizer(), False
    text = "".join(chooser.choices(["red ", "this", " is", "? ", "\n", "  low "], k=600))
    whole = modality.decode(text)
    monkeypatch.setattr(document, "_PIECE_CHARACTERS", 120)
    assert modality.decode(text) == whole
    assert (modality.exceeds(text, 4 * len(whole)), modality.exceeds(text, 4 * len(whole) - 9)) == (False, True)


def test_a_heavy_request_is_refused_early_and_a_slow_encoder_holds_up_no_other(lm, encoder, tmp_path):
    tiny.build(
        lm(),
        {"builder": "image", "encoder": encoder("clip")},
        {"builder": "document", "encoder": encoder("bert")},
        save_to=tmp_path / "m",
    )
    with running(tmp_path / "m") as server, ThreadPoolExecutor(1) as client:
        reader, tokenised = server.service.frontends["m"].processor.modalities["document"], []
        ids, encode, entered, may_end = reader._ids, reader.encode, threading.Event(), threading.Event()
        reader._ids = lambda text, **options: tokenised.append(len(text)) or ids(text, **options)
        status, refusal = post(server, "/generate", tiny.row("<document>", documents=["a word, " * 1_000_000]))
        assert (status, "context holds" in refusal["error"]["message"], sum(tokenised) <= 100_000) == (400, True, True)
        reader.encode = lambda items: (entered.set(), may_end.wait(60), encode(items))[2]
        slow = client.submit(post, server, "/generate", tiny.row("<document>", documents=["short"]))
        assert entered.wait(60)
        assert (post(server, "/generate", tiny.row("<image>", images=[data_uri(tiny.png())]))[0], slow.done()) == (
            200,
            False,
        )
        may_end.set()
        assert slow.result()[0] == 200


@pytest.mark.slow
def test_a_large_body_is_parsed_elsewhere_and_gets_the_same_answer(trained, monkeypatch):
    clip = {"array": [round(math.sin(index / 9), 3) for index in range(1_100_000)], "sampling_rate": 768_000}
    part = {"type": "media", "modality": "audio_whisper", "item": {**clip, "array": [clip["array"][:150_000]] * 2}}
    in_parts = {"messages": [{"role": "user", "content": [part]}], "logprobs": True, "max_tokens": 1}
    row = {**tiny.row("<speech>", speech_audios=[clip]), "logprobs": True, "max_tokens": 1}
    with running(trained, media_cache_mb=0, prefix_cache_mb=0) as server:

        def answers():
            return [post(server, "/v1/chat/completions", body)[1]["choices"] for body in (row, in_parts)]

        with monkeypatch.context() as patch:
            patch.setattr(requests, "parse_json", None)
            elsewhere = answers()
            status, refusal = post(server, "/generate", {**row, "metadata": [0] * 1_000_000})
            assert (status, "1,000,000 values" in refusal["error"]["message"]) == (413, True)
            status, refusal = post(server, "/generate", json.dumps(row).encode()[:-1])
            assert (status, "not valid JSON" in refusal["error"]["message"]) == (400, True)
            status, refusal = post(server, "/generate", tiny.row("a" * 33_000_000))
            assert (status, "characters, and the context" in refusal["error"]["message"]) == (400, True)
        monkeypatch.setattr(requests, "_MANY_VALUES", 10**9)
        assert answers() == elsewhere


def test_a_long_text_file_is_recognised_in_any_alphabet(encoder):
    modalities = {"document": tiny.modality(builder="document", encoder=encoder("bert"))}
    for start in ("", "a"):
        assert inspect_file((start + "Привет" * 20_000).encode(), modalities)["kind"] == "text"


def test_the_engine_leaves_a_core_only_while_other_work_runs():
    def threads_in_a_step():
        with background.leaving_a_core():
            return torch.get_num_threads()

    entered, may_end = threading.Event(), threading.Event()
    torch.get_num_threads()  # The first call in a thread resets its limit.
    with threadpool_limits(3, "openmp"), ThreadPoolExecutor(1) as client:
        work = client.submit(background.out_of_the_way, lambda: (entered.set(), may_end.wait(60)))
        assert entered.wait(60)
        assert (threads_in_a_step(), torch.get_num_threads()) == (2, 3)
        may_end.set()
        work.result()
        assert threads_in_a_step() == 3


def test_only_an_items_long_and_even_lists_become_arrays():
    numbers = [0.5] * 10_000
    part = {"type": "media", "item": {"array": numbers}}
    body = {"signals": [numbers, [numbers, [1]], [1, 2]], "other": numbers, "messages": [{"content": [part]}]}
    parsed = large_json._parse(json.dumps(body).encode(), ["signals"])
    long, *others = parsed["signals"]
    assert long.tolist() == parsed["messages"][0]["content"][0]["item"]["array"].tolist() == numbers
    assert (others, parsed["other"]) == (body["signals"][1:], numbers)
