"""Exports to transformers and to GGUF, their checks, and training for a target."""

import json
import re
import shlex
import subprocess
import sys

import gguf
import pytest
import tiny
import torch
import transformers as tf
from families import SMOLVLM
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

import multi_token
from multi_token.cli.main import main
from multi_token.errors import MultiTokenError
from multi_token.exporting import to_transformers
from multi_token.exporting.trials import text_trial
from multi_token.llama_cpp import mmproj, tokenizer

pytestmark = pytest.mark.slow

STOCK_PROGRAM = """
import json, sys
sys.modules["multi_token"] = None
import soundfile
from PIL import Image
from transformers import AutoModelForMultimodalLM, AutoProcessor

for folder, kind, files in json.loads(sys.argv[1]):
    model, processor = AutoModelForMultimodalLM.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    items = [Image.open(file) if kind == "image" else soundfile.read(file, dtype="float32")[0] for file in files]
    question = {"type": "text", "text": "Hi?"}
    chats = [[{"role": "user", "content": [{"type": kind, kind: item}, question]}] for item in items]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(chats, **options, processor_kwargs={"padding": True})
    ids = model.generate(**inputs, max_new_tokens=4)[:, inputs["input_ids"].shape[1] :]
    print(json.dumps([type(model).__name__, processor.tokenizer.batch_decode(ids, skip_special_tokens=True)]))
"""
LABELS = {"image": {"red": "red.png", "blue": "blue.png"}, "audio": {"high": "high.wav", "low": "low.wav"}}


def rows_of(data, kind):
    return [{"file": str(data / file), "prompt": f"<{kind}>Hi?", "answer": name} for name, file in LABELS[kind].items()]


def tuned(start, rows, folder, **flags):
    options = {"max_steps": 3, "learning_rate": 1e-2, "disable_tqdm": True, **flags}
    return multi_token.train(start, rows, output_dir=folder, **options).output_dir


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    """The real processor and tokenizer, round tiny weights."""
    torch.manual_seed(0)
    folder, config = tmp_path_factory.mktemp("smolvlm"), tf.AutoConfig.from_pretrained(SMOLVLM)
    config.vision_config.update({**tiny.LAYERS, "initializer_range": 0.05})
    config.text_config.update({**tiny.LAYERS, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.2})
    tf.AutoModelForMultimodalLM.from_config(config, dtype=torch.float32).save_pretrained(folder)
    tf.AutoProcessor.from_pretrained(SMOLVLM).save_pretrained(folder)
    return str(folder)


def test_stock_transformers_gives_our_answers_without_our_package(lm, encoder, smolvlm, data, tmp_path):
    starts = {
        "LlavaForConditionalGeneration": (
            "image",
            {"builder": "image", "encoder": encoder("clip"), "projector_width": 16},
        ),
        "MossTranscribeDiarizeForConditionalGeneration": (
            "audio",
            {"builder": "speech", "encoder": encoder("whisper")},
        ),
        "Idefics3ForConditionalGeneration": ("image", None),
    }
    jobs, expected = [], []
    for name, (kind, spec) in starts.items():
        rows, flags = rows_of(data, kind), {"max_tiles": 4, "max_steps": 2}
        if spec:
            flags = {"model_name_or_path": lm(), "modalities": [spec], "max_steps": 40}
        folder = tuned(
            None if spec else smolvlm, rows, tmp_path / name, target="transformers", train_encoder="lora", **flags
        )
        report = multi_token.export(folder, folder / "export", format="transformers")
        assert (len(report.gaps), max(gap.logits for gap in report.gaps) < 1e-3) == (3, True)
        jobs.append([str(folder / "export"), kind, [row["file"] for row in rows]])
        expected.append([name, [answer.text for answer in multi_token.load(folder).predict(rows, max_new_tokens=4)]])
    assert expected[0][1] == ["red", "blue"]
    printed = subprocess.run(
        [sys.executable, "-c", STOCK_PROGRAM, json.dumps(jobs)], check=True, stdout=subprocess.PIPE
    )
    assert [
        [name, [text.strip() for text in texts]] for name, texts in map(json.loads, printed.stdout.splitlines())
    ] == expected


