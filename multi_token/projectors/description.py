"""A projector that recognises an item, and gives the language model's own embeddings of the item's description."""

import math
import re
import string
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.nn import functional

from multi_token.projectors.base import Projector, ProjectorSettings, register_projector
from multi_token.settings.base import Settings

NUMBER = re.compile(r"(?P<before>[^\d+-]{0,20}?)(?P<value>[+-]?\d{1,15}(?:\.(?P<decimals>\d+))?)(?P<after>\D{0,20})")
UNFAMILIAR = "something unknown"  # What the language model reads in place of a guess.


def fill(template: str, values: Mapping[str, str]) -> str:
    """Unlike `str.format`, it reaches no attribute, whoever wrote the template."""
    return "".join(text + (values[name] if name else "") for text, name, _, _ in string.Formatter().parse(template))


def split_tags(text: str) -> list[str]:
    return [tag.strip() for tag in re.split("[,;|]", text) if tag.strip()]


class LabelHead(Settings):
    kind: Literal["label"] = "label"
    labels: list[str] = Field(min_length=1)

    @property
    def size(self) -> int:
        return len(self.labels)

    def target(self, text: str) -> Tensor:
        """All zeros for a label that only validation rows have, which then adds nothing to the loss."""
        return torch.tensor([label == text for label in self.labels], dtype=torch.float32)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(outputs, targets, reduction="sum")

    def read(self, outputs: Tensor) -> tuple[str, float | None]:
        """The likeliest text, and its probability."""
        return self.labels[int(outputs.argmax())], float(outputs.softmax(0).max())


class TagsHead(Settings):
    kind: Literal["tags"] = "tags"
    tags: list[str] = Field(min_length=1)  # In the order that they are written in.
    separator: str = ", "
    may_be_empty: bool = False

    @property
    def size(self) -> int:
        return len(self.tags)

    def target(self, text: str) -> Tensor:
        present = split_tags(text)
        return torch.tensor([tag in present for tag in self.tags], dtype=torch.float32)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(outputs, targets, reduction="sum")

    def read(self, outputs: Tensor) -> tuple[str, float | None]:
        present = outputs > 0
        present[outputs.argmax()] |= not self.may_be_empty
        text = self.separator.join(tag for tag, is_present in zip(self.tags, present, strict=True) if is_present)
        return text or "none", float(torch.where(present, outputs, -outputs).sigmoid().prod())


class NumberHead(Settings):
    kind: Literal["number"] = "number"
    mean: float
    deviation: float = Field(gt=0)
    decimals: int = Field(ge=0, le=20)
    before: str = ""  # Such as a currency.
    after: str = ""  # Such as a unit.

    @property
    def size(self) -> int:
        return 1

    def target(self, text: str) -> Tensor:
        if not (number := NUMBER.fullmatch(text)):
            raise ValueError(f"{text!r} is not a number, as the other rows' values are.")
        return torch.tensor([(float(number["value"]) - self.mean) / self.deviation])

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.mse_loss(outputs, targets, reduction="sum")

    def read(self, outputs: Tensor) -> tuple[str, float | None]:
        return f"{self.before}{float(outputs) * self.deviation + self.mean:z.{self.decimals}f}{self.after}", None


Head = Annotated[LabelHead | TagsHead | NumberHead, Field(discriminator="kind")]


def question_key(text: str) -> str:
    """Questions are the same whatever their case, spacing and closing marks."""
    return " ".join(re.sub(r"[?.!:]+(?=\s|$)", " ", text.casefold()).split())


class DescriptionSettings(ProjectorSettings):
    """`--objective align` finds these from the rows."""

    heads: dict[str, Head] = Field(min_length=1)
    description: str  # A template over the heads' names.
    answer: str  # Likewise, for the trained question.
    answers: dict[str, str] = {}  # The answer for each text that this template gives, where the two differ.
    questions: list[str] = []  # The keys of those that were trained.
    segments: int = Field(1, ge=1, le=64)  # An item's features are averaged over so many stretches.
    prototypes: int = Field(1, ge=1, le=4096)
    by_direction: bool = False  # Items are compared by their features' direction, as suits a pretrained encoder.

    @model_validator(mode="after")
    def _templates_name_heads(self) -> Self:
        for _, name, _, _ in string.Formatter().parse(self.description + self.answer):
            if name and name not in self.heads:
                raise ValueError(f"{{{name}}} is not among the heads")
        return self


