"""Reads our own form of a row or a request: messages, and a list of items under each data key."""

import math
import numbers
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from multi_token.errors import InputError, quoted, suggestion
from multi_token.inputs.conversation import (
    Conversation,
    Item,
    Role,
    ToolCall,
    Turn,
    items_of,
    parse_calls,
    parse_tools,
    with_items,
)
from multi_token.media.excerpt import TIME_KEYS
from multi_token.media.source import ITEM_KEYS
from multi_token.modalities.base import Modality

ROLES: dict[str, Role] = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "chatgpt", "bing", "bard", "ai"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "observation", "function", "tool_response", "function_response", "ipython"), "tool"),
}
_PART_MEDIA = {
    **dict.fromkeys(("image_url", "image", "input_image"), "image"),
    **dict.fromkeys(("input_audio", "audio_url", "audio"), "audio"),
    **dict.fromkeys(("video_url", "video"), "video"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_FRAME_FILE = re.compile(r"\.(png|jpe?g|bmp|webp|tiff?)$", re.IGNORECASE)


@dataclass(frozen=True)
class _Placeholder:
    modality: str
    index: object = None  # Of the item that it asks for, if it says.


def is_blank(value: object) -> bool:
    """Tables fill the gaps in a row with None, with NaN or with an empty text."""
    return value is None or (isinstance(value, str) and not value) or (isinstance(value, float) and math.isnan(value))


def as_items(value: object, modality: Modality) -> list[object]:
    """A data key's value as a list. A single path, array, vector or list of frames is one item."""
    if is_blank(value):
        return []
    if not isinstance(value, list):
        return [value]
    is_vector = modality.media_type == "vector" and value and isinstance(value[0], numbers.Real)
    is_frames = modality.media_type == "video" and value and all(map(_is_frame, value))
    is_signal = modality.media_type == "signal" and value and _is_signal(value)
    is_picture = modality.media_type == "image" and _is_picture(value)
    return [value] if is_vector or is_frames or is_signal or is_picture else value


def _is_picture(value: object) -> bool:
    """Rows of grey levels, or of colours, or three planes of them. A table holds an array so."""
    shape = []
    while isinstance(value, list | np.ndarray) and len(value):
        if isinstance(value, np.ndarray) and value.ndim > 1:  # An entry of a list of pictures.
            return False
        shape.append(len(value))
        value = value[0]
    is_coloured = len(shape) == 3 and (shape[2] <= 4 or shape[0] == 3)
    return isinstance(value, numbers.Real) and (len(shape) == 2 or is_coloured)


def _is_signal(value: list[object]) -> bool:
    """Numbers, or several rows of them."""
    first = value[0][0] if isinstance(value[0], list) and value[0] and len(value) > 1 else value[0]
    is_row = isinstance(first, np.ndarray) and first.ndim == 1 and len(value) > 1  # As pandas gives a list of lists.
    return is_row or isinstance(first, numbers.Real)


def _is_frame(value: object) -> bool:
    return isinstance(value, Image.Image) or (isinstance(value, str) and bool(_FRAME_FILE.search(value[-5:])))


def generic_placeholder(modality: Modality, modalities: Mapping[str, Modality]) -> str:
    """<audio>, <image> and the like stand for the only modality of their kind."""
    generic = "<vector>" if modality.media_type == "signal" else f"<{modality.media_type}>"
    rivals = [
        other
        for other in modalities.values()
        if other.media_type == modality.media_type or other.settings.placeholder == generic
    ]
    return generic if rivals == [modality] else modality.settings.placeholder


def parse_conversation(
    row: Mapping[str, object],
    modalities: Mapping[str, Modality],
    *,
    placeholders_need_key: bool = False,
    unused: set[str] | None = None,
) -> Conversation:
    """Item k of a data key fills placeholder k. Inside a text part, a placeholder is plain text.

    With `placeholders_need_key` it is also plain text wherever the row lacks that modality's data key.
    `unused` gains the name of each key of a message, a part or an item that was not read.
    """
    messages = row.get("messages")
    if not isinstance(messages, list) or not messages:
        raise InputError('messages must be a list with at least one {"role": ..., "content": ...}.')
    texts = [message.get("content") for message in messages if isinstance(message, dict)]
    active = {}
    for name, modality in modalities.items():
        placeholder, key = modality.settings.placeholder, modality.settings.data_key
        if not placeholders_need_key or key in row:
            active[placeholder] = name
        if as_items(row.get(key), modality) and not any(
            isinstance(text, str) and placeholder in text for text in texts
        ):
            active[generic_placeholder(modality, modalities)] = name
    reader = _MessageReader(modalities, active, set() if unused is None else unused)
    turns = [reader.turn(message, f"messages[{index}]") for index, message in enumerate(messages)]
    turns[0] = replace(turns[0], tools=parse_tools(row.get("tools")))
    parts = items_of(turns)
    placeholders = [part for part in parts if isinstance(part, _Placeholder)]
    listed = {name: _listed_items(row, modality, placeholders) for name, modality in modalities.items()}
    items = [part if isinstance(part, Item) else next(listed[part.modality]) for part in parts]
    for item in items:
        if isinstance(item.given, dict) and modalities[item.modality].media_type != "value":
            reader.note_unused("item", {key: value for key, value in item.given.items() if key not in ITEM_KEYS})
    return with_items(turns, items)


def _listed_items(row: Mapping[str, object], modality: Modality, placeholders: list[_Placeholder]) -> Iterator[Item]:
    settings = modality.settings
    values = as_items(row.get(settings.data_key), modality)
    placed = [placeholder for placeholder in placeholders if placeholder.modality == settings.name]
    if len(values) != len(placed):
        raise InputError(
            f"The messages hold {len(placed)} {settings.placeholder} placeholder(s), "
            f"but {settings.data_key} has {len(values)} item(s). Give one item for each placeholder."
        )
    order = (
        list(range(len(placed)))
        if any(placeholder.index is None for placeholder in placed)
        else [placeholder.index for placeholder in placed]
    )
    if any(index not in order for index in range(len(placed))):
        raise InputError(f"Each item of {settings.data_key} must be the index of exactly one part.")
    return (Item(settings.name, values[int(str(index))], f"{settings.data_key}[{index}]") for index in order)


class _MessageReader:
    def __init__(self, modalities: Mapping[str, Modality], active: Mapping[str, str], unused: set[str]) -> None:
        self.modalities, self.active, self.unused = modalities, active, unused
        self.calls = 0
        self.unanswered: list[ToolCall] = []

    def note_unused(self, place: str, rest: Mapping[str, object]) -> None:
        self.unused.update(f"{place}.{key}" for key, value in rest.items() if not is_blank(value))

    def turn(self, message: object, where: str) -> Turn[Item | _Placeholder]:
        if not isinstance(message, dict):
            raise InputError(f"{where} must be an object with a role and a content.")
        rest = {key: value for key, value in message.items() if value is not None}
        role = ROLES.get(str(rest.pop("role", None)).strip().lower())
        if role is None:
            raise InputError(
                f"{where}.role must be user, assistant, system or tool, not {quoted(message.get('role'))}."
            )
        parts = self._content(
            rest.pop("content", "" if rest.get("tool_calls") or rest.get("reasoning_content") else None),
            f"{where}.content",
        )
        turn = Turn(role, parts)
        if role == "assistant":
            turn = self._answer(turn, rest, where)
        elif role == "tool":
            turn = replace(turn, answers_call=self._answered_call(rest, where))
        if stray := [key for key in ("tool_calls", *REASONING_KEYS) if rest.get(key)]:
            raise InputError(f"{where}: {stray[0]} belongs to an assistant's turn, and only once.")
        self.note_unused("messages", rest)
        return turn

    def _answer(
        self, turn: Turn[Item | _Placeholder], rest: dict[str, object], where: str
    ) -> Turn[Item | _Placeholder]:
        reasoning = next((rest.pop(key) for key in REASONING_KEYS if rest.get(key)), "")
        if not isinstance(reasoning, str):
            raise InputError(f"{where}: its reasoning must be a text.")
        _check_unicode(reasoning, where)
        if (weight := rest.pop("weight", 1)) not in (0, 1):
            raise InputError(f"{where}.weight must be 0 or 1, not {quoted(weight)}.")
        calls = parse_calls(rest.pop("tool_calls", None), f"{where}.tool_calls", earlier=self.calls, unused=self.unused)
        self.calls = self.calls + len(calls)
        self.unanswered = list(calls)
        return replace(turn, context_only=not weight, reasoning=reasoning.strip(), tool_calls=calls)

    def _answered_call(self, rest: dict[str, object], where: str) -> ToolCall | None:
        """The one that it names, or else the next in order."""
        identity = rest.pop("tool_call_id", None)
        name = rest.pop("name", None)
        fitting = [call for call in self.unanswered if identity in (None, call.id) and name in (None, call.name)]
        if fitting:
            self.unanswered.remove(fitting[0])
            return fitting[0]
        if self.unanswered:
            raise InputError(f"{where}: its tool_call_id or name fits none of the tool_calls before it.")
        return ToolCall(str(identity or ""), str(name or ""), {}) if identity or name else None

    def _content(self, content: object, where: str) -> list[str | Item | _Placeholder]:
        if isinstance(content, list):
            parts = [self._part(part, f"{where}[{index}]") for index, part in enumerate(content)]
        elif isinstance(content, str):
            pattern = "|".join(re.escape(placeholder) for placeholder in sorted(self.active, key=len, reverse=True))
            pieces = re.split(f"({pattern})", content) if self.active else [content]
            parts = [_Placeholder(self.active[piece]) if index % 2 else piece for index, piece in enumerate(pieces)]
        else:
            raise InputError(f"{where} must be a text or a list of parts, not {quoted(content)}.")
        joined: list[str | Item | _Placeholder] = []
        for part in parts:
            if isinstance(part, str):
                _check_unicode(part, where)
            if isinstance(part, str) and joined and isinstance(joined[-1], str):
                joined[-1] += "\n" + part
            elif part != "":
                joined.append(part)
        return joined

    def _part(self, given: object, where: str) -> str | Item | _Placeholder:
        rest = {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else {}
        kind = rest.pop("type", None) or next((key for key in ("text", *_PART_MEDIA) if key in rest), None)
        text_key = "text" if "text" in rest else "content"
        part: str | Item | _Placeholder
        if kind in _TEXT_PARTS and isinstance(rest.get(text_key), str):
            part = str(rest.pop(text_key))
        elif kind == "media":
            if (name := str(rest.pop("modality", None))) not in self.modalities:
                raise InputError(
                    f"{where}: this model has no modality {quoted(name)}.{suggestion(name, self.modalities)}"
                )
            part = Item(name, rest.pop("item", None), where)
        elif isinstance(kind, str) and kind in _PART_MEDIA:
            part = self._media_part(kind, rest, where)
        else:
            raise InputError(
                f"{where} must be a part of type text (with its text), image_url, input_audio, audio_url, video_url or "
                f"media, not {quoted(kind)}."
            )
        if lost := [key for key in ("text", *_PART_MEDIA) if not is_blank(rest.get(key))]:
            raise InputError(f"{where} is of type {kind}, and also holds {lost[0]}. Make that a part of its own.")
        self.note_unused("content", rest)
        return part

    def _media_part(self, kind: str, rest: dict[str, object], where: str) -> Item | _Placeholder:
        media_type = _PART_MEDIA[kind]
        fitting = [name for name, modality in self.modalities.items() if modality.media_type == media_type]
        if not fitting:
            raise InputError(f"{where}: this model takes no {media_type}. It takes: {', '.join(self.modalities)}.")
        keys = (kind, f"{media_type}_url", "url", "path", "content")
        value = next((rest.pop(key) for key in keys if not is_blank(rest.get(key))), None)
        times = {key: rest.pop(key) for key in TIME_KEYS if key in rest}
        if value is None and kind == media_type and not times:  # A bare {"type": "image"} is a placeholder.
            return _Placeholder(fitting[0], rest.pop("index", None))
        if isinstance(value, dict) and value.get("detail") not in (None, "auto", "high", "original"):
            raise InputError(
                f"{where}: a lower detail is not supported, since the encoder has one resolution. Leave it at auto."
            )
        if kind == "input_audio" and isinstance(value, dict) and isinstance(value.get("data"), str):
            uri = value["data"] if value["data"].startswith("data:") else "data:;base64," + value["data"]
            value = {"url": uri, **{key: entry for key, entry in value.items() if key != "data"}}
        return Item(fitting[0], with_times(value, times), where)


def with_times(item: object, times: Mapping[str, object]) -> object:
    if not times:
        return item
    return {**item, **times} if isinstance(item, dict) else {"path": item, **times}


def _check_unicode(text: str, where: str) -> None:
    if re.search("[\ud800-\udfff]", text):
        raise InputError(f"{where} holds half of a surrogate pair, which is not valid Unicode.")
