import base64
import io
import json
import random
import subprocess
import sys

import av
import numpy as np
import pytest
import soundfile
import tiny
from PIL import Image
from row_tools import damaged

from multi_token.errors import InputError, TooLargeError
from multi_token.media import limits, urls
from multi_token.media.audio import decode_audio
from multi_token.media.excerpt import Excerpt
from multi_token.media.image import decode_image
from multi_token.media.source import Access, content_hash
from multi_token.media.video import decode_clip, decode_video


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def compressed(format, codec, layout="stereo"):
    with av.open(file := io.BytesIO(), "w", format=format) as container:
        stream = container.add_stream(codec, rate=48_000, layout=layout)
        samples = np.tile(tiny.tone(440, 1, 48_000), (len(av.AudioLayout(layout).channels), 1))
        frame = av.AudioFrame.from_ndarray(samples, format="fltp", layout=layout)
        frame.sample_rate = 48_000
        container.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


@pytest.mark.slow
def test_every_reference_file_decodes_as_expected(shared):
    for name, expected in json.loads((shared / "formats/expected.json").read_text()).items():
        content = (shared / "formats" / name).read_bytes()
        if expected["kind"] == "image":
            image = decode_image(content)
            assert (image.mode, image.size) == ("RGB", (expected["width"], expected["height"])), name
            assert np.ptp(np.asarray(image)) > 50, name
        elif expected["kind"] == "audio":
            samples = decode_audio(content, expected["sample_rate"])
            assert len(samples) / expected["sample_rate"] == pytest.approx(expected["duration_s"], abs=0.1), name
            rms, tolerance = np.sqrt(np.mean(samples**2)), 0.03 if expected["channels"] == 1 else 0.3
            assert rms == pytest.approx(expected["rms"], rel=tolerance, abs=1e-4), name
        else:
            totals = []
            stored = decode_clip(content, 1, lambda n, _, totals=totals: totals.append(n) or [n - 1], as_played=False)
            assert totals[-1] == expected["frames"], name
            for (frame,) in (stored.frames, decode_video(content, 1)):
                assert frame.size == (expected["width"], expected["height"]), name
    upright = [
        np.asarray(decode_image((shared / f"formats/image/exif_orientation_{n}.jpg").read_bytes()), float)
        for n in range(1, 9)
    ]
    assert all(np.abs(picture - upright[0]).mean() < 5 for picture in upright)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_a_photo_comes_out_upright(format):
    stored, exif = Image.new("RGB", (64, 32), "blue"), Image.Exif()
    stored.paste("red", (0, 0, 32, 32))
    exif[0x0112] = 6
    image = decode_image(saved(stored, format, exif=exif.tobytes()))
    assert image.size == (32, 64)
    assert image.getpixel((16, 8))[0] > 200 > image.getpixel((16, 56))[0]


def test_transparency_lands_on_white():
    clear = Image.new("RGBA", (4, 4), (0, 0, 0, 0))
    clear.putpixel((0, 0), (0, 0, 0, 255))
    palette = Image.new("P", (4, 4), 1)
    palette.putpalette([0] * 6)
    palette.putpixel((0, 0), 0)
    for content in (saved(clear), saved(clear.convert("LA")), saved(palette, transparency=1)):
        image = decode_image(content)
        assert (image.getpixel((0, 0)), image.getpixel((2, 2))) == ((0, 0, 0), (255, 255, 255))


