"""A conversation as the model reads it. All of it is plain data, which pickles and which any trainer can walk."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NotRequired, Self, TypedDict

from torch import Tensor

IGNORE = -100


class Media(TypedDict):
    """An item that has been read. It holds either its encoder's inputs, or the features that came out."""

    modality: str
    digest: str  # Of its content.
    key: str  # Of its content and of all that encodes it.
    cacheable: bool
    place: str  # For messages.
    num_features: int | None  # None where only encoding will tell.
    inputs: object
    features: Tensor | None
    note: str | None  # What its layout needs besides its length, such as a transcript.


class Span(TypedDict):
    """The positions that are filled from rows [first_row, last_row) of an item's features."""

    start: int
    length: int
    media: Media
    first_row: int
    last_row: int
    embeddings: NotRequired[Tensor]  # Once it has been projected.


def with_features(media: Media, features: Tensor) -> Media:
    return {**media, "num_features": len(features), "inputs": None, "features": features}


def moved(span: Span, start: int) -> Span:
    return {**span, "start": start}


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    spans: list[Span]
    labels: list[int]  # Not shifted. IGNORE everywhere but on answers and the ends of their turns.
    answers: tuple[int, ...] = ()  # The turns that are labelled.

    def content_keys(self) -> list[int | str]:
        """What each position holds. Two prompts compute the same as far as these agree."""
        keys: list[int | str] = list(self.ids)
        for span in self.spans:
            media = span["media"]
            start = span["start"]
            length = span["length"]
            is_whole = span["last_row"] - span["first_row"] == media["num_features"]
            part = "" if is_whole else f" {span['first_row']}:{span['last_row']}"
            keys[start : start + length] = [f"{media['modality']} {media['key']}{part}"] * length
        return keys

    def with_features(self, features: Mapping[str, Tensor]) -> Self:
        """`features` has those of the items that are encoded, by their keys."""
        spans = [span.copy() for span in self.spans]
        for span in spans:
            if (encoded := features.get(span["media"]["key"])) is not None:
                span["media"] = with_features(span["media"], encoded)
        return replace(self, spans=spans)
