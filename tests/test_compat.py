"""Each test fails when a private name that compat.py uses has changed."""

import http.client
import inspect
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import transformers as tf
from serving_tools import mock_server
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from multi_token import compat
from multi_token.errors import AccessError
from multi_token.media.source import Access


def test_no_other_module_uses_a_private_name_of_another_object():
    package = Path(compat.__file__).parent
    sources = {file: file.read_text() for file in package.rglob("*.py") if file.name != "compat.py"}
    for file, source in sources.items():
        for name in re.findall(r"(?<!\bself)(?<=[\w)\]])\.(_[a-z]\w*)", source):
            assert re.search(rf"def {name}\(|self\.{name}\b.* = ", source), (file, name)


@pytest.mark.parametrize("change", ["renamed", "unused"])
def test_the_url_guard_fails_closed(monkeypatch, change):
    real = http.client.HTTPConnection.__init__

    def renamed(connection, *args, **options):
        real(connection, *args, **options)
        del connection._create_connection

    def unused(connection):
        connection.sock = http.client.socket.create_connection((connection.host, connection.port))

    monkeypatch.setattr(
        http.client.HTTPConnection, *{"renamed": ("__init__", renamed), "unused": ("connect", unused)}[change]
    )
    with mock_server(lambda request: request.reply(200)) as mock:
        with pytest.raises(AccessError, match="cannot be checked"):
            Access(trusted=False).read(mock.url)
        assert not mock.seen


def test_a_shallow_copy_shares_weights_and_not_children():
    module = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1))
    twin = compat.shallow_copy(module)
    compat.replace_child(twin, "1", torch.nn.Identity())
    assert (twin[0], type(twin[1]), type(module[1])) == (module[0], torch.nn.Identity, torch.nn.Linear)


def test_changes_in_place_are_counted():
    tensor = torch.zeros(1)
    assert (compat.times_changed(tensor), compat.times_changed(tensor.add_(1))) == (0, 1)


def test_wrappers_leave_no_trace_in_names():
    wrapped = torch.compile(torch.nn.Sequential(checkpoint_wrapper(torch.nn.Linear(1, 1, bias=False))))
    assert [compat.unwrapped_name(name) for name, _ in wrapped.named_parameters()] == ["0.weight"]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
def test_onednn_computes_a_linear_layer():
    weight, bias, inputs = torch.randn(8, 16), torch.randn(8), torch.randn(1, 3, 16)
    torch.testing.assert_close(compat.onednn_linear(weight, bias)(inputs), inputs @ weight.T + bias)


def test_encoders_follow_the_model_to_a_device_but_not_to_a_type(model):
    model.to("meta", torch.bfloat16)
    assert {(weight.device.type, weight.dtype) for weight in model.modalities["image"].encoder.parameters()} == {
        ("meta", torch.float32)
    }


def test_transformers_still_has_the_names_on_a_model(model):
    assert all(hasattr(tf.PreTrainedModel, name) for name in vars(compat.WrapsStockModel) if name.startswith("_sup"))
    assert (compat.attention_name(model.lm), set(model._no_split_modules)) == ("sdpa", {"LlamaDecoderLayer"})


def test_frames_are_counted_as_the_encoder_makes_them(encoder):
    stock = tf.AutoModel.from_pretrained(encoder("wav2vec2"))
    assert compat.frame_counter(stock)(torch.tensor(5_000)) == stock(torch.zeros(1, 5_000))[0].shape[1]


def test_claps_whole_spectrogram():
    assert compat.whole_spectrogram(tf.ClapFeatureExtractor(), np.ones(48_000 * 11)).shape == (1101, 64)


def test_trainer_still_has_and_calls_every_step_that_we_replace():
    source = inspect.getsource(sys.modules[tf.Trainer.__module__])
    for name in set(re.findall(r"(?:def |super\(\)\.)(_[a-z]\w+)", inspect.getsource(compat.TrainerHooks))):
        assert hasattr(tf.Trainer, name)
        assert f"self.{name}" in source


def test_the_number_of_gpus_can_be_set(tmp_path):
    compat.use_one_gpu(arguments := tf.TrainingArguments(str(tmp_path), use_cpu=True))
    assert arguments.n_gpu == 1


def test_torch_still_tells_of_bfloat16_on_a_cpu():
    assert isinstance(torch.cpu._is_avx512_bf16_supported(), bool)


def test_bitsandbytes_still_has_its_switch_for_repacking():
    import bitsandbytes

    assert hasattr(bitsandbytes.nn.Linear4bit(64, 64), "support_avx512bf16_for_cpu")


def test_deepspeed_still_marks_its_shards():
    assert "ds_id" in inspect.getsource(pytest.importorskip("deepspeed").zero.Init)


@pytest.mark.slow
def test_av_is_needed_only_to_decode_a_container(trained, data, tmp_path):
    (tmp_path / "a.mp3").write_bytes(tiny.wav(format="MP3"))
    code = f"""
import sys; sys.modules["av"] = None
import multi_token
model = multi_token.load({str(trained)!r})
print(model.chat("<image><speech>", images=["red.png"], speech_audios=["low.wav"]))
model.chat("<speech>", speech_audios=[{str(tmp_path / "a.mp3")!r}])
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=data, capture_output=True, text=True)
    assert done.stdout == "red low\n", done.stderr
    assert "pip install av" in done.stderr.splitlines()[-1]
