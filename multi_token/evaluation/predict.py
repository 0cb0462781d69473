"""Answers a dataset or a plain folder of media, as a list or into a file."""

import contextlib
import dataclasses
import logging
import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from pydantic import JsonValue

from multi_token.data import folders
from multi_token.data.answer_columns import columns_of
from multi_token.data.dataset import Conversations
from multi_token.data.records import Record
from multi_token.data.report import allowed_bad_rows
from multi_token.data.sources import Rows, given_rows
from multi_token.digests import checksum, digest, path_digest
from multi_token.errors import InputError, MultiTokenError
from multi_token.evaluation import output_file
from multi_token.evaluation.predictions import Prediction, Predictor, Question, check_choices, in_batches, question_of
from multi_token.inference.frontend import EngineFrontend
from multi_token.inputs.conversation import items_of
from multi_token.inputs.feature_cache import open_cache
from multi_token.inputs.processor import FeatureStore, Processor
from multi_token.loading.builder import DescribedModel
from multi_token.media.source import Access, content_hash
from multi_token.media.tables import column_key
from multi_token.outputs import Inputs
from multi_token.settings.data import PredictFileSettings, PredictSettings
from multi_token.settings.sampling import SamplingOptions

logger = logging.getLogger(__name__)
_LOG_SECONDS = 30


@dataclasses.dataclass(frozen=True)
class PredictionFile:
    path: Path
    rows: int
    errors: int  # Rows that could not be answered. Each has its reason.


def predict_rows(
    frontend: EngineFrontend, rows: Rows, settings: PredictSettings, options: SamplingOptions
) -> list[Prediction]:
    predictor = Predictor(frontend, options, batch_size=settings.batch_size, choices=settings.choices)
    data = _open(rows, frontend.processor, settings, frontend.media)
    questions = [(record, question_of(data.parse(record))) for record in data.records()]
    return predictor.answer_all(data, questions, len(questions))


def _open(
    rows: Rows, processor: Processor, settings: PredictSettings, store: FeatureStore | None, output: Path | None = None
) -> Conversations:
    folder = Path(rows).expanduser() if isinstance(rows, str | os.PathLike) else None
    if folder and folder.is_dir() and not settings.dataset_split:
        kinds = [modality.media_type for modality in processor.modalities.values()]
        if (files := folders.media_files(folder, kinds, besides=output)) is not None:
            if not files:
                raise MultiTokenError(f"{folder} holds no media files.")
            rows = [{"file": file} for file in files]
            settings = settings.model_copy(update={"media_root": folder})
    return Conversations(rows, processor, settings, usual_splits=(), store=store, need_answers=False, pairs="allowed")


