"""Brings the forms that rows come in to ours: messages, and a list of items under each data key.

Each step takes the cells that it reads out of the row. What is left is refused, or reported as unused.
"""

import json
import math
import mimetypes
import os
import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from multi_token.data.answer_columns import Schema, columns_of, schema_of, take_answer
from multi_token.data.dialogues import (
    CONVERSATIONS,
    REJECTED,
    Cells,
    as_text,
    cells_of,
    read_history,
    read_turns,
    split_pair,
)
from multi_token.data.records import plain_value
from multi_token.data.splits import SPLIT_COLUMNS, split_of
from multi_token.errors import InputError, MultiTokenError, quoted
from multi_token.inputs.conversation import Turn
from multi_token.inputs.messages import REASONING_KEYS, as_items, generic_placeholder, is_blank, with_times
from multi_token.inputs.prompt import AnswerForm
from multi_token.media.excerpt import TIME_KEYS
from multi_token.media.tables import column_key
from multi_token.modalities.base import Modality
from multi_token.settings.data import DataSettings
from multi_token.settings.text import parse_json

Pairs = Literal["refused", "allowed", "required"]  # Rows with a chosen and a rejected answer.
_INLINE_TAGS = {"image": "img", "audio": "audio"}  # Qwen-VL and Qwen-Audio name a file inside the text.
_TEXT_FILE = re.compile(r"[^\n]{1,250}\.(txt|md|rst|html?|tex|pdf|docx?)", re.IGNORECASE)
# Earlier groups win. Two columns of one group are ambiguous.
ANSWERS = (
    ("answer", "response", "output", "completion"),
    ("label", "class", "category", "target", "caption", "transcript", "transcription", "sentence", "text"),
    ("answers", "captions", "references", "txt", "cls"),
)
QUESTIONS = (("prompt", "question", "instruction"), ("query", "input"))
SYSTEM = ("system", "system_prompt")
FILES = ("file", "path", "file_name", "filename", "file_path", "filepath", "url")
MEDIA = {
    "image": ("image", "images", "img", "photo", "picture", "image_path", "jpg", "jpeg", "png", "webp"),
    "audio": ("audio", "audios", "speech", "sound", "wav", "audio_path", "audio_filepath", "flac", "mp3"),
    "video": ("video", "videos", "video_path", "mp4"),
    "text": ("document", "documents"),
    "vector": ("vector", "vectors", "embedding"),
    "signal": ("signal", "signals", "vector", "vectors"),
}
MEDIA_KEYS = (
    "speech_audios",
    "sounds",
    "audios",
    "images",
    "videos",
    "documents",
    "vectors",
    "imagebinds",
    "signals",
    "image",
    "audio",
    "video",
    "audio_filepath",
)
# Left out, these would change what a row teaches.
_MEANINGFUL = (
    "rejected_response",
    "rejected_messages",
    "rejected_images",
    "rejected",
    "chosen",
    "objects",
    "chat_template_kwargs",
)
_MEANINGFUL_IN_TABLES = ("context", "choices", "options", "tool_calls")
_MEANINGFUL_BESIDE_TURNS = ("history", "input", "reasoning_content", "tool_calls")


@dataclass(frozen=True)
class Row:
    fields: Cells  # messages, tools, and each data key.
    answers: list[str]  # Where a table gives several for one question. The messages end in the first.
    transcripts: object
    unused: set[str]
    rejected: Turn[str] | None = None  # Of a pair, whose messages end in the chosen answer.


