"""How an item lays itself out in a prompt: as segments of text and of features."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FeatureRows:
    """Rows [start, stop) of the item's features. They are projected together, and fill one span."""

    start: int
    stop: int


@dataclass(frozen=True)
class Markup:
    """Text that the model expects around features. Its control tokens count as such."""

    text: str


@dataclass(frozen=True)
class Description:
    """What the item was recognised as. It is tokenised with the text around it, and its tokens make one span."""

    text: str


Segment = FeatureRows | Markup | Description | str  # A plain string is treated as if the user had typed it.
