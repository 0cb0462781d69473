"""Any encoder, by its name alone."""

import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
import transformers as tf
from families import FAMILIES, TEXT, VISION, VIT, make_family
from PIL import Image
from serving_tools import data_uri, post, running

import multi_token
from multi_token.errors import MultiTokenError
from multi_token.media.video import decode_video
from multi_token.modalities.pretrained import load_part

ITEMS = {
    "image": lambda: [data_uri(tiny.png("red")), data_uri(tiny.png("blue", (20, 50)))],
    "audio": lambda: [data_uri(tiny.wav(300, 0.4)), data_uri(tiny.wav(2000, 0.9))],
    "video": lambda: [data_uri(tiny.video(30)), data_uri(tiny.video(3))],
    "text": lambda: ["A C", "D E E A " * 30],
}


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.slow
def test_each_family_trains_and_serves(lm, tmp_path, name):
    model = tiny.build(lm(), make_family(tmp_path / "encoder", name))
    (modality,) = model.modalities.values()
    own, items = modality.settings, ITEMS[modality.media_type]()
    questions = [tiny.row(own.placeholder, **{own.data_key: [item]}) for item in items]
    rows = [tiny.row(own.placeholder, word, **{own.data_key: [item]}) for item, word in zip(items, "ab", strict=True)]
    before = model(**model.prepare(rows)).loss
    multi_token.train(model, rows, max_steps=4, learning_rate=3e-3, train_encoder="lora", output_dir=tmp_path / "out")
    assert model(**model.prepare(rows)).loss < before
    first, second = (tiny.logits_of(model, question)[-1] for question in questions)
    assert not torch.allclose(first, second)
    with running(tmp_path / "out") as server:
        served = [post(server, "/generate", {**question, "max_new_tokens": 3})[1]["output"] for question in questions]
    assert served == [answer.text for answer in model.predict(questions, max_new_tokens=3)]


def test_the_manual_lists_every_family():
    page = (tiny.ROOT / "docs/modalities.md").read_text()
    rows = re.findall(r"^\| (?:`\w+`(?:, )?)+ \| (.*?) \|", page.partition("## Encoders")[2].partition("\n#")[0], re.M)
    assert {name.strip("*") for row in rows for name in row.split(", ")} == set(FAMILIES)


@pytest.mark.parametrize("name", ["VideoMAE", "ViViT", "TimeSformer", "V-JEPA 2"])
def test_a_video_encoder_sees_the_order_of_frames(tmp_path, name):
    modality = tiny.modality(**make_family(tmp_path, name), pooling="none")
    frames = [np.random.default_rng(seed).integers(0, 255, (32, 32, 3), np.uint8) for seed in range(4)]
    forwards, backwards = modality.encode([modality.decode(frames), modality.decode(frames[::-1])])
    assert len(forwards) == 16 * (4 if name == "TimeSformer" else 2)
    assert not torch.allclose(forwards[:16], backwards[:16], atol=1e-3)


def test_frames_get_the_pixels_of_the_encoders_own_processor(tmp_path):
    values = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    spec = make_family(tmp_path, "VideoMAE")
    stock = tf.VideoMAEImageProcessorPil.from_pretrained(tmp_path, **values)
    stock.save_pretrained(tmp_path)
    expected = stock(decode_video(tiny.video(), 4))["pixel_values"][0]
    np.testing.assert_allclose(tiny.modality(**spec).decode(tiny.video()), expected, atol=1e-5)


def test_siglip_2_keeps_each_pictures_shape(tmp_path):
    modality = tiny.modality(**make_family(tmp_path, "SigLIP 2"), pooling="none")
    items = [modality.decode(Image.new("RGB", size, "red")) for size in ((64, 16), (30, 50))]
    assert [item["spatial_shapes"].tolist() for item in items] == [[[2, 8]], [[5, 3]]]
    together = modality.encode(items)
    assert [len(rows) for rows in together] == [modality.count_rows(item) for item in items] == [16, 15]
    torch.testing.assert_close(together[1], modality.encode(items[1:])[0], atol=1e-5, rtol=1e-4)


def test_a_tower_is_taken_out_of_a_larger_model(tmp_path):
    config = tf.Gemma3Config(
        text_config={**TEXT, "num_key_value_heads": 2}, vision_config=VISION, mm_tokens_per_image=4
    )
    stock = tf.Gemma3ForConditionalGeneration(config).eval()
    stock.save_pretrained(tmp_path)
    VIT(tmp_path)
    for choice in ({}, {"tower": "vision_tower"}):
        modality = tiny.modality(builder="image", encoder=tmp_path, pooling="none", **choice)
        pixels = modality.decode(tiny.png())
        expected = stock.model.vision_tower(torch.tensor(pixels)[None]).last_hidden_state[0]
        torch.testing.assert_close(modality.encode([pixels])[0], expected)
    with pytest.raises(MultiTokenError, match="no part eyes, only: vision_tower"):
        tiny.modality(builder="image", encoder=tmp_path, tower="eyes")


def test_an_encoder_that_draws_at_random_is_refused(encoder, monkeypatch):
    forward = tf.Dinov2Model.forward
    monkeypatch.setattr(
        tf.Dinov2Model,
        "forward",
        lambda self, pixel_values, **options: forward(self, pixel_values + torch.randn_like(pixel_values), **options),
    )
    with pytest.raises(MultiTokenError, match="other features each time"):
        tiny.modality(builder="image", encoder=encoder("dinov2"))


def test_an_encoder_that_needs_a_missing_package_says_so(monkeypatch):
    def from_pretrained(*_, **__):
        raise ImportError("TimmWrapperModel requires the timm library")

    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(MultiTokenError, match=r"^resnet needs timm, for an encoder.*pip install timm$"):
        load_part(SimpleNamespace(from_pretrained=from_pretrained), "resnet", None, what="an encoder")


def test_a_timm_model_works(lm):
    spec = {"builder": "image", "encoder": "timm/resnet18.a1_in1k", "tokens": 4}
    model = tiny.build(lm(), spec)
    red, blue = (tiny.logits_of(model, tiny.row("<image>", images=[tiny.png(name)])) for name in ("red", "blue"))
    assert not torch.allclose(red, blue)
