"""What matters on large models, large datasets and other people's machines, tried on small ones."""

import io
import pickle
from pathlib import Path

import pytest
import tiny
import torch
import transformers as tf
from families import VISION
from processes import FORKS
from safetensors.torch import load_file
from serving_tools import data_uri, post, running
from torch.utils.data import DataLoader
from training_tools import SGD, history, weights

import multi_token
from multi_token import compat
from multi_token.errors import InputError, MultiTokenError
from multi_token.inference.backends.plain import complete
from multi_token.inference.frontend import frontend_of
from multi_token.inputs import collation
from multi_token.inputs.collation import Packer
from multi_token.inputs.messages import parse_conversation
from multi_token.inputs.prompt import IGNORE, Prompt
from multi_token.loading import frozen_linear, hardware, language_model
from multi_token.loading.hardware import Precision
from multi_token.modalities.image import Picture
from multi_token.settings.sampling import SamplingOptions
from multi_token.training.config import build_arguments, read_config
from multi_token.training.distributed import converted_in_a_file
from multi_token.training.trainer import MultimodalTrainer


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("tokens", [3, 40])
def test_a_frozen_layers_product_and_gradient_are_exact(monkeypatch, dtype, tokens):
    monkeypatch.setattr(frozen_linear, "onednn_is_faster", lambda: True)
    monkeypatch.setattr(compat, "has_native_bfloat16", lambda: False)
    layer = torch.nn.Linear(1_024, 2_500).to(dtype).requires_grad_(False)
    inputs, gradients = (
        torch.randn(1, tokens, 1_024).to(dtype).requires_grad_(),
        torch.randn(1, tokens, 2_500).to(dtype),
    )
    with frozen_linear.frozen_linear_layers(layer):
        assert "forward" in vars(layer)
        (outputs := layer(inputs)).backward(gradients)
    assert "forward" not in vars(layer)
    weight, tolerance = layer.weight.double(), {"atol": 1e-4 if dtype == torch.float32 else 2e-2, "rtol": 1e-2}
    torch.testing.assert_close(outputs.double(), inputs.double() @ weight.T + layer.bias, **tolerance)
    torch.testing.assert_close(inputs.grad.double(), gradients.double() @ weight, **tolerance)


@pytest.mark.slow
def test_packed_products_train_to_the_same_weights(run, monkeypatch):
    found, calls, real = [], [], compat.onednn_linear

    def counting(*weights):
        linear = real(*weights)
        return lambda inputs: calls.append(1) or linear(inputs)

    monkeypatch.setattr(compat, "onednn_linear", counting)
    for packs in (False, True):
        monkeypatch.setattr(frozen_linear, "onednn_is_faster", lambda packs=packs: packs)
        found.append(weights(run(str(packs), **SGD, gradient_checkpointing=True)))
        assert bool(calls) == packs
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma"])
def test_long_rows_are_packed_end_to_end_with_the_same_logits(lm, senses, family):
    model = tiny.build(lm(family), *senses)
    rows = [
        tiny.row("x" * count + "<image>", "red", images=[tiny.png()]) for count in (450, 5, 200, 150, 420, 440, 400)
    ]
    prompts = [tiny.prompt_of(model, row) for row in rows]
    batch = Packer(model, packing=True).arrange(prompts)
    assert len(batch["input_ids"]) == 5
    assert "attention_mask" not in batch
    torch.testing.assert_close(
        model(**batch).logits, model(**collation.pad_right(prompts)).logits, atol=1e-3, rtol=1e-3
    )


def test_a_model_that_leaks_a_little_between_rows_is_not_packed_in_16_bits(tmp_path, senses):
    tokenizer = tiny.make_tokenizer()
    sizes = {**tiny.LAYERS, "num_key_value_heads": 2, "vocab_size": len(tokenizer), "initializer_range": 0.05}
    torch.manual_seed(0)
    tf.Lfm2ForCausalLM(tf.Lfm2Config(**sizes, layer_types=["conv", "full_attention"])).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    model = tiny.build(tmp_path, *senses)
    model.lm.to(torch.bfloat16)
    prompts = [Prompt(row, [], [IGNORE, *row[1:]]) for row in ([3, *range(10, 17)], [3, *range(30, 37)])]
    packed, padded = (
        model(**batch).logits.float()
        for batch in (collation.pack(prompts, torch.bfloat16), collation.pad_right(prompts))
    )
    assert 1e-3 < (packed - padded).norm() / padded.norm() < 0.1
    assert not Packer(model, packing=True).packing


