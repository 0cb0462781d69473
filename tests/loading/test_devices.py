"""Everything on a second device: a GPU where there is one, and a simulated one in a process of its own."""

import contextlib
import os
import subprocess
import sys

import numpy as np
import pytest
import tiny
import torch
from families import make_family
from training_tools import SGD, weights

import multi_token
from multi_token.inference import paged_attention
from multi_token.inference.frontend import frontend_of
from multi_token.loading import hardware
from multi_token.projectors.mlp import MlpProjector

SIMULATING = "MULTI_TOKEN_SIMULATE_DEVICE" in os.environ
if SIMULATING:
    import simulated_device

HAS_CUDA = torch.cuda.is_available()
GPU = "cuda" if HAS_CUDA else "mps" if torch.backends.mps.is_available() else None
QUESTIONS = [
    tiny.row("<image> What is this?", images=[tiny.png()]),
    tiny.row("<image><speech>", images=[tiny.png()], speech_audios=[tiny.wav(200, 0.7)]),
    tiny.row("What is this?"),
]
ANSWERS = ["red", "red low", "this <sensor>"]
needs_cuda = pytest.mark.skipif(not HAS_CUDA, reason="there is no CUDA device")


@pytest.fixture
def device(monkeypatch):
    if not (SIMULATING or GPU):
        pytest.skip("there is no CUDA or MPS device")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with simulated_device.Simulation() if SIMULATING else contextlib.nullcontext():
        yield simulated_device.NAME if SIMULATING else GPU


@pytest.mark.skipif(SIMULATING, reason="this is that process")
@pytest.mark.slow
def test_the_others_pass_on_a_simulated_device(once, trained):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    environment = {**os.environ, "MULTI_TOKEN_SIMULATE_DEVICE": "1", "MULTI_TOKEN_TEST_FIXTURES": str(once.root)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:]
    assert int(done.stdout.rpartition(" passed")[0].split()[-1]) > 15


def test_a_tensor_left_on_the_cpu_is_caught(trained, device, monkeypatch):
    monkeypatch.setattr(MlpProjector, "group", lambda self, items: [item + torch.zeros(item.shape) for item in items])
    with pytest.raises(RuntimeError, match="same device|two devices"):
        multi_token.load(trained, device=device).predict(QUESTIONS)


@pytest.mark.parametrize("bits", [32, 16])
def test_the_engine_and_generate_answer(trained, device, bits):
    model = multi_token.load(trained, device=device, load_bits=bits)
    assert [answer.text for answer in model.predict(QUESTIONS)] == ANSWERS
    assert frontend_of(model).engine.name == "batching"
    assert model.processor.encoders["image"].dtype.itemsize * 8 == bits
    batch = model.prepare(QUESTIONS)
    ids = model.generate(**batch, max_new_tokens=3)[:, batch["input_ids"].shape[1] :]
    assert model.tokenizer.decode(ids[0].tolist(), skip_special_tokens=True) == "red"


@pytest.mark.parametrize(
    "options",
    [
        {"top_p": 0.9, "top_k": 40, "min_p": 0.01, "repetition_penalty": 1.1, "frequency_penalty": 0.5},
        {"typical_p": 0.8, "logit_bias": {9: 3}, "response_format": {"type": "json_object"}},
    ],
)
def test_sampling_gives_the_tokens_that_it_gives_on_a_cpu(trained, device, options):
    options = {**options, "temperature": 3, "seed": 0, "max_new_tokens": 8}
    there, here = (multi_token.load(trained, device=one, load_bits=32) for one in (device, "cpu"))
    assert there.predict(QUESTIONS, **options) == here.predict(QUESTIONS, **options)


def test_evaluation_gives_the_scores_of_a_cpu(trained, data, device):
    there, here = (
        multi_token.evaluate(trained, data / "train.jsonl", device=one, load_bits=32) for one in (device, "cpu")
    )
    assert (there["exact_match"], there["loss"]) == (here["exact_match"], pytest.approx(here["loss"], abs=1e-4))


@pytest.mark.parametrize("more", [{}, {"packing": False, "train_encoder": "full", "gradient_checkpointing": True}])
def test_training_gives_the_weights_of_a_cpu(trained, data, device, tmp_path, monkeypatch, more):
    flags = {
        **SGD,
        **more,
        "max_steps": 3,
        "bits": 32,
        "eval_rows": data / "train.jsonl",
        "save_steps": 3,
        "augment": True,
    }
    here = multi_token.train(trained, data / "train.jsonl", **flags, use_cpu=True, output_dir=tmp_path / "here")
    if SIMULATING:
        monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", f"{device}:0")
    there = multi_token.train(trained, data / "train.jsonl", **flags, output_dir=tmp_path / "there")
    assert there.model.device.type == device
    torch.testing.assert_close(weights(there.output_dir), weights(here.output_dir), atol=1e-3, rtol=1e-2)


