import base64
import http.client
import io
import json
import signal
import socket
import subprocess
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from serving_tools import CHAT, RED, ask, client_of, data_uri, gate, mock_server, post, running, send, wait_until

import multi_token

CLOCK = {"type": "function", "function": {"name": "clock"}}
ENDLESS = {**tiny.row("red"), "max_tokens": 480, "logit_bias": {"2": -100, "4": -100, "100": 50}}


@pytest.fixture(scope="module")
def server(trained, data):
    with running(trained, media_root=data, max_body_mb=1, max_items=4, max_audio_seconds=5) as started:
        yield started


@pytest.mark.parametrize("plain", [False, True])
def test_generate_answers_the_training_rows(trained, data, plain):
    with running(trained, media_root=data, plain=plain) as server:
        assert post(server, "/health") == (200, {"status": "ok", "engine": "plain" if plain else "batching"})
        for row in map(json.loads, (data / "train.jsonl").open()):
            status, answer = post(server, "/generate", {**row, "repetition_penalty": 1.01, "max_new_tokens": 512})
            assert (status, answer["output"], answer["finish_reason"]) == (200, row["messages"][1]["content"], "stop")
            assert answer["reference"] == answer["output"]


def test_the_budget_shrinks_to_the_context(server):
    _, answer = post(server, CHAT, {**ENDLESS, "max_tokens": 512})
    assert (answer["choices"][0]["finish_reason"], answer["usage"]["total_tokens"]) == ("length", 512)


def test_the_openai_client_sends_every_kind_of_part(server, data):
    question, sound = {"type": "text", "text": "What is this? "}, (data / "high.wav").read_bytes()
    photo = [
        {"type": "image_url", "image_url": {"url": data_uri(tiny.png("blue"))}},
        {"type": "text", "text": " What is this?"},
    ]
    inline = [
        question,
        {"type": "input_audio", "input_audio": {"data": base64.b64encode(sound).decode(), "format": "wav"}},
    ]
    by_url = [question, {"type": "audio_url", "audio_url": {"url": "low.wav"}}]
    assert [ask(server, parts).choices[0].message.content for parts in (photo, inline, by_url)] == [
        "blue",
        "high",
        "low",
    ]
    assert [model.id for model in client_of(server).models.list()] == ["trained"]
    plain = ask(server, "What is <image>?", max_completion_tokens=1).usage
    messages = [{"role": "system", "content": "red"}, {"role": "user", "content": "What is <image>?"}]
    assert (
        client_of(server).chat.completions.create(model="", messages=messages).usage.prompt_tokens > plain.prompt_tokens
    )
    assert plain.completion_tokens == 1


def test_video_and_documents_go_through_the_openai_route(lm, encoder, tmp_path):
    tiny.build(
        lm(),
        {"builder": "video", "encoder": encoder("clip")},
        {"builder": "document", "encoder": encoder("bert")},
        save_to=tmp_path,
    )
    with running(tmp_path) as server:
        bare = ask(server, "").usage.prompt_tokens
        assert (
            ask(server, [{"type": "video_url", "video_url": {"url": data_uri(tiny.video())}}]).usage.prompt_tokens
            == bare + 32
        )
        assert ask(server, "<document>", extra_body={"documents": ["some text"]}).usage.prompt_tokens == bare + 4
        (secret := tmp_path / "secret.txt").write_text("short")
        for item in ({"path": str(secret)}, {"url": secret.as_uri()}):
            status, answer = post(server, "/generate", tiny.row("<document>", documents=[item]))
            assert (status, "reads no local files" in answer["error"]["message"]) == (400, True)


def test_a_stream_joins_to_the_unstreamed_choices(server):
    options = {
        "n": 3,
        "temperature": 2,
        "seed": 7,
        "max_tokens": 40,
        "logprobs": True,
        "top_logprobs": 2,
        "presence_penalty": 1,
        "frequency_penalty": 1,
    }
    whole = ask(server, "你好", **options)
    *chunks, last = ask(server, "你好", **options, stream=True, stream_options={"include_usage": True})
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.delta.content or "" for part in own) == choice.message.content
        assert [entry.bytes for part in own if part.logprobs for entry in part.logprobs.content] == [
            entry.bytes for entry in choice.logprobs.content
        ]
        assert own[-1].finish_reason == choice.finish_reason
    assert len({choice.message.content for choice in whole.choices}) > 1
    assert last.usage.total_tokens == whole.usage.total_tokens


