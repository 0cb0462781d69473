"""Runs a model over many rows."""

from collections.abc import Callable
from typing import TypeVar

from multi_token.api.model import Model, Name
from multi_token.api.opening import build_for_inference, resolve_checkpoint, with_checkpoint
from multi_token.checkpoints.manifest import model_inputs
from multi_token.data.sources import Rows
from multi_token.evaluation.evaluate import Evaluation
from multi_token.evaluation.metrics import Scores
from multi_token.evaluation.predict import FilePrediction, PredictionFile
from multi_token.inference.frontend import EngineFrontend, frontend_of
from multi_token.inputs.processor import Processor
from multi_token.outputs import Inputs
from multi_token.settings.base import parse_all
from multi_token.settings.data import EvaluateSettings, PredictFileSettings
from multi_token.settings.loading import LoadSettings
from multi_token.settings.sampling import SamplingOptions

Opened = TypeVar("Opened")


def evaluate(model: Model | Name, rows: Rows | None = None, **flags: object) -> Scores:
    """Scores a model's answers, and gives the dictionary that `multi-token evaluate` prints.

    Args:
        model: From `create` or `load`, or a checkpoint.
        rows: As for `train`. Of several splits, the test split.
        **flags: Any flag of `multi-token evaluate`, such as `max_new_tokens`, `choices` or `report`.

    Example:
        multi_token.evaluate(model, test_rows)["exact_match"]
    """
    loading = None if isinstance(model, Model) else LoadSettings.take(flags := with_checkpoint(model, flags))
    evaluation = Evaluation(rows, *parse_all(flags, EvaluateSettings, SamplingOptions))
    with evaluation.claiming_outputs():
        return evaluation.write(*_ready(model, loading, evaluation.open_rows))


def predict(model: Model | Name, rows: Rows | None = None, **flags: object) -> PredictionFile:
    """Writes an answer for every row to a file, or goes on with one. The result has its `path`, `rows` and `errors`.

    Args:
        model: From `create` or `load`, or a checkpoint.
        rows: As for `train`, or a plain folder of media files. They need no answers.
        **flags: `output_path`, which ends in .csv or .jsonl, and any other flag of `multi-token predict`.

    Example:
        multi_token.predict("runs/photos", "new_photos", output_path="answers.csv", choices=["daisy", "rose"])
    """
    loading = None if isinstance(model, Model) else LoadSettings.take(flags := with_checkpoint(model, flags))
    prediction = FilePrediction(rows, *parse_all(flags, PredictFileSettings, SamplingOptions))
    with prediction.claiming_outputs():
        return prediction.write(*_ready(model, loading, prediction.open_rows))


def _ready(
    model: Model | Name, loading: LoadSettings | None, open_rows: Callable[[Processor, Inputs], Opened]
) -> tuple[Opened, Model, EngineFrontend]:
    """The rows come first, so that a mistake in them does not wait for a long load."""
    if isinstance(model, Model):
        return open_rows(model.processor, model_inputs(model.origin)), model, frontend_of(model)
    assert loading
    resolved = resolve_checkpoint(loading)
    opened = open_rows(resolved.processor, model_inputs(resolved.description, loading.model_dump()))
    loaded = build_for_inference(resolved, loading)
    return opened, loaded, frontend_of(loaded)
