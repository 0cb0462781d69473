import os
import re
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from processes import start_command
from tiny import train

import multi_token
from multi_token.errors import InputError, MultiTokenError
from multi_token.loading import language_model

ITEMS = {
    "image": lambda: [tiny.png("red"), tiny.png("blue", (20, 50))],
    "audio": lambda: [tiny.wav(300, 1), tiny.wav(900, 20)],
    "video": lambda: [tiny.video(12), tiny.video(3)],
    "text": lambda: ["a short text", "a much longer text " * 9],
    "vector": lambda: [[1, 2, 3], [[1, 2, 4], [4, 5, 6], [7, 8, 9]]],
}
# Builder, encoder, settings, and the token count of the first item.
CASES = [
    ("audio_whisper", "whisper", {}, 7),
    ("audio_whisper", "whisper", {"window": "full", "factor": 5}, 10),
    ("sound", "whisper", {"tokens": 3}, 3),
    ("speech", "wav2vec2", {"layer": 1}, 7),
    ("sound", "wav2vec2", {"pooling": "mean"}, 4),
    ("speech", "whisper", {"projector": "resampler", "tokens": 5}, 5),
    ("audio_clap", "clap", {}, 5),
    ("sound", "clap", {}, 5),
    ("vision_clip", "clip", {}, 16),
    ("vision_clip_pool", "clip", {}, 10),
    ("image", "clip", {"projector": "pixel_shuffle"}, 4),
    ("image", "siglip", {"tokens": 6}, 6),
    ("image", "dinov2", {"pooling": "cls", "tokens": 2}, 2),
    ("image", "vit", {"pooling": "cls"}, 4),
    ("video", "siglip", {"frames": 3}, 12),
    ("video_xclip", "xclip", {}, 10),
    ("video", "xclip", {}, 10),
    ("document", "bert", {}, 4),
    ("document_gte", "bert", {}, 4),
    ("document_gte_x16", "bert", {}, 32),
    ("vector", None, {"size": 3}, 4),
    ("vector", None, {"size": 3, "projector": "mlp"}, 1),
]


def ask(modality, *items):
    return tiny.row(modality.settings.placeholder * len(items), **{modality.settings.data_key: list(items)})