def test_temperature_decides_how_far_choices_differ(server):
    def different_answers(temperature):
        choices = ask(server, n=16, seed=0, max_tokens=1, temperature=temperature, logprobs=True).choices
        return len({tuple(tuple(entry.bytes) for entry in choice.logprobs.content) for choice in choices})

    assert different_answers(0.2) == 1
    assert different_answers(50) > 12


def test_logprobs_are_the_models_own_and_stop_cuts_the_answer(server, trained):
    expected = tiny.logits_of(multi_token.load(trained), tiny.row("What is this?"))[-1].log_softmax(-1).topk(3).values
    first = ask(server, logprobs=True, top_logprobs=3).choices[0].logprobs.content[0]
    assert [entry.logprob for entry in first.top_logprobs] == pytest.approx(expected.tolist(), abs=1e-3)
    assert ask(server, stop="s <sen").choices[0].message.content == "thi"


def test_a_json_schema_is_followed_with_chinese_and_emoji(server):
    schema = {
        "type": "object",
        "properties": {"a": {"enum": ["你好🫠"]}, "b": {"type": "boolean"}},
        "required": ["a", "b"],
        "additionalProperties": False,
    }
    options = {
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}},
        "max_tokens": 80,
    }
    whole = ask(server, **options).choices[0]
    assert (json.loads(whole.message.content)["a"], whole.finish_reason) == ("你好🫠", "stop")
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in ask(server, **options, stream=True))
        == whole.message.content
    )


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/generate", b"{", 400, "not valid JSON"),
        ("/generate", b"[]", 400, "JSON object"),
        ("/generate", b"[" * 10**5, 413, "nested"),
        ("/generate", b" " * 1_100_000, 413, "1 MB"),
        ("/generate", {"messages": "hi"}, 400, "messages must be a list"),
        ("/generate", {**RED, "images": []}, 400, "1 <image> placeholder(s), but images has 0"),
        ("/generate", {**RED, "images": [data_uri(b"junk")]}, 400, "images[0]: it is not an image"),
        ("/generate", {**RED, "images": [7]}, 400, "images[0]"),
        ("/generate", {**RED, "images": ["a\0b"]}, 400, "images[0]"),
        ("/generate", {**RED, "images": [{"dataset_args": {}, "idx": 0}]}, 400, "dataset references"),
        ("/generate", tiny.row("<image>" * 5, images=["red.png"] * 5), 413, "limit is 4"),
        ("/generate", tiny.row("<speech>", speech_audios=[data_uri(tiny.wav(seconds=6))]), 413, "6 seconds"),
        ("/generate", tiny.row("x" * 600), 400, "context holds 512"),
        ("/generate", tiny.row("\ud800"), 400, "Unicode"),
        ("/generate", {**RED, "temperature": -1}, 400, "temperature"),
        ("/generate", {**RED, "top_k": True}, 400, "top_k"),
        ("/generate", {**RED, "temprature": 1}, 400, "Did you mean temperature"),
        (CHAT, {**RED, "web_search_options": {}}, 400, "'web_search_options' is not supported"),
        (CHAT, {**RED, "modalities": ["text", "audio"]}, 400, "modalities is supported only as"),
        (CHAT, {**RED, "tool_choice": "required"}, 400, "there are no tools"),
        (CHAT, {**RED, "tools": [{"type": "custom", "custom": {"name": "a"}}]}, 400, "tools[0]"),
        (CHAT, {**RED, "logit_bias": dict.fromkeys(range(10_001), 1)}, 413, "logit_bias"),
        (CHAT, tiny.row([{"text": ""}] * 10_001), 413, "parts"),
        ("/v1/audio/transcriptions", {}, 400, "multipart"),
        (CHAT, {**RED, "max_tokens": 1, "max_completion_tokens": 2}, 400, "differ"),
        (CHAT, {**RED, "logit_bias": {"99999": 1}}, 400, "no token 99999"),
        (
            CHAT,
            {**RED, "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}},
            400,
            "response_format",
        ),
        (CHAT, tiny.row([{"type": "video_url", "video_url": {"url": "a"}}]), 400, "takes no video"),
        (CHAT, tiny.row("red", "blue"), 400, "must be the user's"),
        (CHAT, {**RED, "top_logprobs": 2}, 400, "needs logprobs"),
        (CHAT, {**RED, "tools": "clock"}, 400, "tools must be a list"),
        (CHAT, {**RED, "tools": ["clock"]}, 400, "tools[0] must be an object"),
        (CHAT, {**RED, "tools": [CLOCK] * 2}, 400, "the same name"),
        (CHAT, {**RED, "tools": [CLOCK] * 3_000}, 413, "The tools have more than"),
        (CHAT, {**RED, "tools": [CLOCK], "tool_choice": "any"}, 400, "tool_choice must be"),
        (CHAT, {**RED, "tool_choice": {"allowed_tools": {"mode": "auto", "tools": [CLOCK]}}}, 400, "no tool clock"),
        (CHAT, {**RED, "chat_template_kwargs": {"a": "b" * 10_000}}, 413, "chat_template_kwargs"),
        (CHAT, {**RED, "stop": "x" * 300}, 400, "at most 256 characters"),
        (CHAT, {**RED, "response_format": {"type": "json_schema"}}, 400, "it needs json_schema"),
        (CHAT, {**RED, "cache_salt": 1}, 400, "cache_salt must be a text"),
        (CHAT, {"messages": RED["messages"] * 1_001}, 413, "1001 messages"),
        (CHAT, {"messages": [{"role": "user", "content": "a", "audio": {"id": "b"}}]}, 400, "'audio' is not supported"),
        ("/generate", b'{"messages": [], "messages": []}', 400, "appears twice"),
        ("/attachments", b"", 400, "it is empty"),
        ("/nothing", {}, 404, "not found"),
        ("/generate", None, 405, "not allowed"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_request_gets_a_json_error_and_the_next_one_works(server, path, body, status, message):
    got, answer = post(server, path, body)
    assert (got, answer["error"].keys()) == (status, {"message", "type", "param", "code"})
    assert message in answer["error"]["message"]
    assert post(server, "/generate", RED)[1]["output"] == "red"
    assert server.service.active == 0


def test_a_huge_body_is_refused_by_its_header(server):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=30)
    connection.request("POST", "/generate", headers={"Content-Length": str(10**10)})
    response = connection.getresponse()
    assert (response.status, "--max_body_mb" in json.load(response)["error"]["message"]) == (413, True)


def test_an_encoder_that_raises_fails_only_its_request(trained):
    with running(trained) as server, ThreadPoolExecutor(3) as clients:
        picture = server.service.frontends["trained"].processor.modalities["image"]
        real, black = picture.encode, picture.decode(tiny.png("black"))
        picture.encode = lambda items: 1 / 0 if any((item == black).all() for item in items) else real(items)
        requests = [{**RED, "images": [data_uri(tiny.png(colour))]} for colour in ("red", "black", "blue")]
        answers = list(clients.map(lambda request: post(server, "/generate", request), requests))
        assert [(status, answer.get("output")) for status, answer in answers] == [
            (200, "red"),
            (400, None),
            (200, "blue"),
        ]
        assert server.service.active == 0


def test_sixteen_staggered_clients_get_their_answers_alone(server, trained, data):
    alone = multi_token.load(trained)
    clips = [tiny.wav(100 * index + 100, 0.2 + index / 8) for index in range(16)]
    texts = ["low " * index + "<speech>" + "<image>" * (index % 2) for index in range(16)]

    def request(index):
        time.sleep(index * 0.003)
        row = tiny.row(texts[index], speech_audios=[data_uri(clips[index])], images=["blue.png"] * (index % 2))
        return post(server, "/generate", {**row, "repetition_penalty": 3})[1]["output"]

    with ThreadPoolExecutor(16) as clients:
        for index, answer in enumerate(clients.map(request, range(16))):
            media = {"speech_audios": [clips[index]], "images": [data / "blue.png"] * (index % 2)}
            assert answer == alone.chat(texts[index], **media, repetition_penalty=3, max_new_tokens=16)


def test_a_full_queue_gives_429_and_a_stop_finishes_what_was_accepted(trained):
    with ThreadPoolExecutor(3) as clients, running(trained, max_batch_size=1, max_queue=1) as server:
        permits = gate(server)
        accepted = [clients.submit(post, server, "/generate", RED) for _ in range(2)]
        wait_until(lambda: server.service.active == 2)
        with send(server, "/generate", RED) as refused:
            assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
        assert b'multi_token_requests_total{route="/generate",status="429"} 1' in send(server, "/metrics").read()
        clients.submit(lambda: (wait_until(lambda: server.service.closing), permits.release(100)))
    assert [future.result()[1]["output"] for future in accepted] == ["red", "red"]


def test_during_a_shutdown_new_requests_are_refused(trained):
    with ThreadPoolExecutor(1) as client, running(trained) as server:
        permits, accepted = gate(server), client.submit(post, server, "/generate", RED)
        wait_until(lambda: server.service.active == 1)
        server.stopping.set()
        wait_until(lambda: server.service.closing)
        assert [post(server, "/generate", RED)[0], post(server, "/health")[0]] == [503, 503]
        permits.release(100)
        assert accepted.result()[1]["output"] == "red"


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_slot(trained, stream):
    with running(trained) as server:
        permits, body = gate(server), json.dumps({**ENDLESS, "stream": stream}).encode()
        with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as client:
            client.sendall(
                f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
            )
            permits.release(2)
            wait_until(lambda: any(len(one.completion.tokens) == 2 for one in server.service.engine.scheduler.running))
            completion = server.service.engine.scheduler.running[0].completion
        wait_until(lambda: completion.cancelled)
        permits.release()
        wait_until(lambda: server.service.active == 0 and not server.service.engine.has_work())
        assert (completion.finish_reason, len(completion.tokens)) == ("cancelled", 2)


def test_the_api_key_and_the_host_check(server, trained):
    assert post(server, "/generate", RED, Host="rebound.example")[0] == 403
    assert post(server, "/generate", RED, Origin="http://other.example")[0] == 403
    assert post(server, "/generate", RED, Origin=server.url)[0] == 200
    with running(trained, api_key="secret") as locked:
        statuses = [
            post(locked, "/generate", RED, Authorization=given)[0] for given in ("", "Bearer é", "Bearer secret")
        ]
        assert statuses == [401, 401, 200]
        assert [send(locked, path).status for path in ("/health", "/", "/metrics", "/v1/models")] == [
            200,
            200,
            401,
            401,
        ]


def test_listening_beyond_loopback_needs_a_key_unless_it_is_opened_on_purpose(trained, monkeypatch, capsys):
    for module in ("serving.server", "api.serving"):  # Only loopback is really opened.
        monkeypatch.setattr(f"multi_token.{module}.listen", lambda _: socket.create_server(("127.0.0.1", 0)))
    for flags, status in (({}, 401), ({"no_api_key": True}, 200)):
        with running(trained, host="0.0.0.0", **flags) as server:
            server.url = server.url.replace("0.0.0.0", "127.0.0.1")
            assert post(server, "/generate", RED)[0] == status
            if not flags:
                key = capsys.readouterr().out.split()[-1]
                assert post(server, "/generate", RED, Authorization=f"Bearer {key}")[0] == 200


@pytest.mark.parametrize("loading", [{}, {"backend": "llama.cpp"}])
def test_nothing_cached_crosses_keys_or_salts(trained, loading):
    pytest.importorskip("llama_cpp") if loading else None
    with running(trained, loading, api_key=["one", "two"]) as server:
        encoded = tiny.count_encoded(server.service.frontends["trained"])

        def hits(key, **salt):
            encoded.clear()
            _, answer = post(server, CHAT, {**RED, **salt}, Authorization=f"Bearer {key}")
            return answer["usage"]["prompt_tokens_details"]["cached_tokens"] > 0, not encoded

        clients = [("one", {}), ("two", {}), ("one", {"cache_salt": "a"}), ("two", {"cache_salt": "a"})]
        assert [hits(key, **salt) for key, salt in clients] == [(False, False)] * 4
        assert [hits(key, **salt) for key, salt in clients] == [(True, True)] * 4


def test_a_client_that_stops_reading_does_not_keep_the_server_alive(trained, monkeypatch):
    monkeypatch.setattr("multi_token.serving.server._FLUSH_SECONDS", 0.2)
    monkeypatch.setattr("multi_token.serving.openai_replies.ChatReply._event", lambda *_, **__: "x" * 200_000)
    server, body = running(trained), json.dumps({**ENDLESS, "max_tokens": 200, "stream": True}).encode()
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as client:
        client.sendall(
            f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
        )
        assert client.recv(12) == b"HTTP/1.1 200"
        server.stopping.set()
        assert server.stopped.wait(60)


@pytest.mark.slow
def test_the_script_serves_without_warnings_and_sigterm_finishes_a_stream(trained):
    script = tiny.ROOT / "scripts/serve_model.py"
    command = [sys.executable, script, "--model_lora_path", trained, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            server = types.SimpleNamespace(url=next(line for line in process.stdout if "Serving" in line).split()[-1])
            assert (
                post(
                    server,
                    "/generate",
                    tiny.row("What is this? <speech>", speech_audios=[data_uri(tiny.wav(200, 0.7))]),
                )[1]["output"]
                == "low"
            )
            with send(server, CHAT, {**ENDLESS, "stream": True}) as stream:
                process.send_signal(signal.SIGTERM)
                assert b'"finish_reason": "length"' in stream.read()
            assert process.wait(60) == 0
            assert "warn" not in process.stderr.read().lower()
        finally:
            process.kill()


def reply_with_logprobs(request, lm):
    embeddings = torch.load(io.BytesIO(base64.b64decode(json.loads(request.body)["prompt_embeds"])))
    values, ids = lm(inputs_embeds=embeddings[None]).logits[0, -1].log_softmax(-1).topk(20)
    top = {f"token_id:{token}": value for token, value in zip(ids.tolist(), values.tolist(), strict=True)}
    request.reply(200, {"choices": [{"logprobs": {"token_logprobs": [max(top.values())], "top_logprobs": [top]}}]})


def test_vllm_must_show_that_it_runs_the_adapter(trained, lm, recipe, tmp_path):
    base = tiny.tf.AutoModelForCausalLM.from_pretrained(lm())
    barely_trained = tiny.train({**recipe, "output_dir": tmp_path})
    with mock_server(lambda request: reply_with_logprobs(request, base)) as backend:
        for checkpoint in (trained, barely_trained):
            with pytest.raises(multi_token.MultiTokenError, match="runs other weights.*export"):
                running(checkpoint, vllm_url=backend.url)
    with (
        mock_server(lambda request: request.reply(500)) as backend,
        pytest.raises(multi_token.MultiTokenError, match="did not show"),
    ):
        running(trained, vllm_url=backend.url)


@pytest.mark.slow
def test_vllm_gets_the_spliced_prompt_and_its_failures_are_gateway_errors(trained):
    model, behaviour, received = multi_token.load(trained), ["answer"], []

    def respond(request):
        if "stream" not in json.loads(request.body):
            return reply_with_logprobs(request, model.lm)
        received.append(json.loads(request.body))
        tokens = [*model.processor.prompt_builder.tokenizer.encode("你 red"), 4][: 2 if behaviour == ["cut"] else None]
        if behaviour == ["slow"]:
            time.sleep(1.5)
        events = "".join(f"data: {json.dumps({'choices': [{'token_ids': [token]}]})}\n\n" for token in tokens)
        request.reply(500 if behaviour == ["broken"] else 200, events.encode())

    with mock_server(respond) as backend, running(trained, vllm_url=backend.url, vllm_timeout=1) as server:
        assert post(server, "/generate", RED)[1]["output"] == "你 red"
        prompt = tiny.prompt_of(model, RED)
        expected = model.prepare_inputs_labels_for_multimodal(torch.tensor([prompt.ids]), [prompt.spans], 0)[0][0]
        torch.testing.assert_close(
            torch.load(io.BytesIO(base64.b64decode(received[0]["prompt_embeds"]))), expected.cpu()
        )
        assert (
            "typical_p is not supported" in post(server, "/generate", {**RED, "typical_p": 0.5})[1]["error"]["message"]
        )
        for behaviour[0], status in (("slow", 504), ("broken", 502), ("cut", 502)):
            assert post(server, "/generate", RED)[0] == status
        backend.shutdown()
        backend.server_close()
        assert post(server, CHAT, {**RED, "stream": True})[0] == 502


def test_a_model_that_the_engine_cannot_run_still_streams(trained, monkeypatch, caplog):
    monkeypatch.setattr("multi_token.inference.model_runner.why_unsupported", lambda _: "it is odd")
    model = multi_token.load(trained)
    assert (
        "".join(model.stream("<image><speech>", images=[tiny.png()], speech_audios=[tiny.wav(200, 0.7)])) == "red low"
    )
    assert "it is odd. Falling back to generate" in caplog.text