def test_the_attention_can_be_chosen_for_a_run(model, data):
    seen = []

    class Watcher(tf.TrainerCallback):
        def on_step_end(self, *_, **__):
            seen.append(compat.attention_name(model.stock_lm))

    multi_token.train(model, data / "train.jsonl", max_steps=1, attn_implementation="eager", callbacks=[Watcher()])
    assert (seen, compat.attention_name(model.stock_lm)) == (["eager"], "sdpa")
    with pytest.raises(MultiTokenError, match="--attn_implementation quick cannot be used"):
        multi_token.train(model, data / "train.jsonl", max_steps=1, attn_implementation="quick")


@pytest.mark.slow
def test_items_are_decoded_for_a_check_once_and_again_only_when_they_change(model, tmp_path, monkeypatch):
    decoded, real = [], Picture.decode
    monkeypatch.setattr(Picture, "decode", lambda self, content: decoded.append(content) or real(self, content))
    for shade in range(200):
        (tmp_path / f"{shade}.png").write_bytes(tiny.png((shade, 0, 0)))
    file = tiny.write_jsonl(
        tmp_path / "rows.jsonl", [tiny.row("<image>", str(n), images=[f"{n}.png"]) for n in range(200)]
    )

    def check():
        decoded.clear()
        (report,) = multi_token.check_data(model, file, feature_cache_dir=tmp_path / "cache")
        return len(decoded), report.describe(), report.digests

    first, again = check(), check()
    assert (first[0], again[0], first[1:]) == (200, 0, again[1:])
    (tmp_path / "7.png").write_bytes(b"damaged")
    assert check()[0] == 1
    assert "line 8" in check()[1]
    (memo,) = (tmp_path / "cache/lengths").iterdir()
    memo.write_bytes(memo.read_bytes()[:50])
    assert check()[0] == 200


@pytest.mark.slow
def test_a_spawned_worker_gets_its_rows_and_no_encoder(run, data, tmp_path, monkeypatch):
    class NoWeights(pickle.Pickler):
        def reducer_override(self, value):
            assert not isinstance(value, torch.nn.Parameter)
            return NotImplemented

    def send_to_a_worker(trainer, **_):
        NoWeights(io.BytesIO()).dump(trainer.train_dataset)
        loader = DataLoader(trainer.train_dataset, collate_fn=list, num_workers=1, multiprocessing_context=FORKS)
        seen.append(next(iter(loader))[0].prompt.ids == trainer.train_dataset[0].prompt.ids)

    rows = [
        {
            **tiny.row("<image><speech>", "a", images=[str(data / "red.png")], speech_audios=[str(data / "low.wav")]),
            "split": name,
        }
        for name in ("train", "test")
    ]
    seen = []
    monkeypatch.setattr(MultimodalTrainer, "train", send_to_a_worker)
    run(dataset_path=tiny.write_jsonl(tmp_path / "rows.jsonl", rows))
    assert seen == [True]