class RowShaper:
    def __init__(
        self,
        modalities: Mapping[str, Modality],
        settings: DataSettings,
        *,
        need_answer: bool = True,
        pairs: Pairs = "refused",
        questions: Mapping[str, str] | None = None,
        trained: AnswerForm | None = None,
    ) -> None:
        """`questions` has, for a modality, what is asked about an item that comes with no question.

        `trained` has the columns of answers that the model has learned, if it has learned several.
        """
        self.modalities, self.settings, self.need_answer = modalities, settings, need_answer
        self.pairs, self.questions = pairs, questions or {}
        self._keys = {column_key(modality.settings.data_key) for modality in modalities.values()}
        self._ignored = {column_key(name) for name in settings.ignore_columns}
        self.answer_columns, self.trained = list(settings.answer_column or ()), trained
        self.answer_schema: Schema | None = None  # With several of those.
        listed = [part for name in self.answer_columns for part in (name, *name.split(","))]
        named = [
            column_key(name)
            for name in (settings.media_column, *listed, *(columns_of(trained.schema) if trained else ()))
            if name
        ]
        aliases = [name for group in (*MEDIA.values(), *ANSWERS, *QUESTIONS) for name in group]
        self.known_columns = {*CONVERSATIONS, *FILES, *aliases, *REJECTED, *self._keys, *named}
        self._columns: set[str] = set()  # Of the dataset's plain rows, and those of them that are ever filled.
        self._filled: set[str] = set()

    def choose_columns(self, sample: Sequence[object]) -> None:
        """Once for a dataset, so that an empty cell is not replaced by the next best one."""
        for record in sample:
            cells = (
                {column_key(str(key)): value for key, value in record.items()} if isinstance(record, Mapping) else {}
            )
            if all(is_blank(cells.get(name)) for name in CONVERSATIONS):
                self._columns.update(cells.keys() - self._ignored)
                self._filled.update(key for key, value in cells.items() if not is_blank(value))
        if len(self.answer_columns) == 1 and column_key(self.answer_columns[0]) not in self._columns:
            self.answer_columns = [name.strip() for name in self.answer_columns[0].split(",")]
        trained = list(columns_of(self.trained.schema)) if self.trained else []
        if self.trained and self._columns >= set(map(column_key, trained)) and self.answer_columns in ([], trained):
            self.answer_schema = self.trained.schema
        elif len(self.answer_columns) > 1:
            if (
                absent := [name for name in self.answer_columns if column_key(name) not in self._columns]
            ) and self.need_answer:
                raise MultiTokenError(
                    f"--answer_column: no row has {absent[0]}, only: {', '.join(sorted(self._columns))}."
                )
            self.answer_schema = schema_of(self.answer_columns, sample)

    def shape(self, record: object, root: Path, *, with_transcripts: bool = False) -> Row:
        if not isinstance(record, Mapping):
            raise InputError(f"A row must be an object, not {quoted(record)}.")
        if self.pairs != "refused" and (pair := split_pair(record, self._ignored)):
            return replace(self._shape(pair[0], root, with_transcripts), rejected=pair[1])
        if self.pairs == "required":
            raise InputError(f"It has no rejected answer, which --objective dpo needs under {' or '.join(REJECTED)}.")
        return self._shape(record, root, with_transcripts)

    def _shape(self, record: Mapping, root: Path, with_transcripts: bool) -> Row:
        cells = {key: value for key, value in cells_of(record).items() if key not in self._ignored}
        present = {column_key(str(key)) for key in record} - self._ignored
        transcripts = cells.get("transcripts", cells.get("transcript"))
        used_elsewhere = {key for key in SPLIT_COLUMNS if key in cells and split_of({key: cells[key]}, ())}
        used_elsewhere |= {"transcripts", "transcript"} if with_transcripts else set()
        earlier = _take_listed_prompt(cells)
        conversation = only_one(cells, CONVERSATIONS, "the conversation", "Keep one.")
        media = self._take_media(cells, root, plain=conversation is None)
        system = only_one(cells, SYSTEM, "the system message", "Keep one.")
        messages: list[Cells] = [{"role": "system", "content": as_text(cells.pop(system))}] if system else []
        answers: list[str] = []
        if conversation:
            messages += read_turns(cells.pop(conversation), conversation)
            self._take_inline_media(messages, media)
            if messages and messages[-1].get("role") == "user" and isinstance(record.get("prompt"), list):
                answers = self._take_answers(cells, present)
                messages += [{"role": "assistant", "content": answer} for answer in answers[:1]]
        else:
            messages += [*earlier, *read_history(cells.pop("history", []))]
            answers = self._take_answers(cells, present)
            messages.append({"role": "user", "content": self._take_question(cells, media, messages)})
            if answers:
                reasoning = {key: cells.pop(key) for key in REASONING_KEYS if key in cells}
                messages.append({"role": "assistant", "content": answers[0], **reasoning})
        fields = {"messages": messages, "tools": cells.pop("tools", None), **media}
        refuse_meaningful(cells, plain=conversation is None)
        return Row(fields, answers if len(answers) > 1 else [], transcripts, cells.keys() - used_elsewhere)

    def _take_media(self, cells: Cells, root: Path, *, plain: bool) -> dict[str, list[object]]:
        media = {}
        owner = self._owner_of_files(cells) if plain else None
        if plain and self.settings.media_column and owner is None:
            raise InputError("--media_column could be for several modalities. Write one's placeholder in --prompt.")
        for modality in self.modalities.values():
            if (column := self._media_column(cells, modality, plain=plain, owns_files=modality is owner)) is not None:
                items = as_items(_unpacked(cells.pop(column), modality), modality)
                if modality.media_type == "text":
                    items = [
                        {"path": item} if column in FILES or _names_text_file(item, root) else item for item in items
                    ]
                media[modality.settings.data_key] = items
        if foreign := [key for key in MEDIA_KEYS if key in cells and not (key == "audio_filepath" and media)]:
            keys = ", ".join(modality.settings.data_key for modality in self.modalities.values())
            raise InputError(
                f"It has media under {foreign[0]}, which no modality of this model takes. They take: {keys}."
            )
        self._take_times(cells, media)
        return media

    def _owner_of_files(self, cells: Cells) -> Modality | None:
        """Who takes a column such as `file`: the only modality, the one in the question, or that of the file's kind."""
        modalities = list(self.modalities.values())
        if len(modalities) == 1:
            return modalities[0]
        if not self.settings.media_column and cells.keys() & {*self._keys, *MEDIA_KEYS}:
            return None
        question = self.settings.prompt or str(cells.get("prompt", cells.get("question")))
        columns = [column_key(self.settings.media_column)] if self.settings.media_column else FILES
        kind, _ = mimetypes.guess_type(next((str(cells[key])[-200:] for key in columns if key in cells), ""))
        asked_about = [modality for modality in modalities if modality.settings.placeholder in question]
        fitting = asked_about or [modality for modality in modalities if str(kind).startswith(modality.media_type)]
        return fitting[0] if len(fitting) == 1 else None

    def _media_column(self, cells: Cells, modality: Modality, *, plain: bool, owns_files: bool) -> str | None:
        if self.settings.media_column and plain:
            return named_column(cells, self.settings.media_column) if owns_files else None
        if (key := column_key(modality.settings.data_key)) in cells:
            return key
        kin = [other for other in self.modalities.values() if other.media_type == modality.media_type]
        groups = [MEDIA.get(modality.media_type, ())] if len(kin) == 1 else []
        if owns_files:
            groups += [FILES, ("text", "sentence") if modality.media_type == "text" else ()]
        for group in [(key,), *groups]:
            names = tuple(name for name in group if name not in self._keys - {key})
            if column := only_one(cells, names, "the media", "Choose with --media_column."):
                return column
            if plain and self._filled & set(names):  # This row's cell is empty.
                break
        return None

    def _take_times(self, cells: Cells, media: dict[str, list[object]]) -> None:
        """A duration alone says how long the file is, unless other rows have offsets."""
        times = {key: cells[key] for key in TIME_KEYS if key in cells}
        timed = [modality.settings.data_key for modality in self.modalities.values() if modality.takes_times]
        keys = [key for key in timed for _ in media.get(key, ())]
        if not keys or not times or (times.keys() == {"duration"} and "offset" not in self._columns):
            return
        if len(keys) > 1:
            raise InputError(f"It has one {min(times)} for {len(keys)} clips. Give each item its own, beside its path.")
        media[keys[0]] = [with_times(media[keys[0]][0], {key: cells.pop(key) for key in times})]

    def _take_inline_media(self, messages: list[Cells], media: dict[str, list[object]]) -> None:
        for modality in self.modalities.values():
            tag = _INLINE_TAGS.get(modality.media_type)
            settings = modality.settings
            if not tag or media.get(settings.data_key):
                continue
            pattern = re.compile(rf"<{tag}>([^<>\n]+\.\w+|https?://[^<>\s]+)</{tag}>")
            for message in messages:
                if isinstance(text := message.get("content"), str) and (files := pattern.findall(text)):
                    message["content"] = settings.placeholder.join(pattern.split(text)[::2])
                    media.setdefault(settings.data_key, []).extend(files)

    def _answer_column(self, cells: Cells, present: set[str]) -> str | None:
        if self.answer_columns:
            return column_key(self.answer_columns[0])
        taken = {key for key in present - cells.keys() if key in ("text", "sentence")} if self._reads_text() else set()
        for group in ANSWERS:
            if names := [name for name in group if name in (self._columns | present) - taken]:
                filled = [name for name in names if name in present and (name in self._filled or name in cells)]
                return only_one(dict.fromkeys(filled), group, "the answer", "Choose with --answer_column.") or names[0]
        return None

    def _reads_text(self) -> bool:
        return any(modality.media_type == "text" for modality in self.modalities.values())

    def _take_answers(self, cells: Cells, present: set[str]) -> list[str]:
        if self.answer_schema:
            is_answered = self.need_answer or any(column_key(name) in cells for name in columns_of(self.answer_schema))
            return [take_answer(cells, self.answer_schema)] if is_answered else []
        column = self._answer_column(cells, present)
        if column is None and self.need_answer and (self.settings.describe or "description" in cells):
            return [_filled(self.settings.describe or "{description}", cells)]
        if column not in cells:
            if not self.need_answer:
                return []
            if column:
                raise InputError(f"It has nothing under {column}, the column of answers.")
            raise InputError(
                f"It has no messages and no answer, only: {', '.join(cells)}. Name the column with --answer_column."
            )
        given = cells.pop(str(column))
        given = list(map(plain_value, given)) if getattr(given, "ndim", 0) == 1 else given  # type: ignore[call-overload]
        answers = []
        for answer in given if isinstance(given, list | tuple) else [given]:
            text = json.dumps(answer, ensure_ascii=False, default=str) if isinstance(answer, dict) else as_text(answer)
            is_missing = isinstance(answer, float) and not math.isfinite(answer)
            if is_missing or not isinstance(text, str) or not text.strip():
                raise InputError(f"{column} must be a text or a list of texts, not {quoted(answer)}.")
            answers.append(text)
        return answers

    def _take_question(self, cells: Cells, media: Mapping[str, list[object]], earlier: list[Cells]) -> str:
        found = (only_one(cells, group, "the question", "Keep one.") for group in QUESTIONS)
        column = next(filter(None, found), None)
        question = self.settings.prompt or (str(cells.pop(column)) if column else self._usual_question(media))
        if not column and not any(media.values()):
            raise InputError(
                f"It names no file, only: {', '.join(cells) or 'an answer'}. Name the column with --media_column."
            )
        if question is None:
            raise InputError("A plain table needs a question. Give --prompt, or add a prompt column.")
        if "input" in cells:  # Alpaca
            question += f"\n{cells.pop('input')}"
        texts = "".join([question, *(str(message["content"]) for message in earlier)])
        for modality in self.modalities.values():
            settings = modality.settings
            if settings.placeholder not in texts and generic_placeholder(modality, self.modalities) not in texts:
                question = f"{settings.placeholder} " * len(media.get(settings.data_key, ())) + question
        return question

    def _usual_question(self, media: Mapping[str, list[object]]) -> str | None:
        owners = [name for name, modality in self.modalities.items() for _ in media.get(modality.settings.data_key, ())]
        has_own = any(name in self._filled for group in QUESTIONS for name in group)  # Then this row's is missing.
        return self.questions.get(owners[0]) if len(owners) == 1 and not has_own else None