NOISE = np.random.default_rng(0).integers(0, 255, (70, 50, 3), np.uint8)
MODALITIES = {
    "CLIP": ({"max_tiles": 4}, NOISE),
    "DINOv2": ({"projector": "pixel_shuffle"}, NOISE),
    "SigLIP 2": ({}, NOISE),
    "ViT-MAE": ({"builder": "video", "projector": "temporal", "frames": 2}, tiny.video()),
    "Whisper": ({"transcript": True}, tiny.wav()),
    "wav2vec2": ({"projector": "resampler"}, tiny.wav()),
    "CLAP": ({}, tiny.wav()),
    "X-CLIP": ({}, tiny.video()),
    "VideoMAE": ({}, tiny.video()),
    "BERT": ({}, "a text " * 20),
    "vector": ({"builder": "vector", "size": 2}, [1.0, 2.0]),
    "signal": ({"builder": "signal", "channels": 50}, NOISE[..., 0] / 255),
}


@pytest.mark.parametrize("name", MODALITIES)
def test_each_modality_gives_the_logits_of_a_cpu(lm, device, tmp_path, name):
    settings, item = MODALITIES[name]
    family = {} if name in ("vector", "signal") else make_family(tmp_path / "encoder", name)
    here = tiny.build(lm(), {**family, **settings})
    here.save_pretrained(tmp_path / "model")
    (own,) = (modality.settings for modality in here.modalities.values())
    rows = [tiny.row(own.placeholder, **{own.data_key: [item]})]
    there = multi_token.load(tmp_path / "model", device=device, load_bits=32)
    found, expected = (model(**model.prepare(rows).to(model.device)).logits.cpu() for model in (there, here))
    torch.testing.assert_close(found, expected, atol=5e-3, rtol=1e-2)


def test_a_model_spans_two_cards(trained, data, device, monkeypatch, caplog):
    if not SIMULATING and torch.cuda.device_count() < 2:
        pytest.skip("there is only one card")
    first, second = (torch.device(device, index) for index in (0, 1))
    places = {"model.embed_tokens": first, "model.rotary_emb": first, "model.layers.0": first}
    places |= {"model.layers.1": second, "model.norm": second, "lm_head": second}
    monkeypatch.setattr(hardware, "place_model", lambda *_: {"device_map": places})
    model = multi_token.load(trained, device=device, load_bits=32)
    assert [answer.text for answer in model.predict(QUESTIONS)] == ANSWERS
    assert "Falling back" not in caplog.text
    assert multi_token.evaluate(model, data / "train.jsonl")["exact_match"] == 1
    assert {rows.device for rows in frontend_of(model).engine.kv_cache.layers.values()} == {first, second}


@needs_cuda
@pytest.mark.parametrize("bits", [32, 16])
def test_cuda_replays_its_graphs(trained, bits):
    model = multi_token.load(trained, device="cuda", load_bits=bits)
    assert [answer.text for answer in model.predict(QUESTIONS * 3)] == ANSWERS * 3
    assert not frontend_of(model).engine.runner.graphs.failed


@needs_cuda
def test_cuda_attends_in_place_across_blocks_as_it_does_to_gathered_ones(trained, monkeypatch):
    if not paged_attention.has_flash_kernel(torch.device("cuda"), torch.bfloat16):
        pytest.skip("this card or this torch has no paged FlashAttention")
    rows, options = [tiny.row("x" * count) for count in (5, 235, 300)], {"choices": ["red " * 20, "blue " * 20]}
    paged = (model := multi_token.load(trained)).predict(rows, **options)
    assert frontend_of(model).engine.kv_cache.reads_in_place == "cuda"
    monkeypatch.setattr(paged_attention, "has_flash_kernel", lambda *_: False)
    for found, expected in zip(paged, multi_token.load(trained).predict(rows, **options), strict=True):
        assert found.probabilities == pytest.approx(expected.probabilities, abs=0.1)


@needs_cuda
@pytest.mark.parametrize("bits", [16, 8, 4])
def test_cuda_trains_and_answers_in_few_bits(recipe, tmp_path, bits):
    if bits < 16:
        pytest.importorskip("bitsandbytes")
    settings = {"max_steps": 150, "per_device_train_batch_size": 6, "learning_rate": 1e-2, "bits": bits}
    model = multi_token.load(tiny.train({**recipe, **settings, "output_dir": tmp_path}), load_bits=bits)
    assert model.predict(QUESTIONS)[0].text == "red"
