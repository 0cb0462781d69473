"""Decodes sound in any container, rate and channel count to one mono waveform."""

import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np
import soundfile
import soxr

from multi_token.errors import InputError
from multi_token.media import limits
from multi_token.media.excerpt import Excerpt

Block = tuple[np.ndarray, int]  # Mono samples and their rate.
_LOUDEST = 2  # Floats may pass 1 a little.
_CANCELLED = 0.1  # Of the energy that the average of unrelated channels would have.


def decode_audio(content: object, rate: int, *, as_played: bool = True) -> np.ndarray:
    """float32 samples at `rate`, from a file's bytes, {"array", "sampling_rate"} or an (array, rate) pair.

    `as_played` puts a video's sound on the clock of its picture.
    """
    if not isinstance(content, bytes | Excerpt):
        return _join([_array_block(content)], rate)
    excerpt = content if isinstance(content, Excerpt) else Excerpt(content)
    with excerpt.open() as file:
        signature = file.read(4)
    # libsndfile takes an MP3's length from its header, which is a guess for variable bit rates.
    if signature in (b"RIFF", b"RF64", b"FORM", b"fLaC", b"OggS", b"NIST"):
        try:
            return _join(_soundfile_blocks(excerpt), rate, excerpt)
        except soundfile.SoundFileError:
            pass  # FFmpeg knows more of the codecs that these containers can hold.
    from multi_token.media import container

    try:
        return _join(container.audio_blocks(excerpt, as_played=as_played), rate, excerpt)
    except container.ERRORS as error:
        raise InputError(
            f"it is not audio in a supported format, or it is damaged: {container.reason(error)}"
        ) from error


def _array_block(content: object) -> Block:
    if isinstance(content, dict):
        content = (content.get("array"), content.get("sampling_rate"))
    if not isinstance(content, tuple) or len(content) != 2 or not isinstance(content[1], int | np.integer):
        raise InputError('audio must be a path, a URL, a data: URI, or {"array": ..., "sampling_rate": ...}')
    try:
        samples = np.asarray(content[0], dtype=np.float32)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError("the audio array must hold numbers, in rows of equal length") from error
    if samples.ndim not in (1, 2) or samples.size == 0:
        raise InputError(f"the audio array is empty or has the wrong shape {samples.shape}")
    if (kind := np.asarray(content[0]).dtype).kind in "iu" and kind.itemsize < 8:
        half = 2 ** (8 * kind.itemsize - 1)
        samples = (samples - half * (kind.kind == "u")) / half
    elif np.abs(samples).max() > _LOUDEST and not (samples % 1).any():
        raise InputError(
            "its samples are integers of an unknown range. Give them from -1 to 1, or as an array of their own type, "
            "such as int16"
        )
    if samples.ndim == 2:
        samples = Downmix()(samples.T if samples.shape[0] <= samples.shape[1] else samples)
    return samples, int(content[1])


def _soundfile_blocks(excerpt: Excerpt) -> Iterator[Block]:
    with excerpt.open() as file, soundfile.SoundFile(file) as sound:
        downmix = Downmix()
        first = round(excerpt.start * sound.samplerate)
        if first:
            sound.seek(min(first, sound.frames))
        left = round(min(excerpt.end * sound.samplerate, 2**62)) - first
        if sound.frames < 2**62:  # Or else the header gives no length.
            limits.enforce_seconds(min(left, sound.frames - first) / sound.samplerate)
        while len(block := sound.read(min(left, 1 + (1 << 20) // sound.channels), dtype="float32", always_2d=True)):
            left -= len(block)
            yield downmix(block), sound.samplerate


def _join(blocks: Iterable[Block], rate: int, excerpt: Excerpt | None = None) -> np.ndarray:
    """Resamples block by block, so that the limit on seconds holds whatever a header claims."""
    pieces, seconds, length = [], 0.0, 0
    for source_rate, run in itertools.groupby(blocks, key=lambda block: block[1]):
        if source_rate not in limits.SAMPLE_RATES:
            raise InputError(f"its sample rate, {source_rate} Hz, is not between 1,000 and 768,000")
        stream, count = soxr.ResampleStream(source_rate, rate, 1), 0
        for samples, _ in run:
            count += len(samples)
            limits.enforce_seconds(seconds + count / source_rate)
            if not np.abs(samples).max(initial=0) < 1e10:
                raise InputError("the audio holds samples that are not finite")
            pieces.append(samples if source_rate == rate else stream.resample_chunk(samples))
        seconds += count / source_rate
        length += math.ceil(count * (rate / source_rate))  # To the sample as librosa rounds it.
        if source_rate != rate:
            pieces.append(stream.resample_chunk(np.zeros(0, np.float32), last=True))
    if excerpt:
        excerpt.check_length(seconds)
    if seconds == 0:
        raise InputError("the audio is empty")
    waveform = np.concatenate(pieces)
    return np.pad(waveform[:length], (0, max(0, length - len(waveform))))


class Downmix:
    """Averages the channels. Where they have so far cancelled out, as in miswired stereo, it first aligns them."""

    def __init__(self) -> None:
        self.products = np.zeros((0, 0))

    def __call__(self, block: np.ndarray) -> np.ndarray:
        """(samples, channels) in, (samples,) out."""
        channels = block.shape[1]
        if not 1 < channels <= 64 or not np.isfinite(block).all():
            return block.mean(axis=1)
        wide = block.astype(np.float64)
        self.products = wide.T @ wide + (self.products if len(self.products) == channels else 0)
        if self.products.sum() < _CANCELLED * self.products.trace():
            reference = int(np.argmax(self.products.diagonal() > self.products.diagonal().max() / 2))
            block = np.where(self.products[reference] < 0, -block, block)
        return block.mean(axis=1)
