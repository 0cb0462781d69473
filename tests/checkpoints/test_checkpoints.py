import base64
import hashlib
import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from serving_tools import mock_server

import multi_token
from multi_token.checkpoints.hub import read_zoo
from multi_token.checkpoints.manifest import read_manifest, verify_files
from multi_token.cli.main import main
from multi_token.digests import file_hash
from multi_token.errors import MultiTokenError
from multi_token.inference.frontend import frontend_of
from multi_token.loading import hardware, language_model

PHOTO = tiny.row("<image> What is this?", images=[tiny.png("blue")])


@pytest.fixture
def copy(trained, tmp_path):
    return Path(shutil.copytree(trained, tmp_path / "renamed", ignore=shutil.ignore_patterns("checkpoint-*")))


def edit_manifest(folder, change):
    manifest = json.loads((folder / "multi_token.json").read_text())
    change(manifest)
    (folder / "multi_token.json").write_text(json.dumps(manifest))


def test_a_renamed_copy_answers_the_same_merged_or_not(trained, copy):
    for model in (multi_token.load(copy), multi_token.load(trained, merge_adapter=False)):
        assert model.chat("<image> What is this?", images=PHOTO["images"], repetition_penalty=1.01) == "blue"
        assert model.chat("What is this?") == "this <sensor>"  # An added special token keeps its id.


@pytest.mark.parametrize("file", ["projectors.safetensors", "adapter_model.safetensors"])
def test_a_lost_tensor_or_file_is_an_error(copy, file, monkeypatch):
    tensors = load_file(copy / file)
    lost = min(tensors)
    save_file({key: value.clone() for key, value in tensors.items() if key != lost}, copy / file)
    with pytest.raises(MultiTokenError, match=f"{file} does not match its hash"):
        multi_token.load(copy)
    edit_manifest(copy, lambda manifest: manifest["files"].update({file: file_hash(copy / file)}))
    with pytest.raises(MultiTokenError, match=lost.partition(".")[2]):
        multi_token.load(copy)
    (copy / file).unlink()
    monkeypatch.setattr(language_model, "read_config", lambda *_: pytest.fail("the base was touched"))
    with pytest.raises(MultiTokenError, match=f"lacks {file}"):
        multi_token.load(copy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest.update(format_version=99), "format 99.*Upgrade"),
        (lambda manifest: manifest["files"].update({"../secret": "0"}), "inside the checkpoint"),
        (lambda manifest: manifest["modalities"][0].update(builder="os:system"), "no modality builder"),
    ],
)
def test_a_manifest_cannot_reach_outside_its_folder_or_format(copy, change, message):
    edit_manifest(copy, change)
    with pytest.raises(MultiTokenError, match=message):
        multi_token.load(copy)


def test_an_adapter_cannot_name_a_module_to_import(copy):
    config = json.loads((file := copy / "adapter_config.json").read_text())
    file.write_text(json.dumps({**config, "megatron_config": {"a": 1}, "megatron_core": "this"}))
    edit_manifest(copy, lambda manifest: manifest["files"].update({file.name: file_hash(file)}))
    with pytest.raises(MultiTokenError, match="not a plain LoRA adapter"):
        multi_token.load(copy)


def test_a_plain_lm_is_refused_and_another_base_draws_a_warning(trained, lm, tmp_path, caplog):
    with pytest.raises(MultiTokenError, match="plain llama model"):
        multi_token.load(lm())
    multi_token.load(trained, model_name_or_path=shutil.copytree(lm(), tmp_path / "same"))
    assert not caplog.text
    multi_token.load(trained, model_name_or_path=tiny.make_lm(tmp_path / "other", seed=1))
    assert "not those of the base" in caplog.text


