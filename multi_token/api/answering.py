"""Runs a model over many rows."""

from collections.abc import Callable, Mapping
from typing import TypeVar, Unpack

from multi_token.api.keywords import EvaluateKeywords, Name, PredictKeywords
from multi_token.api.model import Model
from multi_token.api.opening import build_for_inference, resolve_checkpoint, with_checkpoint
from multi_token.api.signatures import lists_keywords
from multi_token.checkpoints.manifest import model_inputs
from multi_token.data.sources import Rows
from multi_token.evaluation.evaluate import Evaluation
from multi_token.evaluation.metrics import Scores
from multi_token.evaluation.predict import FilePrediction, PredictionFile
from multi_token.inference.frontend import EngineFrontend, frontend_of
from multi_token.inputs.processor import Processor
from multi_token.loading import hardware
from multi_token.outputs import Inputs
from multi_token.settings.base import parse_all
from multi_token.settings.data import EvaluateSettings, PredictFileSettings
from multi_token.settings.loading import LoadSettings
from multi_token.settings.sampling import SamplingOptions

Opened = TypeVar("Opened")


@lists_keywords
def evaluate(model: Model | Name, rows: Rows | None = None, **flags: Unpack[EvaluateKeywords]) -> Scores:
    """Scores a model's answers, and gives the dictionary that `multi-token evaluate` prints.

    Args:
        model: From `create` or `load`, or a checkpoint.
        rows: As for `train`. Of several splits, the test split.
        **flags: Any flag of `multi-token evaluate`, such as `max_new_tokens`, `choices` or `report`.

    Example:
        multi_token.evaluate(model, test_rows)["exact_match"]
    """
    loading, others = _loading_flags(model, flags)
    evaluation = Evaluation(rows, *parse_all(others, EvaluateSettings, SamplingOptions))
    with evaluation.claiming_outputs():
        return evaluation.write(*_ready(model, loading, evaluation.open_rows, needs_base=True))


@lists_keywords
def predict(model: Model | Name, rows: Rows | None = None, **flags: Unpack[PredictKeywords]) -> PredictionFile:
    """Writes an answer for every row to a file, or goes on with one. The result has its `path`, `rows` and `errors`.

    Args:
        model: From `create` or `load`, or a checkpoint.
        rows: As for `train`, or a plain folder of media files. They need no answers.
        **flags: `output_path`, which ends in .csv or .jsonl, and any other flag of `multi-token predict`.

    Example:
        multi_token.predict("runs/photos", "new_photos", output_path="answers.csv", choices=["daisy", "rose"])
    """
    loading, others = _loading_flags(model, flags)
    prediction = FilePrediction(rows, *parse_all(others, PredictFileSettings, SamplingOptions))
    with prediction.claiming_outputs():
        return prediction.write(*_ready(model, loading, prediction.open_rows))


def _loading_flags(
    model: Model | Name, flags: Mapping[str, object]
) -> tuple[LoadSettings | None, Mapping[str, object]]:
    """How to load the model, if it is a checkpoint, and the other flags."""
    if isinstance(model, Model):
        return None, flags
    others = with_checkpoint(model, flags)
    return LoadSettings.take(others), others


def _ready(
    model: Model | Name,
    loading: LoadSettings | None,
    open_rows: Callable[[Processor, Inputs], Opened],
    *,
    needs_base: bool = False,
) -> tuple[Opened, Model, EngineFrontend]:
    """The rows come first, so that a mistake in them does not wait for a long load."""
    if isinstance(model, Model):
        return open_rows(model.processor, model_inputs(model.origin)), model, frontend_of(model)
    assert loading
    resolved = resolve_checkpoint(loading)
    opened = open_rows(resolved.processor, model_inputs(resolved.description, loading.model_dump()))
    # In float32 on a CPU an adapter that stays apart costs little time, and the base need not be loaded beside it.
    stays_apart = (
        needs_base and hardware.choose_device(loading.device).type == "cpu" and loading.load_bits in (None, 32)
    )
    loaded = build_for_inference(resolved, loading, merge_adapter=not stays_apart)
    return opened, loaded, frontend_of(loaded)