def test_a_machine_with_two_gpus_trains_on_one(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr("multi_token.loading.hardware.choose_device", lambda _: torch.device("cuda"))
    assert tf.TrainingArguments(tmp_path).n_gpu == 2
    arguments = build_arguments(read_config({**recipe, "bits": 32, "use_cpu": False}), tmp_path, learning_rate=1e-3)
    assert (arguments.n_gpu, arguments.train_batch_size) == (1, recipe["per_device_train_batch_size"])


def composite(folder, family):
    tokenizer = tiny.make_tokenizer()
    if family == "gemma3":
        config = tf.Gemma3Config(
            text_config=tiny.lm_config("gemma", tokenizer), vision_config=VISION, mm_tokens_per_image=4
        )
    else:
        config = tf.Mistral3Config(
            text_config=tiny.lm_config("mistral", tokenizer), vision_config=tf.PixtralVisionConfig(**tiny.LAYERS)
        )
    tf.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("family", ["gemma3", "mistral3"])
@pytest.mark.slow
def test_a_base_with_a_tower_of_its_own_learns_in_its_language_model_only(run, data, tmp_path, family):
    settings = {"max_steps": 90, "per_device_train_batch_size": 6, "learning_rate": 1e-2}
    folder = run(model_name_or_path=composite(tmp_path / "base", family), **settings)
    adapter = load_file(folder / "adapter_model.safetensors")
    assert len(adapter) == 28
    assert all(weight.any() for weight in adapter.values())
    assert multi_token.load(folder).chat("<image> What is this?", images=[data / "red.png"]) == "red"


def test_running_out_of_memory_is_nobodys_bad_input(model, trained, data, monkeypatch):
    def exhausted(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    with running(trained) as server:
        monkeypatch.setattr(Picture, "encode", exhausted)
        assert post(server, "/generate", tiny.row("<image>", images=[data_uri(tiny.png())]))[0] == 503
    with pytest.raises(MultiTokenError, match="Memory ran out") as raised:
        model.chat("<image>", images=[tiny.png()])
    assert not isinstance(raised.value, InputError)
    monkeypatch.setattr(MultimodalTrainer, "compute_loss", exhausted)
    with pytest.raises(MultiTokenError, match="ran out of memory.*per_device_train_batch_size"):
        multi_token.train(model, data / "train.jsonl", max_steps=1, feature_cache=False)


def empty_model(config):
    with torch.device("meta"):
        return tf.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize(
    ("config", "precision", "gigabytes"),
    [
        (tf.MistralConfig(), Precision(16, torch.bfloat16), 14.5),
        (tf.MistralConfig(), Precision(4, torch.float32, "kernels"), 4.0),
        (tf.MistralConfig(quantization_config={"quant_method": "awq", "bits": 4}), Precision(16, torch.float16), 4.0),
        (tf.MistralConfig(), Precision(32, torch.float32, whole_lm=True), 115.9),
        (tf.MistralConfig(), Precision(32, torch.float32, whole_lm=True, shards=8), 14.5),
        (tf.MixtralConfig(), Precision(8, torch.float32, "kernels"), 47.0),
        (tf.MixtralConfig(), Precision(8, torch.bfloat16, "bitsandbytes"), 92.1),
    ],
)
def test_the_memory_check_counts_what_will_be_held(config, precision, gigabytes):
    assert hardware.needed_bytes(empty_model(config), precision, precision.bits) / 1.1e9 == pytest.approx(
        gigabytes, abs=0.1
    )


def test_a_model_that_fits_on_no_one_card_spans_them_or_is_refused_unless_one_insists(monkeypatch):
    cards, model = [torch.device("cuda", index) for index in (0, 1)], empty_model(tf.MistralConfig())
    monkeypatch.setattr(hardware, "cards_beside", lambda _: cards)
    monkeypatch.setattr(hardware, "free_memory", lambda _: 10**10)
    assert hardware.place_model(model, Precision(16, torch.bfloat16), cards[0])["max_memory"] == {0: 10**10, 1: 10**10}
    with pytest.raises(MultiTokenError, match=f"needs about 31.9 GB.*{hardware.SKIP_CHECK}"):
        hardware.place_model(model, Precision(32, torch.float32), cards[0])
    monkeypatch.setenv(hardware.SKIP_CHECK, "1")
    assert hardware.place_model(model, Precision(32, torch.float32), cards[0]) == {"device_map": {"": cards[0]}}


def test_a_stop_that_transformers_notices_a_step_late_adds_no_token(model, monkeypatch):
    real = type(model).generate

    def late(self, *args, stopping_criteria, max_new_tokens, **options):
        return real(self, *args, max_new_tokens=max_new_tokens + 1, **options)

    answer = frontend_of(model).ask(
        parse_conversation(tiny.row("red"), model.modalities), SamplingOptions(max_new_tokens=2)
    )
    monkeypatch.setattr(type(model), "generate", late)
    complete(model, answer)
    assert (len(answer.tokens), answer.finish_reason) == (2, "length")


def test_a_padded_batch_needs_no_operation_that_is_not_deterministic(run):
    try:
        assert history(run(packing=False, full_determinism=True), "train_loss")
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="only Linux lists what is mapped")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_weights_that_are_to_be_sharded_lie_in_a_file_and_not_in_the_process(senses, tmp_path, dtype):
    base = tiny.make_lm(tmp_path / "base")
    (stock := tf.AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)).save_pretrained(base)
    description = tiny.build(base, *senses).describe()
    lm = language_model.load_base(
        description, language_model.read_config(description), Precision(32, dtype, shards=2), tiny.CPU
    )
    converted_in_a_file(lm, dtype, tf.TrainingArguments(str(tmp_path), use_cpu=True))
    files = [
        line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines() if str(tmp_path) in line
    ]
    for name, weight in lm.named_parameters():
        assert any(int(start, 16) <= weight.data_ptr() < int(end, 16) for start, end in files)
        torch.testing.assert_close(weight, stock.get_parameter(name).to(dtype), atol=0, rtol=0)
