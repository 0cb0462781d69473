"""Opens and checks the rows of a run, and fits a new modality's defaults to them."""

import contextlib
import functools
import itertools
import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path

from transformers import TrainingArguments

from multi_token.data.augmentation import Augmenter, choose_augmentations
from multi_token.data.checks import check
from multi_token.data.dataset import Conversations
from multi_token.data.records import Record
from multi_token.data.report import Report
from multi_token.data.sources import SAMPLE_ROWS
from multi_token.data.splits import TRAIN_SPLITS, VALIDATION_SPLITS, kind_of
from multi_token.data.validation_split import cut_validation, link_groups, link_shared_media
from multi_token.digests import digest, path_digest
from multi_token.errors import InputError, MultiTokenError
from multi_token.inputs.conversation import END_THINK, Conversation, asked_text, items_of
from multi_token.inputs.feature_cache import open_cache
from multi_token.inputs.processor import FeatureStore, Processor
from multi_token.inputs.prompt import AnswerForm
from multi_token.loading.builder import ResolvedModel
from multi_token.loading.description import ModelDescription
from multi_token.media.tables import column_key
from multi_token.modalities.base import Modality
from multi_token.modalities.image import Picture
from multi_token.projectors.description import question_key
from multi_token.settings.augmentation import Augmentation
from multi_token.settings.modalities import ModalitySpec
from multi_token.training.config import TrainConfig, data_seed
from multi_token.training.objectives import Objective
from multi_token.training.sampling import CheckedRows, LazyRows, StreamedRows, is_large
from multi_token.training.trainable import TrainableParts

logger = logging.getLogger(__name__)
LAYOUT_SETTINGS = {"pooling", "projector", "tokens", "factor", "max_tiles", "transcript"}
_FEWEST_ROWS, _ROWS_A_LABEL, _MOST_LABELS, _LONGEST_LABEL = 40, 4, 100, 8
_MOST_QUESTIONS = 5
_STEPS, _STEPS_FOR_LABELS = 200, 400
_HASHED_BYTES = 10**10  # Of a stream's files. Past it only their sizes are compared.


@dataclass(frozen=True)
class Defaults:
    """Defaults that have changed between releases. A run stores them, and goes on with those that it began with."""

    fits_labels: bool = True
    learns_end_token: bool = True
    follows_reasoning: bool = True  # Rows that reason switch on the template's generation prompt to reason.
    native_models: bool = True  # Or else a published model is taken apart, as the run's saves describe it.
    chooses_objective: bool = True  # And turns on the transcript of open speech.
    reads_exactly: bool = True  # Values are made plain, media are read as version 2, and a cut compares their content.
    checks_lazily: bool = True  # The rows of a large run are checked as they are drawn.
    day: str | None = field(default_factory=lambda: date.today().isoformat())  # What the chat template prints.
    objective_flags: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Survey:
    """What a sample of the training rows is like."""

    labelled: frozenset[str]  # Modalities whose items each get one of a few short answers.
    questions: dict[str, str]  # For a modality, what most rows ask about its item.
    reasons: bool  # Some answers start with reasoning.
    free_text: frozenset[str]  # Modalities whose rows have many different answers, or long ones.
    text_share: float  # Of the rows, those with no media.
    capitals_share: float  # Of the rows with media, those whose answer is in capitals.

    @property
    def fewest_steps(self) -> int:
        """A new projector learns nothing in the few steps that three epochs of a small dataset make."""
        return _STEPS_FOR_LABELS if self.labelled else _STEPS


def first_questions(description: ModelDescription, processor: Processor) -> dict[str, str]:
    """For a new modality whose rows may ask nothing."""
    return {name: f"{processor.modalities[name].settings.placeholder} What is this?" for name in description.untrained}


