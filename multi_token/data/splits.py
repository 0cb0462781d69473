"""Splits mean the same wherever they are named: on the hub, in a column, or in the name of a file or a folder."""

import logging
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from multi_token.errors import InputError
from multi_token.inputs.messages import is_blank
from multi_token.media.tables import column_key

logger = logging.getLogger(__name__)
TRAIN_SPLITS = ("train",)
VALIDATION_SPLITS = ("validation",)
TEST_SPLITS = ("test", "validation")
_KINDS = {
    **dict.fromkeys(("train", "training", "trainval", "trainset"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing", "testset", "holdout"), "test"),
}
SPLIT_COLUMNS = ("split", "set", "subset", "partition", "usage", "data_split", "dataset_split")


def kind_of(name: str) -> str | None:
    """train, validation or test, for a name such as Training, val2017 or test-00001."""
    kinds = {_KINDS[word] for word in re.findall("[a-z]+", name.lower()) if word in _KINDS}
    return next((kind for kind in ("test", "validation", "train") if kind in kinds), None)


def split_of(record: object, ignored: Collection[str]) -> str | None:
    """What a row's own column says. A name other than `split` counts only if it holds the name of a split."""
    for key, value in record.items() if isinstance(record, Mapping) else ():
        if (column := column_key(str(key))) in SPLIT_COLUMNS and column not in ignored and not is_blank(value):
            name = unicodedata.normalize("NFKC", str(value)).strip().lower()
            if column == "split" or name in _KINDS:
                return name
    return None


@dataclass(frozen=True)
class Splits:
    """Which split to read: the one asked for, or else the first usual kind that is there. With neither, every row."""

    asked: str | None
    usual: Sequence[str]
    flag: str = "--dataset_split"

    def find(self, present: Collection[str]) -> set[str]:
        """Its names among those `present`: several where it is spelled in several ways."""
        if self.asked:
            exact = {name for name in present if name.lower() == self.asked.lower()}
            kind = _KINDS.get(self.asked.lower())
            return exact or {name for name in present if kind and kind_of(name) == kind}
        if not self.usual:
            return set(present)
        for kind in self.usual:
            if found := {name for name in present if kind_of(name) == kind}:
                return found
        return set()

    def choose(self, present: Collection[str], name: str) -> set[str]:
        listed = ", ".join(sorted(set(present))[:20])
        if not (chosen := self.find(present)):
            if not self.asked and len(set(present)) == 1 and not kind_of(listed):
                return set(present)
            raise InputError(
                f"it has the splits {listed}, and not {self.asked or self.usual[0]}. Choose one with {self.flag}"
            )
        if chosen != set(present):
            logger.info("%s has the splits %s. Reading %s.", name, listed, ", ".join(sorted(chosen)[:20]))
        if not self.asked and (odd := sorted(name for name in present if name not in chosen and not kind_of(name))):
            logger.warning("%s: rows of the split %s are not read.", name, ", ".join(odd[:20]))
        if self.usual == TRAIN_SPLITS and "test" in map(kind_of, chosen):
            logger.warning(
                "%s asks for training on the test split of %s. Scores on it will mean nothing.", self.flag, name
            )
        return chosen

    def refuse_asked(self) -> None:
        if self.asked:
            raise InputError(f"it has no splits. Remove {self.flag}")
