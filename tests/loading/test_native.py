"""Each native family against its stock class."""

import base64
import functools
import io
import json
import shutil
import subprocess
import sys

import native
import numpy as np
import pytest
import soundfile
import tiny
import torch
import transformers as tf
from peft import PeftModel
from serving_tools import data_uri, post, running
from transformers.video_utils import VideoMetadata

import multi_token
from multi_token.errors import MultiTokenError
from multi_token.inference.frontend import EngineFrontend
from multi_token.inputs.collation import Packer, pad_right, targets
from multi_token.inputs.messages import parse_conversation
from multi_token.settings.sampling import SamplingOptions
from multi_token.settings.serving import EngineSettings

pytestmark = pytest.mark.slow
each_family = pytest.mark.parametrize("family", native.FAMILIES)
NEW_TOKENS = 6


@pytest.fixture(scope="session")
def folder(once):
    return lambda family: str(once(family, lambda empty: native.make_native(empty, family)))


def ask(*items, answer=None):
    """Each item is a kind of media and a seed."""
    parts = [{"type": "text", "text": "Here is "}]
    for kind, seed in items:
        parts += [{"type": kind, kind: native.item(kind, seed)}, {"type": "text", "text": " and what?"}]
    return [{"role": "user", "content": parts}, *([{"role": "assistant", "content": answer}] if answer else [])]


def ours(messages):
    def part(given):
        return {**given, "audio": (given["audio"], native.RATE)} if "audio" in given else given

    def content(given):
        return given if isinstance(given, str) else list(map(part, given))

    return {"messages": [{**message, "content": content(message["content"])} for message in messages]}


def stock_inputs(processor, messages):
    parts = [part for message in messages for part in message["content"] if isinstance(part, dict)]
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    if isinstance(processor, tf.VoxtralProcessor):
        for part in (part for part in parts if "audio" in part):
            soundfile.write(file := io.BytesIO(), part["audio"], native.RATE, "FLOAT", format="WAV")
            part["base64"] = base64.b64encode(file.getvalue()).decode()
        return processor.apply_chat_template(json.loads(json.dumps(messages, default=lambda _: None)), **options)
    media = {kind: [part[kind] for part in parts if kind in part] for kind in ("image", "video", "audio")}
    arguments = {"images": [media["image"]]} if media["image"] else {}
    if media["audio"]:
        arguments |= {"audio": media["audio"], "sampling_rate": native.RATE}
    if media["video"]:
        metadata = [VideoMetadata(4, 2.0, frames_indices=[0, 1, 2, 3]) for _ in media["video"]]
        arguments |= {
            "videos": list(map(np.stack, media["video"])),
            "video_metadata": metadata,
            "do_sample_frames": False,
        }
    text = processor.apply_chat_template(messages, add_generation_prompt=messages[-1]["role"] == "user")
    return processor(text=[text], **arguments, add_special_tokens=False, return_tensors="pt")


def kinds_of(model):
    return [modality.media_type for modality in model.modalities.values()]


def questions(model):
    kinds = kinds_of(model)
    singles = [ask((kind, seed)) for kind in kinds for seed in (0, 1)]
    return [*singles, ask((kinds[0], 0), (kinds[0], 1), *((kind, 2) for kind in kinds[1:])), ask()]