@pytest.mark.parametrize("weight", ["model.embed_tokens.weight", "model.layers.1.mlp.up_proj.weight"])
def test_a_base_whose_weights_have_changed_is_refused_until_it_is_named(lm, tmp_path, weight):
    base = shutil.copytree(lm(), tmp_path / "base")
    tiny.build(base, {"builder": "vector", "size": 1}, save_to=tmp_path / "model")
    tf.AutoModelForCausalLM.from_pretrained(lm()).save_pretrained(base, max_shard_size="40KB")
    (base / "model.safetensors").unlink(missing_ok=True)
    multi_token.load(tmp_path / "model")
    changed = tf.AutoModelForCausalLM.from_pretrained(lm())
    changed.get_parameter(weight).data += 0.01
    changed.save_pretrained(base, max_shard_size="40KB")
    with pytest.raises(MultiTokenError, match="not those of the base.*--model_name_or_path"):
        multi_token.load(tmp_path / "model")
    multi_token.load(tmp_path / "model", model_name_or_path=base)


def test_a_base_with_a_missing_tokenizer_or_weight_is_refused(tmp_path, senses):
    base = tiny.make_lm(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    save_file(
        {key: value.clone() for key, value in weights.items() if key != "model.norm.weight"},
        tmp_path / "model.safetensors",
    )
    with pytest.raises(MultiTokenError, match="model.norm.weight"):
        tiny.build(base, *senses)
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(MultiTokenError, match="no tokenizer"):
        tiny.build(base, *senses)


def test_a_model_too_large_is_refused_with_the_options(trained, monkeypatch):
    monkeypatch.setattr(hardware, "free_memory", lambda _: 100_000)
    with pytest.raises(MultiTokenError, match="needs about .* GB.*--load_bits.*16 bits.*4 bits"):
        multi_token.load(trained, device="cpu")
    assert multi_token.load(trained, load_bits=16, device="cpu").chat("What is this?") == "this <sensor>"


@pytest.mark.parametrize(("bits", "tolerance"), [(16, 0.02), (8, 0.1), (4, 0.5)])
def test_fewer_bits_keep_what_the_adapter_learned(trained, bits, tolerance):
    exact, model = tiny.logits_of(multi_token.load(trained), PHOTO), multi_token.load(trained, load_bits=bits)
    assert 0 < (tiny.logits_of(model, PHOTO) - exact).norm() < tolerance * exact.norm()
    assert model.chat("<image> What is this?", images=PHOTO["images"]) == "blue"
    if bits == 4:  # bitsandbytes rounds first, and an adapter is never merged into quantised weights.
        model = multi_token.load(trained, load_bits=bits, merge_adapter=False)
        assert model.chat("<image> What is this?", images=PHOTO["images"]) == "blue"
        assert any("lora_A" in name for name, _ in model.named_parameters())


def test_export_is_an_ordinary_merged_model_and_still_a_checkpoint(trained, tmp_path, capsys):
    command = ["export", "--model_lora_path", str(trained), "--output_dir", str(tmp_path / "out")]
    assert main([*command, "--load_bits", "4"]) == 1
    assert main(command) == 0
    printed = capsys.readouterr().out
    assert "changed a logit by at most" in printed
    assert "llama.cpp will not run the projectors" in printed
    assert main(command) == 1
    moved, ours = shutil.move(tmp_path / "out", tmp_path / "moved"), multi_token.load(trained, merge_adapter=False)
    index = json.loads((tmp_path / "moved/model.safetensors.index.json").read_text())  # By which vLLM picks its files.
    assert set(index["weight_map"].values()) == {"model.safetensors"}
    ids = torch.tensor([tiny.prompt_of(ours, tiny.row("What is this?")).ids])
    torch.testing.assert_close(
        tf.AutoModelForCausalLM.from_pretrained(moved)(ids).logits, ours(ids).logits, atol=1e-3, rtol=0
    )
    torch.testing.assert_close(
        tiny.logits_of(multi_token.load(moved), PHOTO), tiny.logits_of(ours, PHOTO), atol=1e-3, rtol=0
    )


def blob_id(content):
    return hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest()


def mock_hub(files):
    commit = "a" * 40

    def respond(request):
        path = request.path.partition("?")[0]
        if path == "/api/repos/create":
            request.server.created = json.loads(request.body)
            request.reply(200, {"url": f"{request.server.url}/me/model"})
        elif "/preupload/" in path:
            asked = json.loads(request.body)["files"]
            request.reply(
                200,
                {"files": [{"path": file["path"], "uploadMode": "regular", "shouldIgnore": False} for file in asked]},
            )
        elif "/commit/" in path:
            lines = [line["value"] for line in map(json.loads, request.body.splitlines()) if line["key"] == "file"]
            files.update({line["path"]: base64.b64decode(line["content"]) for line in lines})
            request.reply(200, {"commitUrl": f"{request.server.url}/me/model/commit/{commit}", "commitOid": commit})
        elif "/resolve/" in path and (name := path.split("/", 5)[5]) in files:
            request.reply(200, files[name], **{"X-Repo-Commit": commit, "ETag": blob_id(files[name])})
        elif "/resolve/" in path:
            request.reply(404, **{"X-Error-Code": "EntryNotFound"})
        elif "/tree/" in path:
            request.reply(
                200,
                [
                    {"type": "file", "path": name, "size": len(data), "oid": blob_id(data)}
                    for name, data in files.items()
                ],
            )
        else:
            request.reply(200, {"id": "me/model", "sha": commit, "siblings": [{"rfilename": name} for name in files]})

    return mock_server(respond)


EACH_COMMAND = """
import contextlib, json, runpy, sys
for line in sys.stdin:
    sys.argv = json.loads(line)
    with contextlib.suppress(SystemExit):
        runpy.run_path(sys.argv[0], run_name="__main__")
    print("(done)")
"""


@pytest.mark.slow
def test_upload_sends_exactly_the_manifest_and_the_copy_answers(copy, data, tmp_path):
    (copy / "notes.txt").write_text("private")
    files, scripts = {}, tiny.ROOT / "scripts"
    with mock_hub(files) as hub:
        environment = {**os.environ, "HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_TOKEN": "none"}

        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        # One process runs all the commands, since the hub's address is read on import.
        with subprocess.Popen([sys.executable, "-uc", EACH_COMMAND], env=environment, **pipes) as process:

            def run(*words):
                print(json.dumps(list(map(str, words))), file=process.stdin, flush=True)
                return "".join(itertools.takewhile(lambda line: line != "(done)\n", process.stdout))

            upload = (scripts / "upload_model.py", "-r", "me/model", "-m", copy)
            assert "is public" in run(*upload)
            assert hub.created.get("private", hub.created.get("visibility") == "private")
            assert not files
            assert "Uploaded to me/model" in run(*upload, "--public")
            assert files.keys() == {"multi_token.json", *read_manifest(copy / "multi_token.json").files}
            chat = (tiny.ROOT / "multi_token/__main__.py", "chat", "--model_lora_path", "me/model")
            assert run(*chat, "<image> What is this?", data / "red.png").splitlines()[-1] == "red"
            (copy / "adapter_model.safetensors").unlink()
            hub.seen.clear()
            assert "lacks adapter_model.safetensors" in run(*upload)
            assert not hub.seen


def test_the_zoos_own_checkpoints_are_whole_and_small(capsys):
    ours = [Path(entry.location) for entry in read_zoo().values() if entry.run and "/" not in entry.source]
    assert ours
    for folder in ours:
        verify_files(folder, read_manifest(folder / "multi_token.json"))
        assert sum(file.stat().st_size for file in folder.iterdir()) <= 8e6
    assert main(["zoo"]) == 0
    assert capsys.readouterr().out.count("Mistral-7B-Instruct-v0.1") == 10


@pytest.mark.slow
def test_a_real_model_in_8_bits_passes_the_engines_check():
    assert frontend_of(multi_token.load("smol-digits", load_bits=8, device="cpu")).engine.name == "batching"


@pytest.mark.slow
def test_smol_omni_answers_a_spoken_question():
    import numpy as np

    from multi_token.cli.spoken_digits import load_voices, speak

    clip = speak(load_voices()[0], "What is the capital of France?", np.random.default_rng(0))
    assert "Paris" in multi_token.load("smol-omni").chat("<speech>", speech_audios=[(clip, 16_000)], max_new_tokens=16)
