"""How close answers are to their references: each score, its interval and baseline, by class and by group."""

import functools
import math
import numbers
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NotRequired, TypedDict, cast

import jiwer
import numpy as np

from multi_token import compat
from multi_token.data.records import Record
from multi_token.errors import MultiTokenError
from multi_token.evaluation import answer_kinds
from multi_token.evaluation.answer_kinds import UNSPACED, Kind, comparable, final_text, json_value, normalise
from multi_token.plugins import Registry

MOST_CLASSES, _FEW_CLASSES = 100, 20
_Z, _RESAMPLES = 1.959964, 1000
_FOR_KIND = {
    "number": ["mae", "r2", "unparsable"],
    "tags": ["tag_precision", "tag_recall", "tag_f1"],
    "json": ["valid_json", "field_accuracy"],
}
OTHER = "(other)"  # Stands for any answer that is no class. No normalised text has brackets.


@dataclass(frozen=True)
class Measure:
    """A score that follows from counts summed over rows, and so is quick to find for any sample of them."""

    counts: np.ndarray  # (rows, counts)
    of_totals: Callable[[np.ndarray], float]

    def value(self, rows: Sequence[int] | slice = slice(None)) -> float:
        return float(self.of_totals(self.counts[rows].sum(0)))

    def interval(self) -> list[float]:
        """At 95%: Wilson's for a share of rows, and otherwise from a seeded bootstrap over the rows."""
        size = len(self.counts)
        if self.of_totals is _share:
            share, spread = self.value(), _Z**2 / size
            half = math.sqrt(spread * share * (1 - share) + spread**2 / 4)
            return [min(1, max(0, (share + spread / 2 + side * half) / (1 + spread))) for side in (-1, 1)]
        distinct, copies = np.unique(self.counts, axis=0, return_counts=True)
        rng = np.random.default_rng(0)
        values = [self.of_totals(rng.multinomial(size, copies / size) @ distinct) for _ in range(_RESAMPLES)]
        return np.quantile(values, [0.025, 0.975]).tolist()


def share_of(hits: Sequence[bool]) -> Measure:
    return Measure(np.array([(hit, 1) for hit in hits], dtype=int), _share)


class Comparison:
    """Answers beside their references. Each score is computed when it is first asked for."""

    def __init__(
        self,
        references: Sequence[Sequence[str]],
        predictions: Sequence[str],
        rows: Sequence[Record] = (),
        kind: Kind | None = None,
    ) -> None:
        self.rows = rows
        self.references = [[final_text(text) for text in accepted] for accepted in references]
        self.predictions = [final_text(text) for text in predictions]
        firsts = [accepted[0] for accepted in self.references]
        self.kind = kind or answer_kinds.kind_of(firsts)
        self.unit = answer_kinds.usual_unit(firsts)[0] if self.kind == "number" else ""
        spell = functools.cache(functools.partial(comparable, kind=self.kind, unit=self.unit))
        self.wanted = [tuple(spell(text, accepted[0]) for text in accepted) for accepted in self.references]
        self.given = [spell(text, first) for text, first in zip(self.predictions, firsts, strict=True)]
        self._measures: dict[str, Measure] = {}

    def __getitem__(self, name: str) -> float:
        return self.measure(name).value()

    def measure(self, name: str) -> Measure:
        if name not in self._measures:
            self._measures[name] = METRICS[name].measure(self)
        return self._measures[name]

    @functools.cached_property
    def labels(self) -> list[str]:
        """For each row the reference that was given, or else its first."""
        return [given if given in wanted else wanted[0] for wanted, given in zip(self.wanted, self.given, strict=True)]

    @functools.cached_property
    def has_classes(self) -> bool:
        """Whether the references are a small set."""
        count = len({wanted[0] for wanted in self.wanted})
        if self.kind in ("tags", "json"):
            return False
        are_few_words = count <= _FEW_CLASSES and not self._has_phrases and self.kind == "text"
        return count <= MOST_CLASSES and (2 * count <= len(self.wanted) or are_few_words)

    @property
    def usual_names(self) -> list[str]:
        if self.kind != "text":
            return ["exact_match", *_FOR_KIND[self.kind], *(["macro_f1"] if self.has_classes else [])]
        for_text = ["chrf", "bleu"] if self._has_phrases or not self.has_classes else []
        return ["exact_match", "wer", "cer", *for_text, *(["macro_f1"] if self.has_classes else [])]

    @property
    def _has_phrases(self) -> bool:
        return any(len(wanted[0].split()) >= 4 for wanted in self.wanted)


