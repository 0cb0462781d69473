"""Scores a model by its loss, and by the text that it generates."""

import contextlib
import json
import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import cast

from multi_token.data.checks import check
from multi_token.data.dataset import Conversations, Example
from multi_token.data.report import Report
from multi_token.data.sources import Rows, given_rows
from multi_token.data.splits import TEST_SPLITS
from multi_token.errors import MultiTokenError, suggestion
from multi_token.evaluation import metrics
from multi_token.evaluation.drift import text_drift
from multi_token.evaluation.metrics import METRICS, Comparison, Measure, Scores, share_of
from multi_token.evaluation.predictions import Prediction, Predictor, Question, check_choices, in_batches, logprobs_of
from multi_token.evaluation.report import ReportRow, render_report
from multi_token.inference.frontend import EngineFrontend
from multi_token.inference.startup import inference_copy
from multi_token.inputs.collation import Packer, target_counts
from multi_token.inputs.conversation import Item, items_of, with_items
from multi_token.inputs.feature_cache import open_cache
from multi_token.inputs.messages import is_blank
from multi_token.inputs.processor import Processor
from multi_token.loading.builder import DescribedModel
from multi_token.media.tables import cell_of, column_key
from multi_token.outputs import Inputs, OutputFile, claim_file, starts_with
from multi_token.settings.data import EvaluateSettings
from multi_token.settings.sampling import SamplingOptions

_MOST_GROUPS = 1_000
_OUTPUTS = {
    "output_json": starts_with(b"{", holding=b'"intervals": {'),
    "predictions_path": starts_with(b'{"row": "', holding=b'", "reference": '),
    "report": starts_with(b"<!doctype html>", holding=b"<title>Scores on "),
}
ItemsByRow = Mapping[int, list[Item]]


@dataclass(frozen=True)
class EvaluationRows:
    data: Conversations
    report: Report
    good: list[int]  # A row with several references is answered once.
    groups: list[str]  # Each good row's, with --group_by.


class Evaluation:
    """Claiming its outputs needs no model, and `open_rows` needs only a processor."""

    def __init__(self, rows: Rows | None, settings: EvaluateSettings, options: SamplingOptions) -> None:
        self.rows = given_rows(rows, settings.dataset_path)
        self.settings = settings
        self.options = options
        self.outputs: dict[str, OutputFile] = {}
        check_choices(settings.choices, options)

    @contextlib.contextmanager
    def claiming_outputs(self) -> Iterator[None]:
        with contextlib.ExitStack() as claims:
            for flag, is_ours in _OUTPUTS.items():
                if path := getattr(self.settings, flag):
                    self.outputs[flag] = claims.enter_context(claim_file(path, is_ours))
            yield

    def open_rows(self, processor: Processor, model_inputs: Inputs) -> EvaluationRows:
        settings = self.settings
        for name in settings.metrics:
            METRICS[name]  # Refuses an unknown one.
        store = open_cache(self.settings, guest=True)
        data = Conversations(
            self.rows, processor.for_disk_cache(), settings, usual_splits=TEST_SPLITS, store=store, pairs="allowed"
        )
        for output in self.outputs.values():
            output.spare(model_inputs)
            output.spare(data.inputs())
        report = check(data)
        report.unused.discard(column_key(settings.group_by or ""))
        report.enforce(settings.max_bad_rows)
        good = sorted(set(report.good))
        return EvaluationRows(data, report, good, _groups(data, good, settings.group_by) if settings.group_by else [])

    def write(self, rows: EvaluationRows, model: DescribedModel, frontend: EngineFrontend) -> Scores:
        """The loss covers every answer. The generated text is compared with each row's last answer."""
        settings, data, good = self.settings, rows.data, rows.good
        predictor = Predictor(frontend, self.options, batch_size=settings.batch_size, choices=settings.choices)
        references = [data.references(data[row]) for row in good]
        predictions = predictor.answer_all(data, questions(data, good), len(good))
        records = data.selection(good)
        comparison = Comparison(
            references, [prediction.text for prediction in predictions], records, settings.answer_kind
        )
        names = [*comparison.usual_names, *settings.metrics]
        likelihood = _Likelihood(Packer(inference_copy(model), packing=True), data, settings.batch_size)
        likelihood.add(((place.record, data.example(place)) for place in rows.report.places), len(rows.report.places))
        measures = {name: comparison.measure(name) for name in names} | likelihood.preference(good)
        found: dict[str, object] = {
            "rows": len(good),
            "answer_kind": comparison.kind,
            "loss": sum(likelihood.losses.values()) / likelihood.tokens.total(),
            **{name: measure.value() for name, measure in measures.items()},
            "intervals": {name: measure.interval() for name, measure in measures.items()},
            "baseline": metrics.baseline(comparison, names),
        }
        if rows.report.items and not settings.no_shuffled:
            media = _shuffled_media(data, good)
            answers = predictor.answer_all(data, questions(data, good, media), len(good))
            shuffled = Comparison(references, [answer.text for answer in answers], records, comparison.kind)
            values = {name: shuffled[name] for name in names}
            if "preference_accuracy" in measures:
                other = _Likelihood(likelihood.packer, data, settings.batch_size)
                other.add(((row, data.examples(data[row], items=media[row])[0][-1]) for row in good), len(good))
                values |= {name: measure.value() for name, measure in other.preference(good).items()}
            found["shuffled"] = values
        if comparison.has_classes:
            found["classes"], found["confusion"] = metrics.by_class(comparison)
        if comparison.kind == "tags":
            found["tags"] = metrics.by_tag(comparison)
        if comparison.kind == "json":
            found["fields"] = metrics.by_field(comparison)
        if rows.groups:
            found["groups"] = metrics.by_group(measures, rows.groups)
        if any(prediction.unfamiliar is not None for prediction in predictions):
            found |= metrics.recognition(
                comparison, [(answer.confidence, bool(answer.unfamiliar)) for answer in predictions]
            )
        if not settings.no_text_drift:
            found["text_drift"] = text_drift(model)
        transcribes = any(modality.transcribes for modality in model.processor.modalities.values())
        scores = cast(Scores, {**found, "skipped_rows": len(rows.report.problems), "transcript": transcribes})
        texts = {
            "output_json": json.dumps(scores, indent=2) + "\n",
            "predictions_path": "".join(_prediction_lines(rows, references, predictions)),
        }
        if settings.report:
            errors = metrics.row_errors(comparison)
            listed = [
                ReportRow(row, references[index], predictions[index], errors[index], likelihood.loss_of(row))
                for index, row in enumerate(good)
            ]
            texts["report"] = render_report(scores, model, data, listed, group_by=settings.group_by)
        try:
            for flag, output in self.outputs.items():
                output.write_text(texts[flag])
        except MultiTokenError as error:  # The disk has filled up since the start.
            raise MultiTokenError(f"{error} The scores were: {json.dumps(scores)}") from error
        return scores


