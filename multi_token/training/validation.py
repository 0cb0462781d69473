"""Scores the validation rows during a run, and chooses the best step by them."""

import gc
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from accelerate.utils import gather_object
from transformers import TrainingArguments

from multi_token.data.dataset import Conversations, Example
from multi_token.errors import InputError, MultiTokenError, suggestion
from multi_token.evaluation.evaluate import questions
from multi_token.evaluation.metrics import METRICS, Comparison
from multi_token.evaluation.predictions import Predictor
from multi_token.inference.frontend import EngineFrontend
from multi_token.inputs.prompt import Prompt
from multi_token.settings.sampling import SamplingOptions
from multi_token.settings.serving import EngineSettings
from multi_token.training.answering import Answerer
from multi_token.training.config import TrainConfig, is_on, rows_a_step
from multi_token.training.distributed import is_sharded
from multi_token.training.objectives import Objective, TrainingBatch
from multi_token.training.sampling import CheckedRows, Sample

Entry = Mapping[str, float]  # Of the log.
_FEWEST_STEPS = 25
Value = TypeVar("Value")
Row = tuple[Conversations, int]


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
    def __init__(self, answerer: Answerer, make_batch: Callable[[Sequence[Example]], TrainingBatch]) -> None:
        self.answerer, self.make_batch = answerer, make_batch
        self.model, self.wrapped, self.arguments = answerer.model, answerer.wrapped, answerer.arguments

    @torch.no_grad()
    def gather(
        self, function: Callable[[TrainingBatch], Sequence[Value]], rows: CheckedRows, indices: Sequence[int | Sample]
    ) -> list[Value]:
        self.answerer.stop_training()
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

    def text_scores(self, checked: CheckedRows, wanted: str, longest_answer: int | None) -> dict[str, float]:
        rows: list[Row] = list(dict.fromkeys((data, place.record) for data, place in checked.places))
        references = [data.references(data[record]) for data, record in rows]
        if not all(references):
            data, record = rows[references.index([])]
            if wanted in METRICS.names():
                raise data.blame(data[record], InputError(f"It has no answer, which the score {wanted} needs."))
            return {}
        options = SamplingOptions.parse({"max_new_tokens": longest_answer or checked.longest_answer * 3 // 2 + 4})
        self.answerer.stop_training()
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
            prompts = [self._prompt(*rows[index]) for index in share or [0]]
            answers = self.answerer(prompts, [[options]] * len(prompts))
            yield from zip(share, (answer.text for (answer,) in answers), strict=False)

    def _prompt(self, data: Conversations, record: int) -> Prompt:
        prompt = data.prompt(*next(questions(data, [record])))
        return self.model.processor.encode([prompt], data.store, frozen_only=True)[0]