@dataclass(frozen=True)
class Metric:
    measure: Callable[[Comparison], Measure]
    greater_is_better: bool


METRICS = Registry[Metric]("metric", "metrics")
RowMetric = Callable[[str, list[str], Mapping[str, object]], float]


def register_metric(name: str, *, greater_is_better: bool = True) -> Callable[[RowMetric], RowMetric]:
    """A decorator that makes a function a score, for `--metrics` and `--metric_for_best_model`.

    The function gets a row's prediction, its references and its columns. Its results are averaged over the rows.

    Args:
        name: The score's name.
        greater_is_better: Whether the best step of a run is the one with the highest score.

    Example:
        @multi_token.register_metric("same_length")
        def same_length(prediction, references, row):
            return len(prediction) == len(references[0])
    """

    def register(function: RowMetric) -> RowMetric:
        def measure(comparison: Comparison) -> Measure:
            values: list[tuple[float, int]] = []
            for answer, wanted, row in zip(comparison.predictions, comparison.references, comparison.rows, strict=True):
                value: object = function(answer, wanted, row.columns())
                if not isinstance(value, numbers.Real | np.bool_) or not math.isfinite(value):
                    raise MultiTokenError(f"The metric {name} gave {value!r} for {row.place}, and not a finite number.")
                values.append((float(cast(float, value)), 1))
            return Measure(np.array(values), _rate)

        if name in Scores.__annotations__ and name not in METRICS.entries:
            raise MultiTokenError(f"{name} is a built-in part of the scores. Choose another name.")
        METRICS.add(name, Metric(measure, greater_is_better), module=function.__module__)
        return function

    return register


def _exact_match(comparison: Comparison) -> Measure:
    return share_of([given in wanted for wanted, given in zip(comparison.wanted, comparison.given, strict=True)])


def _error_rate(comparison: Comparison, *, spelled: bool) -> Measure:
    written = zip(comparison.references, comparison.predictions, strict=True)
    pairs = [(tuple(map(normalise, accepted)), normalise(text)) for accepted, text in written]
    errors = {pair: _fewest_errors(*pair, spelled=spelled) for pair in set(pairs)}
    return Measure(np.array([errors[pair] for pair in pairs]), _rate)


def _f1_by_class(comparison: Comparison) -> Measure:
    classes = np.array(sorted(set(comparison.labels)))
    if len(classes) > 10 * MOST_CLASSES:
        raise MultiTokenError(f"macro_f1 is for a small set of answers, and these rows have {len(classes)}.")
    is_wanted, is_given = (np.array(texts)[:, None] == classes for texts in (comparison.labels, comparison.given))
    return Measure(np.hstack([is_wanted & is_given, is_wanted, is_given]).astype(np.int8), _macro_f1)


def _ngram_overlap(comparison: Comparison, *, of_words: bool) -> Measure:
    import sacrebleu

    metric = sacrebleu.BLEU(force=True) if of_words else sacrebleu.CHRF()
    counts, of_totals = compat.corpus_statistics(metric, comparison.predictions, comparison.references)
    return Measure(np.array(counts), of_totals)


