"""Narrow weights on a CPU, and the checks that guard them."""

import weakref

import pytest
import tiny
import torch
from torch.nn import functional

import multi_token
from multi_token.errors import MultiTokenError
from multi_token.inference import attention
from multi_token.inference.frontend import frontend_of
from multi_token.loading import kernels, linear_kernels
from multi_token.loading.linear_kernels import Matrix, Part

pytestmark = pytest.mark.skipif(not linear_kernels.has_fbgemm(), reason="this CPU has no FBGEMM")
QUESTION = tiny.row("<image> What is this?", images=[tiny.png()])


def make_linear_kernel(weight, bits, bias=None):
    with linear_kernels.fbgemm_engine():
        return linear_kernels.make_linear_kernel(Matrix(*map(Part, weight.split(80))), bias, bits)


@pytest.mark.parametrize("published_in", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [1e-6, 0.02, 1e5])
def test_packed_weights_keep_the_precision_of_float32(published_in, size):
    torch.manual_seed(0)
    weight, inputs = (torch.randn(48, 128) * size).to(published_in).nan_to_num().float(), torch.randn(1, 5, 128)
    exact, product = inputs.double() @ weight.double().T, make_linear_kernel(weight, 32)
    assert (product(inputs) - exact).norm() / exact.norm() < 2e-6
    fits = published_in == torch.float16 or (published_in, size) == (torch.bfloat16, 0.02)
    assert isinstance(product, linear_kernels.Float16Linear) == fits


@pytest.mark.parametrize(("bits", "error"), [(8, 0.05), (4, 0.13)])
@pytest.mark.parametrize("shape", [(48, 128), (208, 4096), (50, 24)])
def test_a_narrow_product_is_close_and_independent_of_its_batch(bits, error, shape):
    torch.manual_seed(0)
    weight, bias, inputs = torch.randn(shape), torch.randn(shape[0]), torch.randn(1, 5, shape[1])
    inputs[0, 0, 3] = 1000
    product, exact = make_linear_kernel(weight, bits, bias), functional.linear(inputs, weight, bias)
    torch.testing.assert_close(product(inputs)[:, 1:2], product(inputs[:, 1:2]), atol=1e-3 * shape[1] ** 0.5, rtol=0.01)
    assert ((product(inputs) - exact).norm(dim=-1) / exact.norm(dim=-1)).max() < error
    if bits == 4 and shape != (50, 24):
        assert product.packed.nbytes == weight.numel() / 2


@pytest.mark.parametrize(("bits", "kind"), [(16, "Float16Linear"), (8, "Int8Linear"), (4, "Int4Linear")])
def test_a_kernel_that_is_off_by_a_hundredth_is_refused(trained, monkeypatch, bits, kind):
    real = getattr(linear_kernels, kind).__call__
    monkeypatch.setattr(getattr(linear_kernels, kind), "__call__", lambda self, inputs: real(self, inputs) * 1.01)
    with pytest.raises(MultiTokenError, match=f"cannot run in {bits} bits.*{kind} differ"):
        multi_token.load(trained, load_bits=bits, device="cpu")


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
    real, earlier, alive = kernels._swap_group, [], []

    def watched(parent, names, *rest, **options):
        alive.append(sum(weight() is not None for weight in earlier))
        earlier.extend(weakref.ref(getattr(parent, name).weight) for name in names)
        real(parent, names, *rest, **options)

    monkeypatch.setattr(kernels, "_swap_group", watched)
    with multi_token.serve(trained, block=False, port=0, load_bits=bits, device="cpu") as server:
        assert server.service.engine.name == "batching"
    assert len(alive) == 9
    assert max(alive) <= 3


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
