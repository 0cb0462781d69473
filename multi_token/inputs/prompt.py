"""A conversation as the model reads it. All of it is plain data, which pickles and which any trainer can walk."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NotRequired, Self, TypedDict

from pydantic import JsonValue
from torch import Tensor

from multi_token.projectors.description import Recognition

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
    recognition: NotRequired[Recognition]  # Where its projector describes it.


class Span(TypedDict):
    """The positions that are filled from rows [first_row, last_row) of an item's features."""

    start: int
    length: int
    media: Media
    first_row: int
    last_row: int
    token_ids: NotRequired[list[int]]  # Of its description, where it has one.
    answer_ids: NotRequired[list[int]]  # The whole answer, where the prompt asks only what this item is.
    embeddings: NotRequired[Tensor]  # Once it has been projected.
    # With those, what a native model adds for its own media. `NativeInputs` has the shapes.
    deep_stack: NotRequired[Tensor]
    positions: NotRequired[Tensor]
    shift: NotRequired[int]  # How far later tokens' positions lie from their places.
    token_type: NotRequired[int]
    two_way: NotRequired[tuple[str, ...]]  # The kinds of layer in which its tokens see their later ones.


def with_features(media: Media, features: Tensor) -> Media:
    return {**media, "num_features": len(features), "inputs": None, "features": features}


def settled_answer(spans: Iterable[Span]) -> list[int] | None:
    return next((span["answer_ids"] for span in spans if "answer_ids" in span), None)


def moved(span: Span, start: int) -> Span:
    return {**span, "start": start}


@dataclass(frozen=True)
class AnswerForm:
    """The JSON that a model has learned to answer some questions with."""

    schema: dict[str, JsonValue]
    questions: list[str]  # Their keys.


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    spans: list[Span]
    labels: list[int]  # Not shifted. IGNORE everywhere but on answers and the ends of their turns.
    answers: tuple[int, ...] = ()  # The turns that are labelled.
    recognitions: tuple[Recognition, ...] = ()  # Of the described items in the last turn that has any.
    schema: dict[str, JsonValue] | None = None  # What its answer is held to, unless the caller gives another.

    @property
    def settled_answer(self) -> list[int] | None:
        """The answer's tokens, where the language model is not needed for it."""
        return settled_answer(self.spans)

    @property
    def confidence(self) -> float | None:
        """That all those items were recognised rightly."""
        chances = [found.confidence for found in self.recognitions if found.confidence is not None]
        return math.prod(chances) if chances else None

    @property
    def unfamiliar(self) -> bool | None:
        return any(found.unfamiliar for found in self.recognitions) if self.recognitions else None

    def unsettled(self) -> Self:
        """For an answer that the language model must write."""
        spans = [span.copy() for span in self.spans]
        for span in spans:
            span.pop("answer_ids", None)
        return replace(self, spans=spans)

    def content_keys(self) -> list[int | str]:
        """What each position holds. Two prompts compute the same as far as these agree."""
        keys: list[int | str] = list(self.ids)
        for span in self.spans:
            media = span["media"]
            start = span["start"]
            length = span["length"]
            is_whole = span["last_row"] - span["first_row"] == media["num_features"]
            part = "" if is_whole else f" {span['first_row']}:{span['last_row']}"
            features = [f"{media['modality']} {media['key']}{part}"] * length
            keys[start : start + length] = [*span.get("token_ids", ())] or features
        return keys

    def with_features(self, features: Mapping[str, Tensor]) -> Self:
        """`features` has those of the items that are encoded, by their keys."""
        spans = [span.copy() for span in self.spans]
        for span in spans:
            if (encoded := features.get(span["media"]["key"])) is not None:
                span["media"] = with_features(span["media"], encoded)
        return replace(self, spans=spans)
