"""Synthesises spoken digits that vary enough for a model to carry over to real voices."""

import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import soundfile
import soxr
from huggingface_hub import hf_hub_download
from tqdm.auto import tqdm

from multi_token.errors import MultiTokenError, require_package, summary
from multi_token.outputs import claim_folder

if TYPE_CHECKING:
    from piper import PiperVoice

logger = logging.getLogger(__name__)
DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
QUESTION = "What is being said? <speech>"
_VOICES = ("en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", "en/en_US/john/medium/en_US-john-medium.onnx")
_TAKES = {"train": 20, "test": 3}  # For each digit and voice.
_RATE = 16_000


def load_voices() -> list["PiperVoice"]:
    import onnxruntime
    from piper import PiperVoice

    onnxruntime.set_seed(0)
    try:
        files = [[hf_hub_download("rhasspy/piper-voices", voice + end) for end in ("", ".json")] for voice in _VOICES]
    except Exception as error:
        raise MultiTokenError(f"The Piper voices could not be downloaded: {summary(error)}") from error
    return [PiperVoice.load(model, config) for model, config in files]


def speak(voice: "PiperVoice", text: str, rng: np.random.Generator) -> np.ndarray:
    """One take at 16 kHz, with a random speed, pitch, bandwidth, tone, loudness and noise."""
    from piper import SynthesisConfig

    pitch = rng.uniform(0.82, 1.15)
    style = SynthesisConfig(length_scale=rng.uniform(0.75, 1.4) * pitch, noise_scale=rng.uniform(0.4, 0.9))
    samples = np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(text, style)])
    loud = np.flatnonzero(np.abs(samples) > rng.uniform(0.01, 0.08))
    before, after = (rng.exponential(0.03, 2) * voice.config.sample_rate).astype(int)
    samples = np.pad(samples[loud[0] : loud[-1] + 1], (before, after))
    bandwidth = rng.choice([8_000, 8_000, _RATE])
    samples = soxr.resample(samples, voice.config.sample_rate * pitch, bandwidth)
    samples = _coloured(samples, rng)
    samples += _coloured(rng.standard_normal(len(samples)), rng) * 10 ** rng.uniform(-3.2, -1.3)
    return soxr.resample(samples * 10 ** rng.uniform(-1.6, -0.1), bandwidth, _RATE).astype(np.float32)


def _coloured(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """As through some microphone: a smooth random response, scaled to a peak of 1."""
    spectrum = np.fft.rfft(samples)
    decibels = np.interp(np.linspace(0, 1, len(spectrum)) ** 0.5, np.linspace(0, 1, 6), rng.normal(0, 5, 6))
    shaped = np.fft.irfft(spectrum * 10 ** (decibels / 20), len(samples))
    return shaped / np.abs(shaped).max()


def write_spoken_digits(folder: str | Path) -> Path:
    """Synthesises the quickstart's clips, unless they are there already. It needs the `quickstart` extra.

    Args:
        folder: Gets audio/, train.jsonl and test.jsonl. It is returned.

    Example:
        multi_token.train(model, multi_token.write_spoken_digits("digits") / "train.jsonl")
    """
    with claim_folder(folder := Path(folder)) as output:
        if not (folder / "test.jsonl").is_file():
            output.refuse_foreign(["audio", "train.jsonl"], ours=())
            require_package("piper", needed_for="The quickstart", install="piper-tts")
            logger.info("Synthesising spoken digits in %s.", folder)
            voices = load_voices()
            with output.staging() as staging:
                _synthesise(voices, staging)
                output.publish(staging)
    return folder


def _synthesise(voices: list["PiperVoice"], folder: Path) -> None:
    rng = np.random.default_rng(0)
    (folder / "audio").mkdir()
    for split, takes in _TAKES.items():
        rows = []
        wanted = [(digit, voice) for _ in range(takes) for voice in voices for digit in DIGITS]
        for number, (digit, voice) in enumerate(tqdm(wanted, f"Speaking ({split})", leave=False, disable=None)):
            file = f"audio/{split}_{number:03}_{digit}.wav"
            soundfile.write(folder / file, speak(voice, digit + rng.choice([".", ".", "!", ","]), rng), _RATE)
            messages = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": digit}]
            rows.append(json.dumps({"messages": messages, "speech_audios": [file]}) + "\n")
        (folder / f"{split}.jsonl").write_text("".join(rows))
