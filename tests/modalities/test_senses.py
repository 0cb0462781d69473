"""Signals, video as video, and tiles."""

import io

import av
import numpy as np
import pytest
import tiny
import torch
from PIL import Image

import multi_token
from multi_token.errors import InputError, MultiTokenError
from multi_token.modalities import image


def wave(cycles, steps, seed):
    """Two channels, the second of them far from zero and with a small range."""
    rng = np.random.default_rng(seed)
    curve = np.sin(np.arange(steps) * cycles + rng.uniform(0, 6))
    return np.stack([rng.normal(size=steps), 1000 + curve / 100], axis=1)


def text_of(model, request):
    """The prompt, with # for each span."""
    prompt = tiny.prompt_of(model, request)
    ends = [0, *(span["start"] + span["length"] for span in prompt.spans)]
    starts = [*(span["start"] for span in prompt.spans), None]
    return "#".join(model.tokenizer.decode(prompt.ids[end:start]) for end, start in zip(ends, starts, strict=True))


@pytest.mark.slow
def test_a_signal_encoder_learns_from_scratch_and_keeps_its_normalisation(lm, tmp_path):
    kinds = (("low", 0.1), ("high", 2))
    rows = [{"signal": wave(rate, 30 + n, n), "label": name} for name, rate in kinds for n in range(12)]
    flags = {"model_name_or_path": lm(), "modalities": [{"builder": "signal", "width": 16}], "prompt": "What?"}
    multi_token.train(rows=rows, **flags, max_steps=80, learning_rate=1e-2, output_dir=tmp_path)
    model, steps = multi_token.load(tmp_path), np.concatenate([row["signal"] for row in rows]).astype(np.float32)
    encoder = model.modalities["signal"].encoder
    np.testing.assert_allclose(encoder.mean, steps.mean(0, dtype=float), rtol=1e-5)
    np.testing.assert_allclose(encoder.deviation, steps.std(0, dtype=float), rtol=1e-3)
    assert [model.chat("<signal> What?", signals=[wave(rate, 77, 99)]) for _, rate in kinds] == ["low", "high"]


@pytest.mark.parametrize(
    "content",
    [
        b"1.5,2\n3,-4e1\n",
        b"\xef\xbb\xbfax,ay\r\n1.5,2\r\n3,-40\r\n\r\n",
        "a;b\r\n1,5;2\r\n3;-40".encode("utf-16"),
        b'"1.5"\t"2"\n3\t-40',
        b"1.5 2\n3  -40\n",
        [[1.5, 2], [3, -40]],
    ],
)
def test_a_signal_is_read_as_people_save_it(content):
    assert tiny.modality(builder="signal", channels=2).decode(content).tolist() == [[1.5, 2], [3, -40]]


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (np.ones((5, 3)), "3 channels, and this model takes 2"),
        (np.ones((2, 9)), "Transpose"),
        ([[1, 2], [3, float("nan")]], "column 2 is empty for 1 samples"),
        (b"1,2\n3,\n", "from line 2 on"),
        (b"1,2\n3\n", "from line 2 on"),
    ],
)
def test_a_bad_signal_is_a_bad_row(lm, item, message):
    rows = [tiny.row("<signal>", "a", signals=[one]) for one in (np.ones((4, 2)), np.ones((1, 2)), item)]
    (report,) = multi_token.check_data(rows=rows, model_name_or_path=lm(), modality_builder="signal")
    (problem,) = report.problems
    assert "row 3" in problem
    assert message in problem


def test_frames_are_taken_by_rate_with_their_times_between_them(lm, encoder, tmp_path):
    tiny.build(lm(), {"builder": "video", "encoder": encoder("vit"), "fps": 2, "timestamps": True}, save_to=tmp_path)
    model = multi_token.load(tmp_path)
    assert "[0.2s]#[0.7s]#[1.2s]#[1.7s]#?" in text_of(model, tiny.row("<video>?", videos=[tiny.video(50)]))
    assert "\n[0.1s]#?" in text_of(model, tiny.row("<video>?", videos=[tiny.video(5)]))


def test_the_temporal_projector_learns_the_order_of_frames(lm, encoder):
    model = tiny.build(
        lm(), {"builder": "video", "encoder": encoder("vit"), "frames": 4, "projector": "temporal", "factor": 4}
    )
    frames = [Image.new("RGB", (8, 8), colour) for colour in ("red", "green", "blue", "white")]
    rows = [tiny.row("<video>", "high", videos=[frames]), tiny.row("<video>", "low", videos=[frames[::-1]])]
    assert [span["length"] for span in tiny.prompt_of(model, rows[0]).spans] == [1]
    multi_token.train(model, rows, max_steps=60, learning_rate=1e-2)
    assert [answer.text for answer in model.predict(rows)] == ["high", "low"]
    together = model.project([tiny.prompt_of(model, row).spans for row in rows])
    (alone,) = model.project([tiny.prompt_of(model, rows[1]).spans])
    torch.testing.assert_close(together[1][0]["embeddings"], alone[0]["embeddings"], atol=1e-4, rtol=1e-3)