def survey(datasets: Sequence[Conversations]) -> Survey:
    rows = Counter[str]()
    questions: defaultdict[str, Counter[str]] = defaultdict(Counter)
    answers: defaultdict[str, Counter[str]] = defaultdict(Counter)
    all_answers: defaultdict[str, Counter[str]] = defaultdict(Counter)
    reasons, has_media, capitals = False, [], 0
    for data in datasets:
        for turns in _conversations(data):
            reasons |= any(turn.reasoning or END_THINK in turn.text for turn in turns if turn.is_learned)
            names = [item.modality for item in items_of(turns)]
            rows.update(set(names))
            has_media.append(bool(names))
            capitals += bool(names) and turns[-1].is_in_capitals
            for name in set(names):
                all_answers[name][turns[-1].answer] += 1
            if len(names) == 1 and [turn.role for turn in turns] == ["user", "assistant"] and items_of(turns[:1]):
                placeholder = data.processor.modalities[names[0]].settings.placeholder
                question = "".join(part if isinstance(part, str) else placeholder for part in turns[0].parts)
                questions[names[0]][question] += 1
                answers[names[0]][turns[1].answer] += 1
    labelled = [
        name
        for name, counts in answers.items()
        if counts.total() >= 0.9 * rows[name] and len(questions[name]) <= _MOST_QUESTIONS and _are_labels(counts)
    ]
    commonest = {name: counts.most_common(1)[0] for name, counts in questions.items()}
    usual = {name: text for name, (text, count) in commonest.items() if 2 * count > rows[name]}
    free_text = frozenset(name for name, counts in all_answers.items() if _is_free_text(counts))
    shares = has_media.count(False) / max(1, len(has_media)), capitals / max(1, sum(has_media))
    return Survey(frozenset(labelled), usual, reasons, free_text, *shares)


def _is_free_text(answers: Counter[str]) -> bool:
    is_rich = len(answers) > 4 or any(len(answer.split()) >= 4 for answer in answers)
    return is_rich and len(answers) > answers.total() // _ROWS_A_LABEL


def fitted_to_labels(processor: Processor, description: ModelDescription, found: Survey) -> Processor:
    """One vector for the whole item needs far fewer rows to learn a label from than its parts do."""
    for spec in description.modalities:
        is_open = spec.name in description.untrained & found.labelled and not description.max_tiles
        if is_open and (pooling := _summary_pooling(spec, processor.modalities[spec.name])):
            logger.info(
                "The answers are labels, so %s gets `pooling: %s`. Setting it changes that.", spec.name, pooling
            )
            layout = {"pooling": pooling, "projector": "expand", "tokens": 4, "factor": 1}
            processor = processor.with_settings(spec.name, layout)
    return processor


def _summary_pooling(spec: ModalitySpec, modality: Modality) -> str | None:
    if spec.builder not in ("image", "speech", "sound") or spec.given().keys() & LAYOUT_SETTINGS:
        return None
    return "cls" if isinstance(modality, Picture) and modality.has_summary else "mean"


