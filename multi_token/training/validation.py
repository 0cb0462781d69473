"""Scores the validation rows during a run, chooses the best step by them, and plots them."""

import gc
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn
from transformers import DynamicCache, TrainingArguments

from multi_token.checkpoints.manifest import LOSS_PLOT
from multi_token.data.dataset import Conversations, Example
from multi_token.errors import MultiTokenError, suggestion
from multi_token.evaluation.evaluate import questions
from multi_token.evaluation.metrics import METRICS, Comparison
from multi_token.evaluation.predictions import Predictor
from multi_token.inference.completion import Completion
from multi_token.inference.engine import sample_and_verify
from multi_token.inference.frontend import EngineFrontend
from multi_token.inference.sampler import Sampler
from multi_token.inputs.collation import pad_left
from multi_token.model import MultimodalLM
from multi_token.settings.sampling import SamplingOptions
from multi_token.settings.serving import EngineSettings
from multi_token.training.config import TrainConfig, is_on, rows_a_step
from multi_token.training.distributed import is_sharded
from multi_token.training.objectives import Objective, TrainingBatch
from multi_token.training.sampling import CheckedRows, Sample

Entry = Mapping[str, float]  # Of the log.
_FEWEST_STEPS = 25
Value = TypeVar("Value")
Row = tuple[Conversations, int]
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


@dataclass(frozen=True)
class Selection:
    metric: str
    greater_is_better: bool
    patience: int | None
    keeps_best: bool  # Or else the run ends with its last weights.

    def score(self, entry: Entry) -> float:
        return entry[f"eval_{self.metric}"]

    def beats(self, entry: Entry, other: Entry) -> bool:
        """A small validation set often gives the same score twice, and then the loss decides."""
        return (self._merit(entry), -entry["eval_loss"]) > (self._merit(other), -other["eval_loss"])

    def validations(self, history: Sequence[Entry]) -> list[Entry]:
        return [entry for entry in history if f"eval_{self.metric}" in entry]

    def has_stalled(self, history: Sequence[Entry]) -> bool:
        merits = [self._merit(entry) for entry in self.validations(history)]
        return bool(self.patience and merits and len(merits) - 1 - merits.index(max(merits)) >= self.patience)

    def _merit(self, entry: Entry) -> float:
        return self.score(entry) if self.greater_is_better else -self.score(entry)


def choose_selection(config: TrainConfig, objective: Objective, arguments: TrainingArguments) -> Selection:
    """Also tells `arguments`, which transformers' own callbacks read."""
    settings, given = config.settings, config.trainer_flags
    metric = (arguments.metric_for_best_model or "loss").removeprefix("eval_")
    known = ["loss", *objective.scores, *METRICS.names()]
    if metric not in known:
        raise MultiTokenError(
            f"--metric_for_best_model {metric} is not a score of this run.{suggestion(metric, known)} "
            f"It has: {', '.join(known)}."
        )
    needs_answers = metric not in ("loss", *objective.scores)
    if needs_answers and arguments.prediction_loss_only:
        raise MultiTokenError(
            f"--metric_for_best_model {metric} needs generated answers. Remove --prediction_loss_only."
        )
    chooses = bool(settings.validation_fraction or settings.early_stopping_patience or metric != "loss")
    if chooses and (not config.validates or arguments.eval_strategy == "no"):
        raise MultiTokenError(
            "Choosing the best model needs validation: --validation_fraction or --eval_dataset_path, "
            "and no --eval_strategy no."
        )
    usually_greater = METRICS[metric].greater_is_better if needs_answers else metric != "loss"
    is_greater = arguments.greater_is_better if "greater_is_better" in given else usually_greater
    keeps_best = is_on(given.get("load_best_model_at_end", chooses))
    if keeps_best or chooses:
        arguments.metric_for_best_model, arguments.greater_is_better = metric, is_greater
    arguments.load_best_model_at_end = keeps_best
    return Selection(metric, is_greater, settings.early_stopping_patience, keeps_best)


def space_validations(config: TrainConfig, selection: Selection, arguments: TrainingArguments, rows: int) -> None:
    """Where the model is chosen by them, so often that they take about a third of the time."""
    settings = config.settings  # Without these flags a validation comes with each save.
    chooses = settings.validation_fraction or selection.patience or selection.metric != "loss"
    if chooses and not {"eval_steps", "save_steps"} & config.trainer_flags.keys():
        arguments.eval_steps = _FEWEST_STEPS * math.ceil(2 * rows / rows_a_step(arguments) / _FEWEST_STEPS)


def in_lock_step(count: int, arguments: TrainingArguments) -> Iterator[range]:
    """This rank's share of each round. It may be empty, and a sharded model must then be run all the same."""
    size = arguments.per_device_eval_batch_size
    for first in range(0, count, size * arguments.world_size):
        start = first + arguments.process_index * size
        yield range(start, min(start + size, count))


