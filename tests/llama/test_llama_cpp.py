"""The llama.cpp back end."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tiny
import torch
import transformers as tf
from serving_tools import data_uri, post, running

import multi_token
from multi_token.cli.main import main
from multi_token.errors import MultiTokenError
from multi_token.inference.frontend import EngineFrontend
from multi_token.llama_cpp import conversion
from multi_token.settings.sampling import SamplingOptions
from multi_token.settings.serving import EngineSettings

pytestmark = pytest.mark.slow

pytest.importorskip("llama_cpp", reason="the llama extra is not installed")
LLAMA = {"backend": "llama.cpp"}
BOTH = tiny.row("<image><speech>", images=[tiny.png()], speech_audios=[tiny.wav(200, 0.7)])
ROPE = {"rope_theta": 1e4, "factor": 8.0}
BANDS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}


def logits_of(model, request):
    return model(torch.tensor([(prompt := tiny.prompt_of(model, request)).ids]), spans=[prompt.spans]).logits[0]


@pytest.mark.parametrize(
    ("config", "overrides"),
    [
        (tf.LlamaConfig, {"tie_word_embeddings": True, "attention_bias": True, "head_dim": 16}),
        (tf.LlamaConfig, {"rope_parameters": {"rope_type": "llama3", **ROPE, **BANDS}}),
        (tf.LlamaConfig, {"rope_parameters": {"rope_type": "linear", **ROPE}}),
        (tf.MistralConfig, {"sliding_window": 100}),
        (tf.Qwen2Config, {}),
        (tf.Qwen3Config, {"head_dim": 16}),
    ],
)
def test_each_family_gives_the_logits_of_torch(senses, tmp_path, config, overrides):
    torch.manual_seed(0)
    tokenizer = tiny.make_tokenizer()
    sizes = {"vocab_size": len(tokenizer), "num_key_value_heads": 2, "max_position_embeddings": 512}
    lm = tf.AutoModelForCausalLM.from_config(config(**tiny.LAYERS, **sizes, **overrides, initializer_range=0.2))
    for weight in (weight for weight in lm.parameters() if weight.ndim == 1):
        weight.data += torch.randn_like(weight) / 4
    lm.save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    expected = tiny.logits_of(tiny.build(tmp_path / "base", *senses, save_to=tmp_path / "model"), BOTH)
    model = multi_token.load(tmp_path / "model", **LLAMA, load_bits=32)
    assert (logits_of(model, BOTH) - expected).std() < 0.005 * expected.std()
    assert sum(weight.numel() for weight in model.lm.parameters()) == 1
    if "sliding_window" in overrides:
        with pytest.raises(MultiTokenError, match="the context holds 100"):
            model.chat("x " * 60)


@pytest.mark.parametrize("bits", [32, 16, 8, 4])
def test_a_tuned_model_is_converted_once_and_keeps_its_answers(trained, monkeypatch, bits):
    multi_token.load(trained, **LLAMA, load_bits=bits)
    monkeypatch.delattr(conversion, "write_lm")
    model = multi_token.load(trained, **LLAMA, load_bits=bits)
    assert "".join(model.stream("<image> What is this?", images=[tiny.png("blue")])) == "blue"


def test_a_checkpoint_of_release_0_1_runs_as_far_as_its_sliding_window_reaches(monkeypatch, tmp_path):
    monkeypatch.chdir(tiny.ROOT / "tests/format_1")
    request = json.loads(Path("expected.json").read_text())["request"]
    with pytest.raises(MultiTokenError, match="runs this model up to 12"):
        logits_of(multi_token.load("checkpoint", **LLAMA), request)
    base = shutil.copytree("base", tmp_path / "base")
    tf.AutoConfig.from_pretrained(base, sliding_window=100).save_pretrained(base)
    ours, theirs = (
        logits_of(multi_token.load("checkpoint", model_name_or_path=base, **own), request) for own in ({}, LLAMA)
    )
    assert (theirs - ours).std() < 0.01 * ours.std()


def test_the_commands_give_what_torch_gives(trained, data, tmp_path, capsys):
    flags = ["--model_lora_path", str(trained), "--backend", "llama.cpp"]
    assert main(["chat", *flags, "What is this? <speech>", str(data / "high.wav")]) == 0
    assert capsys.readouterr().out == "high\n"
    ours, theirs = (multi_token.evaluate(trained, data / "train.jsonl", max_new_tokens=8, **own) for own in ({}, LLAMA))
    assert (theirs["exact_match"], theirs["loss"]) == (ours["exact_match"], pytest.approx(ours["loss"], abs=1e-3))
    rows, found = [{"file": str(data / "red.png")}], []
    for name, own in (("a.jsonl", {}), ("b.jsonl", LLAMA)):
        multi_token.predict(trained, rows, output_path=tmp_path / name, choices=["blue", "blue low", "high"], **own)
        found.append(json.loads((tmp_path / name).read_text()))
    assert found[1] == pytest.approx(found[0], abs=0.02)


def test_a_server_shares_prefixes_and_keeps_clients_apart(trained):
    def ask(colour):
        return post(server, "/generate", tiny.row("<image> What is this?", images=[data_uri(tiny.png(colour))]))[1]

    with running(trained, LLAMA) as server, ThreadPoolExecutor(6) as clients:
        assert post(server, "/health")[1]["engine"] == "llama.cpp"
        assert [answer["output"] for answer in clients.map(ask, ["red", "blue"] * 6)] == ["red", "blue"] * 6
        schema = {"type": "json_schema", "json_schema": {"schema": {"enum": [[1, 2]]}}}
        sampled = {**tiny.row("What is this?"), "temperature": 5, "seed": 1}
        replies = [
            post(server, "/v1/chat/completions", body)[1]
            for body in (sampled, sampled, {**sampled, "response_format": schema})
        ]
    first, again, held = (reply["choices"][0]["message"]["content"] for reply in replies)
    assert (first, held) == (again, "[1, 2]")
    assert replies[1]["usage"]["prompt_tokens_details"]["cached_tokens"] == replies[1]["usage"]["prompt_tokens"] - 1


@pytest.mark.parametrize(
    "settings", [{"max_batch_size": 3, "prefill_chunk": 5}, {"kv_cache_mb": 0.04}, {"prefix_cache_mb": 0}]
)
def test_any_mix_of_prompts_gets_the_likelihoods_that_each_has_alone(trained, settings):
    model, reference = multi_token.load(trained, **LLAMA, load_bits=32), multi_token.load(trained)
    frontend, chooser = EngineFrontend(model, EngineSettings.parse(settings)), random.Random(0)
    completions = []
    for _ in range(30):
        words = " ".join(chooser.choices(["red", "low", "<image>"], k=chooser.randint(1, 6)))
        images = [tiny.png(chooser.choice(["red", "blue"])) for _ in range(words.count("<image>"))]
        (sampler,) = frontend.samplers(SamplingOptions(max_new_tokens=chooser.randint(1, 9), temperature=3, seed=1))
        completions.append(frontend.completion(tiny.prompt_of(model, tiny.row(words, images=images)), sampler, 0))
    completions[4].cancelled = True
    frontend.engine.run(completions, at_once=8)
    assert completions.pop(4).finish_reason == "cancelled"
    for one in completions:
        logits = reference(torch.tensor([one.prompt.ids + one.tokens[:-1]]), spans=[one.prompt.spans]).logits[0]
        expected = logits[-len(one.tokens) :].log_softmax(-1)[range(len(one.tokens)), one.tokens].sum()
        assert one.logprob == pytest.approx(float(expected), rel=0.005, abs=0.03)
    assert any(one.cached_tokens for one in completions) == ("prefix_cache_mb" not in settings)


def test_a_planted_fault_fails_the_start_up_check(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("MULTI_TOKEN_CACHE", str(tmp_path))
    monkeypatch.setattr(conversion, "_interleaved", lambda _, rows: rows)
    for bits in (16, 8):
        with pytest.raises(MultiTokenError, match="differ from torch's.*--backend torch"):
            multi_token.load(trained, **LLAMA, load_bits=bits)


def test_what_llama_cpp_cannot_do_is_refused_with_the_cure(lm, senses, trained, tmp_path):
    tiny.build(lm("gemma2"), *senses, save_to=tmp_path / "model")
    with pytest.raises(MultiTokenError, match="is a gemma2.*Use --backend torch"):
        multi_token.load(tmp_path / "model", **LLAMA)
    with pytest.raises(MultiTokenError, match="Give one"):
        running(trained, LLAMA, plain=True)
    with pytest.raises(MultiTokenError, match="Use chat or predict"):
        (model := multi_token.load(trained, **LLAMA)).generate(**model.prepare([BOTH]), max_new_tokens=1)


def test_gguf_files_share_a_bounded_cache(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("MULTI_TOKEN_CACHE", str(tmp_path))

    def cached_after(bits):
        multi_token.load(trained, backend="llama.cpp", load_bits=bits)
        return {int(file.stem.partition("-")[2]): file.stat().st_size for file in tmp_path.glob("gguf/*.gguf")}

    cached_after(16)
    monkeypatch.setenv("MULTI_TOKEN_GGUF_CACHE_GB", str(sum(cached_after(32).values()) / 1e9))
    cached_after(16)
    assert cached_after(8).keys() == {16, 8}
