"""Trains a model, and checks its rows."""

from collections.abc import Sequence
from typing import Unpack

from transformers import TrainerCallback

from multi_token.api.keywords import CheckKeywords, Name, TrainKeywords
from multi_token.api.model import Model
from multi_token.api.opening import with_checkpoint
from multi_token.api.serving import is_served
from multi_token.api.signatures import lists_keywords
from multi_token.data.report import Report
from multi_token.data.sources import Rows
from multi_token.errors import MultiTokenError
from multi_token.inference.frontend import forget_frontend
from multi_token.settings.data import CheckSettings
from multi_token.training import preparation, run
from multi_token.training.config import read_config


@lists_keywords
def train(
    model: Model | Name | None = None,
    rows: Rows | Sequence[Rows] | None = None,
    *,
    eval_rows: Rows | None = None,
    callbacks: Sequence[TrainerCallback] = (),
    **flags: Unpack[TrainKeywords],
) -> run.TrainingResult[Model]:
    """Trains a model in place. The result has the `model`, its `output_dir`, the `steps` and the `log_history`.

    Args:
        model: From `create` or `load`, or a checkpoint to start from. Without one, the flags describe it.
        rows: A list of dictionaries in any row form, a `datasets.Dataset`, or whatever `--dataset_path` takes; or a
            list of such datasets.
        eval_rows: Rows that are scored during training.
        callbacks: transformers' `TrainerCallback`s.
        **flags: Any flag of `multi-token train`. With `output_dir` the run is saved there, and can be resumed.

    Example:
        multi_token.train(model, rows, output_dir="runs/a", max_steps=200)
    """
    if not isinstance(model, Model):
        return run.train(read_config(with_checkpoint(model, flags), rows, eval_rows, callbacks), Model)
    if is_served(model):
        raise MultiTokenError("A server is running on this model. Call its stop() before you train.")
    config = read_config(flags, rows, eval_rows, callbacks)
    forget_frontend(model)  # Its caches would only take memory.
    return run.train(config, model)


@lists_keywords
def check_data(
    model: Model | Name | None = None,
    rows: Rows | Sequence[Rows] | None = None,
    *,
    eval_rows: Rows | None = None,
    **flags: Unpack[CheckKeywords],
) -> list[Report]:
    """Makes the checks that training makes, and gives a report for each dataset. Loads no language model.

    Args:
        model, rows, eval_rows: As for `train`.
        **flags: Those of `train`, and `show` and `output_json`.

    Example:
        (report,) = multi_token.check_data(model, "train.jsonl")
        print(report.describe())
    """
    settings = CheckSettings.take(others := dict(flags))
    if isinstance(model, Model):
        return preparation.check_data(read_config(others, rows, eval_rows), model, settings)
    return preparation.check_data(read_config(with_checkpoint(model, others), rows, eval_rows), None, settings)