def _are_labels(answers: Counter[str]) -> bool:
    is_small_set = 1 < len(answers) <= min(_MOST_LABELS, answers.total() // _ROWS_A_LABEL)
    are_short = all(len(answer.split()) <= _LONGEST_LABEL for answer in answers)
    return answers.total() >= _FEWEST_ROWS and is_small_set and are_short


def _conversations(data: Conversations) -> Iterator[Conversation]:
    for record in sample(data):
        with contextlib.suppress(InputError):  # The check reports it.
            yield data.parse(record)


def sample(data: Conversations) -> Iterator[Record]:
    """Evenly spaced, since rows are often sorted by their answer."""
    if not isinstance(records := data.source.records, Sequence):
        return itertools.islice(data.records(), SAMPLE_ROWS)
    return (data[index] for index in range(0, len(records), len(records) // SAMPLE_ROWS + 1))


@dataclass(frozen=True)
class RunData:
    training: CheckedRows | LazyRows | StreamedRows
    evaluation: CheckedRows | None
    names: list[str]
    digest: str  # Of the training rows, media included.
    evaluation_digest: str
    store: FeatureStore | None
    augmentations: Mapping[str, Augmentation]
    defaults: Defaults


@dataclass(frozen=True)
class Datasets:
    """A run's datasets before they are checked, and the model as their rows have settled it."""

    resolved: ResolvedModel
    training: list[Conversations]
    evaluation: list[Conversations]
    survey: Survey
    defaults: Defaults


def open_datasets(
    config: TrainConfig, resolved: ResolvedModel, objective: Objective, defaults: Defaults, *, writers: int = 1
) -> Datasets:
    """New modalities take their sizes and statistics from the training rows."""
    settings, description, processor = config.settings, resolved.description, resolved.processor
    named = {kind_of(Path(rows).name): rows for rows in config.datasets if isinstance(rows, str | Path)}
    if {"train", "test"} <= named.keys():  # As when a shell has expanded a pattern.
        raise MultiTokenError(
            f"{named['test']} is named as a test split, beside a training split. Leave it out, or rename it."
        )
    opened = functools.partial(
        Conversations,
        processor=processor.with_questions(first_questions(description, processor)),
        store=None if settings.streaming and not settings.feature_cache else open_cache(settings, writers=writers),
        need_answers=objective.reads_answers,
        only_questions=not objective.reads_answers,
        need_transcripts=objective.reads_transcripts,
        pairs="required" if objective.reads_pairs else "refused",
        plain_values=defaults.reads_exactly,
    )
    training = [
        opened(rows, settings=settings, usual_splits=TRAIN_SPLITS, streaming=settings.streaming)
        for rows in config.datasets
    ]
    evaluation = []
    if config.eval_rows is not None:
        held_out = settings.model_copy(update={"dataset_split": settings.eval_dataset_split})
        evaluation.append(
            opened(
                config.eval_rows, settings=held_out, usual_splits=VALIDATION_SPLITS, split_flag="--eval_dataset_split"
            )
        )
    for name in sorted(description.untrained):
        processor.modalities[name].fit(itertools.chain.from_iterable(data.decoded(name) for data in training))
    found = survey(training)
    if settings.target or not defaults.fits_labels:
        found = replace(found, labelled=frozenset())
    if defaults.day and description.prompt_style != "original":
        processor = processor.on_day(date.fromisoformat(defaults.day))
    for data in training[:1]:
        if schema := data.shaper.answer_schema:
            asked = Counter(question_key(asked_text(turns[-2:-1])) for turns in _conversations(data) if len(turns) > 1)
            processor = processor.with_answer_form(AnswerForm(schema, sorted(dict(asked.most_common(100)))))
    may_reason = defaults.follows_reasoning and "enable_thinking" not in settings.model_fields_set
    if found.reasons and may_reason and processor.prompt_builder.renderer.forbids_thinking:
        logger.info("The answers have reasoning, so reasoning is switched on in the chat template.")
        processor = processor.with_thinking()
    return Datasets(
        replace(resolved, processor=processor.with_questions(found.questions)), training, evaluation, found, defaults
    )


def for_objective(
    config: TrainConfig, datasets: Datasets, processor: Processor, objective: Objective, learning: Collection[str]
) -> Datasets:
    """With the modalities' settings as this objective needs them."""
    if objective.runs_lm:
        processor = fitted_to_labels(processor, datasets.resolved.description, datasets.survey)
    processor = objective.fit_to_rows(datasets.training, processor, learning)
    for data in (*datasets.training, *datasets.evaluation):
        data.processor = processor.with_context(config.settings.model_max_length).for_disk_cache()
        data.check_example = objective.check_row if type(objective).check_row is not Objective.check_row else None
        data.read_columns = {column_key(name) for name in (*objective.columns, config.settings.validation_group or "")}
    return replace(datasets, resolved=replace(datasets.resolved, processor=processor))


def check_datasets(
    datasets: Datasets, *, preview_rows: int, limit: int | None = None, ranks: tuple[int, int] = (0, 1)
) -> list[Report]:
    reports = [check(data, preview_rows=preview_rows, limit=limit, ranks=ranks) for data in datasets.training]
    for data in datasets.evaluation:
        reports.append(check(data, ranks=ranks))
        link_shared_media([*datasets.training, data], reports)
        reports[-1].note_overlap(reports[:-1])
    return reports


def load_run_data(
    config: TrainConfig, datasets: Datasets, parts: TrainableParts, objective: Objective, arguments: TrainingArguments
) -> RunData:
    settings, resolved = config.settings, datasets.resolved
    if settings.streaming and arguments.dataloader_num_workers:
        raise MultiTokenError("With --streaming each worker would repeat the rows. Remove --dataloader_num_workers.")
    training, evaluation, processor = datasets.training, datasets.evaluation, resolved.processor
    for data in (*training, *evaluation):
        data.processor = processor.with_context(settings.model_max_length).for_disk_cache(changing=parts.encoders)
    augmentations = choose_augmentations(settings.augment, resolved.description.modalities, processor.modalities)
    augmenter = Augmenter(augmentations, arguments.seed) if augmentations else None
    check_first = functools.partial(
        check_datasets, datasets, preview_rows=1, ranks=(arguments.process_index, arguments.world_size)
    )
    may_wait = datasets.defaults.checks_lazily and not objective.needs_checked_rows and not settings.validation_fraction
    lazy = None
    if settings.streaming or (may_wait and is_large(training)):
        every_report = check_first(limit=SAMPLE_ROWS)
        if not settings.streaming:
            lazy = LazyRows.after(training, every_report[: len(training)], settings.max_bad_rows, augmenter)
    if not settings.streaming and lazy is None:
        every_report = check_first()
    for report in every_report:
        report.enforce(settings.max_bad_rows)
    reports = every_report[: len(training)]
    held_out = every_report[len(training) :]
    if settings.validation_fraction:
        evaluation = training
        if datasets.defaults.reads_exactly:
            link_shared_media(training, reports)
        for data, report in zip(training, reports, strict=True) if settings.validation_group else ():
            link_groups(data, report, str(settings.validation_group))
        reports, held_out = cut_validation(reports, settings.validation_fraction, data_seed(arguments))
    for name in sorted(parts.new_projectors):
        if not any(report.items[name] for report in reports) and not (
            (settings.streaming or lazy) and _occurs(name, training)
        ):
            unused = processor.modalities[name].settings
            raise MultiTokenError(
                f"No row has {unused.placeholder} and {unused.data_key}, so {name} could learn nothing."
            )
    rows: CheckedRows | LazyRows | StreamedRows
    if settings.streaming:
        rows = StreamedRows(
            training,
            config.dataset_weights,
            seed=arguments.seed,
            max_bad_rows=settings.max_bad_rows,
            augmenter=augmenter,
        )
    elif lazy:
        rows = lazy
        logger.info(
            "%d rows. The first %d are checked, and the others will be as they are drawn.", len(rows), SAMPLE_ROWS
        )
    else:
        rows = CheckedRows(training, reports, augmenter)
        logger.info("%d rows, of %d tokens at most.", len(rows), max(rows.lengths))
    logger.info("%s, %s", reports[0].name, reports[0].previews[-1].describe())
    names = [Path(name).name if Path(name).exists() else name for name in (data.source.name for data in training)]
    content = [(report.digests, _unread_files(data, report)) for data, report in zip(training, reports, strict=True)]
    return RunData(
        rows,
        CheckedRows(evaluation, held_out) if evaluation else None,
        names,
        digest((content, lazy.digest) if lazy else content),
        digest([report.digests for report in held_out]),
        training[0].store,
        augmentations,
        datasets.defaults,
    )


def _occurs(modality: str, datasets: list[Conversations]) -> bool:
    for data in datasets:
        for record in itertools.islice(data.records(), 100 * SAMPLE_ROWS if data.source.streaming else None):
            with contextlib.suppress(InputError):
                if any(item.modality == modality for item in items_of(data.parse(record))):
                    return True
    return False


def _unread_files(data: Conversations, report: Report) -> list[str]:
    """Stands for the rows of a stream that were not checked."""
    has_more = data.source.streaming and len(set(report.good)) + len(report.problems) >= SAMPLE_ROWS
    files = data.source.files if has_more else []
    return [
        path_digest(file) if (size := file.stat().st_size) < _HASHED_BYTES // len(files) else str(size)
        for file in files
    ]