@dataclass(frozen=True)
class Recognition:
    description: str  # What the language model reads.
    answer: str  # To the trained question.
    confidence: float | None  # That this answer is right, if the item is of a trained kind. A number has none.
    unfamiliar: bool
    probabilities: dict[str, float]  # Of every answer, where the answer is one label.


@register_projector("description")
class DescriptionProjector(Projector):
    """The span has the length of the description, so an item is recognised before its prompt is built."""

    Settings = DescriptionSettings
    settings: DescriptionSettings

    def __init__(self, settings: DescriptionSettings, feature_size: int, hidden_size: int) -> None:
        super().__init__(settings, feature_size, hidden_size)
        size = feature_size * settings.segments
        self.heads = nn.ModuleList(nn.Linear(size, head.size) for head in settings.heads.values())
        # What the training items were like: typical ones, and how far from the nearest an item may lie.
        self.center = nn.Buffer(torch.zeros(size))
        self.spread = nn.Buffer(torch.ones(size))
        self.prototypes = nn.Buffer(torch.zeros(settings.prototypes, size))
        self.radius = nn.Buffer(torch.tensor(torch.finfo(torch.float32).max))

    def summarise(self, items: list[Tensor]) -> Tensor:
        """One vector for each item."""
        parts = [_stretches(item.to(self.center), self.settings.segments) for item in items]
        return torch.stack([torch.cat([part.mean(0) for part in item]) for item in parts])

    def placed(self, summaries: Tensor) -> Tensor:
        """In the space of the prototypes."""
        return (
            functional.normalize(summaries) if self.settings.by_direction else (summaries - self.center) / self.spread
        )

    def novelty(self, summaries: Tensor) -> Tensor:
        return torch.cdist(self.placed(summaries), self.prototypes).amin(1)

    @torch.no_grad()
    def recognise(self, features: Tensor) -> Recognition:
        settings, summary = self.settings, self.summarise([features])
        outputs = {
            name: layer(summary)[0].float().cpu() for name, layer in zip(settings.heads, self.heads, strict=True)
        }
        readings = {name: head.read(outputs[name]) for name, head in settings.heads.items()}
        texts = {name: text for name, (text, _) in readings.items()}
        answered = [name for name in settings.heads if f"{{{name}}}" in settings.answer]
        chances = [chance for name in answered if (chance := readings[name][1]) is not None]
        answer, confidence = self._answer(texts), math.prod(chances) if chances else None
        probabilities: dict[str, float] = {}
        if len(answered) == 1 and isinstance(head := settings.heads[name := answered[0]], LabelHead):
            for label, chance in zip(head.labels, outputs[name].softmax(0).tolist(), strict=True):
                text = self._answer({name: label})
                probabilities[text] = probabilities.get(text, 0) + chance
            answer = max(probabilities, key=probabilities.__getitem__)
            confidence = min(probabilities[answer], 1)
        unfamiliar = bool(self.novelty(summary) > self.radius)
        description = UNFAMILIAR if unfamiliar else fill(settings.description, texts)
        return Recognition(description, answer, confidence, unfamiliar, probabilities)

    def _answer(self, texts: dict[str, str]) -> str:
        return self.settings.answers.get(text := fill(self.settings.answer, texts), text)

    def embed(self, table: nn.Module, token_ids: list[int], device: torch.device) -> Tensor:
        """The tokens for an item whose description, in its place in the prompt, is cut into these ids."""
        return table(torch.tensor(token_ids, device=device))


def _stretches(features: Tensor, count: int) -> tuple[Tensor, ...]:
    return features.repeat_interleave(count, 0).chunk(count) if count > 1 else (features,)