def _take_listed_prompt(cells: Cells) -> list[Cells]:
    """TRL's prompt of messages becomes a conversation, or a plain question. Gives the turns before such a question."""
    prompt, completion = cells.get("prompt"), cells.get("completion")
    if (
        not isinstance(prompt, list)
        or not all(isinstance(turn, dict) for turn in prompt)
        or cells.keys() & CONVERSATIONS
    ):
        return []
    if isinstance(completion, list) and all(isinstance(turn, dict) for turn in completion):
        cells["messages"] = [*cells.pop("prompt"), *cells.pop("completion")]  # type: ignore[misc]
    elif prompt[-1].get("role") == "user" and all(isinstance(turn.get("content"), str) for turn in prompt):
        cells["prompt"] = prompt[-1]["content"]
        return prompt[:-1]
    else:
        cells["messages"] = cells.pop("prompt")
    return []


def _filled(template: str, cells: Cells) -> str:
    """A row with no answer of its own is answered with its description."""
    text = ""
    try:
        for literal, name, _, _ in string.Formatter().parse(template):
            value = cells.get(column_key(name), []) if name else []
            if name and column_key(name) not in cells:
                raise InputError(f"It has nothing under {name}, which --describe names.")
            text += literal + ", ".join(str(part).strip() for part in (value if isinstance(value, list) else [value]))
    except ValueError as error:
        raise InputError(f"--describe: {error}.") from error
    return text