def _numbers(comparison: Comparison) -> tuple[np.ndarray, np.ndarray]:
    """Each row's nearest reference and its answer. NaN stands for what is no number."""

    def read(text: str) -> float:
        return math.nan if (number := answer_kinds.number_in(text, comparison.unit)) is None else float(number)

    given = np.array([read(text) for text in comparison.predictions])
    pairs = zip(comparison.references, given, strict=True)
    wanted = np.array([min(map(read, accepted), key=lambda value: abs(value - answer)) for accepted, answer in pairs])
    if np.isnan(wanted).all():
        raise MultiTokenError("This score is for numbers, and none of the references is one.")
    return wanted, given


def _number_errors(comparison: Comparison, *, squared: bool) -> Measure:
    """An answer that is no number counts as the references' mean, so that giving none never helps."""
    wanted, given = _numbers(comparison)
    mean = np.nanmean(wanted)
    errors = np.nan_to_num(given, nan=mean) - wanted
    counted = ~np.isnan(wanted)
    if not squared:
        return Measure(np.nan_to_num(np.stack([np.abs(errors), counted], 1)), _rate)
    return Measure(np.nan_to_num(np.stack([errors**2, wanted - mean, (wanted - mean) ** 2, counted], 1)), _r2)


def _r2(totals: np.ndarray) -> float:
    errors, total, squares, count = totals
    spread = squares - total**2 / max(1, count)
    return 1 - errors / spread if spread > 1e-12 * squares else float(not errors)


def _tag_sets(comparison: Comparison) -> list[tuple[frozenset[str], frozenset[str]]]:
    """Each row's nearest reference and its answer."""
    given = map(answer_kinds.tags_of, comparison.predictions)
    return [
        (min(map(answer_kinds.tags_of, accepted), key=lambda wanted: len(wanted ^ tags)), tags)
        for accepted, tags in zip(comparison.references, given, strict=True)
    ]


def _tag_overlap(comparison: Comparison, *, of_wanted: int, of_given: int) -> Measure:
    """The right tags, as a share of the wanted ones, of the given ones, or of both."""
    counts = [
        ((of_wanted + of_given) * len(wanted & given), of_wanted * len(wanted) + of_given * len(given))
        for wanted, given in _tag_sets(comparison)
    ]
    return Measure(np.array(counts), _rate)


def _field_hits(comparison: Comparison) -> list[dict[str, bool]]:
    """For each row, whether the answer has each field of its nearest reference right."""
    rows = []
    for accepted, text in zip(comparison.references, comparison.predictions, strict=True):
        given = {} if (value := json_value(text)) is None else answer_kinds.fields_of(value)
        wanted = (answer_kinds.fields_of(json_value(reference)) for reference in accepted)
        hits = ({name: given.get(name) == field for name, field in fields.items()} for fields in wanted)
        rows.append(max(hits, key=lambda found: sum(found.values())))
    return rows


def _field_accuracy(comparison: Comparison) -> Measure:
    return Measure(np.array([(sum(hits.values()), len(hits)) for hits in _field_hits(comparison)]), _rate)


def _valid_json(comparison: Comparison) -> Measure:
    return share_of([json_value(text) is not None for text in comparison.predictions])


for _name, _metric in {
    "exact_match": Metric(_exact_match, greater_is_better=True),
    "wer": Metric(functools.partial(_error_rate, spelled=False), greater_is_better=False),
    "cer": Metric(functools.partial(_error_rate, spelled=True), greater_is_better=False),
    "chrf": Metric(functools.partial(_ngram_overlap, of_words=False), greater_is_better=True),
    "bleu": Metric(functools.partial(_ngram_overlap, of_words=True), greater_is_better=True),
    "macro_f1": Metric(_f1_by_class, greater_is_better=True),
    "mae": Metric(functools.partial(_number_errors, squared=False), greater_is_better=False),
    "r2": Metric(functools.partial(_number_errors, squared=True), greater_is_better=True),
    "unparsable": Metric(lambda rows: share_of(np.isnan(_numbers(rows)[1]).tolist()), greater_is_better=False),
    "tag_precision": Metric(functools.partial(_tag_overlap, of_wanted=0, of_given=1), greater_is_better=True),
    "tag_recall": Metric(functools.partial(_tag_overlap, of_wanted=1, of_given=0), greater_is_better=True),
    "tag_f1": Metric(functools.partial(_tag_overlap, of_wanted=1, of_given=1), greater_is_better=True),
    "valid_json": Metric(_valid_json, greater_is_better=True),
    "field_accuracy": Metric(_field_accuracy, greater_is_better=True),
}.items():
    METRICS.add(_name, _metric, module=__name__)


