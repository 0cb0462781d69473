"""What a description is made of: labels, sets of tags and numbers. Each kind has its own outputs and its own loss."""

import re
import string
from collections.abc import Mapping
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from multi_token.settings.base import Settings

NUMBER = re.compile(r"(?P<before>[^\d+-]{0,20}?)(?P<value>[+-]?\d{1,15}(?:\.(?P<decimals>\d+))?)(?P<after>\D{0,20})")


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
