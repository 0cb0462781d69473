"""A picture of a run's log."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

from multi_token.checkpoints.manifest import LOSS_PLOT

_LOSSES = {"loss": "training", "eval_loss": "validation"}
_SCORES = (
    "exact_match",
    "macro_f1",
    "tag_f1",
    "field_accuracy",
    "r2",
    "preference_accuracy",
    "wer",
    "cer",
    "chrf",
    "bleu",
)
_IN_PERCENT = ("eval_chrf", "eval_bleu")


def plot_log(
    history: Sequence[Mapping[str, float]], folder: Path, *, kept_step: int | None, caption: Sequence[str]
) -> None:
    """Besides the losses and the scores, a key such as rewards/short/mean is drawn in a panel of its first part."""
    from matplotlib.figure import Figure

    keys = dict.fromkeys(key for entry in history for key in entry)
    scores = {f"eval_{name}": name for name in _SCORES if f"eval_{name}" in keys}
    panels = {"loss": _LOSSES, "validation score, %": scores} if scores else {"loss": _LOSSES}
    for key in (key for key in keys if "/" in key and not key.startswith("eval_")):
        panels.setdefault(key.partition("/")[0], {})[key] = key.partition("/")[2].removesuffix("/mean")
    figure = Figure(figsize=(6, 1 + 2.5 * len(panels)), layout="constrained")
    for axes, title in zip(figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0], panels, strict=True):
        for key, label in panels[title].items():
            entries = [entry for entry in history if key in entry]
            scale = 100 if key in scores and key not in _IN_PERCENT else 1
            if entries or key == "loss":
                values = [scale * entry[key] for entry in entries]
                axes.plot([entry["step"] for entry in entries], values, marker=".", label=label)
        if kept_step is not None:
            axes.axvline(kept_step, color="grey", linestyle=":", label="kept")
        axes.set(ylabel=title, ylim=(min(0, axes.get_ylim()[0]), 102 if panels[title] is scores else None))
        axes.legend()
    axes.set(xlabel="step")
    if caption:
        figure.supxlabel("\n".join(line[:90] for line in caption), x=0.02, ha="left", size=8, parse_math=False)
    with warnings.catch_warnings(action="ignore"):  # That the font lacks a character of an answer.
        figure.savefig(folder / LOSS_PLOT, dpi=100)
