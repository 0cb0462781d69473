"""Limits on one item. Each is checked before the memory is spent, and sits above what a phone produces."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from multi_token.errors import TooLargeError

MAX_BYTES = 2 * 1024**3
MAX_PIXELS = 250_000_000
MAX_ASPECT_RATIO = 200  # Encoders scale the short side up, which makes a thin strip enormous.
MAX_FRAME_PIXELS = 40_000_000
MAX_CLIP_PIXELS = 300_000_000  # Of all the frames that are kept of one video. Past it they are shrunk.
MAX_FRAMES = 500_000
MAX_LISTED_FRAMES = 10_000
MAX_DAMAGED_SHARE = 0.2  # Of a recording's bytes.
MAX_SECONDS = 2 * 60 * 60
SAMPLE_RATES = range(1_000, 768_001)
MAX_CHARACTERS = 10_000_000
MAX_NUMBERS = 50_000_000
MAX_STEPS = 2_000_000  # Of a signal.
MAX_ESCAPES = 1_000_000  # Of the form %20, in a data: URI.
MAX_URL_BYTES = 256 * 1024**2
MAX_URL_SECONDS = 30.0
MAX_REDIRECTS = 5

_seconds_allowed: ContextVar[float] = ContextVar("seconds_allowed", default=MAX_SECONDS)


@contextlib.contextmanager
def audio_within(seconds: float) -> Iterator[None]:
    """Lowers the limit on one clip, so that its decoding stops there."""
    token = _seconds_allowed.set(seconds)
    try:
        yield
    finally:
        _seconds_allowed.reset(token)


def enforce_seconds(seconds: float) -> None:
    enforce(seconds, min(MAX_SECONDS, _seconds_allowed.get()), "seconds or more")


def enforce(amount: float, limit: float, unit: str) -> None:
    if amount > limit:
        raise TooLargeError(f"it has {amount:,.0f} {unit}, and the limit is {limit:,.0f}")


def enforce_picture(width: int, height: int, max_pixels: int) -> None:
    enforce(width * height, max_pixels, "pixels")
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise TooLargeError(f"it is {width} by {height} pixels, and the limit on that ratio is {MAX_ASPECT_RATIO}")
