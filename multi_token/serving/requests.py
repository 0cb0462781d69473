"""Reads a request's body into one `Request`. This has /generate's format, and the limits of every format."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
from flask import request
from werkzeug.exceptions import RequestEntityTooLarge

from multi_token.errors import ContextLengthError, InputError, TooLargeError, quoted
from multi_token.inference.tool_calls import ToolUse
from multi_token.inputs.conversation import Conversation, items_of, require_question
from multi_token.inputs.messages import parse_conversation
from multi_token.inputs.processor import Processor
from multi_token.modalities.base import Modality
from multi_token.serving.background import out_of_the_way
from multi_token.serving.large_json import parse_apart
from multi_token.settings.sampling import SamplingOptions
from multi_token.settings.serving import ServerSettings
from multi_token.settings.text import parse_json

MAX_MESSAGES, MAX_PARTS, MAX_BIASES = 1_000, 10_000, 10_000
MAX_STOP_CHARACTERS = 256
MAX_SCHEMA_CHARACTERS = 100_000
_CHARACTERS_A_TOKEN = 32  # More than any ordinary text, so a longer prompt is refused without tokenising it.
_READ_KEYS = {"role", "content", "tool_calls", "tool_call_id", "reasoning_content", "reasoning"}
_INERT_KEYS = {"name", "id", "annotations", "provider_specific_fields"}
_SLICE = 1 << 20
_MANY_VALUES, _MANY_BYTES = 200_000, 32_000_000


@dataclass(frozen=True)
class Request:
    turns: Conversation
    options: SamplingOptions
    choices: int = 1
    top_logprobs: int | None = None
    tools: ToolUse | None = None
    stream: bool = False
    include_usage: bool = False
    reference: str | None = None  # A dataset row's own answer.


def read_generate(body: Mapping[str, object], processor: Processor, defaults: SamplingOptions) -> Request:
    row, rest = split_body(body, processor)
    options = {key: value for key, value in rest.items() if key not in ("id", "model")}  # A row is a request too.
    turns = parse_conversation(row, processor.modalities)
    reference = None
    if len(turns) > 1 and turns[-1].role == "assistant" and not items_of(turns[-1:]):
        turns, reference = turns[:-1], turns[-1].answer
    require_question(turns)
    return Request(turns, read_sampling(options, defaults), reference=reference)


def split_body(body: Mapping[str, object], processor: Processor) -> tuple[dict[str, object], dict[str, object]]:
    """The conversation with its media and tools, and the options."""
    rest = dict(body)
    keys = ["messages", "tools", *(modality.settings.data_key for modality in processor.modalities.values())]
    row = {key: rest.pop(key) for key in keys if key in rest}
    messages: list[object] = given if isinstance(given := row.get("messages"), list) else []
    if len(messages) > MAX_MESSAGES:
        raise TooLargeError(f"The request has {len(messages)} messages, and the limit is {MAX_MESSAGES}.")
    if len(json.dumps(row.get("tools"))) > MAX_SCHEMA_CHARACTERS:
        raise TooLargeError(f"The tools have more than {MAX_SCHEMA_CHARACTERS} characters.")
    parts = characters = 0
    for index, message in enumerate(messages):
        fields = message if isinstance(message, dict) else {}
        if unknown := [key for key, value in fields.items() if value and key not in _READ_KEYS | _INERT_KEYS]:
            raise InputError(f"messages[{index}]: {quoted(unknown[0])} is not supported.")
        contents = [part for value in fields.values() for part in (value if isinstance(value, list) else [value])]
        if (parts := parts + len(contents)) > MAX_PARTS:
            raise TooLargeError(f"The messages have more than {MAX_PARTS} parts.")
        characters += sum(map(_characters, contents))
    if characters > max(_CHARACTERS_A_TOKEN * processor.context, 100_000):
        raise ContextLengthError(
            f"The prompt has {characters} characters, and the context holds {processor.context} tokens."
        )
    return row, rest


def _characters(part: object) -> int:
    if isinstance(part, dict):
        return sum(len(str(part[key])) for key in ("text", "function") if key in part)
    return len(part) if isinstance(part, str) else 0


def read_sampling(given: Mapping[str, object], defaults: SamplingOptions) -> SamplingOptions:
    if isinstance(biases := given.get("logit_bias"), dict) and len(biases) > MAX_BIASES:
        raise TooLargeError(f"logit_bias has more than {MAX_BIASES} entries.")
    if len(json.dumps(given.get("response_format"))) > MAX_SCHEMA_CHARACTERS:
        raise TooLargeError(f"response_format: the schema has more than {MAX_SCHEMA_CHARACTERS} characters.")
    options = SamplingOptions.parse({**defaults.model_dump(), **given}, strict=True)
    if any(len(stop) > MAX_STOP_CHARACTERS for stop in options.stop):
        raise InputError(f"stop: each text may have at most {MAX_STOP_CHARACTERS} characters.")
    return options


def read_bytes(settings: ServerSettings) -> bytes:
    try:
        return request.get_data(cache=False)
    except RequestEntityTooLarge as error:
        raise TooLargeError(f"The request is larger than the limit of {settings.max_body_mb:g} MB.") from error


def read_json(settings: ServerSettings, modalities: Collection[Modality]) -> dict[str, object]:
    """A null is the same as leaving a field out."""
    body = read_bytes(settings)
    takes_arrays = all(modality.is_built_in() for modality in modalities)  # A plugin gets its lists as they were sent.
    try:
        if takes_arrays and (len(body) > _MANY_BYTES or has_more_values(body, _MANY_VALUES)):
            fields = out_of_the_way(lambda: parse_apart(body, {modality.settings.data_key for modality in modalities}))
        else:
            fields = parse_json(body)
    except InputError as error:
        raise type(error)(f"The request body: {error}.") from error
    if not isinstance(fields, dict):
        raise InputError("The request must be a JSON object.")
    return {key: value for key, value in fields.items() if value is not None}


def has_more_values(body: bytes, limit: int) -> bool:
    """Goes by the commas and opening brackets outside strings."""
    count, in_string, escape = 0, False, b""
    for start in range(0, len(body) if len(body) > limit else 0, _SLICE):
        piece = escape + body[start : start + _SLICE]
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" * piece.endswith(b"\\")
        if piece and (not in_string or b'"' in piece):
            codes = np.frombuffer(piece, np.uint8)
            is_inside = np.logical_xor.accumulate(codes == ord('"')) ^ in_string
            starts_value = (codes == ord(",")) | (codes == ord("[")) | (codes == ord("{"))
            count += int(np.count_nonzero(starts_value & ~is_inside))
            in_string = bool(is_inside[-1])
        if count > limit:
            return True
    return False