@pytest.mark.parametrize(
    ("family", "kind", "settings", "bits"),
    [
        ("mistral", "siglip", {"before": "[", "after": "]\n", "projector_bias": False}, 32),
        ("qwen", "dinov2", {"layer": 1, "processor_options": {"size": {"shortest_edge": 48}}}, 32),
        ("gemma", "vit", {}, 16),
        ("qwen", "whisper", {"factor": 4}, 32),
    ],
)
def test_other_families_pass_the_check_in_transformers(lm, encoder, tmp_path, family, kind, settings, bits):
    spec = {"builder": "speech" if kind == "whisper" else "image", "encoder": encoder(kind), **settings}
    torch.manual_seed(0)
    multi_token.create(lm(family), [spec], target="transformers").save_pretrained(tmp_path / "model")
    report = multi_token.export(tmp_path / "model", tmp_path / "out", format="transformers", load_bits=bits)
    assert [gap.token_ids for gap in report.gaps] == [0, 0, 0]
    assert tf.AutoModelForMultimodalLM.from_pretrained(tmp_path / "out").dtype.itemsize * 8 == bits


@pytest.mark.parametrize(("format", "fault"), [("transformers", "normalize_features"), ("gguf", "is not a SigLIP")])
def test_an_unfaithful_export_is_refused_with_a_command_that_works(lm, encoder, data, tmp_path, capsys, format, fault):
    specs = [{"builder": "image", "encoder": encoder("clip")}]
    tiny.build(lm(), *specs, save_to=tmp_path / "model")
    export = ["export", "--format", format, "--output_dir", str(tmp_path / "export"), "--model_lora_path"]
    assert main([*export, str(tmp_path / "model")]) == 1
    message = capsys.readouterr().err
    assert (fault in message, (tmp_path / "export").exists()) == (True, False)
    if format == "transformers":
        assert all(f"has {name} " in message for name in ("pooling", "tokens", "scale_tokens", "layer"))
        places = {
            "DATA": tiny.write_jsonl(tmp_path / "rows.jsonl", rows_of(data, "image")),
            "OUT": str(tmp_path / "out"),
        }
        words = shlex.split(re.search(r"multi-token (train .* OUT)", message)[1])
        assert main([*(places.get(word, word) for word in words), "--max_steps", "1"]) == 0
        assert main([*export, places["OUT"]]) == 0


@pytest.mark.parametrize(
    ("target", "family", "spec", "message"),
    [
        (
            "transformers",
            "llama",
            {"encoder": "clip", "tokens": 4, "scale_tokens": True},
            "tokens 4.*scale_tokens True",
        ),
        ("transformers", "llama", {"encoder": "clip", "projector_width": 64}, "at most 32"),
        ("llama.cpp", "llama", {"encoder": "whisper", "factor": 8}, "a divisor of 1500"),
        ("llama.cpp", "llama", {"encoder": "whisper", "window": "clip"}, "window 'clip', not 'full'"),
        ("llama.cpp", "llama", {"encoder": "dinov2"}, "not a SigLIP"),
        ("llama.cpp", "llama", {"encoder": "wav2vec2"}, "Whisper"),
        ("llama.cpp", "gemma2", {"encoder": "siglip"}, "is a gemma2"),
    ],
)
def test_a_target_refuses_what_it_could_not_run_before_the_rows_are_read(
    lm, encoder, tmp_path, target, family, spec, message
):
    builder = "speech" if spec["encoder"] in ("whisper", "wav2vec2") else "image"
    flags = {
        "model_name_or_path": lm(family),
        "modalities": [{**spec, "builder": builder, "encoder": encoder(spec["encoder"])}],
    }
    with pytest.raises(MultiTokenError, match=message):
        tuned(None, "no/such/rows.jsonl", tmp_path / "out", target=target, **flags)