def video_with_sound(pitch):
    with av.open(file := io.BytesIO(), "w", format="matroska") as container:
        pictures = container.add_stream("libx264", rate=25, width=32, height=32, pix_fmt="yuv420p")
        sound = container.add_stream("pcm_s16le", rate=16_000, layout="mono")
        samples = av.AudioFrame.from_ndarray(tiny.tone(pitch, 0.4)[None], format="flt", layout="mono")
        samples.sample_rate, samples.pts = 16_000, 0
        for index in range(10):
            frame = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8), format="rgb24")
            frame.pts = index
            container.mux(pictures.encode(frame))
        container.mux([*sound.encode(samples), *pictures.encode(), *sound.encode()])
    return file.getvalue()


@pytest.mark.slow
def test_a_videos_sound_goes_to_the_audio_modality(lm, encoder):
    video = {"builder": "video", "encoder": encoder("vit"), "frames": 2, "sound": True}
    with pytest.raises(MultiTokenError, match="sound needs one audio modality"):
        tiny.build(lm(), video)
    model = tiny.build(lm(), video, {"builder": "speech", "encoder": encoder("whisper")})

    def senses(content):
        return [
            span["media"]["modality"] for span in tiny.prompt_of(model, tiny.row("<video>", videos=[content])).spans
        ]

    assert (senses(video_with_sound(200)), senses(tiny.video())) == (["video", "speech"], ["video"])
    rows = [
        tiny.row("<video>", name, videos=[video_with_sound(pitch)]) for name, pitch in (("low", 200), ("high", 3000))
    ]
    multi_token.train(model, rows, max_steps=60, learning_rate=1e-2)
    assert [answer.text for answer in model.predict(rows)] == ["low", "high"]


def test_a_large_picture_is_cut_into_tiles_beside_an_overview(lm, encoder, tmp_path):
    tiny.build(lm(), {"builder": "image", "encoder": encoder("clip"), "tokens": 4}, save_to=tmp_path)
    pixels = np.random.default_rng(0).integers(0, 255, (96, 64, 3), np.uint8)
    request, plain, tiled = (
        tiny.row("<image>?", images=[pixels]),
        multi_token.load(tmp_path),
        multi_token.load(tmp_path, max_tiles=6),
    )
    assert "\n#?" in text_of(plain, request)
    assert "[1,1]#[1,2]#\n[2,1]#[2,2]#\n[3,1]#[3,2]#\n[all]#?" in text_of(tiled, request)
    (spans,) = tiled.project([tiny.prompt_of(tiled, request).spans])
    for index, part in ((3, pixels[32:64, 32:]), (6, pixels)):
        ((alone,),) = plain.project([tiny.prompt_of(plain, tiny.row("<image>", images=[part])).spans])
        torch.testing.assert_close(spans[index]["embeddings"], alone["embeddings"], atol=1e-4, rtol=1e-3)
    assert "\n#?" in text_of(tiled, tiny.row("<image>?", images=[pixels[:30, :30]]))
    with pytest.raises(InputError, match="max_tiles"):
        multi_token.load(tmp_path, max_tiles=0)


def test_tiles_stay_apart_in_a_packed_batch(lm, encoder):
    model = tiny.build(lm(), {"builder": "image", "encoder": encoder("clip"), "tokens": 1, "max_tiles": 4})
    rng = np.random.default_rng(0)
    rows = [tiny.row("<image>", "red", images=[rng.integers(0, 255, (64, 32 * n, 3), np.uint8)]) for n in (1, 2, 2)]
    packed = multi_token.evaluate(model, rows, max_new_tokens=1, no_shuffled=True)["loss"]
    assert packed == pytest.approx(model(**model.prepare(rows)).loss.item(), abs=1e-4)


def test_a_grid_of_tiles_is_within_its_limit_and_no_larger_than_the_picture_needs():
    rng = np.random.default_rng(0)
    for width, height, most in zip(*rng.integers(1, 3000, (2, 200)), rng.integers(1, 30, 200), strict=True):
        rows, columns = image.choose_grid((width, height), (224, 224), most)
        assert rows * columns <= most
        assert (rows - 1) * 224 < height and (columns - 1) * 224 < width


def test_spare_separators_in_a_signals_file_change_nothing_and_a_missing_value_is_refused():
    signal = tiny.modality(builder="signal", channels=2)
    assert signal.decode(b"x,y,\n1,2,\n,,\n3,4,\n").tolist() == [[1, 2], [3, 4]]
    with pytest.raises(MultiTokenError, match="line 2"):
        signal.decode(b"1,2\n3,\n")