def _spelled(text: str) -> str:
    """Each character as a word of its own."""
    return " ".join(re.sub(f" ?([{UNSPACED}]) ?", r"\1", text).replace(" ", "␣"))


def _fewest_errors(references: Sequence[str], answer: str, *, spelled: bool) -> tuple[int, int]:
    """The edits to the nearest reference, and its length."""
    if spelled:
        references = [_spelled(text) for text in references]
        answer = _spelled(answer)
    aligned = [jiwer.process_words(reference, answer) for reference in references]
    return min(
        (alignment.substitutions + alignment.deletions + alignment.insertions, len(alignment.references[0]))
        for alignment in aligned
    )


def _share(totals: np.ndarray) -> float:
    return totals[0] / totals[1]


def _rate(totals: np.ndarray) -> float:
    return totals[0] / max(1, totals[1])


def _macro_f1(totals: np.ndarray) -> float:
    """Over the classes that are among the references."""
    right, wanted, given = totals.reshape(3, -1)
    return float(np.mean(2 * right[wanted > 0] / (wanted + given)[wanted > 0]))


class ClassScores(TypedDict):
    rows: int
    accuracy: float  # Of the rows of this class.
    precision: float
    f1: float


class Confusion(TypedDict):
    labels: list[str]
    matrix: list[list[int]]  # A row for each reference, and a column for each prediction.


class Scores(TypedDict):
    rows: int
    loss: float
    exact_match: float
    answer_kind: Kind
    wer: NotRequired[float]
    cer: NotRequired[float]
    mae: NotRequired[float]
    r2: NotRequired[float]
    unparsable: NotRequired[float]
    tag_precision: NotRequired[float]
    tag_recall: NotRequired[float]
    tag_f1: NotRequired[float]
    tags: NotRequired[dict[str, ClassScores]]
    valid_json: NotRequired[float]
    field_accuracy: NotRequired[float]
    fields: NotRequired[dict[str, float]]
    chrf: NotRequired[float]
    bleu: NotRequired[float]
    macro_f1: NotRequired[float]
    preference_accuracy: NotRequired[float]
    intervals: dict[str, list[float]]
    baseline: dict[str, str | float]  # The commonest `answer`, and the scores of always giving it.
    shuffled: NotRequired[dict[str, float]]
    classes: NotRequired[dict[str, ClassScores]]
    confusion: NotRequired[Confusion]
    groups: NotRequired[dict[str, dict[str, float]]]
    unfamiliar: NotRequired[float]  # The share of rows that are marked so.
    calibration_error: NotRequired[float]
    text_drift: NotRequired[dict[str, float] | None]
    skipped_rows: int
    transcript: bool


def baseline(comparison: Comparison, names: Sequence[str]) -> dict[str, str | float]:
    ((commonest, _),) = Counter(wanted[0] for wanted in comparison.wanted).most_common(1)
    answer = _spellings(comparison)[commonest]
    always = Comparison(comparison.references, [answer] * len(comparison.references), comparison.rows, comparison.kind)
    return {"answer": answer, **{name: always[name] for name in names}}


