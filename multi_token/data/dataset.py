"""A dataset as conversations, and as examples to learn from."""

import contextlib
import copy
import itertools
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Self

from multi_token.data.answer_columns import schema_of
from multi_token.data.records import Record, Selection
from multi_token.data.report import Place
from multi_token.data.rows import Pairs, Row, RowShaper
from multi_token.data.sources import SAMPLE_ROWS, Rows, Source
from multi_token.data.splits import Splits
from multi_token.digests import digest
from multi_token.errors import InputError, MultiTokenError
from multi_token.inputs.conversation import Conversation, Item, Part, Turn, items_of, with_items
from multi_token.inputs.feature_cache import KnownLengths
from multi_token.inputs.messages import parse_conversation
from multi_token.inputs.processor import Change, FeatureStore, Processor, features_by_key
from multi_token.inputs.prompt import IGNORE, Media, Prompt
from multi_token.media.source import Access
from multi_token.media.tables import cell_of, column_key
from multi_token.outputs import Inputs
from multi_token.settings.data import DataSettings


@dataclass(frozen=True)
class Example:
    prompt: Prompt
    answer: Turn[str]  # The row's last one.
    digest: str  # Of the row's text and media, wherever they are kept.
    row: Mapping[str, object]  # Its columns, as the dataset has them.
    transcribed: Prompt | None = None  # The same prompt with transcripts in place of its audio.
    rejected: Prompt | None = None  # The same prompt with the worse answer.
    # Where the prompt ends before the answer: the row's place, its messages, and its answers if it has any.
    place: str = ""
    question: Sequence[Mapping[str, str]] = ()
    references: Sequence[str] = ()

    def encoded_as(self, prompt: Prompt) -> Self:
        """`prompt` is its own, with the media encoded. Its other prompts get the same features."""
        features = features_by_key(span["media"] for span in prompt.spans)
        transcribed, rejected = (other and other.with_features(features) for other in (self.transcribed, self.rejected))
        return replace(self, prompt=prompt, transcribed=transcribed, rejected=rejected)


def last_learned(turns: Sequence[Turn]) -> int:
    return max(index for index, turn in enumerate(turns) if turn.is_learned)


def _content_digest(turns: list[Turn[Media]]) -> str:
    named = with_items(turns, [(item["modality"], item["digest"]) for item in items_of(turns)])
    return digest(
        [[(field.name, value) for field in fields(turn) if (value := getattr(turn, field.name))] for turn in named]
    )


def _labelled_to_end(prompt: Prompt) -> Prompt:
    """As in TRL, a preference also covers what the template writes after the end of the turn."""
    end = 1 + max(position for position, label in enumerate(prompt.labels) if label != IGNORE)
    return replace(prompt, labels=prompt.labels[:end] + prompt.ids[end:])


