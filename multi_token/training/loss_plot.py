"""The picture of a run's losses and scores that lies beside its checkpoint."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from multi_token.checkpoints.folder import LOSS_PLOT

_LOSSES = {"loss": "training", "eval_loss": "validation"}
_SCORES = ("exact_match", "macro_f1", "preference_accuracy", "wer", "cer", "chrf", "bleu")
_IN_PERCENT = ("eval_chrf", "eval_bleu")


def plot_losses(history: Sequence[Mapping[str, float]], folder: Path, *, kept_step: int | None) -> None:
    from matplotlib.figure import Figure

    scores = {f"eval_{name}": name for name in _SCORES if any(f"eval_{name}" in entry for entry in history)}
    panels = {"loss": _LOSSES, "validation score, %": scores} if scores else {"loss": _LOSSES}
    figure = Figure(figsize=(6, 1 + 2.5 * len(panels)), layout="constrained")
    for axes, title in zip(figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0], panels, strict=True):
        for key, label in panels[title].items():
            entries = [entry for entry in history if key in entry]
            scale = 1 if key in (*_LOSSES, *_IN_PERCENT) else 100
            if entries or key == "loss":
                values = [scale * entry[key] for entry in entries]
                axes.plot([entry["step"] for entry in entries], values, marker=".", label=label)
        if kept_step is not None:
            axes.axvline(kept_step, color="grey", linestyle=":", label="kept")
        axes.set(ylabel=title, ylim=(0, None if title == "loss" else 102))
        axes.legend()
    axes.set(xlabel="step")
    figure.savefig(folder / LOSS_PLOT, dpi=100)