class Validator:
    """`wrapped` is the model as the training engine calls it."""

    def __init__(
        self,
        model: MultimodalLM,
        wrapped: nn.Module,
        arguments: TrainingArguments,
        make_batch: Callable[[Sequence[Example]], TrainingBatch],
    ) -> None:
        self.model, self.wrapped, self.arguments, self.make_batch = model, wrapped, arguments, make_batch

    def _stop_training(self) -> None:
        self.wrapped.eval()
        self.model.training = True  # The wrapper alone, so that every rank still calls every projector.

    @torch.no_grad()
    def gather(
        self, function: Callable[[TrainingBatch], Sequence[Value]], rows: CheckedRows, indices: Sequence[int | Sample]
    ) -> list[Value]:
        self._stop_training()
        found: list[Value] = []
        for share in in_lock_step(len(indices), self.arguments):
            values = function(self.make_batch([rows[indices[index]] for index in share or [0]]))
            found += values if share else ()
        return gather_object(found)

    def losses(self, rows: CheckedRows, objective: Objective) -> dict[str, float]:
        def measure(batch: TrainingBatch) -> list[dict[str, float]]:
            sums = {name: value.item() for name, value in objective.measure(self.wrapped, batch).items()}
            return [{**sums, "count": batch["count"]}]

        batches = self.gather(measure, rows, range(len(rows)))
        totals = {name: sum(batch[name] for batch in batches) for name in batches[0]}
        count = totals.pop("count")
        return {name: total / count for name, total in totals.items()}

    def text_scores(self, checked: CheckedRows, wanted: str) -> dict[str, float]:
        rows: list[Row] = list(dict.fromkeys((data, place.record) for data, place in checked.places))
        references = [data.references(data[record]) for data, record in rows]
        options = SamplingOptions.parse({"max_new_tokens": checked.longest_answer * 3 // 2 + 4})
        self._stop_training()
        with torch.random.fork_rng(devices=[]):
            answer = self._answer_in_lock_step if is_sharded(self.arguments) else self._answer_in_an_engine
            answers = dict(gather_object(list(answer(rows, options))))
        gc.collect()  # The engine's caches.
        comparison = Comparison(
            references,
            [answers[index] for index in range(len(rows))],
            [data[record] for data, record in rows],
            rows[0][0].shaper.settings.answer_kind,
        )
        names = [name for name in METRICS.entries if name in (wanted, *comparison.usual_names)]
        return {name: comparison[name] for name in names}

    def _answer_in_an_engine(self, rows: list[Row], options: SamplingOptions) -> Iterator[tuple[int, str]]:
        size = self.arguments.per_device_eval_batch_size
        frontend = EngineFrontend(self.model, EngineSettings.parse({"max_batch_size": size}))
        predictor = Predictor(frontend, options, batch_size=size)
        share = range(self.arguments.process_index, len(rows), self.arguments.world_size)
        for data, group in itertools.groupby(share, lambda index: rows[index][0]):
            indices = list(group)
            answers = predictor.answer_all(data, questions(data, (rows[index][1] for index in indices)), len(indices))
            yield from zip(indices, (answer.text for answer in answers), strict=True)

    def _answer_in_lock_step(self, rows: list[Row], options: SamplingOptions) -> Iterator[tuple[int, str]]:
        for share in in_lock_step(len(rows), self.arguments):
            completions = [self._completion(*rows[index], options) for index in share or [0]]
            self._decode(completions)
            yield from zip(share, (completion.text for completion in completions), strict=False)

    def _completion(self, data: Conversations, record: int, options: SamplingOptions) -> Completion:
        prompt = data.prompt(*next(questions(data, [record])))
        (prompt,) = self.model.processor.encode([prompt], data.store, frozen_only=True)
        return Completion(prompt, Sampler(options), data.processor.prompt_builder, context=data.processor.context)

    @torch.no_grad()
    def _decode(self, completions: list[Completion]) -> None:
        """Until those of every rank have ended, since each forward pass needs them all."""
        batch = pad_left([completion.prompt for completion in completions]).to(self.arguments.device)
        ids = batch["input_ids"]
        mask = batch["attention_mask"]
        spans = batch["spans"]
        assert isinstance(ids, Tensor) and isinstance(mask, Tensor)
        cache = DynamicCache(config=self.model.config)
        while any(gather_object([not completion.finish_reason for completion in completions])):
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
            output = self.wrapped(ids, mask, positions, spans=spans, cache=cache, use_cache=True, logits_to_keep=1)
            if running := [index for index, completion in enumerate(completions) if not completion.finish_reason]:
                sample_and_verify({completions[index]: [] for index in running}, output.logits[running, -1])
            ids = ids.new_tensor([completion.tokens[-1:] or [0] for completion in completions])
            mask = torch.cat([mask, torch.ones_like(ids)], 1)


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