def test_deep_grey_and_cmyk_keep_their_tones():
    for values, expected in (([0, 32896, 65535], [0, 128, 255]), ([0, 512, 1023], [0, 128, 255])):
        image = decode_image(saved(Image.fromarray(np.array([values], np.uint16))))
        assert np.asarray(image)[0, :, 0].tolist() == expected
    cyan = decode_image(saved(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG")).getpixel((4, 4))
    assert cyan == pytest.approx((0, 255, 255), abs=3)


@pytest.mark.parametrize(
    "make",
    [
        lambda: tiny.wav(seconds=1, rate=8_000),
        lambda: tiny.wav(seconds=1, rate=44_100, format="FLAC"),
        lambda: tiny.wav(seconds=1, rate=44_100, format="MP3"),
        lambda: compressed("webm", "libopus"),
        lambda: compressed("mp4", "aac"),
        lambda: compressed("mp4", "aac", "7.1"),
        lambda: {"array": tiny.tone(440, 1, 22_050).tolist(), "sampling_rate": 22_050},
        lambda: (np.stack([tiny.tone(440, 1, 8_000) * 32_767] * 2).astype(np.int16), 8_000),
    ],
)
def test_audio_keeps_its_pitch_length_and_level(make):
    samples = decode_audio(make(), 16_000)
    assert len(samples) == pytest.approx(16_000, abs=1_600)
    assert np.abs(np.fft.rfft(samples, 16_000)).argmax() == 440
    assert samples.std() == pytest.approx(0.35, abs=0.05)  # AAC filters the tone out of 7.1's bass channel.


def test_empty_audio_is_an_error():
    with pytest.raises(InputError, match="empty"):
        decode_audio(tiny.wav(seconds=0), 16_000)


def levels(frames):
    return [round(frame.getpixel((20, 20))[1] / 8) for frame in frames]


@pytest.mark.parametrize(("format", "codec"), [("mp4", "libx264"), ("webm", "libvpx-vp9")])
def test_video_frames_are_evenly_spaced_and_repeat_when_few(format, codec):
    assert levels(decode_video(tiny.video(24, format, codec), 4)) == [3, 9, 15, 21]
    assert levels(decode_video(tiny.video(3, format, codec), 8)) == [0, 0, 0, 1, 1, 2, 2, 2]


def test_a_long_video_gives_the_same_frames_by_seeking(monkeypatch):
    monkeypatch.setattr("multi_token.media.container._scan", lambda *_: pytest.fail("every frame was decoded"))
    assert levels(decode_video(tiny.video(1_200), 4)) == [index % 32 for index in (150, 450, 750, 1050)]


def test_a_rotated_video_comes_out_upright():
    (frame,) = decode_video(tiny.video(2, rotation=-90), 1)
    assert frame.size == (32, 64)
    assert frame.getpixel((29, 2))[0] > 200  # Turned clockwise, the top left corner is at the top right.


def test_a_cut_off_video_gives_the_frames_that_decode():
    whole = tiny.video(30, "webm", "libvpx-vp9")
    found = levels(decode_video(whole[: len(whole) - 400], 8))
    assert len(found) == 8
    assert found == sorted(found)
    assert found[-1] < 28
    with pytest.raises(InputError):
        decode_video(whole[:200], 8)


def test_a_playlist_cannot_make_the_decoder_read_other_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "secret.wav").write_bytes(tiny.wav())
    with pytest.raises(InputError):
        decode_audio(b"ffconcat version 1.0\nfile secret.wav\n", 16_000)


@pytest.mark.parametrize(
    ("limit", "attempt"),
    [
        ("MAX_PIXELS", lambda: decode_image(tiny.png()[:60])),  # Refused by its header alone.
        ("MAX_SECONDS", lambda: decode_audio(tiny.wav(seconds=3), 16_000)),
        ("MAX_FRAMES", lambda: decode_video(tiny.video(), 2)),
        ("MAX_FRAME_PIXELS", lambda: decode_video(tiny.video(), 2)),
        ("MAX_BYTES", lambda: Access().read(__file__)),
        ("MAX_ASPECT_RATIO", lambda: decode_image(tiny.png(size=(30, 2)))),
    ],
)
def test_limits_are_enforced(monkeypatch, limit, attempt):
    monkeypatch.setattr(limits, limit, 2)
    with pytest.raises(TooLargeError, match="limit"):
        attempt()


def test_every_way_of_naming_an_item_gives_its_bytes(tmp_path):
    (tmp_path / "in").mkdir()
    (file := tmp_path / "in" / "é.wav").write_bytes(content := tiny.png())
    uri = "data:image/png;base64," + base64.encodebytes(content).decode()
    for item in (
        "in/é.wav",
        "in\\e\u0301.wav",
        file,
        file.as_uri(),
        uri,
        {"path": "in/é.wav", "bytes": None},
        {"bytes": content},
    ):
        assert Access(tmp_path).read(item) == content


def test_the_hash_tells_shapes_and_rates_apart():
    samples = tiny.tone()
    contents = [
        Image.new("L", (12, 8)),
        Image.new("L", (8, 12)),
        np.zeros((12, 8)),
        np.zeros((8, 12)),
        (samples, 8_000),
        (samples, 16_000),
    ]
    assert len({content_hash(content) for content in contents}) == len(contents)


def test_damaged_media_give_a_result_or_our_own_error(monkeypatch):
    monkeypatch.setattr(limits, "MAX_PIXELS", 10**6)
    chooser, outcomes = random.Random(0), set()
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 255, (32, 32, 3), np.uint8))
    soundfile.write(ogg := io.BytesIO(), tiny.tone(), 16_000, format="OGG")
    cases = [
        (decode_image, saved(noise, format)) for format in ("PNG", "JPEG", "GIF", "WEBP", "TIFF", "BMP", "AVIF", "HEIF")
    ]
    sounds = (
        tiny.wav(),
        tiny.wav(format="FLAC"),
        tiny.wav(format="MP3"),
        ogg.getvalue(),
        compressed("webm", "libopus"),
        compressed("mp4", "aac"),
    )
    cases += [(lambda content: decode_audio(content, 16_000), sound) for sound in sounds]
    cases += [
        (lambda content: decode_video(content, 4), clip) for clip in (tiny.video(), tiny.video(12, "webm", "libvpx"))
    ]
    np.save(array := io.BytesIO(), np.ones((3, 4)))
    cases += [(tiny.modality(builder="vector").decode, array.getvalue())]
    for decode, content in cases:
        for _ in range(60):
            try:
                outcomes.add(type(decode(damaged(content, chooser))))
            except InputError as error:
                assert "\n" not in str(error)
                outcomes.add(InputError)
    assert outcomes == {Image.Image, np.ndarray, list, InputError}


