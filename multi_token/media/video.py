"""Picks frames from a video file or from a list of pictures."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image

from multi_token.errors import InputError
from multi_token.media import limits
from multi_token.media.excerpt import Excerpt
from multi_token.media.image import ENOUGH_PIXELS, decode_image

Chooser = Callable[[int, int], list[int]]  # (frames in the video, frames wanted) -> their indices


@dataclass(frozen=True)
class Clip:
    """The frames that were chosen from a video."""

    frames: list[Image.Image]
    times: list[float]  # In seconds from its start.


def evenly_spaced(total: int, count: int) -> list[int]:
    """The middle frame of each of `count` equal parts. Frames repeat when there are too few."""
    return [(2 * part + 1) * total // (2 * count) for part in range(count)]


def decode_video(content: object, count: int, choose: Chooser = evenly_spaced) -> list[Image.Image]:
    return decode_clip(content, count, choose).frames


def decode_clip(
    content: object, count: int, choose: Chooser = evenly_spaced, *, fps: float | None = None, as_played: bool = True
) -> Clip:
    """From a file's bytes, or from a list of frames. With `fps`, so many a second, and `count` at the most.

    Listed frames have no times, and are taken to lie `fps` to the second, or else one. `as_played` takes what a player
    shows at evenly spaced times. Otherwise `choose` picks among the frames as they are stored.
    """

    def indices(total: int, seconds: float) -> list[int]:
        return choose(total, max(1, min(round(seconds * fps), total, count)) if fps else count)

    if isinstance(content, Clip):
        return content
    if not isinstance(content, bytes | Excerpt):
        if not isinstance(content, list | tuple | np.ndarray) or len(content) == 0:
            raise InputError("a video must be a path, a URL, a data: URI or a list of frames")
        chosen = indices(len(content), len(content) / (fps or 1))
        enough = min(ENOUGH_PIXELS, limits.MAX_CLIP_PIXELS // len(chosen) // 4)
        return Clip(
            [decode_image(content[index], enough_pixels=enough) for index in chosen],
            [index / (fps or 1) for index in chosen],
        )
    from multi_token.media import container

    excerpt = content if isinstance(content, Excerpt) else Excerpt(content)
    try:
        if as_played and (
            shown := container.shown_frames(excerpt, lambda total, seconds: len(indices(total, seconds)))
        ):
            return Clip(*shown)
        return Clip(*container.video_frames(excerpt, indices))
    except container.ERRORS as error:
        raise InputError(
            f"it is not video in a supported format, or it is damaged: {container.reason(error)}"
        ) from error


def has_sound(content: object) -> bool:
    if isinstance(content, bytes | Excerpt):
        from multi_token.media import container

        with contextlib.suppress(*container.ERRORS):  # Decoding its frames will say what is wrong.
            return container.has_sound(content if isinstance(content, Excerpt) else Excerpt(content))
    return False