def recognition(comparison: Comparison, marks: Sequence[tuple[float | None, bool]]) -> dict[str, float]:
    """`marks` has each row's confidence, and whether it is unfamiliar. The expected calibration error has 15 bins."""
    scores = {"unfamiliar": sum(unfamiliar for _, unfamiliar in marks) / len(marks)}
    rows = zip(marks, comparison.measure("exact_match").counts[:, 0], strict=True)
    if rated := [(confidence, is_right) for (confidence, _), is_right in rows if confidence is not None]:
        confidences, hits = np.array(rated).T
        gaps, _ = np.histogram(confidences, 15, (0, 1), weights=confidences - hits)
        scores["calibration_error"] = float(np.abs(gaps).sum() / len(rated))
    return scores


def by_class(comparison: Comparison) -> tuple[dict[str, ClassScores], Confusion]:
    from sklearn.metrics import confusion_matrix, precision_recall_fscore_support  # It takes a second.

    classes = sorted(set(comparison.labels))
    spelling = {**_spellings(comparison), OTHER: OTHER}
    given = [text if text in classes else OTHER for text in comparison.given]
    columns = precision_recall_fscore_support(comparison.labels, given, labels=classes, zero_division=0)
    table = {
        spelling[name]: ClassScores(rows=int(rows), accuracy=float(recall), precision=float(precision), f1=float(f1))
        for name, precision, recall, f1, rows in zip(classes, *columns, strict=True)
    }
    matrix = confusion_matrix(comparison.labels, given, labels=[*classes, OTHER])
    size = len(classes) + (OTHER in given)
    labels = [spelling[name] for name in [*classes, OTHER][:size]]
    return table, Confusion(labels=labels, matrix=matrix[:size, :size].tolist())


def by_tag(comparison: Comparison) -> dict[str, ClassScores]:
    """For the commonest of the references' tags."""
    sets = _tag_sets(comparison)
    wanted, given = (Counter(tag for pair in sets for tag in sorted(pair[side])) for side in (0, 1))
    right = Counter(tag for pair in sets for tag in pair[0] & pair[1])
    return {
        tag: ClassScores(
            rows=rows,
            accuracy=right[tag] / rows,
            precision=right[tag] / max(1, given[tag]),
            f1=2 * right[tag] / (rows + given[tag]),
        )
        for tag, rows in sorted(wanted.most_common(10 * MOST_CLASSES))
    }


def by_field(comparison: Comparison) -> dict[str, float]:
    """For the commonest of the references' fields, how often each is right."""
    rows = _field_hits(comparison)
    counts = Counter(name for hits in rows for name in hits)
    right = Counter(name for hits in rows for name, is_right in hits.items() if is_right)
    return {name: right[name] / count for name, count in counts.most_common(MOST_CLASSES)}


def row_errors(comparison: Comparison) -> list[float]:
    """How wrong each row is, for putting the worst first. It is 0 only for an exact match."""
    name = {"text": "cer", "number": "mae", "tags": "tag_f1", "json": "field_accuracy"}[comparison.kind]
    measure, errors = comparison.measure(name), []
    for row, (is_right, _) in enumerate(comparison.measure("exact_match").counts):
        size = 1 - measure.value([row]) if METRICS[name].greater_is_better else measure.value([row])
        errors.append(0.0 if is_right else max(size, 1e-9))
    return errors


def by_group(measures: Mapping[str, Measure], groups: Sequence[str]) -> dict[str, dict[str, float]]:
    members = defaultdict(list)
    for row, group in enumerate(groups):
        members[group].append(row)
    return {
        group: {"rows": len(rows), **{name: measure.value(rows) for name, measure in measures.items()}}
        for group, rows in sorted(members.items())
    }


def _spellings(comparison: Comparison) -> dict[str, str]:
    """For each normalised reference, how the dataset first wrote it."""
    spellings: dict[str, str] = {}
    for wanted, written in zip(comparison.wanted, comparison.references, strict=True):
        for plain, text in zip(wanted, written, strict=True):
            spellings.setdefault(plain, text)
    return spellings
