"""One page of scores and of the worst rows, which opens offline. Its size does not grow with the dataset."""

import heapq
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from multi_token.data.dataset import Conversations, last_learned
from multi_token.data.tables import cell_of, column_key
from multi_token.evaluation.metrics import Scores
from multi_token.evaluation.predictions import Prediction
from multi_token.inputs.conversation import Item, items_of
from multi_token.media.previews import Preview, preview
from multi_token.media.source import Access

MOST_ROWS, MEDIA_BYTES, _ITEMS_A_ROW = 200, 8_000_000, 4
_TITLES = {
    "exact_match": "Exact match",
    "macro_f1": "Macro F1",
    "preference_accuracy": "Preference accuracy",
    "wer": "Word errors",
    "cer": "Character errors",
    "chrf": "chrF",
    "bleu": "BLEU",
}


@dataclass(frozen=True)
class ReportRow:
    record: int
    references: list[str]
    prediction: Prediction
    error: float  # In characters.
    loss: float


def render_report(scores: Scores, data: Conversations, rows: Sequence[ReportRow], *, group_by: str | None) -> str:
    shown, room = [], MEDIA_BYTES
    for row in heapq.nlargest(MOST_ROWS, rows, key=lambda row: (row.error > 0, _rank(row, scores), row.loss)):
        turns = data.parse(record := data[row.record])
        asked, media = turns[: last_learned(turns)], []
        for item in items_of(asked)[-_ITEMS_A_ROW:]:
            small = _preview(data, item) if room > 0 else None
            room -= len(small.uri) if small else 0
            media.append((_name_of(item), small))
        group = cell_of(record.parsed(), column_key(group_by)) if group_by else None
        shown.append({"row": row, "place": record.place, "question": asked[-1].text, "media": media, "group": group})
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"figure": _figure, "short": _short}
    return environment.get_template("report.html").render(
        scores=scores,
        titles={name: _TITLES.get(name, name) for name in (*_TITLES, *scores["intervals"]) if name in scores},
        dataset=Path(data.source.name).name,
        rows=shown,
        group_by=group_by,
    )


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
    return f"{value:.1f}" if name in ("chrf", "bleu") else f"{value:.1%}"


def _short(value: object, length: int = 1_000) -> str:
    text = str(value)
    return text if len(text) <= length else f"{text[:length]}… ({len(text):,} characters)"
