"""Defaults that depend on the rows: how a new modality is pooled, how long a run is, and its usual question."""

import contextlib
import itertools
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from multi_token.data.dataset import Conversations
from multi_token.data.records import Record
from multi_token.data.sources import SAMPLE_ROWS
from multi_token.errors import InputError
from multi_token.inputs.conversation import END_THINK, Conversation, items_of
from multi_token.inputs.processor import Processor
from multi_token.loading.description import ModelDescription
from multi_token.modalities.base import Modality
from multi_token.modalities.image import Picture
from multi_token.settings.modalities import ModalitySpec

logger = logging.getLogger(__name__)
_LAYOUT_SETTINGS = {"pooling", "projector", "tokens", "factor", "max_tiles", "transcript"}
_FEWEST_ROWS, _ROWS_A_LABEL, _MOST_LABELS, _LONGEST_LABEL = 40, 4, 100, 8
_MOST_QUESTIONS = 5
_STEPS, _STEPS_FOR_LABELS = 200, 400


@dataclass(frozen=True)
class Defaults:
    """Defaults that have changed between releases. A run stores them, and goes on with those that it began with."""

    fits_labels: bool = True
    learns_end_token: bool = True
    follows_reasoning: bool = True  # Rows that reason switch on the template's cue to reason.
    published_tiles: bool = True
    dpo_sft_weight: float = 1.0


@dataclass(frozen=True)
class Survey:
    """What a sample of the training rows is like."""

    labelled: frozenset[str]  # Modalities whose items each get one of a few short answers.
    questions: dict[str, str]  # For a modality, what most rows ask about its item.
    reasons: bool  # Some answers start with reasoning.

    @property
    def fewest_steps(self) -> int:
        """A new projector learns nothing in the few steps that three epochs of a small dataset make."""
        return _STEPS_FOR_LABELS if self.labelled else _STEPS


def first_questions(description: ModelDescription, processor: Processor) -> dict[str, str]:
    """For a new modality whose rows may ask nothing."""
    return {name: f"{processor.modalities[name].settings.placeholder} What is this?" for name in description.untrained}


def survey(datasets: Sequence[Conversations]) -> Survey:
    rows = Counter[str]()
    questions: defaultdict[str, Counter[str]] = defaultdict(Counter)
    answers: defaultdict[str, Counter[str]] = defaultdict(Counter)
    reasons = False
    for data in datasets:
        for turns in _conversations(data):
            reasons |= any(turn.reasoning or END_THINK in turn.text for turn in turns if turn.is_learned)
            names = [item.modality for item in items_of(turns)]
            rows.update(set(names))
            if len(names) == 1 and [turn.role for turn in turns] == ["user", "assistant"] and items_of(turns[:1]):
                placeholder = data.processor.modalities[names[0]].settings.placeholder
                question = "".join(part if isinstance(part, str) else placeholder for part in turns[0].parts)
                questions[names[0]][question] += 1
                answers[names[0]][turns[1].answer] += 1
    labelled = [
        name
        for name, own in answers.items()
        if own.total() >= 0.9 * rows[name] and len(questions[name]) <= _MOST_QUESTIONS and _are_labels(own)
    ]
    commonest = {name: own.most_common(1)[0] for name, own in questions.items()}
    usual = {name: text for name, (text, count) in commonest.items() if 2 * count > rows[name]}
    return Survey(frozenset(labelled), usual, reasons)


def fitted_to_labels(processor: Processor, description: ModelDescription, found: Survey) -> Processor:
    """One vector for the whole item needs far fewer rows to learn a label from than its parts do."""
    for spec in description.modalities:
        is_open = spec.name in description.untrained & found.labelled and not description.max_tiles
        if is_open and (pooling := _summary_pooling(spec, processor.modalities[spec.name])):
            logger.info(
                "The answers are labels, so %s gets `pooling: %s`. Setting it changes that.", spec.name, pooling
            )
            layout = {"pooling": pooling, "projector": "expand", "tokens": 4, "factor": 1}
            processor = processor.with_settings(spec.name, layout)
    return processor


def _summary_pooling(spec: ModalitySpec, modality: Modality) -> str | None:
    if spec.builder not in ("image", "speech", "sound") or spec.given().keys() & _LAYOUT_SETTINGS:
        return None
    return "cls" if isinstance(modality, Picture) and modality.has_summary else "mean"


def _are_labels(answers: Counter[str]) -> bool:
    is_small_set = 1 < len(answers) <= min(_MOST_LABELS, answers.total() // _ROWS_A_LABEL)
    are_short = all(len(answer.split()) <= _LONGEST_LABEL for answer in answers)
    return answers.total() >= _FEWEST_ROWS and is_small_set and are_short


def _conversations(data: Conversations) -> Iterator[Conversation]:
    for record in _sample(data):
        with contextlib.suppress(InputError):  # The check reports it.
            yield data.parse(record)


def _sample(data: Conversations) -> Iterator[Record]:
    """Evenly spaced, since rows are often sorted by their answer."""
    if not isinstance(records := data.source.records, Sequence):
        return itertools.islice(data.records(), SAMPLE_ROWS)
    return (data[index] for index in range(0, len(records), len(records) // SAMPLE_ROWS + 1))