@each_family
@torch.no_grad()
def test_logits_and_greedy_answers_are_the_stock_models(folder, family):
    model, (stock, processor) = multi_token.load(folder(family)), native.stock_of(folder(family))
    stops = sorted(model.processor.prompt_builder.stop_ids)
    greedy = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "suppress_tokens": stops}
    options = SamplingOptions.parse({"max_new_tokens": NEW_TOKENS, "logit_bias": dict.fromkeys(stops, -100)})
    frontend = EngineFrontend(model, EngineSettings.parse({"prefill_chunk": 7}))
    assert frontend.engine.name == "batching"

    def stock_answer(messages):
        inputs = stock_inputs(processor, messages)
        logits = stock(**inputs).logits[0]
        torch.testing.assert_close(tiny.logits_of(model, ours(messages)), logits, atol=2e-4, rtol=0)
        return logits[-1], stock.generate(**inputs, **greedy)[0, -NEW_TOKENS:].tolist()

    def engine_answers(asked):
        started = [frontend.ask(parse_conversation(ours(messages), model.modalities), options) for messages in asked]
        frontend.engine.submit(started[-1])  # With one decoding, the others are fed in short chunks.
        frontend.engine.take_step(started[-1:])
        frontend.engine.run(started[:-1])
        while not started[-1].finish_reason:
            frontend.engine.take_step(started[-1:])
        return started

    asked = questions(model)
    last_logits, expected = zip(*map(stock_answer, asked), strict=True)
    for first in range(0, 2 * len(kinds_of(model)), 2):
        assert (last_logits[first] - last_logits[first + 1]).abs().max() > 0.02
    assert model.generate(**model.prepare(list(map(ours, asked))), **greedy)[:, -NEW_TOKENS:].tolist() == list(expected)
    assert [completion.tokens for completion in engine_answers(asked)] == list(expected)

    later = [*asked[0], {"role": "assistant", "content": "red"}, *ask((kinds_of(model)[-1], 1))]
    follow_up, _ = engine_answers([later, ask()])
    assert follow_up.tokens == stock_answer(later)[1]
    assert (follow_up.cached_tokens > 0) == (family != "Qwen3.5")


def answered(model):
    kinds = kinds_of(model)
    rows = [ask((kinds[0], 0), answer="red"), ask((kinds[-1], 1), answer="blue"), ask(answer="high")]
    return [*rows, ask((kinds[0], 1), (kinds[-1], 0), (kinds[0], 2), answer="low")]


RUN = {"objective": "sft", "warmup_steps": 0, "disable_tqdm": True, "per_device_train_batch_size": 4}


@pytest.fixture(scope="session")
def tuned(folder, once):
    def train(family, output):
        model = multi_token.create(folder(family))
        multi_token.train(
            model, list(map(ours, answered(model))), output_dir=output, max_steps=2, learning_rate=1e-2, **RUN
        )

    return lambda family: once(f"{family} tuned", functools.partial(train, family))


@pytest.fixture(scope="session")
def exported(tuned, once):
    return lambda family: once(
        f"{family} exported", lambda output: multi_token.export(tuned(family), output, format="transformers")
    )


