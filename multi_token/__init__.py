"""Give any language model any sense."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from multi_token.errors import MultiTokenError, TrainingInterrupted

# OpenMP reads this as torch is imported. By default an idle worker spins for milliseconds, and on a busy machine it
# takes that time from the very thread that it waits for.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")

if TYPE_CHECKING:
    from multi_token.api.answering import evaluate, predict
    from multi_token.api.model import Model
    from multi_token.api.opening import create, load
    from multi_token.api.publishing import export, upload
    from multi_token.api.serving import serve
    from multi_token.api.training import check_data, train
    from multi_token.checkpoints.hub import zoo
    from multi_token.cli.spoken_digits import write_spoken_digits
    from multi_token.evaluation.metrics import register_metric
    from multi_token.modalities.base import Modality
    from multi_token.modalities.registry import register_modality
    from multi_token.projectors.base import Projector, register_projector
    from multi_token.training.objectives.base import Objective, register_objective
    from multi_token.training.rewards import register_reward

__all__ = [
    "Modality",
    "Model",
    "MultiTokenError",
    "Objective",
    "Projector",
    "TrainingInterrupted",
    "check_data",
    "create",
    "evaluate",
    "export",
    "load",
    "predict",
    "register_metric",
    "register_modality",
    "register_objective",
    "register_projector",
    "register_reward",
    "serve",
    "train",
    "upload",
    "write_spoken_digits",
    "zoo",
]
_HOMES = {
    "api.answering": ["evaluate", "predict"],
    "api.model": ["Model"],
    "api.opening": ["create", "load"],
    "api.publishing": ["export", "upload"],
    "api.serving": ["serve"],
    "api.training": ["check_data", "train"],
    "checkpoints.hub": ["zoo"],
    "modalities.base": ["Modality"],
    "modalities.registry": ["register_modality"],
    "cli.spoken_digits": ["write_spoken_digits"],
    "evaluation.metrics": ["register_metric"],
    "projectors.base": ["Projector", "register_projector"],
    "training.rewards": ["register_reward"],
    "training.objectives.base": ["Objective", "register_objective"],
}


def __getattr__(name: str) -> object:
    """Imports on first use, so that `multi-token --help` does not wait for torch."""
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
