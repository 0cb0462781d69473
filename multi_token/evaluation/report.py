"""One page of scores and of the worst rows, which opens offline. Its size does not grow with the dataset."""

import heapq
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from multi_token.data.dataset import Conversations, last_learned
from multi_token.evaluation.metrics import METRICS, Scores
from multi_token.evaluation.predictions import Prediction
from multi_token.inputs.conversation import Item, items_of
from multi_token.loading.builder import DescribedModel
from multi_token.media.previews import Preview, preview
from multi_token.media.source import Access
from multi_token.media.tables import cell_of, column_key

MOST_ROWS, MEDIA_BYTES, _ITEMS_A_ROW = 200, 8_000_000, 4
# For each score, its title and what it means.
_SCORES = {
    "exact_match": ("Exact match", "The share of rows whose answer is right."),
    "macro_f1": (
        "Macro F1",
        "How well each class is found and not mistaken, with rare classes counting as much as common ones.",
    ),
    "preference_accuracy": ("Preference accuracy", "How often the better of two answers is the likelier one."),
    "wer": ("Word errors", "Words that are wrong, missing or added, as a share of the right answers' words."),
    "cer": ("Character errors", "The same for letters."),
    "chrf": ("chrF", "How many runs of letters the answers share with the right ones, from 0 to 100."),
    "bleu": ("BLEU", "How many runs of words the answers share with the right ones, from 0 to 100."),
    "mae": ("Mean absolute error", "How far a number is from the right one on average, in the answers' own unit."),
    "r2": ("R²", "1 if every number is right, and 0 if always giving their mean would do as well."),
    "unparsable": (
        "Not a number",
        "The share of answers that are no number. Each counts as the mean of the right ones.",
    ),
    "tag_precision": ("Tag precision", "The share of the given tags that are right."),
    "tag_recall": ("Tag recall", "The share of the right tags that were given."),
    "tag_f1": ("Tag F1", "Precision and recall in one figure."),
    "valid_json": ("Valid JSON", "The share of answers that a program can read."),
    "field_accuracy": ("Right fields", "The share of all fields that have the right value."),
}
_HEADLINES = {"number": "mae", "tags": "tag_f1", "json": "field_accuracy"}


@dataclass(frozen=True)
class ReportRow:
    record: int
    references: list[str]
    prediction: Prediction
    error: float  # 0 if it is right.
    loss: float


def render_report(
    scores: Scores, model: DescribedModel, data: Conversations, rows: Sequence[ReportRow], *, group_by: str | None
) -> str:
    worst, room = [], MEDIA_BYTES
    for row in heapq.nlargest(MOST_ROWS, rows, key=lambda row: (row.error > 0, _rank(row, scores), row.loss)):
        turns = data.parse(record := data[row.record])
        asked, media = turns[: last_learned(turns)], []
        for item in items_of(asked)[-_ITEMS_A_ROW:]:
            small = _preview(data, item) if room > 0 else None
            room -= len(small.uri) if small else 0
            media.append((_name_of(item), small))
        group = cell_of(record.parsed(), column_key(group_by)) if group_by else None
        worst.append({"row": row, "place": record.place, "question": asked[-1].text, "media": media, "group": group})
    pointless = ("wer", "cer") if "classes" in scores and "chrf" not in scores else ()  # A label is right or wrong.
    names = [name for name in dict.fromkeys([*_SCORES, *scores["intervals"]]) if name in scores.keys() - pointless]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"figure": _figure, "short": _short}
    return environment.get_template("report.html").render(
        scores=scores,
        titles={name: _SCORES.get(name, [name])[0] for name in names},
        meanings={name: _SCORES.get(name, ["", "A score of your own."])[1] for name in names},
        lower_is_better={name for name in names if name in METRICS.entries and not METRICS[name].greater_is_better},
        headline=_HEADLINES.get(
            scores["answer_kind"], "wer" if "chrf" in scores and "classes" not in scores else "exact_match"
        ),
        model=_model_name(model),
        base=Path(model.base_name).name if os.path.isabs(model.base_name) else model.base_name,
        modalities=list(model.processor.modalities),
        wrong=sum(row.error > 0 for row in rows),
        dataset=Path(data.source.name).name,
        rows=worst,
        group_by=group_by,
    )


def _model_name(model: DescribedModel) -> str:
    """Its folder's name. The whole path would tell a reader of the page about the machine."""
    if not (folder := model.origin.tokenizer_folder):
        return Path(model.base_name).name
    return folder.parents[1].name.split("--")[-1] if folder.parent.name == "snapshots" else folder.resolve().name


def _rank(row: ReportRow, scores: Scores) -> float:
    """One wrong class is no worse for its spelling, but for how sure the model was of it."""
    return row.loss if "classes" in scores else row.error


def _preview(data: Conversations, item: Item) -> Preview | None:
    modality = data.processor.modalities[item.modality]
    try:
        return preview(modality.media_type, modality.read(item.given, Access(item.root)))
    except Exception:  # A plugin may decode what we cannot.
        return None


def _name_of(item: Item) -> str:
    given = item.given.get("path") or item.given.get("url") if isinstance(item.given, dict) else item.given
    return str(given) if isinstance(given, str | os.PathLike) and not str(given).startswith("data:") else item.field


def _figure(value: float, name: str = "") -> str:
    if name in ("chrf", "bleu"):
        return f"{value:.1f}"
    is_share = not name or (name in _SCORES and name not in ("mae", "r2"))
    return f"{value:.1%}" if is_share else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def _short(value: object, length: int = 1_000) -> str:
    text = str(value)
    return text if len(text) <= length else f"{text[:length]}… ({len(text):,} characters)"