class Conversations:
    def __init__(
        self,
        rows: Rows,
        processor: Processor,
        settings: DataSettings,
        *,
        usual_splits: Sequence[str],
        split_flag: str = "--dataset_split",
        store: FeatureStore | None = None,
        streaming: bool = False,
        need_answers: bool = True,
        only_questions: bool = False,
        need_transcripts: bool = False,
        pairs: Pairs = "refused",
        plain_values: bool = True,
    ) -> None:
        self.check_example: Callable[[Example], None] | None = None  # An objective's own check.
        self.read_columns: set[str] = set()  # Those that an objective reads.
        self.processor, self.store, self.need_transcripts = processor, store, need_transcripts
        self.only_questions = only_questions
        self.shaper = RowShaper(
            processor.modalities,
            settings,
            need_answer=need_answers,
            pairs=pairs,
            questions=processor.questions,
            trained=processor.answer_form,
        )
        splits = Splits(settings.dataset_split, usual_splits, split_flag)
        self.source = Source(rows, splits, settings, self.shaper.known_columns, streaming, plain_values)
        self.media_root = settings.media_root
        self.shaper.choose_columns([record.parsed() for record in itertools.islice(self.records(), SAMPLE_ROWS)])
        if len(self.shaper.answer_columns) > 1 and not streaming and not processor.answer_form:  # By all of its rows.
            self.shaper.answer_schema = schema_of(self.shaper.answer_columns, (row.parsed() for row in self.records()))

    def __getstate__(self) -> dict[str, object]:
        """A loader's spawned workers get no encoder that they do not need."""
        processor = self.processor.without_weights()
        shaper = copy.copy(self.shaper)
        shaper.modalities = processor.modalities
        return {**vars(self), "processor": processor, "shaper": shaper}

    def records(self) -> Iterator[Record]:
        try:
            yield from map(self._rooted, self.source.records)
        except Exception as error:  # Arrow and streams read as they go.
            raise MultiTokenError(f"{self.source.name} cannot be read to its end: {error}") from error

    def __getitem__(self, index: int) -> Record:
        assert isinstance(self.source.records, Sequence)
        return self._rooted(self.source.records[index])

    def selection(self, indices: Sequence[int]) -> Sequence[Record]:
        assert isinstance(self.source.records, Sequence)
        return Selection(self.source.records, indices, self._rooted)

    def parse(self, record: Record) -> Conversation:
        """A row with its media not yet read."""
        with self.blaming(record):
            return self._parse(record, set())[1]

    def references(self, record: Record) -> list[str]:
        row, turns = self._parse(record, set())
        if self.only_questions and turns[-1].role != "assistant":
            return []
        return row.answers or [turns[-1 if self.only_questions else last_learned(turns)].answer]

    def before_answer(self, turns: list[Turn[Part]]) -> list[Turn[Part]]:
        if self.only_questions:
            return turns[:-1] if turns[-1].role == "assistant" else turns
        return turns[: last_learned(turns)]

    def prompt(self, record: Record, turns: Conversation) -> Prompt:
        with self.blaming(record):
            return self._within_limit(self.processor.prepare(turns, Access(), self.store))

    def examples(
        self,
        record: Record,
        unused: set[str] | None = None,
        *,
        change: Change | None = None,
        lengths: KnownLengths | None = None,
        items: Sequence[Item] | None = None,
    ) -> list[list[Example]]:
        """For each of a row's answers, if it gives several, the examples that it makes.

        `unused` gains names, and `items` take the place of the row's own.
        """
        with self.blaming(record):
            row, turns = self._parse(record, set() if unused is None else unused)
            turns = turns if items is None else with_items(turns, items)
            if not self.only_questions and not any(turn.answer.strip() for turn in turns if turn.is_learned):
                raise InputError("It has no assistant text to learn from.")
            read = self.processor.read(turns, Access(), self.store, change=change, lengths=lengths)
            count = 1 if self.only_questions else len(row.answers) or 1
            found = [self._examples(record, row, read, alternative) for alternative in range(count)]
            if self.check_example:
                try:
                    for example in itertools.chain(*found):
                        self.check_example(example)
                except ValueError as error:
                    raise InputError(str(error)) from error
            return found

    def example(self, place: Place, change: Change | None = None) -> Example:
        with self.blaming(record := self[place.record]):
            row, turns = self._parse(record, set())
            answers = set(place.answers)
            turns = [
                replace(turn, context_only=index not in answers) if turn.is_learned else turn
                for index, turn in enumerate(turns)
            ]
            return self._examples(
                record, row, self.processor.read(turns, Access(), self.store, change=change), place.alternative
            )[-1]

    @contextlib.contextmanager
    def blaming(self, record: Record) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise self.blame(record, error) from error

    def blame(self, record: Record, error: InputError) -> InputError:
        """The same error with the row's place in front. Its cause is the plain one."""
        identity = cell_of(record.parsed(), "id")
        place = record.place if identity is None else f"{record.place} (id {str(identity)[:80]})"
        blamed = InputError(f"{self.source.name}, {place}: {error}")
        blamed.__cause__ = error
        return blamed

    def _rooted(self, record: Record) -> Record:
        if self.media_root:
            return replace(record, root=self.media_root)
        name = cell_of(record.content, "path")  # Common Voice keeps its files in clips/.
        if (
            isinstance(name, str)
            and os.path.isfile(record.root / "clips" / name)
            and not os.path.exists(record.root / name)
        ):
            return replace(record, root=record.root / "clips")
        return record

    def _parse(self, record: Record, unused: set[str]) -> tuple[Row, Conversation]:
        if isinstance(content := record.parsed(), InputError):
            raise InputError(str(content))
        row = self.shaper.shape(content, record.root, with_transcripts=self.need_transcripts)
        unused.update(row.unused - self.read_columns)
        turns = parse_conversation(row.fields, self.processor.modalities, unused=unused)
        if row.rejected:
            if not turns[-1].is_learned or row.answers:
                raise InputError("It has a rejected answer, and so must end in one chosen answer.")
            turns = [*(replace(turn, context_only=turn.role == "assistant") for turn in turns[:-1]), turns[-1]]
        return row, with_items(turns, [replace(item, root=record.root) for item in items_of(turns)])

    def _examples(self, record: Record, row: Row, turns: list[Turn[Media]], alternative: int) -> list[Example]:
        if self.only_questions:
            return [self._question(record, row, turns)]
        if alternative:
            turns = [*turns[:-1], turns[-1].with_parts([row.answers[alternative]])]
        prompts = self._training_prompts(turns)
        answer = turns[last_learned(turns)]
        content, columns = _content_digest(turns), record.columns()
        answer_text: Turn[str] = answer.with_parts([answer.text])
        if row.rejected:
            worse = [*turns[:-1], row.rejected.with_parts(list[str | Media](row.rejected.parts))]
            chosen = _labelled_to_end(prompts[-1])
            rejected = _labelled_to_end(self._training_prompts(worse)[-1])
            return [Example(chosen, answer_text, digest((content, _content_digest(worse))), columns, rejected=rejected)]
        if not self.need_transcripts:
            return [Example(prompt, answer_text, content, columns) for prompt in prompts]
        teachers = self._training_prompts(self._transcribed(turns, row.transcripts))
        return [
            Example(prompt, answer_text, content, columns, teacher)
            for prompt, teacher in zip(prompts, teachers, strict=True)
        ]

    def _question(self, record: Record, row: Row, turns: list[Turn[Media]]) -> Example:
        asked, references = self.before_answer(turns), self.references(record)
        if not asked or asked[-1].role == "assistant":
            raise InputError("It has no question.")
        prompt = self.processor.build(asked, self.store).unsettled()
        if len(prompt.ids) >= self.processor.context:
            raise InputError(
                f"It has {len(prompt.ids)} tokens, and {self.processor.context} leave no room for an answer."
            )
        placeholders = [self.processor.modalities[item["modality"]].settings.placeholder for item in items_of(asked)]
        written: list[Turn[str]] = with_items(asked, placeholders)
        messages = [{"role": turn.role, "content": turn.text} for turn in written]
        # A reward may read any column, so they are all part of what the run learns from.
        others = sorted({*row.unused, *map(column_key, self.shaper.settings.ignore_columns)})
        columns = json.dumps(
            [cell_of(record.columns(), key) for key in others], default=lambda cell: type(cell).__name__
        )
        return Example(
            prompt,
            Turn("assistant", list(references[:1])),
            digest((_content_digest(turns), columns)),
            record.columns(),
            place=f"{self.source.name}, {record.place}",
            question=messages,
            references=references,
        )

    def _training_prompts(self, turns: list[Turn[Media]]) -> list[Prompt]:
        return [self._within_limit(prompt) for prompt in self.processor.training_prompts(turns, self.store)]

    def _within_limit(self, prompt: Prompt) -> Prompt:
        if len(prompt.ids) > self.processor.context:
            raise InputError(
                f"It has {len(prompt.ids)} tokens, and the limit is {self.processor.context}. Rows are never cut: "
                "shorten it, or raise --model_max_length if the model's context allows."
            )
        return prompt

    def _transcribed(self, turns: list[Turn[Media]], given: object) -> list[Turn[Media]]:
        audio = {name for name, modality in self.processor.modalities.items() if modality.media_type == "audio"}
        spoken = [item for item in items_of(turns) if item["modality"] in audio]
        texts = given if isinstance(given, list) else [] if given is None else [given]
        if len(texts) != len(spoken):
            raise InputError(
                f"Distillation needs one text under transcripts for each clip: {len(spoken)}, not {len(texts)}."
            )
        written = map(str, texts)
        return with_items(turns, (next(written) if item["modality"] in audio else item for item in items_of(turns)))

    def inputs(self, *, media: bool = True) -> Inputs:
        """The local files that hold the rows and, with `media`, those that the rows name."""
        source = self.source
        folders = {file.parent for file in source.files}
        if isinstance(source.rows, str | os.PathLike) and (named := Path(source.rows).expanduser()).is_dir():
            folders.add(named)
        return Inputs(itertools.chain(source.files, self._media_files() if media else ()), folders)

    def _media_files(self) -> Iterator[Path]:
        is_endless = self.source.streaming and not self.source.files
        for record in itertools.islice(self.records(), SAMPLE_ROWS if is_endless else None):
            with contextlib.suppress(InputError):
                for item in items_of(self.parse(record)):
                    yield from Access(item.root).files_of(item.given)

    def decoded(self, name: str) -> Iterator[object]:
        """The items of one modality, from the rows that can be read. Of a stream, the first ones."""
        modality = self.processor.modalities[name]
        for record in itertools.islice(self.records(), 10 * SAMPLE_ROWS if self.source.streaming else None):
            with contextlib.suppress(InputError):  # The check reports it.
                items = [item for item in items_of(self.parse(record)) if item.modality == name]
                yield from [modality.decode(modality.read(item.given, Access(item.root))) for item in items]