class _Likelihood:
    """By row: the loss of its answers, their tokens, and whether the chosen one is likelier than the rejected."""

    def __init__(self, packer: Packer, data: Conversations, batch_size: int) -> None:
        self.packer, self.data, self.batch_size = packer, data, batch_size
        self.losses = defaultdict[int, float](float)
        self.tokens = Counter[int]()
        self.prefers_chosen: dict[int, bool] = {}

    def add(self, examples: Iterable[tuple[int, Example]], total: int) -> None:
        for batch in in_batches(examples, total, self.batch_size, "Loss"):
            written = [example for _, example in batch if not _is_settled(example)]
            prompts = [prompt for example in written for prompt in (example.prompt, example.rejected) if prompt]
            logprobs = iter(logprobs_of(self.packer, prompts, self.data.store) if prompts else ())
            for row, example in batch:
                if _is_settled(example):
                    self.losses[row] += _settled_loss(example)
                    self.tokens[row] += 1
                    continue
                chosen = next(logprobs)
                self.losses[row] -= chosen
                self.tokens[row] += target_counts([example.prompt])[0]
                if example.rejected:
                    self.prefers_chosen[row] = chosen > next(logprobs)

    def loss_of(self, row: int) -> float:
        return self.losses[row] / self.tokens[row]

    def preference(self, rows: list[int]) -> dict[str, Measure]:
        if not self.prefers_chosen:
            return {}
        if plain := [row for row in rows if row not in self.prefers_chosen]:
            place = self.data[plain[0]].place
            raise MultiTokenError(f"{self.data.source.name}, {place}: It has no rejected answer, and other rows do.")
        return {"preference_accuracy": share_of([self.prefers_chosen[row] for row in rows])}


def _is_settled(example: Example) -> bool:
    return bool(example.prompt.settled_answer) and not example.rejected


def _settled_loss(example: Example) -> float:
    """By the projector's probability of the whole answer. Where it lists none, a wrong answer gets all that is left."""
    (found,), answer = example.prompt.recognitions, example.answer.text.strip()
    confidence = 1.0 if found.confidence is None else found.confidence
    chance = found.probabilities.get(answer, 0) if found.probabilities else abs((answer != found.answer) - confidence)
    return -math.log(min(max(chance, 1e-6), 1))


def questions(data: Conversations, rows: Iterable[int], media: ItemsByRow | None = None) -> Iterator[Question]:
    """Each row up to its last answer, with its own media or with these."""
    for row in rows:
        turns = data.parse(record := data[row])
        yield record, data.before_answer(with_items(turns, media[row]) if media else turns)


def _shuffled_media(data: Conversations, rows: list[int]) -> ItemsByRow:
    """If the score holds up with other rows' media, the model is not using them."""
    row_items = {row: items_of(data.parse(data[row])) for row in rows}
    pools = defaultdict(list)
    for item in (item for items in row_items.values() for item in items):
        pools[item.modality].append(item)
    shuffler = random.Random(0)
    for pool in pools.values():
        shuffler.shuffle(pool)
    return {row: [pools[item.modality].pop() for item in items] for row, items in row_items.items()}


def _groups(data: Conversations, rows: list[int], column: str) -> list[str]:
    cells = [cell_of(data[row].parsed(), column_key(column)) for row in rows]
    if all(map(is_blank, cells)):
        names = [str(name) for name in cast(Mapping[object, object], data[rows[0]].parsed())]
        raise MultiTokenError(
            f"--group_by: no row has {column}.{suggestion(column, names)} They have: {', '.join(names)}."
        )
    groups = ["(none)" if is_blank(cell) else str(cell) for cell in cells]
    if len(set(groups)) > _MOST_GROUPS:
        raise MultiTokenError(f"--group_by: {column} has {len(set(groups))} values, and the limit is {_MOST_GROUPS}.")
    return groups


def _prediction_lines(rows: EvaluationRows, references: list[list[str]], answers: list[Prediction]) -> Iterator[str]:
    for row, wanted, answer in zip(rows.good, references, answers, strict=True):
        line = {"row": rows.data[row].place, "reference": wanted if len(wanted) > 1 else wanted[0]}
        chances = {"probabilities": answer.probabilities} if answer.probabilities else {}
        yield json.dumps({**line, "prediction": answer.text, **chances}, ensure_ascii=False) + "\n"
