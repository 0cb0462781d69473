"""A video is what a player shows."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest
import tiny

from multi_token.media.audio import decode_audio
from multi_token.media.excerpt import Excerpt
from multi_token.media.video import decode_clip

RED, BLUE = (220, 30, 30), (30, 30, 220)


def film(frames, *, format="mp4", sound_from=None, **codec):
    """`frames` has each one's time in tenths of a second, and its colour."""
    with av.open(file := io.BytesIO(), "w", format=format) as container:
        stream = container.add_stream("libx264", rate=10, width=48, height=48, pix_fmt="yuv420p")
        for name, value in codec.items():
            setattr(stream.codec_context, name, value)
        sound = None if sound_from is None else container.add_stream("pcm_s16le", rate=16_000, layout="mono")
        for tenth, colour in frames:
            frame = av.VideoFrame.from_ndarray(np.full((48, 48, 3), colour, np.uint8), format="rgb24")
            frame.pts, frame.time_base = tenth, Fraction(1, 10)
            frame = frame.reformat(format="yuv420p", dst_colorspace="bt2020" if "color_trc" in codec else None)
            frame.color_trc = codec.get("color_trc", frame.color_trc)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        for second, pitch in enumerate((500, 1000) if sound else (), start=sound_from or 0):
            samples = av.AudioFrame.from_ndarray((tiny.tone(pitch, 1) * 2**15).astype(np.int16)[None], layout="mono")
            samples.sample_rate, samples.pts = 16_000, second * 16_000
            container.mux(sound.encode(samples))
    return file.getvalue()


def colours(clip):
    return "".join("rb"[frame.getpixel((9, 9))[2] > 128] for frame in clip.frames)


def test_frames_are_chosen_by_time_and_not_by_count():
    still_then_moving = film([(0, RED), *((tenth, BLUE) for tenth in range(60, 80))])
    assert (
        colours(decode_clip(still_then_moving, 8)) == colours(decode_clip(still_then_moving, 64, fps=1)) == "rrrrrrbb"
    )
    assert colours(decode_clip(Excerpt(still_then_moving, 2.5, 3.5), 2)) == "rr"
    assert colours(decode_clip(still_then_moving, 8, as_played=False)) == "bbbbbbbb"  # As a stored checkpoint reads it.


def test_what_an_edit_list_hides_is_not_shown():
    trimmed = film([(tenth, RED if tenth < 30 else BLUE) for tenth in range(-60, 60)], gop_size=200)
    clip = decode_clip(trimmed, 8)
    assert (colours(clip), max(clip.times) < 6) == ("rrrrbbbb", True)
    assert len(decode_clip(trimmed, 64, fps=1).frames) == 6


@pytest.mark.parametrize(("start", "pitch"), [(0, 0), (2, 500), (3, 1000), (4, 0)])
def test_sound_and_picture_share_one_clock(start, pitch):
    late = film([(tenth, RED) for tenth in range(50)], format="matroska", sound_from=2)
    samples = decode_audio(Excerpt(late, start, start + 1), 16_000)
    assert (len(samples), np.abs(np.fft.rfft(samples)).argmax()) == (16_000, pitch)


def test_wide_pixels_are_shown_wide():
    assert decode_clip(film([(0, RED)], sample_aspect_ratio=Fraction(2)), 1).frames[0].size == (96, 48)


@pytest.mark.parametrize("transfer", ["PQ", "HLG"])
def test_high_dynamic_range_is_tone_mapped(transfer):
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    nits = 203 * to_bt2020 @ ((np.array(RED) / 255 + 0.055) / 1.055) ** 2.4
    if transfer == "PQ":
        power = (nits / 10_000) ** (2610 / 16384)
        signal = ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)
    else:
        scene = nits / 1000 * (nits @ [0.2627, 0.678, 0.0593] / 1000) ** (-1 / 6)
        signal = np.where(scene <= 1 / 12, (3 * scene) ** 0.5, 0.17883 * np.log(abs(12 * scene - 0.28467)) + 0.55991)
    tags = {"color_trc": {"PQ": 16, "HLG": 18}[transfer], "color_primaries": 9, "colorspace": 9}
    (frame,) = decode_clip(film([(0, (255 * signal).round())], **tags), 1).frames
    assert frame.getpixel((9, 9)) == pytest.approx(RED, abs=15)