class FilePrediction:
    """Claiming its output needs no model, and `open_rows` needs only a processor."""

    def __init__(self, rows: Rows | None, settings: PredictFileSettings, options: SamplingOptions) -> None:
        self.rows = given_rows(rows, settings.dataset_path)
        self.settings = settings
        self.options = options
        self.path = settings.output_path.expanduser()
        check_choices(settings.choices, options)
        output_file.check_suffix(self.path)
        chances = [f"probability_{choice}" for choice in settings.choices]
        self.added = ["prediction", *chances, "error"]

    @contextlib.contextmanager
    def claiming_outputs(self) -> Iterator[None]:
        with output_file.claim(self.path, overwrite=self.settings.overwrite) as self.output:
            yield

    def open_rows(self, processor: Processor, model_inputs: Inputs) -> Conversations:
        """The feature cache is used only if it is asked for, since each item is met once."""
        store = open_cache(self.settings, guest=True) if self.settings.feature_cache else None
        self.recognises = any(
            modality.settings.projector == "description" for modality in processor.modalities.values()
        )
        self.added[1:1] = ["confidence", "unfamiliar"] if self.recognises else []
        self.fields = list(columns_of(processor.answer_form.schema)) if processor.answer_form else []
        self.added[1:1] = [f"prediction_{name}" if column_key(name) in self.added else name for name in self.fields]
        data = _open(self.rows, processor.for_disk_cache(), self.settings, store, self.path)
        self.output.spare(model_inputs)
        self.output.spare(data.inputs())
        if isinstance(self.rows, str | os.PathLike):  # A plain folder has become a list of its files.
            self.output.spare(Inputs(folders=[Path(self.rows).expanduser()]))
        problem = None
        for record in data.records():
            if not isinstance(problem := _question(data, record), InputError):
                return data
        raise MultiTokenError(
            f"No row can be answered. The last is {problem}" if problem else f"{data.source.name} has no rows."
        )

    def write(self, data: Conversations, model: DescribedModel, frontend: EngineFrontend) -> PredictionFile:
        settings, total = self.settings, 0
        predictor = Predictor(frontend, self.options, batch_size=settings.batch_size, choices=settings.choices)
        names: dict[str, None] = {}
        for record in data.records():
            names.update(dict.fromkeys(self._own_cells(record)))
            total += 1
        jobs = [
            digest((identity, list(names), self.options, settings.choices)) for identity in _identities(model, frontend)
        ]
        with output_file.open_resumable(self.output, [*names, *self.added], overwrite=settings.overwrite) as output:
            done, logged = 0, time.monotonic()
            for records in in_batches(data.records(), total, predictor.chunk_size, "Answers"):
                questions = [_question(data, record) for record in records]
                chunk = [*map(self._own_cells, records)], [*_contents(data, questions)]
                digests = [digest((job, *chunk)) for job in jobs]
                if not output.holds(digests):
                    frontend.engine.forget()  # So that no answer depends on where a run began.
                    answerable = [question for question in questions if isinstance(question, tuple)]
                    answers = iter(predictor.answer(data, answerable, seed=output.seed))
                    outcomes = [
                        question if isinstance(question, InputError) else next(answers) for question in questions
                    ]
                    output.append(digests[0], list(map(self._line, records, outcomes)))
                done += len(records)
                if time.monotonic() - logged > _LOG_SECONDS and not os.isatty(2):  # A terminal has the bar.
                    logger.info("%d of %d rows are answered.", done, total)
                    logged = time.monotonic()
            output.check_end()
        self._check_errors(output.errors, total)
        return PredictionFile(self.path, total, output.errors)

    def _check_errors(self, errors: int, total: int) -> None:
        limit = self.settings.max_bad_rows
        allowed = total - 1 if limit is None else allowed_bad_rows(limit, total)
        if errors > allowed:
            raise MultiTokenError(
                f"{errors} of {total} rows were not answered. {self.path} has each reason under error."
            )

    def _own_cells(self, record: Record) -> dict[str, JsonValue]:
        """One whose name is taken gets input_ in front."""
        row, cells = record.parsed(), {}
        taken = {column_key(name) for name in self.added}
        for key, value in row.items() if isinstance(row, Mapping) else ():
            name = str(key)
            while column_key(name) in taken or (name != str(key) and name in row):  # type: ignore[operator]
                name = f"input_{name}"
            cells[name] = _plain(value)
        return cells

    def _line(self, record: Record, outcome: Prediction | InputError) -> dict[str, JsonValue]:
        added: list[JsonValue]
        if isinstance(outcome, InputError):
            is_readable = isinstance(record.parsed(), Mapping)  # Or else only its place tells which row it was.
            added = [*[None] * (len(self.added) - 1), str(outcome.__cause__ if is_readable else outcome)]
        else:
            confidence = outcome.confidence and round(outcome.confidence, 6)
            recognition = [confidence, outcome.unfamiliar] if self.recognises else []
            added = [
                outcome.text,
                *(outcome.fields.get(name) for name in self.fields),
                *recognition,
                *(round(value, 6) for value in (outcome.probabilities or {}).values()),
                None,
            ]
            if outcome.finish_reason == "length":
                logger.warning("%s: the answer stopped at --max_new_tokens, or at the context's end.", record.place)
        return {**self._own_cells(record), **dict(zip(self.added, added, strict=True))}


def _identities(model: DescribedModel, frontend: EngineFrontend) -> list[object]:
    """All that decides a model's answers, and then the little that release 0.2 recorded, where that tells enough."""
    origin, processor = model.origin, model.processor
    readable = model.base_name, model.precision.bits, checksum(model.parameters()), frontend.engine.name
    packed = origin.adapter.digest() if origin.adapter else None, origin.base.checksum, origin.base.revision
    full_weights = path_digest(origin.weights_folder) if origin.weights_folder else None
    encoders = [(encoder.present_checksum(), encoder.modality.fingerprint()) for encoder in processor.encoders.values()]
    whole = readable, packed, full_weights, encoders, processor.prompt_builder.tokenizer.chat_template
    is_hidden = model.precision.storage != "plain" and (origin.adapter or origin.weights_folder)
    return [whole] if is_hidden else [whole, readable]


def _question(data: Conversations, record: Record) -> Question | InputError:
    try:
        return record, question_of(data.parse(record))
    except InputError as error:
        return error


def _contents(data: Conversations, questions: Sequence[Question | InputError]) -> Iterator[str]:
    """What the model would read. A URL stands for its content, which is not fetched twice."""
    for _, turns in (question for question in questions if isinstance(question, tuple)):
        yield from (turn.text for turn in turns)
        for item in items_of(turns):
            given = item.given.get("url", item.given.get("path")) if isinstance(item.given, dict) else item.given
            if not (isinstance(given, str) and given.lower().startswith(("http://", "https://"))):
                with contextlib.suppress(Exception):  # Answering it will give the reason.
                    yield content_hash(data.processor.modalities[item.modality].read(item.given, Access(item.root)))


def _plain(value: object) -> JsonValue:
    """Media in memory are named by their type."""
    if isinstance(value, Mapping):
        return {str(key): _plain(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(entry) for entry in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, os.PathLike):
        return Path(value).as_posix()
    is_media = isinstance(value, bytes | bytearray) or getattr(value, "ndim", False) or hasattr(value, "getpixel")
    return f"<{type(value).__name__}>" if is_media or " at 0x" in str(value) else str(value)
