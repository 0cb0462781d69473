"""Encoders that learn, and media that change at random while they do."""

import json
import shutil

import numpy as np
import pytest
import tiny
import torch
from PIL import Image
from serving_tools import data_uri, post, running
from training_tools import SGD, history, weights

import multi_token
from multi_token.data.augmentation import Augmenter
from multi_token.errors import MultiTokenError
from multi_token.settings.augmentation import Augmentation

PHOTO = tiny.row("<image> What is this?", images=[tiny.png()])


def manifest(folder):
    return json.loads((folder / "multi_token.json").read_text())


def features(model, name, item):
    modality = model.modalities[name]
    with torch.no_grad():
        return modality.encode([modality.decode(item)])[0]


@pytest.mark.parametrize("tuning", ["lora", "full"])
@pytest.mark.slow
def test_what_an_encoder_learned_is_saved_exported_and_served(model, data, tmp_path, tuning):
    items = {"image": tiny.png(), "audio_whisper": tiny.wav()}
    before = {name: features(model, name, item) for name, item in items.items()}
    flags = {"max_steps": 4, "train_encoder": tuning, "encoder_learning_rate": 1e-2, "output_dir": tmp_path / "out"}
    multi_token.train(model, data / "train.jsonl", **flags)
    assert manifest(tmp_path / "out")["format_version"] == 3
    multi_token.export(tmp_path / "out", tmp_path / "export")
    multi_token.load(tmp_path / "out").save_pretrained(tmp_path / "again")
    for folder in ("out", "export", "again"):
        loaded = multi_token.load(tmp_path / folder)
        for name, item in items.items():
            assert not torch.allclose(features(loaded, name, item), before[name], atol=1e-3)
            torch.testing.assert_close(features(loaded, name, item), features(model, name, item))
    with running(tmp_path / "out") as server:
        served = post(server, "/generate", {**PHOTO, "images": [data_uri(tiny.png())]})[1]["output"]
    assert served == model.predict([PHOTO], max_new_tokens=16)[0].text


def test_one_modality_learns_at_its_own_rate_and_only_the_other_is_cached(run, senses, tmp_path):
    modalities, cache = [senses[0], {**senses[1], "train_encoder": "full"}], tmp_path / "cache"
    settings = {**SGD, "modalities": modalities, "max_steps": 1, "per_device_train_batch_size": 6}
    slow, fast, still = (
        weights(run(str(rate), **settings, encoder_learning_rate=rate, feature_cache_dir=str(cache)))
        for rate in (0.1, 0.2, 1e-30)
    )
    assert manifest(tmp_path / "0.1")["tuned_encoders"] == {"image": "full"}
    key = "image.encoder.embeddings.patch_embedding.weight"
    assert (slow[key] - still[key]).abs().max() > 1e-4
    torch.testing.assert_close(fast[key] - still[key], 2 * (slow[key] - still[key]))
    assert len(list(cache.glob("*/*.features"))) == 2  # The two clips.


@pytest.mark.slow
def test_scores_never_come_from_the_features_of_an_earlier_encoder(model, data):
    multi_token.evaluate(model, data / "train.jsonl", max_new_tokens=1)
    for _ in range(2):
        multi_token.train(model, data / "train.jsonl", max_steps=2, train_encoder="full", encoder_learning_rate=1e-2)
        cached, fresh = (
            multi_token.evaluate(model, data / "train.jsonl", max_new_tokens=1, feature_cache=cache)["loss"]
            for cache in (True, False)
        )
        assert cached == pytest.approx(fresh, abs=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"train_encoder": "lora", "augment": True, "dataloader_num_workers": 1},
        {"train_encoder": "full", "augment": True, "streaming": True},
    ],
)
@pytest.mark.slow
def test_a_resumed_run_is_identical(run, tmp_path, settings):
    settings = {**settings, "max_steps": 6, "save_steps": 2, "save_total_limit": 3}
    unbroken = run(**settings)
    shutil.copytree(unbroken / "checkpoint-4", tmp_path / "resumed/checkpoint-4")
    torch.testing.assert_close(weights(run("resumed", **settings)), weights(unbroken), atol=0, rtol=0)
    shutil.copytree(unbroken / "checkpoint-4", tmp_path / "other/checkpoint-4")
    with pytest.raises(MultiTokenError, match="`augment` was"):
        run("other", **{**settings, "augment": False})


def test_gradient_checkpointing_changes_nothing_that_an_encoder_learns(run):
    settings = {**SGD, "train_encoder": "full", "encoder_learning_rate": 0.1, "per_device_train_batch_size": 6}
    plain, saving = run("plain", **settings), run("saving", **settings, gradient_checkpointing=True)
    torch.testing.assert_close(weights(saving), weights(plain), atol=1e-4, rtol=1e-3)


