"""Narrow weights on a CPU, and the checks that guard them."""

import weakref

import numpy as np
import pytest
import tiny
import torch
from torch.nn import functional

import multi_token
from multi_token.errors import MultiTokenError
from multi_token.inference import attention, fused_layer, paged_attention
from multi_token.inference.frontend import frontend_of
from multi_token.loading import kernels, language_model, linear_kernels, simd
from multi_token.loading.linear_kernels import LinearKernel, Matrix, Update

QUESTION = tiny.row("<image> What is this?", images=[tiny.png()])


def make_linear_kernel(weight, bits, bias=None, updates=()):
    return LinearKernel(Matrix(weight, updates), bias, bits)


@pytest.mark.parametrize("published_in", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [1e-6, 0.02, 1e5])
def test_packed_weights_keep_the_precision_of_float32(published_in, size):
    torch.manual_seed(0)
    weight, inputs = (torch.randn(48, 128) * size).to(published_in).nan_to_num().float(), torch.randn(1, 5, 128)
    exact, product = inputs.double() @ weight.double().T, make_linear_kernel(weight, 32)
    assert (product(inputs) - exact).norm() / exact.norm() < 2e-6
    assert product.weight.itemsize == published_in.itemsize


@pytest.mark.parametrize("tokens", [1, 4, 7, 130])
@pytest.mark.parametrize(("shape", "rank"), [((48, 32), 16), ((301, 4096), 3), ((5, 24), 2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_adapter_is_added_exactly_for_any_shape(tokens, shape, rank, dtype):
    weight, bias, inputs = torch.randn(shape).to(dtype), torch.randn(shape[0]), torch.randn(1, tokens, shape[1])
    up, down = torch.randn(shape[0], rank), torch.randn(rank, shape[1])
    exact = inputs.double() @ (weight.double() + 0.5 * up @ down).T + bias
    assert (make_linear_kernel(weight, 32, bias, [Update(up, down, 0.5)])(inputs) - exact).norm() < 2e-6 * exact.norm()


@pytest.mark.parametrize(("bits", "error"), [(8, 0.01), (4, 0.13)])
@pytest.mark.parametrize("shape", [(48, 128), (208, 4096), (50, 24)])
def test_a_narrow_product_is_close_and_independent_of_its_batch(bits, error, shape):
    torch.manual_seed(0)
    weight, bias, inputs = torch.randn(shape), torch.randn(shape[0]), torch.randn(1, 5, shape[1])
    inputs[0, 0, 3] = 1000
    product, exact = make_linear_kernel(weight, bits, bias), functional.linear(inputs, weight, bias)
    torch.testing.assert_close(product(inputs)[:, 1:2], product(inputs[:, 1:2]), atol=1e-3 * shape[1] ** 0.5, rtol=0.01)
    assert ((product(inputs) - exact).norm(dim=-1) / exact.norm(dim=-1)).max() < error
    if bits == 4 and shape != (50, 24):
        assert product.weight.nbytes == weight.numel() / 2


@pytest.mark.parametrize(("bits", "factor"), [(16, 1.01), (8, 1.03), (4, 1.2)])
def test_a_kernel_that_is_further_off_than_rounding_is_refused(trained, monkeypatch, bits, factor):
    real = LinearKernel.product
    monkeypatch.setattr(LinearKernel, "product", lambda self, rows: real(self, rows) * np.float32(factor))
    with pytest.raises(MultiTokenError, match=f"cannot run in {bits} bits.*kernel differ"):
        multi_token.load(trained, load_bits=bits, device="cpu")


@pytest.mark.parametrize("tokens", [5, 130])
@pytest.mark.parametrize("bits", [8, 4])
def test_a_narrow_kernel_is_exact_on_weights_that_need_no_rounding(bits, tokens, monkeypatch):
    monkeypatch.setattr(linear_kernels, "_SLICE_ROWS", 16)
    monkeypatch.setattr(linear_kernels, "_SLICE_WEIGHTS", 1)
    levels = torch.randint(-127, 128, (50, 128)) if bits == 8 else torch.randint(16, (50, 128))
    kernel, inputs = make_linear_kernel(torch.randn(50, 128), bits), torch.randn(tokens, 128)
    pairs = levels.view(50, -1, 2, 8)
    kernel.weight.copy_(levels if bits == 8 else (pairs[:, :, 0] + 16 * pairs[:, :, 1]).flatten(1))
    scales = torch.from_numpy(kernel.scales).view(torch.bfloat16).double().repeat_interleave(32, 1)
    weights = levels * scales[..., 0] + (scales[..., 1] if bits == 4 else 0)
    exact = (linear_kernels._rotate(inputs) if bits == 4 else inputs).double() @ weights.T
    assert (kernel(inputs) - exact).norm() < 2e-6 * exact.norm()


@pytest.mark.parametrize(("size", "window"), [(8, None), (24, 70), (64, None)])
def test_attention_in_place_equals_torchs(size, window):
    lengths, rows, queries = [1, 64, 200], torch.randn(300, 2 * 2 * size), 3 * torch.randn(3, 6 * size)
    places, outputs = torch.stack([torch.randperm(300)[:200] for _ in lengths]), torch.empty(3, 6 * size)
    arrays = queries.numpy(), rows.numpy(), places.numpy(), np.array(lengths)
    paged_attention.on_cpu(*arrays, size, size**-0.5, window or 200, outputs.numpy())
    for query, own, length, output in zip(queries, places, lengths, outputs, strict=True):
        keys, values = rows[own[:length][-(window or 200) :]].view(-1, 2, 2, size).permute(2, 1, 0, 3)
        expected = functional.scaled_dot_product_attention(query.view(6, 1, size), keys, values, enable_gqa=True)
        torch.testing.assert_close(output, expected.flatten(), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("family", "changes", "is_fused"),
    [
        ("llama", {"attention_bias": True}, True),
        ("mistral", {}, True),
        ("qwen", {}, True),
        ("llama", {"hidden_act": "gelu"}, False),
    ],
)
def test_layers_are_fused_only_where_that_changes_nothing(senses, tmp_path, family, changes, is_fused):
    model = tiny.build(tiny.make_lm(tmp_path, family, **changes), *senses)
    engine = frontend_of(model).engine
    assert isinstance(engine.model.lm.model.layers[0].forward, fused_layer._FusedLayer) == is_fused
    batch = model.prepare([QUESTION])
    ids = model.generate(**batch, max_new_tokens=30)[0, batch["input_ids"].shape[1] :].tolist()
    assert model.predict([QUESTION], max_new_tokens=30)[0].text.rstrip(
        "\ufffd"
    ) == model.processor.prompt_builder.decode(ids).strip().rstrip("\ufffd")


def test_an_engine_and_evaluation_read_the_models_own_float32_weights(trained, data, monkeypatch):
    model = multi_token.load(trained)
    own = {weight.data_ptr() for weight in model.lm.parameters()}
    parts = [part.function for part in frontend_of(model).model.lm.modules() if isinstance(part, kernels.Kernel)]
    read = [part.weight.data_ptr() for part in parts if isinstance(part, LinearKernel)]
    assert (len(read), own >= set(read)) == (15, True)
    beside_a_base = multi_token.evaluate(model, data / "train.jsonl", no_shuffled=True)["text_drift"]
    loads, real = [], language_model.load_base
    monkeypatch.setattr(language_model, "load_base", lambda *arguments: loads.append(1) or real(*arguments))
    scores = multi_token.evaluate(trained, data / "train.jsonl", no_shuffled=True)
    assert (scores["text_drift"], len(loads)) == (pytest.approx(beside_a_base, rel=1e-3), 1)


@pytest.mark.parametrize("bits", [32, 16, 8, 4, "bfloat16"])
@pytest.mark.parametrize("fault", [None, "scale", "forgets the first token"])
def test_a_subtle_fault_in_the_engine_fails_the_check_at_every_precision(trained, monkeypatch, caplog, bits, fault):
    real = attention.AttentionMetadata.attend

    def faulty(self, layer, query, key, value, scale, window):
        if layer == 1 and fault == "scale":
            scale *= 1.1 if bits == "bfloat16" else 1.03
        return real(self, layer, query, key, value, scale, 13 if layer == 1 and fault != "scale" else window)

    if fault:
        monkeypatch.setattr(attention.AttentionMetadata, "attend", faulty)
    model = multi_token.load(trained, load_bits=32 if bits == "bfloat16" else bits, device="cpu")
    if bits == "bfloat16":
        model.lm.to(torch.bfloat16)
    assert frontend_of(model).engine.name == ("plain" if fault else "batching")
    assert ("differ" in caplog.text) == bool(fault)  # A crash would also end in the plain engine.


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_an_adapter_is_merged_before_the_weights_are_narrowed(trained, bits):
    model = multi_token.load(trained, load_bits=bits, device="cpu")
    assert model.predict([QUESTION])[0].text == "red"
    assert not [layer for layer in model.lm.modules() if isinstance(layer, torch.nn.Linear)]


@pytest.mark.parametrize("family", ["llama", "gemma", "mixtral"])
@pytest.mark.parametrize("tied", [False, True])
def test_a_model_published_in_16_bits_keeps_its_logits_and_no_wide_weight(senses, tmp_path, family, tied):
    sizes = {"hidden_size": 96, "intermediate_size": 128, "initializer_range": 0.05}
    base = tiny.make_lm(tmp_path / "base", family, tie_word_embeddings=tied, **sizes)
    tiny.tf.AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(base)
    exact = tiny.logits_of(tiny.build(base, *senses, save_to=tmp_path / "model"), QUESTION)
    # Gemma scales its embeddings in the type that it was published in.
    for bits, error in ((16, 2e-3 if family == "gemma" else 1e-4), (8, 0.1)):
        narrow = multi_token.load(tmp_path / "model", load_bits=bits, device="cpu")
        assert (tiny.logits_of(narrow, QUESTION) - exact).norm() < error * exact.norm()
        assert all(weight.ndim < 3 for weight in narrow.lm.parameters())
        assert frontend_of(narrow).engine.name == "batching"


@pytest.mark.parametrize("bits", [32, 8])
def test_a_server_frees_each_layer_as_it_is_packed(trained, monkeypatch, bits):
    real, earlier, alive = kernels._swap_linear, [], []

    def watched(parent, name, *rest, **options):
        alive.append(sum(weight() is not None for weight in earlier))
        earlier.append(weakref.ref(getattr(parent, name).weight))
        real(parent, name, *rest, **options)

    monkeypatch.setattr(kernels, "_swap_linear", watched)
    with multi_token.serve(trained, block=False, port=0, load_bits=bits, device="cpu") as server:
        assert server.service.engine.name == "batching"
    assert len(alive) == 15
    assert max(alive) <= 1


@pytest.mark.slow
def test_an_adapter_is_never_merged_into_a_base_that_was_published_in_4_bits(lm, tmp_path):
    four_bits = tiny.tf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    stock = tiny.tf.AutoModelForCausalLM.from_pretrained(lm(), quantization_config=four_bits, device_map={"": "cpu"})
    stock.save_pretrained(tmp_path / "base")
    tiny.make_tokenizer().save_pretrained(tmp_path / "base")
    rows, vector = [tiny.row("<vector>", "red", vectors=[[0, 1]])], {"builder": "vector", "size": 2}
    run = {"rows": rows, "max_steps": 3, "objective": "sft", "output_dir": tmp_path / "run"}
    trained = multi_token.train(model_name_or_path=tmp_path / "base", modalities=[vector], **run).model
    loaded = multi_token.load(tmp_path / "run")
    torch.testing.assert_close(tiny.logits_of(loaded, rows[0]), tiny.logits_of(trained, rows[0]), atol=1e-4, rtol=0)
    multi_token.serve(tmp_path / "run", block=False, port=0).__exit__(None, None, None)
    with pytest.raises(multi_token.MultiTokenError, match="was published quantised"):
        multi_token.export(tmp_path / "run", tmp_path / "out")


def test_kernels_run_where_no_cache_can_be_written():
    exec("def double(number):\n    return 2 * number", names := {})  # Like a read-only file, it has no place for one.
    assert simd.compiled(names["double"])(2) == 4
