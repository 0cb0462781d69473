"""How close answers are to their references: each score, its interval and baseline, by class and by group."""

import functools
import math
import numbers
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NotRequired, TypedDict, cast

import jiwer
import numpy as np

from multi_token import compat
from multi_token.data.records import Record
from multi_token.errors import MultiTokenError
from multi_token.inputs.conversation import split_reasoning
from multi_token.plugins import Registry

MOST_CLASSES, _FEW_CLASSES = 100, 20
_Z, _RESAMPLES = 1.959964, 1000
# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han put no spaces between words, so each character counts as one.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3005\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_SAME_MARKS = str.maketrans("’‘ʼ−–‐", "'''---")
_MEANINGFUL_MARKS = re.compile(
    r"""
    (?<=\d)[^\w\s](?=\d)  # 12.50, 1/2, 10:30
    | (?<!\w)-(?=[.$€£]?\d)  # -5
    | (?<![\w.])\.(?=\d)  # .5
    | (?<=\w)'(?=\w)  # we're
    | (?<=\w)-(?![\w-])  # A-
    | [%‰\#&@]
    """,
    re.VERBOSE,
)
OTHER = "(other)"  # Stands for any answer that is no class. No normalised text has brackets.


def normalise(text: str) -> str:
    """Words in lower case, with one space between them, and only the punctuation that tells two apart."""
    text = unicodedata.normalize("NFC", "".join(map(_plain_form, text))).lower().translate(_SAME_MARKS)
    text = re.sub(f"[{_UNSPACED}]", r" \g<0> ", text)
    kept = {match.start() for match in _MEANINGFUL_MARKS.finditer(text)}
    chars = (
        " " if unicodedata.category(char)[0] == "P" and index not in kept else char for index, char in enumerate(text)
    )
    return " ".join("".join(chars).split() or text.split())  # An answer may be nothing but a mark.


def _plain_form(char: str) -> str:
    """Full-width letters and ligatures become plain ones, but 2² must not become 22."""
    keep = unicodedata.decomposition(char).startswith(("<super>", "<sub>", "<fraction>"))
    return char if keep else unicodedata.normalize("NFKC", char)


def final_text(answer: str) -> str:
    """Reasoning is not scored."""
    return split_reasoning(answer)[1].strip()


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
        self, references: Sequence[Sequence[str]], predictions: Sequence[str], rows: Sequence[Record] = ()
    ) -> None:
        self.rows = rows
        self.references = [[final_text(text) for text in accepted] for accepted in references]
        self.predictions = [final_text(text) for text in predictions]
        self.wanted = [tuple(map(normalise, accepted)) for accepted in self.references]
        self.given = [normalise(text) for text in self.predictions]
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
        are_few_words = count <= _FEW_CLASSES and not self._has_phrases
        return count <= MOST_CLASSES and (2 * count <= len(self.wanted) or are_few_words)

    @property
    def usual_names(self) -> list[str]:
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
    pairs = list(zip(comparison.wanted, comparison.given, strict=True))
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


for _name, _metric in {
    "exact_match": Metric(_exact_match, greater_is_better=True),
    "wer": Metric(functools.partial(_error_rate, spelled=False), greater_is_better=False),
    "cer": Metric(functools.partial(_error_rate, spelled=True), greater_is_better=False),
    "chrf": Metric(functools.partial(_ngram_overlap, of_words=False), greater_is_better=True),
    "bleu": Metric(functools.partial(_ngram_overlap, of_words=True), greater_is_better=True),
    "macro_f1": Metric(_f1_by_class, greater_is_better=True),
}.items():
    METRICS.add(_name, _metric, module=__name__)


def _spelled(text: str) -> str:
    """Each character as a word of its own."""
    return " ".join(re.sub(f" ?([{_UNSPACED}]) ?", r"\1", text).replace(" ", "␣"))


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
    wer: float
    cer: float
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
    always = Comparison(comparison.references, [answer] * len(comparison.references), comparison.rows)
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