@pytest.mark.parametrize("format", ["WAV", "FLAC", "MP3"])
def test_channels_in_antiphase_do_not_cancel(format):
    soundfile.write(file := io.BytesIO(), np.stack([tiny.tone(), -tiny.tone()], 1), 16_000, format=format)
    for content in (file.getvalue(), (np.stack([tiny.tone(), -tiny.tone()]), 16_000)):
        assert decode_audio(content, 16_000).std() == pytest.approx(0.35, abs=0.03)


def test_one_bad_packet_is_skipped_and_many_are_refused():
    part = compressed("mp3", "libmp3lame")
    assert len(decode_audio(part + part, 16_000)) == pytest.approx(32_000, abs=2_000)
    clip = bytearray(compressed("mp4", "aac"))
    clip[400 : clip.index(b"moov") - 400] = b"\xff" * (clip.index(b"moov") - 800)
    with pytest.raises(InputError, match="damaged"):
        decode_audio(bytes(clip), 16_000)


@pytest.mark.parametrize("format", ["WAV", "FLAC", "MP3", "OGG"])
def test_only_a_stretch_of_a_recording_is_decoded(tmp_path, monkeypatch, format):
    tones = np.concatenate([tiny.tone(200 + 100 * second, 1) for second in range(20)])
    soundfile.write(tmp_path / "talk", tones, 16_000, format=format)
    whole = decode_audio((tmp_path / "talk").read_bytes(), 16_000)
    monkeypatch.setattr(limits, "MAX_SECONDS", 3)
    for start in (0.5, 17.25):
        stretch = decode_audio(Access(tmp_path).read_excerpt({"path": "talk", "offset": start, "duration": 1}), 16_000)
        np.testing.assert_allclose(stretch, whole[round(start * 16_000) :][:16_000], atol=0.02)


def test_a_stretch_of_a_video():
    def frames(**times):
        return levels(decode_video(Access().read_excerpt({"bytes": tiny.video(400), **times}), 5))

    assert frames(start=12, end=12.2) == [index % 32 for index in range(300, 305)]
    assert frames(start=15.8) == [index % 32 for index in range(395, 400)]
    with pytest.raises(InputError, match="does not last"):
        frames(start=15, end=20)


def test_a_format_off_the_list_is_not_opened():
    with pytest.raises(InputError, match="not an image in a supported format"):
        decode_image(tiny.png(format="PCX"))


def test_base64_is_read_alike_wherever_the_slices_fall(monkeypatch):
    chooser = random.Random(0)
    for _ in range(500):
        monkeypatch.setattr(urls, "_SLICE", chooser.randint(1, 9))
        content = chooser.randbytes(chooser.randint(0, 20))
        digits = chooser.choice([base64.b64encode, base64.urlsafe_b64encode])(content).decode()
        digits = chooser.choice([digits, digits.rstrip("="), digits + "===", digits.replace("=", "%3D")])
        spaced = "".join(digit + chooser.choice(["", "", "\r\n"]) * ("%" not in digits) for digit in digits)
        assert urls.read_data_uri("data:;base64," + spaced) == content
        for ending in ("=AAAA", "!", "é"):
            with pytest.raises(InputError, match="not valid base64"):
                urls.read_data_uri("data:;base64," + spaced + ending)


def test_ffmpegs_refusal_is_given_in_words_alone():
    for decode in (lambda content: decode_audio(content, 16_000), lambda content: decode_video(content, 2)):
        with pytest.raises(InputError, match=r"damaged: Invalid data found when processing input$"):
            decode(b"junk\n")


