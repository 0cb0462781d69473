"""Random changes to training media. Each depends only on the seed and on a number, so a resumed run repeats it."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageEnhance

from multi_token.errors import MultiTokenError
from multi_token.inputs.processor import Change
from multi_token.media.image import decode_image
from multi_token.modalities.base import Modality
from multi_token.settings.augmentation import APPLICABLE, Augmentation
from multi_token.settings.modalities import ModalitySpec

_WINDOW = 512  # Samples in a frame of the spectrogram.


def choose_augmentations(
    asked: Augmentation | None, specs: Sequence[ModalitySpec], modalities: Mapping[str, Modality]
) -> dict[str, Augmentation]:
    """For each modality that is changed, those of its own settings, or else of the run's, that apply to its kind."""
    chosen = {}
    for spec in specs:
        wanted = spec.augment or asked or Augmentation.parse({})
        names = APPLICABLE.get(modalities[spec.name].media_type, ())
        if in_use := {name: value for name, value in wanted.in_use().items() if name in names}:
            chosen[spec.name] = Augmentation.parse(in_use)
        _refuse_unused(spec.augment, set(in_use), spec.name)
    _refuse_unused(
        asked,
        {name for modality in modalities.values() for name in APPLICABLE.get(modality.media_type, ())},
        "this model",
    )
    return chosen


def _refuse_unused(asked: Augmentation | None, used: set[str], owner: str) -> None:
    if asked and (unused := sorted(asked.in_use().keys() - used)) and not (asked.is_usual and used):
        what = "nothing applies" if asked.is_usual else f"{unused[0]} does not apply"
        raise MultiTokenError(f"augment: {what} to the media of {owner}. Remove it.")


@dataclass(frozen=True)
class Augmenter:
    by_modality: Mapping[str, Augmentation]
    seed: int

    def draw(self, number: int) -> Change:
        return functools.partial(self._change, np.random.default_rng([self.seed, number]))

    def _change(self, rng: Generator, modality: Modality, content: object) -> object:
        if (settings := self.by_modality.get(modality.settings.name)) is None:
            return content
        if modality.media_type == "image":
            return _change_pictures([decode_image(content)], settings, rng)[0]
        if modality.media_type == "video":
            clip = modality.choose_frames(content)
            return replace(clip, frames=_change_pictures(clip.frames, settings, rng))
        if modality.media_type == "audio":
            return _change_sound(modality.decode_sound(content), settings, rng), modality.sampling_rate
        return _change_signal(np.asarray(modality.decode(content)), settings, rng)


def _change_pictures(pictures: list[Image.Image], settings: Augmentation, rng: Generator) -> list[Image.Image]:
    """All in the same way, since they may be the frames of one video."""
    side = math.sqrt(1 - rng.uniform(0, settings.crop))
    left, top = rng.uniform(0, 1 - side, 2)
    factors = 1 + rng.uniform(-settings.colour, settings.colour, 3)
    turns = [Image.Transpose.FLIP_LEFT_RIGHT] * (settings.flip and rng.random() < 0.5)
    turns += [Image.Transpose.FLIP_TOP_BOTTOM] * (settings.flip_vertical and rng.random() < 0.5)
    turns += [Image.Transpose.ROTATE_90] * int(settings.rotate and rng.integers(4))
    changed = []
    for picture in pictures:
        width, height = picture.size
        box = (left * width, top * height, min(left + side, 1) * width, min(top + side, 1) * height)
        picture = picture.resize(picture.size, Image.Resampling.BICUBIC, box)
        for enhancer, factor in zip(
            (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color), factors, strict=True
        ):
            picture = enhancer(picture).enhance(factor) if settings.colour else picture
        changed.append(functools.reduce(Image.Image.transpose, turns, picture))
    return changed


def _change_sound(samples: np.ndarray, settings: Augmentation, rng: Generator) -> np.ndarray:
    if (settings.speed or settings.masks) and len(samples) >= 2 * _WINDOW:
        import librosa  # It takes seconds.

        rate = 1 + rng.uniform(-settings.speed, settings.speed)
        spectrogram = librosa.stft(samples, n_fft=_WINDOW)
        if settings.speed:
            spectrogram = librosa.phase_vocoder(spectrogram, rate=rate)
        for lines in (spectrogram, spectrogram.T):
            count = round(rng.uniform(0, settings.masks) * len(lines))
            first = rng.integers(len(lines) - count + 1)
            lines[first : first + count] = 0
        samples = librosa.istft(spectrogram, length=round(len(samples) / rate))
    noise = rng.standard_normal(len(samples)) * rng.uniform(0, settings.noise) * samples.std()
    return ((samples + noise) * 10 ** (rng.uniform(-settings.gain, settings.gain) / 20)).astype(np.float32)


def _change_signal(signal: np.ndarray, settings: Augmentation, rng: Generator) -> np.ndarray:
    """(time, channels)"""
    steps, channels = signal.shape
    times = np.linspace(0, steps - 1, max(1, round(steps * (1 + rng.uniform(-settings.stretch, settings.stretch)))))
    signal = np.stack([np.interp(times, np.arange(steps), channel) for channel in signal.T], axis=1)
    signal = signal + rng.standard_normal(signal.shape) * settings.jitter * signal.std(axis=0)
    signal = signal + signal @ rng.uniform(-settings.mix, settings.mix, (channels, channels))
    scales, shifts = (rng.uniform(-most, most, channels) for most in (settings.scale, settings.shift))
    return (signal * (1 + scales) + shifts).astype(np.float32)