def _unpacked(value: object, modality: Modality) -> object:
    """A cell may hold a JSON list."""
    is_list = isinstance(value, str) and re.match(r'\[\s*["{\[\]\d.-].*\]$|\[\]$', value, re.S)
    return parse_json(str(value)) if is_list and modality.media_type != "text" else value


def _names_text_file(item: object, root: Path) -> bool:
    return (
        isinstance(item, str) and bool(_TEXT_FILE.fullmatch(item)) and (" " not in item or os.path.isfile(root / item))
    )


def refuse_meaningful(cells: Cells, *, plain: bool) -> None:
    refused = [
        key for key in (*_MEANINGFUL, *(_MEANINGFUL_IN_TABLES if plain else _MEANINGFUL_BESIDE_TURNS)) if key in cells
    ]
    refused += [key for key in ("label", "kto_tag") if cells.get(key) is False]  # KTO's mark on a bad answer.
    refused += [key for key in ("weight", "loss_scale") if not plain and cells.get(key, 1) != 1]
    if refused and refused[0] in REJECTED:
        raise InputError(
            f"It has {refused[0]}. Learn from it with --objective dpo, "
            f"or leave it out with --ignore_columns {refused[0]}."
        )
    if refused:
        raise InputError(
            f"It has {refused[0]}, which is not supported and could change what it teaches. "
            f"Put it into the messages, or leave it out with --ignore_columns {refused[0]}."
        )


def only_one(cells: Mapping[str, object], names: tuple[str, ...], role: str, cure: str) -> str | None:
    found = [name for name in names if name in cells]
    if len(found) > 1:
        raise InputError(f"Both {found[0]} and {found[1]} could be {role}. {cure}")
    return found[0] if found else None


def named_column(cells: Cells, name: str) -> str:
    if column_key(name) not in cells:
        raise InputError(f"It has nothing under {name}, only: {', '.join(cells)}.")
    return column_key(name)