@pytest.fixture(scope="module")
def for_llama_cpp(lm, encoder, data, tmp_path_factory):
    specs = [
        {"builder": "image", "encoder": encoder("siglip")},
        {"builder": "speech", "encoder": encoder("whisper"), "factor": 50},
    ]
    flags = {"model_name_or_path": lm(), "modalities": specs, "target": "llama.cpp", "train_encoder": "lora"}
    rows = rows_of(data, "image") + rows_of(data, "audio")
    return tuned(None, rows, tmp_path_factory.mktemp("llama") / "model", **flags)


def test_a_long_clip_has_markers_round_each_window(for_llama_cpp):
    request = tiny.row("<speech>", speech_audios=[tiny.wav(seconds=31)])
    assert [span["length"] for span in tiny.prompt_of(multi_token.load(for_llama_cpp), request).spans] == [32, 32]


def test_without_llama_cpp_the_export_says_that_it_is_unchecked(for_llama_cpp, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    printed = str(multi_token.export(for_llama_cpp, tmp_path / "my model", format="gguf", load_bits=8))
    assert "unchecked" in printed
    _, _, model, _, mmproj, _ = shlex.split(re.search("llama-server -m .*", printed)[0])
    kinds = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(model).tensors}
    assert (kinds["blk.0.attn_q.weight"], kinds["blk.0.attn_norm.weight"]) == ("Q8_0", "F32")
    assert {"v.boi", "mm.0.weight"} < {tensor.name for tensor in gguf.GGUFReader(mmproj).tensors}


@pytest.mark.parametrize("bits", [16, 8])
def test_a_real_llama_server_sees_and_hears_as_we_do(llama_server, for_llama_cpp, tmp_path, bits):
    report = multi_token.export(for_llama_cpp, tmp_path / "out", format="gguf", load_bits=bits)
    assert [gap.token_ids for gap in report.gaps] == [0, 0, 0]
    is_old = "9222" in subprocess.run([llama_server, "--version"], capture_output=True, text=True).stderr
    assert not is_old or any("30 seconds of silence" in warning for warning in report.warnings)
    assert not is_old or bits == 8 or any("resize pictures" in warning for warning in report.warnings)


def test_a_published_model_cuts_the_tiles_that_its_own_processor_cuts(smolvlm, tmp_path):
    photo = tiny.Image.new("RGB", (900, 500))
    expected = tf.AutoProcessor.from_pretrained(smolvlm)(text="<image>", images=[photo])["pixel_values"][0]
    multi_token.load(smolvlm, max_tiles=1).save_pretrained(tmp_path)
    tiles = [
        len(tiny.prompt_of(multi_token.load(name), tiny.row("<image>", images=[photo])).spans)
        for name in (smolvlm, tmp_path)
    ]
    assert tiles == [len(expected), 1]


def test_a_real_llama_server_runs_a_tuned_smolvlm(llama_server, smolvlm, data, tmp_path):
    folder = tuned(smolvlm, rows_of(data, "image"), tmp_path / "model", target="llama.cpp", max_tiles=4, max_steps=2)
    assert [gap.token_ids for gap in multi_token.export(folder, tmp_path / "out", format="gguf").gaps] == [0, 0]
    with pytest.raises(MultiTokenError, match="always cuts tiles"):
        multi_token.export(smolvlm, tmp_path / "other", format="gguf", max_tiles=1)


CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
REST = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
CASED = r"[^\r\n\p{L}\p{N}]?\p{Lu}*[\p{Ll}\p{Lo}]+|[^\r\n\p{L}\p{N}]?\p{Lu}+"
SPLITS = {
    "llama-bpe": rf"{CONTRACTIONS}|\p{{N}}{{1,3}}|{REST}",
    "qwen2": rf"{CONTRACTIONS}|\p{{N}}|{REST}",
    "tekken": rf"{CASED}|\p{{N}}|{REST}",
}