@pytest.mark.slow
def test_lora_goes_on_learning_and_can_be_merged_to_learn_in_full(run):
    first = run("first", train_encoder="lora", encoder_learning_rate=1e-2)
    start = {"model_lora_path": str(first), "model_name_or_path": None}
    assert manifest(run("second", **start))["tuned_encoders"] == {"image": "lora", "audio_whisper": "lora"}
    expected = features(multi_token.load(first), "image", tiny.png())
    for name, tuning in (("frozen", "none"), ("merged", "full")):
        later = run(
            name, **start, train_encoder=tuning, **({"encoder_learning_rate": 1e-12} if name == "merged" else {})
        )
        torch.testing.assert_close(features(multi_token.load(later), "image", tiny.png()), expected, atol=1e-4, rtol=0)


@multi_token.register_modality("own_module")
class OwnModule(multi_token.Modality):
    media_type, feature_size = "value", 8

    def __init__(self, settings, device):
        super().__init__(settings, device)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.layer = torch.nn.Linear(2, 8)

    def encode(self, items):
        return [self.layer(torch.tensor([item])) for item in items]


@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_a_plugins_own_module_learns(lm, tmp_path, tuning):
    model, item = tiny.build(lm(), "own_module"), [1.0, 2.0]
    before, rows = features(model, "own_module", item), [tiny.row("<own_module>", "red", own_modules=[item])]
    multi_token.train(model, rows, max_steps=3, train_encoder=tuning, encoder_learning_rate=0.1, output_dir=tmp_path)
    after = features(multi_token.load(tmp_path), "own_module", item)
    assert not torch.allclose(after, before, atol=1e-2)
    torch.testing.assert_close(after, features(model, "own_module", item))


def test_an_encoder_that_cannot_learn_is_refused(lm, encoder, monkeypatch):
    flags = {"max_steps": 1, "train_encoder": "full"}
    with pytest.raises(MultiTokenError, match="Remove --train_encoder"):
        multi_token.train(
            tiny.build(lm(), {"builder": "vector", "size": 1}), [tiny.row("<vector>", "a", vectors=[[1]])], **flags
        )
    transcribing = tiny.build(lm(), {"builder": "speech", "encoder": encoder("whisper"), "transcript": True})
    with pytest.raises(MultiTokenError, match="transcripts"):
        multi_token.train(transcribing, [tiny.row("<speech>", "a", speech_audios=[tiny.wav()])], **flags)
    monkeypatch.setattr(OwnModule, "encode", torch.no_grad()(OwnModule.encode))
    with pytest.raises(MultiTokenError, match="gives no gradients"):
        multi_token.train(
            tiny.build(lm(), "own_module"), [tiny.row("<own_module>", "a", own_modules=[[1.0, 2.0]])], **flags
        )


@pytest.mark.slow
def test_augmentation_changes_training_and_never_evaluation(run, recipe):
    settings = {
        "eval_dataset_path": recipe["dataset_path"],
        "learning_rate": 1e-30,
        "logging_steps": 4,
        "save_steps": 4,
    }
    plain, changed = run("plain", **settings), run("changed", **settings, augment=True)
    assert history(changed, "loss") != history(plain, "loss")
    assert history(changed, "eval_loss") == history(plain, "eval_loss")
    with pytest.raises(MultiTokenError, match="jitter does not apply"):
        run("refused", augment=["crop", "jitter"])


def changed(modality, content, asked, number):
    return Augmenter({modality.settings.name: Augmentation.model_validate(asked)}, 0).draw(number)(modality, content)


def test_a_picture_is_flipped_only_if_that_is_asked_for(encoder):
    modality, ramp = (
        tiny.modality(builder="image", encoder=encoder("vit")),
        Image.radial_gradient("L").crop((128, 128, 200, 200)),
    )

    def darkest_corners(asked):
        pictures = (np.asarray(changed(modality, ramp, asked, number))[..., 0] for number in range(40))
        return {int(pixels[:: len(pixels) - 1, :: len(pixels) - 1].argmin()) for pixels in pictures}

    assert darkest_corners(True) == {0}
    assert darkest_corners(["flip"]) == {0, 1}
    assert darkest_corners(["flip_vertical"]) == {0, 2}
    assert darkest_corners(["rotate"]) == {0, 1, 2, 3}


def test_a_change_of_speed_keeps_the_pitch(encoder):
    modality, lengths = tiny.modality(builder="speech", encoder=encoder("whisper")), set()
    for number in range(5):
        samples, rate = changed(modality, tiny.wav(1000, 1), {"speed": 0.2}, number)
        assert np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples) == pytest.approx(1000, abs=5)
        lengths.add(len(samples))
    assert len(lengths) == 5
    assert 16_000 / 1.2 <= min(lengths) < max(lengths) <= 16_000 / 0.8


def test_all_frames_of_a_video_change_alike(encoder):
    modality = tiny.modality(builder="video", encoder=encoder("vit"), frames=3)
    frame = Image.radial_gradient("L").convert("RGB")
    first, second, third = changed(modality, [frame] * 3, True, 0).frames
    assert first == second == third != frame