@each_family
def test_lora_has_the_stock_gradients_and_exports_as_the_stock_class_and_an_adapter(folder, tuned, exported, family):
    stock, processor = native.stock_of(folder(family))
    stock = PeftModel.from_pretrained(stock, exported(family) / "adapter", is_trainable=True).eval()
    model = multi_token.load(tuned(family), trainable=True)
    rows = answered(model)
    prompts = [tiny.prompt_of(model, ours(messages)) for messages in rows]
    for messages, prompt in zip(rows, prompts, strict=True):
        inputs = stock_inputs(processor, messages[:1])
        answer = torch.tensor([[label for label in prompt.labels if label >= 0]])
        for name in {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"} & inputs.keys():
            more = answer if name == "input_ids" else torch.full_like(answer, name == "attention_mask")
            inputs[name] = torch.cat([inputs[name], more], 1)
        logits = stock(**inputs).logits[0, -answer.shape[1] - 1 : -1]
        torch.nn.functional.cross_entropy(logits, answer[0], reduction="sum").backward()
    packer = Packer(model, packing=True)
    assert packer.packs_end_to_end == (family not in ("Qwen3.5", "Gemma 3", "Gemma 4, two-way"))
    logits = model(**packer.arrange(prompts)).logits
    torch.testing.assert_close(logits, model(**pad_right(prompts)).logits, atol=2e-4, rtol=0)
    torch.nn.functional.cross_entropy(logits, targets(prompts), reduction="sum").backward()

    found, expected = (
        {name: p.grad for name, p in side.named_parameters() if p.requires_grad} for side in (model.lm, stock)
    )
    assert all("language_model" in name for name in expected)
    assert any("experts" in name for name in expected) == ("MoE" in family)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


WITHOUT_US = """
import sys, torch, transformers as tf
sys.modules["multi_token"] = None
for folder in sys.argv[1:]:
    model, processor = tf.AutoModelForMultimodalLM.from_pretrained(folder), tf.AutoProcessor.from_pretrained(folder)
    messages, expected = torch.load(f"{folder}/case.pt", weights_only=False)
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    logits = getattr(model, "thinker", model)(**processor.apply_chat_template(messages, **options)).logits[0]
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0, msg=folder)
"""


def test_every_export_answers_the_same_in_a_process_that_cannot_import_us(tuned, exported, tmp_path):
    for family in native.FAMILIES:
        shutil.copytree(exported(family), tmp_path / family)
        model = multi_token.load(tuned(family))
        messages = ask((kinds_of(model)[0], 1))
        expected = tiny.logits_of(model, ours(messages))
        if family == "Voxtral":
            soundfile.write(tmp_path / "clip.wav", native.item("audio", 1), native.RATE, "FLOAT")
            messages[0]["content"][1] = {"type": "audio", "path": str(tmp_path / "clip.wav")}
        torch.save((messages, expected), tmp_path / family / "case.pt")
    subprocess.run([sys.executable, "-c", WITHOUT_US, *(tmp_path / family for family in native.FAMILIES)], check=True)


@each_family
@pytest.mark.parametrize("objective", ["sft", "align"])
def test_an_added_sense_learns_and_leaves_the_models_own_as_they_were(folder, family, objective, tmp_path):
    model = multi_token.create(folder(family), [{"builder": "vector", "size": 2, "tokens": 4}])
    own = [ours(ask((kind, 0))) for kind in kinds_of(model)[:-1]]
    before = [tiny.logits_of(model, row) for row in own]
    rows = [tiny.row("<vector>", answer, vectors=[vector]) for answer, vector in (("a", [1.0, 0.0]), ("b", [0.0, 1.0]))]
    flags = {"max_steps": 30, "projector_learning_rate": 3e-2, "logging_steps": 1} if objective == "sft" else {}
    result = multi_token.train(model, rows * 4, output_dir=tmp_path / "run", **{**RUN, **flags, "objective": objective})
    model = multi_token.load(tmp_path / "run")
    assert all(torch.equal(tiny.logits_of(model, row), logits) for row, logits in zip(own, before, strict=True))
    if objective == "sft":
        assert result.log_history[-2]["loss"] < result.log_history[0]["loss"]
        assert [answer.text for answer in model.predict(rows, choices=["a", "b"])] == ["a", "b"]
    else:
        heard, read = tiny.row("Spell <vector> now", vectors=[[1.0, 0.0]]), tiny.row("Spell a now")
        torch.testing.assert_close(tiny.logits_of(model, heard), tiny.logits_of(model, read))
    with pytest.raises(MultiTokenError, match="vector was added to it"):
        multi_token.export(tmp_path / "run", tmp_path / "out", format="transformers")


@pytest.mark.parametrize("config", [tf.Gemma3nTextConfig, tf.Gemma4TextConfig])
@torch.no_grad()
def test_a_plain_base_that_looks_up_ids_gives_the_stock_logits(config, tmp_path):
    tokenizer = tiny.make_tokenizer()
    sizes = native.GEMMA_3N if config is tf.Gemma3nTextConfig else {**native.PER_LAYER, "global_head_dim": 16}
    stock = tf.AutoModelForCausalLM.from_config(
        config(**native.text(tokenizer, **sizes), vocab_size_per_layer_input=400)
    )
    for weight in stock.eval().parameters():
        weight.add_(torch.randn_like(weight) / 10)
    stock.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    model = tiny.build(tmp_path, {"builder": "vector", "size": 2})
    ids = torch.tensor([tiny.prompt_of(model, tiny.row("What is this?")).ids])
    torch.testing.assert_close(model(ids).logits, stock(ids).logits)
    first, second = (tiny.logits_of(model, tiny.row("<vector>", vectors=[[0, n]])) for n in (1, -1))
    assert not torch.allclose(first, second)
    assert EngineFrontend(model, EngineSettings.parse({})).engine.name == "batching"


@pytest.mark.parametrize(
    "flags",
    [
        {"train_encoder": "lora"},
        {"train_encoder": "full", "lora_enable": False},
        {"bits": 4},
        {"gradient_checkpointing": True},
    ],
    ids=str,
)
def test_other_ways_of_training_resume_to_the_same_model(folder, flags, tmp_path):
    start = multi_token.load(folder("Qwen3-VL"))
    rows = list(map(ours, answered(start)))
    run = {**RUN, **flags, "max_steps": 4, "save_steps": 2, "learning_rate": 1e-2, "output_dir": tmp_path / "run"}
    trained = multi_token.train(folder("Qwen3-VL"), rows, eval_rows=rows, **run).model
    expected = [tiny.logits_of(multi_token.load(tmp_path / "run"), row) for row in rows]
    assert not torch.allclose(expected[0], tiny.logits_of(start, rows[0]), atol=0.1)
    tiny.unfinish(tmp_path / "run", 2)
    multi_token.train(folder("Qwen3-VL"), rows, eval_rows=rows, **run)
    torch.testing.assert_close([tiny.logits_of(multi_token.load(tmp_path / "run"), row) for row in rows], expected)
    if "train_encoder" in flags:
        torch.testing.assert_close([tiny.logits_of(trained, row) for row in rows], expected, atol=1e-3, rtol=0)
        clip = ask(("video", 0))  # It runs the tower that learned.
        before, after = (model.processor.encode([tiny.prompt_of(model, ours(clip))])[0] for model in (start, trained))
        assert not torch.allclose(before.spans[0]["media"]["features"], after.spans[0]["media"]["features"])
        multi_token.export(tmp_path / "run", tmp_path / "out", format="transformers")
        stock, processor = native.stock_of(tmp_path / "out")
        torch.testing.assert_close(
            stock(**stock_inputs(processor, clip)).logits[0], tiny.logits_of(trained, ours(clip)), atol=1e-3, rtol=0
        )


@pytest.mark.parametrize("family", ["Qwen3-VL-MoE", "Qwen3.5", "Gemma 4"])
def test_the_defaults_train_and_the_result_is_scored_and_served(folder, family, tmp_path):
    rows = [{"image": tiny.png(colour), "question": "What?", "answer": colour} for colour in ("red", "blue")]
    multi_token.train(folder(family), rows, output_dir=tmp_path, max_steps=40, learning_rate=1e-2, anchor_weight=0.01)
    assert multi_token.evaluate(tmp_path, rows)["exact_match"] == 1
    for bits in (32, 16):
        with running(tmp_path, {"load_bits": bits}) as server:
            assert post(server, "/health")[1]["engine"] == "batching"
            assert (
                post(server, "/generate", tiny.row("<image> What?", images=[data_uri(tiny.png("blue"))]))[1]["output"]
                == "blue"
            )


def test_only_a_model_that_needs_nothing_but_embeddings_is_exported_as_a_plain_lm(folder, tuned, tmp_path):
    multi_token.export(tuned("InternVL"), tmp_path / "lm")
    row = ours(ask(("image", 0)))
    found, expected = (tiny.logits_of(multi_token.load(name), row) for name in (tmp_path / "lm", tuned("InternVL")))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    with pytest.raises(MultiTokenError, match="changes positions, attention or inner states for image"):
        multi_token.export(folder("Gemma 3"), tmp_path / "other")
    with pytest.raises(MultiTokenError, match="vllm_url takes only embeddings"):
        running(folder("Qwen2.5-VL"), vllm_url="http://127.0.0.1:9")


def test_a_family_whose_logits_differ_is_refused_by_name(folder, monkeypatch):
    forward = tf.LlavaForConditionalGeneration.forward

    @functools.wraps(forward)
    def with_other_positions(self, input_ids, **inputs):
        positions = (input_ids != self.config.image_token_id).cumsum(1)
        return forward(
            self, input_ids, **{**inputs, "attention_mask": torch.ones_like(input_ids), "position_ids": positions}
        )

    monkeypatch.setattr(tf.LlavaForConditionalGeneration, "forward", with_other_positions)
    with pytest.raises(
        MultiTokenError, match="is a llava model, which cannot be run here: with image the logits differ"
    ):
        multi_token.load(folder("LLaVA"))


def test_a_model_that_cannot_fit_is_refused_before_its_tower_is_opened(folder, monkeypatch):
    monkeypatch.setattr("multi_token.loading.hardware.free_memory", lambda _: 1000)
    monkeypatch.setattr("multi_token.loading.builder.build_modalities", None)
    with pytest.raises(MultiTokenError, match="The model needs about"):
        multi_token.load(folder("LLaVA"))
