"""Made-up conversations that an export and our own model are both given, and how far their answers lie apart."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
import torch
from PIL import Image
from torch import Tensor

from multi_token.errors import MultiTokenError
from multi_token.inputs.collation import pad_left
from multi_token.inputs.conversation import Item, Role, Turn
from multi_token.media.source import Access
from multi_token.model import MultimodalLM

RATE = 16_000
_TEXT = "It's 2048 m to the café, isn't it?\n\n  Say 'yes' (or NO): 3.14 + x_1 = 日本 🙂"


@dataclass(frozen=True)
class Trial:
    """Its last turn has a picture or a clip between two texts, unless `media` is None."""

    name: str
    media: Image.Image | np.ndarray | None = None
    before: str = ""
    after: str = "What is this?"
    history: Sequence[tuple[Role, str]] = ()

    @property
    def media_type(self) -> str:
        return "image" if isinstance(self.media, Image.Image) else "audio"

    def file(self) -> bytes:
        content = io.BytesIO()
        if isinstance(self.media, Image.Image):
            self.media.save(content, "PNG", compress_level=0)
        else:
            soundfile.write(content, self.media, RATE, "FLOAT", format="WAV")
        return content.getvalue()

    def messages(self, part: dict[str, object] | None) -> list[dict[str, object]]:
        """`part` is the media, in the form that the target takes."""

        def texts(text: str) -> list[dict[str, object]]:
            return [{"type": "text", "text": text}] if text else []

        content = [*texts(self.before), *([part] if part else []), *texts(self.after)]
        earlier: list[dict[str, object]] = [{"role": role, "content": texts(text)} for role, text in self.history]
        return [*earlier, {"role": "user", "content": content}]


@dataclass(frozen=True)
class Answer:
    ids: list[int]  # The prompt's, with -1 wherever media stand.
    logits: Tensor  # For the next token.


@dataclass(frozen=True)
class Gap:
    trial: str
    token_ids: int  # How many differ.
    logits: float  # The largest difference.
    relative: float  # The typical difference, as a share of the logits' spread.

    def __str__(self) -> str:
        logits = f"logits by up to {self.logits:.2g} (typically {self.relative:.2%} of their spread)"
        return f"{self.trial}: {self.token_ids} token ids differ, and {logits}"

    def enforce(self, tolerance: float, target: str) -> "Gap":
        if self.token_ids or not self.relative <= tolerance:
            raise MultiTokenError(f"The export fails its check in {target}, so nothing was kept. With {self}.")
        return self


def text_trial() -> Trial:
    return Trial("text", after=_TEXT, history=[("user", "Hello."), ("assistant", "Hi, how can I help?")])


def picture(size: tuple[int, int]) -> Image.Image:
    noise = np.random.default_rng(0).integers(0, 256, (9, 12, 3), np.uint8)
    return Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC)


def grainy_picture() -> Image.Image:
    """A way of resizing that skips pixels keeps this grain, and Pillow's evens it out."""
    grain = np.random.default_rng(0).integers(0, 2, (1299, 2103, 3), np.uint8) * 255
    return Image.blend(picture((2103, 1299)), Image.fromarray(grain), 0.7)


def clip() -> np.ndarray:
    """A quiet glide, on which the spectrogram's floor shows."""
    seconds = np.arange(RATE * 13 // 10) / RATE
    return (0.02 * np.sin(2 * np.pi * (200 + 900 * seconds) * seconds) * np.sin(5 * seconds)).astype(np.float32)


@torch.no_grad()
def our_answer(model: MultimodalLM, trial: Trial) -> Answer:
    items = [
        Item(name, trial.file(), "trial")
        for name, modality in model.processor.modalities.items()
        if trial.media is not None and modality.media_type == trial.media_type
    ]
    turns: list[Turn[Item]] = [Turn(role, [text]) for role, text in trial.history]
    parts: list[str | Item] = [trial.before, *items, trial.after]
    turns.append(Turn("user", [part for part in parts if part]))
    prompt = model.processor.prepare(turns, Access())
    ids = [key if isinstance(key, int) else -1 for key in prompt.content_keys()]
    return Answer(ids, model(**pad_left([prompt]), logits_to_keep=1, use_cache=False).logits[0, -1].float())


def differing(ours: Sequence[int], theirs: Sequence[int]) -> int:
    return abs(len(ours) - len(theirs)) + sum(token != other for token, other in zip(ours, theirs, strict=False))


def gap_of(trial: Trial, token_ids: int, differences: Tensor, ours: Answer) -> Gap:
    """A shift of all logits changes nothing."""
    differences = differences - differences.mean()
    return Gap(trial.name, token_ids, float(differences.abs().max()), float(differences.std() / ours.logits.std()))


@dataclass(frozen=True)
class Export:
    output_dir: Path
    gaps: Sequence[Gap]  # From our own model, for each trial. There are none if it is unchecked.
    usage: str
    warnings: Sequence[str] = ()

    def __str__(self) -> str:
        checked = ["Against our own model, with", *(f"  {gap}" for gap in self.gaps)] if self.gaps else []
        return "\n".join(
            [f"Wrote {self.output_dir}.", *checked, *(f"warning: {warning}" for warning in self.warnings), self.usage]
        )