def tokenizer_like(kind):
    """Trained on the check's own text, so that it has merges which a wrong split would make or miss."""
    backend, alphabet = Tokenizer(models.BPE(byte_fallback=kind not in SPLITS)), pre_tokenizers.ByteLevel.alphabet()
    if kind in SPLITS:
        steps = [
            pre_tokenizers.Split(Regex(SPLITS[kind]), "isolated"),
            pre_tokenizers.ByteLevel(False, use_regex=False),
        ]
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    else:
        backend.pre_tokenizer, alphabet = (
            pre_tokenizers.Metaspace(prepend_scheme=kind),
            list("abcdefghijklmnopqrstuvwxyz"),
        )
    trainer = trainers.BpeTrainer(special_tokens=tiny.SPECIAL, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([text_trial().after[:50], "Hello, how can I help?"], trainer)
    if kind not in SPLITS:
        layout = json.loads(backend.to_str())
        vocabulary = layout["model"]["vocab"]
        vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
        layout["model"]["byte_fallback"], layout["pre_tokenizer"]["split"] = True, False
        backend = Tokenizer.from_str(json.dumps(layout))
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return tf.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=tiny.MISTRAL, **names)


@pytest.mark.parametrize("kind", [*SPLITS, "first", "always"])
def test_each_kind_of_tokenizer_gives_our_ids_in_llama_cpp(llama_server, encoder, tmp_path, kind):
    torch.manual_seed(0)
    tokenizer = tokenizer_like(kind)
    config = tiny.lm_config("qwen" if kind == "qwen2" else "llama", tokenizer, vocab_size=len(tokenizer) + 3)
    tf.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    specs = [{"builder": "image", "encoder": encoder("siglip")}]
    multi_token.create(tmp_path / "base", specs, target="llama.cpp").save_pretrained(tmp_path / "model")
    assert [gap.token_ids for gap in multi_token.export(tmp_path / "model", tmp_path / "out", format="gguf").gaps] == [
        0,
        0,
    ]
    fields = gguf.GGUFReader(tmp_path / "out/model-F16.gguf").fields
    assert kind not in SPLITS or fields["tokenizer.ggml.pre"].contents() == kind


def test_a_planted_fault_fails_the_check_in_transformers_and_leaves_nothing(lm, encoder, tmp_path, monkeypatch):
    specs, real = [{"builder": "image", "encoder": encoder("clip")}], to_transformers._mlp_weights
    multi_token.create(lm(), specs, target="transformers").save_pretrained(tmp_path / "model")
    monkeypatch.setattr(to_transformers, "_mlp_weights", lambda projector, width: real(projector, width, gain=1.1))
    with pytest.raises(MultiTokenError, match="fails its check.*image: 0 token ids"):
        multi_token.export(tmp_path / "model", tmp_path / "out", format="transformers")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("fault", ["norm", "tokenizer", "crash"])
def test_a_planted_fault_fails_the_check_in_llama_cpp(llama_server, for_llama_cpp, tmp_path, monkeypatch, fault):
    if fault == "norm":
        real = mmproj._bare_norm
        monkeypatch.setattr(mmproj, "_bare_norm", lambda *given: {name: -one for name, one in real(*given).items()})
    elif fault == "tokenizer":
        monkeypatch.setattr(
            gguf.GGUFWriter, "add_add_bos_token", lambda self, _: self.add_bool("tokenizer.ggml.add_bos_token", True)
        )
    else:
        monkeypatch.setattr(tokenizer, "_split_name", lambda _: "unheard-of")
    with pytest.raises(MultiTokenError, match="nothing was kept"):
        multi_token.export(for_llama_cpp, tmp_path / "out", format="gguf")
    assert not (tmp_path / "out").exists()