PEAK = """
import resource, sys
from multi_token.errors import TooLargeError
from multi_token.media.image import decode_image
from multi_token.modalities.signal import _table_of
content = open(sys.argv[1], "rb").read()
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
try:
    print(decode_image(content).size if sys.argv[1].endswith("png") else _table_of(content, None))
except TooLargeError as error:
    print(error)
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1000)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it counts memory as Linux does")
@pytest.mark.slow
def test_large_items_take_little_memory(tmp_path):
    Image.new("LA", (12_000, 12_000)).save(tmp_path / "large.png", compress_level=1)
    (tmp_path / "large.csv").write_bytes((b"1," * 29 + b"1\n") * 1_900_000)
    for name, outcome, most_mb in (("large.png", "(4000, 4000)", 1_000), ("large.csv", "limit is 50,000,000", 100)):
        said, megabytes = subprocess.check_output([sys.executable, "-c", PEAK, tmp_path / name], text=True).splitlines()
        assert (outcome in said, int(megabytes) < most_mb) == (True, True), (said, megabytes)


@pytest.mark.parametrize(
    ("mode", "format"),
    [("RGB", "JPEG"), ("RGBA", "PNG"), ("P", "PNG"), ("I;16", "PNG"), ("CMYK", "JPEG"), ("RGB", "TIFF")],
)
def test_a_picture_that_is_shrunk_as_it_is_decoded_looks_the_same(mode, format):
    picture = Image.merge("RGBA", [Image.linear_gradient("L").rotate(90 * turn) for turn in range(4)]).resize(
        (400, 240)
    )
    picture = (
        Image.fromarray(np.asarray(picture)[..., 0].astype(np.uint16) * 257)
        if mode == "I;16"
        else picture.convert(mode)
    )
    (exif := Image.Exif())[0x0112] = 6
    picture.save(file := io.BytesIO(), format, exif=exif)
    whole, small = decode_image(file.getvalue()), decode_image(file.getvalue(), enough_pixels=6_000)
    assert small.size == (60, 100)
    assert np.abs(np.asarray(whole.reduce(4), float) - np.asarray(small)).mean() < 2


def test_a_clip_is_not_decoded_past_the_seconds_that_are_allowed():
    for format in ("WAV", "MP3"):
        with limits.audio_within(2), pytest.raises(TooLargeError, match="limit is 2"):
            decode_audio(tiny.wav(seconds=3, format=format), 16_000)


RED_PIXELS = np.full((6, 8, 3), (255, 0, 0), np.uint8)


@pytest.mark.parametrize(
    ("given", "colour"),
    [
        (RED_PIXELS.transpose(2, 0, 1), (255, 0, 0)),
        (RED_PIXELS / 255, (255, 0, 0)),
        (RED_PIXELS.tolist(), (255, 0, 0)),
        (RED_PIXELS[..., :1], (255, 255, 255)),
        (Image.new("F", (8, 6), 0.2), (51, 51, 51)),
        (saved(Image.new("I;16", (8, 6), 0), transparency=0), (255, 255, 255)),
        (saved(Image.new("CMYK", (8, 6), (0, 255, 255, 0)), "TIFF", icc_profile=b"broken"), (255, 0, 0)),
    ],
    ids=range(7),
)
def test_a_picture_is_the_same_in_any_form(given, colour):
    assert decode_image(given).getcolors() == [(48, colour)]


@pytest.mark.parametrize(
    ("decode", "given", "message"),
    [
        (decode_image, np.zeros((5, 6, 7)), "not one picture"),
        (decode_image, [["a"]], "must hold numbers"),
        (decode_image, RED_PIXELS - 0.5, "before it is normalised"),
        (lambda clip: decode_audio(clip, 8000), [0.1, 0.2], "audio must be a path"),
        (lambda clip: decode_audio(clip, 8000), ([[0.1], [0.1, 0.2]], 8000), "rows of equal length"),
        (lambda clip: decode_audio(clip, 8000), ([], 8000), "empty or has the wrong shape"),
        (lambda clip: decode_audio(clip, 8000), ([0.1, np.nan], 8000), "not finite"),
        (lambda clip: decode_video(clip, 2), [], "or a list of frames"),
    ],
    ids=range(8),
)
def test_an_array_that_is_no_media_is_refused_with_its_cause(decode, given, message):
    with pytest.raises(InputError, match=message):
        decode(given)


def test_a_checkpoint_of_release_0_2_still_picks_frames_by_their_count():
    """Frame n has the grey level 8 n. Past 250 frames, and in a stretch, the frames are sought."""

    def picked(content):
        return [round(frame.getpixel((40, 20))[0] / 8) for frame in decode_clip(content, 2, as_played=False).frames]

    film = tiny.video(260)
    assert picked(film) == [65 % 32, 195 % 32]
    assert picked(Excerpt(film, 2, 2.8)) == [55 % 32, 65 % 32]