@pytest.mark.parametrize(("builder", "kind", "settings", "tokens"), CASES)
@pytest.mark.slow
def test_each_builder_counts_encodes_and_reloads(lm, encoder, tmp_path, builder, kind, settings, tokens):
    model = tiny.build(lm(), {"builder": builder, "encoder": kind and encoder(kind), **settings}, save_to=tmp_path)
    modality = model.processor.modalities[builder]
    items = ITEMS[modality.media_type]()
    together = tiny.prompt_of(model, ask(modality, *items))
    (spans,) = model.project([together.spans])
    assert spans[0]["length"] == tokens
    assert [len(span["embeddings"]) for span in spans] == [span["length"] for span in spans]
    assert not torch.allclose(spans[0]["embeddings"][0], spans[1]["embeddings"][0])
    reloaded = multi_token.load(tmp_path)
    for item, span in zip(items, spans, strict=True):  # Alone, an item has the features that it had in a batch.
        ((alone,),) = reloaded.project([tiny.prompt_of(reloaded, ask(modality, item)).spans])
        torch.testing.assert_close(alone["embeddings"], span["embeddings"], atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("kind", ["whisper", "wav2vec2", "clap"])
def test_long_audio_is_heard_to_its_end(encoder, kind):
    modality = tiny.modality(builder="speech", encoder=encoder(kind))
    rate = modality.sampling_rate
    first = tiny.tone(300, 45, rate)
    second = np.concatenate([first[: 35 * rate], tiny.tone(2000, 10, rate)])
    clips = [first, second, *(tiny.tone(300, seconds, rate) for seconds in (0.01, 30, 30.01))]
    features = modality.encode(clips)
    assert [len(rows) for rows in features] == [modality.count_rows(clip) for clip in clips]
    assert not torch.allclose(features[0][-1], features[1][-1])


def test_whispers_full_window_is_the_stock_encoder(encoder):
    whisper = tiny.modality(builder="audio_whisper", encoder=encoder("whisper"), window="full")
    stock = whisper.encoder(whisper.spectrogram([tiny.tone()])["input_features"]).last_hidden_state[0, :25]
    torch.testing.assert_close(whisper.encode([tiny.tone()])[0], stock)


def test_the_transcript_stands_as_text_after_the_acoustic_tokens(lm, encoder):
    model = tiny.build(lm(), {"builder": "speech", "encoder": encoder("whisper"), "transcript": True})
    prompt = tiny.prompt_of(model, tiny.row("<speech>", speech_audios=[tiny.wav()]))
    (span,) = prompt.spans
    assert (transcript := span["media"]["note"])
    assert model.processor.prompt_builder.decode(prompt.ids[span["start"] + span["length"] :]).startswith(
        f' "{transcript}"'
    )


def test_a_long_document_is_split_and_nothing_is_cut(encoder):
    document = tiny.modality(builder="document", encoder=encoder("bert"))
    chunks = document.decode(text := "every word counts " * 20)
    assert len(chunks) == 10
    assert {(chunk[0], chunk[-1]) for chunk in chunks} == {(2, 3)}
    assert [token for chunk in chunks for token in chunk[1:-1]] == document.tokenizer.encode(
        text, add_special_tokens=False
    )


def test_vectors_need_no_code_and_a_wrong_width_names_its_row(lm, tmp_path):
    np.save(tmp_path / "v.npy", np.ones(249))
    rows = [tiny.row("<vector>", "red", vectors=item) for item in ([0.5] * 249, "v.npy", [[1.0] * 249], [0.5] * 248)]
    run = {
        "model_name_or_path": lm(),
        "modality_builder": "vector",
        "max_steps": 1,
        "output_dir": str(tmp_path / "out"),
    }
    with pytest.raises(MultiTokenError, match="line 4.*248 numbers.*249"):
        train({**run, "dataset_path": tiny.write_jsonl(tmp_path / "rows.jsonl", rows)})
    model = multi_token.load(train({**run, "dataset_path": tiny.write_jsonl(tmp_path / "rows.jsonl", rows[:3])}))
    assert model.processor.modalities["vector"].feature_size == 249


def test_a_npy_file_is_never_unpickled(lm, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    np.save(tmp_path / "objects.npy", np.array([MakesFolder()]), allow_pickle=True)
    with pytest.raises(InputError, match="not a .npy file"):
        tiny.build(lm(), {"builder": "vector", "size": 1}).chat("<vector>", vectors=[tmp_path / "objects.npy"])
    assert not (tmp_path / "unpickled").exists()


def test_one_model_can_have_two_image_encoders(lm, encoder):
    second = {"builder": "image", "name": "depth", "encoder": encoder("vit"), "tokens": 2}
    first = {"builder": "image", "encoder": encoder("clip")}
    with pytest.raises(MultiTokenError, match="placeholder <image>"):
        tiny.build(lm(), first, second)
    model = tiny.build(lm(), first, {**second, "placeholder": "<depth>", "data_key": "depths"})
    prompt = tiny.prompt_of(model, tiny.row("<depth><image>", images=[tiny.png()], depths=[tiny.png()]))
    assert [(span["media"]["modality"], span["length"]) for span in prompt.spans] == [("depth", 2), ("image", 16)]


@pytest.mark.parametrize(
    ("builder", "kind", "settings", "message"),
    [
        ("image", "whisper", {}, "image processor"),
        ("speech", "clip", {}, "audio"),
        ("document", "vit", {}, "tokenizer|text"),
        ("audio_whisper", "wav2vec2", {}, "speech builder"),
        ("image", "clip", {"layer": 9}, "layers 0 to 2"),
        ("image", "clip", {"projector": "pixel_shuffle", "factor": 3}, "divides by 3"),
        ("image", "clip", {"poolng": "cls"}, "Did you mean pooling"),
        ("image", "clip", {"pooling": "none", "tokens": 3}, "tokens needs"),
        ("imgae", None, {}, "Did you mean image"),
        ("imagebind", None, {}, "pip install git"),
    ],
)
def test_what_cannot_work_is_refused_before_the_lm_loads(lm, encoder, monkeypatch, builder, kind, settings, message):
    monkeypatch.setattr(language_model, "load_base", lambda *_: pytest.fail("the LM was loaded"))
    with pytest.raises(MultiTokenError, match=message):
        tiny.build(lm(), {"builder": builder, "encoder": kind and encoder(kind), **settings})


def test_imagebind_routes_each_kind_to_a_stand_in_of_the_package(lm, tmp_path, monkeypatch):
    class StandIn(torch.nn.Module):
        def forward(self, inputs):
            return {kind: value.expand(1, 1024) for kind, value in inputs.items()}

    def size_of_file(paths, _):
        return torch.tensor(float(Path(paths[0]).read_bytes()[1]))

    package = types.ModuleType("imagebind")
    package.__spec__ = types.SimpleNamespace()
    package.data = types.SimpleNamespace(
        load_and_transform_vision_data=size_of_file,
        load_and_transform_audio_data=size_of_file,
        load_and_transform_text=lambda texts, _: torch.tensor(float(len(texts[0]))),
    )
    builder = types.SimpleNamespace(imagebind_huge=lambda pretrained: StandIn())
    monkeypatch.setitem(sys.modules, "imagebind", package)
    monkeypatch.setitem(sys.modules, "imagebind.models", types.SimpleNamespace(imagebind_model=builder))
    (tmp_path / "a.png").write_bytes(tiny.png())
    (tmp_path / "a.wav").write_bytes(tiny.wav())
    model = tiny.build(lm(), {"builder": "imagebind"}, save_to=tmp_path / "model")
    items = [str(tmp_path / "a.png"), str(tmp_path / "a.wav"), "a dog"]
    spans = model.processor.encode([tiny.prompt_of(model, tiny.row("<imagebind>" * 3, imagebinds=items))])[0].spans
    assert [(span["length"], span["media"]["features"][0, 0]) for span in spans] == [
        (4, ord("P")),
        (4, ord("I")),
        (4, 5),
    ]
    monkeypatch.delitem(sys.modules, "imagebind")
    with pytest.raises(MultiTokenError, match="pip install"):
        multi_token.load(tmp_path / "model")


@pytest.mark.slow
def test_the_docs_own_modality_trains_and_loads_by_plugin_or_entry_point(lm, data, tmp_path, monkeypatch):
    page = (tiny.ROOT / "docs/plugins.md").read_text()
    (plugin := tmp_path / "colour_plugin.py").write_text(re.search(r"```python\n(.*?)```", page, re.S)[1])
    rows = [tiny.row("<colours>", colour, photos=[str(data / f"{colour}.png")]) for colour in ("red", "blue")]
    flags = [
        "--plugin",
        plugin,
        "--model_name_or_path",
        lm(),
        "--modality_builder",
        "colours",
        "--max_steps",
        "60",
        "--learning_rate",
        "1e-2",
    ]
    flags += ["--dataset_path", tiny.write_jsonl(tmp_path / "rows.jsonl", rows), "--output_dir", tmp_path / "out"]
    (process := start_command(["train", *map(str, flags)])).join()
    assert process.exitcode == 0
    with pytest.raises(MultiTokenError, match="--plugin"):
        multi_token.load(tmp_path / "out")
    (installed := tmp_path / "colour_plugin-1.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: colour-plugin\nVersion: 1\n")
    (installed / "entry_points.txt").write_text("[multi_token.modalities]\ncolours = colour_plugin:Colours\n")
    monkeypatch.syspath_prepend(tmp_path)
    model = multi_token.load(tmp_path / "out")
    assert [model.chat("<colours>", photos=[data / f"{colour}.png"]) for colour in ("red", "blue")] == ["red", "blue"]


def vit(folder, height, width, kind="ViT"):
    config = getattr(tiny.tf, f"{kind}Config")(
        **tiny.LAYERS, image_size=height if height == width else (height, width), patch_size=8
    )
    getattr(tiny.tf, f"{kind}Model")(config).save_pretrained(folder)
    tiny.write_preprocessor(folder, image_processor_type="ViTImageProcessor", size={"height": height, "width": width})
    return str(folder)


NOISE = np.random.default_rng(0).integers(0, 255, (50, 50, 3), np.uint8)


def test_a_masked_autoencoder_sees_every_patch_in_order(tmp_path):
    modality = tiny.modality(builder="image", encoder=vit(tmp_path, 32, 32, "ViTMAE"), pooling="none")
    first, second = modality.encode([pixels := modality.decode(NOISE)] * 2)
    stock = tiny.tf.ViTMAEModel.from_pretrained(tmp_path, mask_ratio=0.0)(torch.tensor(pixels)[None])
    torch.testing.assert_close(
        [first, second], [stock.last_hidden_state[0, 1:][stock.ids_restore[0]]] * 2, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("grid", [(4, 8), (2, 8), (8, 2)])
def test_patches_are_pooled_and_shuffled_in_their_real_grid(lm, tmp_path, caplog, grid):
    spec = {"builder": "image", "encoder": vit(tmp_path / "vit", 8 * grid[0], 8 * grid[1])}
    pooled = tiny.modality(**spec, tokens=4)
    pixels = pooled.decode(NOISE)
    patches = pooled.encoder(torch.tensor(pixels)[None]).last_hidden_state[0, 1:].unflatten(0, grid)
    quarters = [part.mean((0, 1)) for half in patches.chunk(2, 0) for part in half.chunk(2, 1)]
    torch.testing.assert_close(pooled.encode([pixels])[0], torch.stack(quarters))
    tiny.build(lm(), {**spec, "projector": "pixel_shuffle"}, save_to=tmp_path / "model")
    (projector,) = multi_token.load(tmp_path / "model").projectors
    torch.testing.assert_close(projector.group([patches.flatten(0, 1)])[0][0], patches[:2, :2].flatten())
    assert not caplog.text


def test_digital_silence_has_an_empty_transcript(encoder):
    whisper = tiny.modality(builder="speech", encoder=encoder("whisper"), transcript=True)
    texts = whisper.transcribe([np.zeros(8_000, np.float32), tiny.tone(), np.full(8_000, 0.1, np.float32)])
    assert [bool(text) for text in texts] == [False, True, False]


@pytest.mark.slow
def test_a_quiet_room_has_no_words_and_quiet_speech_is_heard():
    from multi_token.cli.spoken_digits import load_voices, speak

    rng, whisper = (
        np.random.default_rng(0),
        tiny.modality(builder="speech", encoder="openai/whisper-tiny", transcript=True),
    )
    speech = speak(load_voices()[0], "The weather is fine today.", rng)
    room = np.convolve(rng.standard_normal(48_000), np.ones(8), "same").astype(np.float32) * 1e-3
    knocks = room + np.isin(np.arange(48_000) // 200, (40, 150)) * rng.standard_normal(48_000).astype(np.float32) * 0.2
    long = np.concatenate([speech, np.tile(room, 12)])
    *silent, quiet, followed = whisper.transcribe([room, knocks, speech * 3e-4 / np.abs(speech).max(), long])
    assert silent == ["", ""]
    assert [text.lower().strip(".") for text in (quiet, followed)] == ["the weather is fine today"] * 2
