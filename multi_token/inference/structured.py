"""Structured answers: grammars that hold an answer to JSON or to a tool call, through llguidance."""

import copy
import functools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from pydantic import JsonValue
from torch import Tensor

from multi_token.errors import InputError, summary
from multi_token.inputs.conversation import END_THINK, THINK, ToolCall, Turn, split_reasoning
from multi_token.inputs.rendering import LaidOut, last_answer
from multi_token.inputs.template import PromptBuilder

# Fixed, or a weak model may spend its whole budget on white space.
SEPARATORS: dict[str, JsonValue] = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NAME = "probe_tool"
_CALL = re.compile(rf'{_NAME}(.*?)\{{\s*"probe_key"\s*:\s*"probe_value"\s*\}}', re.DOTALL)
_TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")


class Constraint(Protocol):
    def forced(self) -> list[int]:
        """The next tokens, as far as there is no choice."""

    def allowed_start(self, draft: list[int]) -> list[int]: ...

    def restrict(self, logits: Tensor, draft: Sequence[int]) -> None:
        """In place, with a row of logits for the present and for after each token of the draft."""

    def accept(self, token: int) -> None: ...


class ForcedTokens:
    """Leaves no choice at all, so that the engine only tells how likely an answer is."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self.remaining = list(tokens)

    def forced(self) -> list[int]:
        return self.remaining

    def allowed_start(self, draft: list[int]) -> list[int]:
        return []

    def restrict(self, logits: Tensor, draft: Sequence[int]) -> None:
        for row, token in zip(logits, self.remaining, strict=False):
            row[:token], row[token + 1 :] = -torch.inf, -torch.inf

    def accept(self, token: int) -> None:
        self.remaining = self.remaining[1:]


@functools.lru_cache(maxsize=16)
def token_table(prompt_builder: PromptBuilder) -> LLTokenizer:
    """The bytes of each token. It takes a moment to build, so it is built when it is first needed."""
    from llguidance.hf import from_tokenizer

    return from_tokenizer(prompt_builder.tokenizer, eos_token=sorted(prompt_builder.stop_ids))


def json_grammar(schema: dict[str, JsonValue]) -> str:
    try:
        return LLMatcher.grammar_from_json_schema({**schema, "x-guidance": SEPARATORS})
    except ValueError as error:
        raise InputError(f"response_format: {summary(error)}") from error


class GrammarConstraint:
    def __init__(self, grammar: str, prompt_builder: PromptBuilder, field: str) -> None:
        """`field` is the part of the request that the grammar came from."""
        self.matcher = LLMatcher(token_table(prompt_builder), grammar, log_level=0)
        self.field = field
        self.matcher.compute_bitmask()  # The first is slow. It is kept, so the engine's thread is spared it.
        self._check()

    def fork(self) -> "GrammarConstraint":
        """For another answer, with no second compilation."""
        twin = copy.copy(self)
        twin.matcher = self.matcher.deep_copy()
        return twin

    def _check(self) -> None:
        if self.matcher.is_error():
            reason = summary(ValueError(self.matcher.get_error()))
            raise InputError(f"{self.field}: the schema cannot be followed: {reason}")

    def forced(self) -> list[int]:
        return self.matcher.compute_ff_tokens()

    def allowed_start(self, draft: list[int]) -> list[int]:
        return draft[: self.matcher.validate_tokens(draft)] if draft else []

    def restrict(self, logits: Tensor, draft: Sequence[int]) -> None:
        matcher = self.matcher.deep_copy() if draft else self.matcher
        masks = [matcher.compute_bitmask()]
        for token in draft:
            matcher.consume_token(token)
            masks.append(matcher.compute_bitmask())
        self._check()
        packed = np.frombuffer(b"".join(masks), np.uint8).reshape(len(masks), -1)
        allowed = np.unpackbits(packed, axis=1, count=logits.shape[1], bitorder="little")
        logits.masked_fill_(torch.from_numpy(allowed == 0).to(logits.device), -torch.inf)

    def accept(self, token: int) -> None:
        if not self.matcher.is_stopped():
            self.matcher.consume_token(token)
            self._check()


@dataclass(frozen=True)
class CallForm:
    """Calls read: opening NAME middle ARGUMENTS (between NAME middle ARGUMENTS)* closing."""

    opening: str
    middle: str
    closing: str
    between: str | None  # None where the template takes only one call.
    is_own: bool = True  # Or else the model has learned another, which cannot be read.

    @property
    def tag(self) -> str | None:
        """What starts a call, also after other text. With no tag, only the start of an answer can be a call."""
        match = _TAG.match(self.opening)
        return match[0] if match else None


@dataclass(frozen=True)
class ToolUse:
    """What one request allows."""

    schemas: Mapping[str, dict[str, JsonValue]]  # Of each tool's arguments, by its name.
    required: bool
    several: bool


@functools.lru_cache(maxsize=16)
def call_form(prompt_builder: PromptBuilder) -> CallForm:
    """Found by having the template write calls. One that does not write arguments as JSON gets our plain form."""
    one_call, two = (_CALL.split(_written(prompt_builder, count)) for count in (1, 2))
    if len(one_call) == 3:
        return CallForm(one_call[0].lstrip(), one_call[1], one_call[2].rstrip(), two[2] if len(two) == 5 else None)
    opening, middle, closing = _CALL.split(_probe_call(0).as_text())
    return CallForm(opening, middle, closing, f"{closing}\n{opening}", is_own=False)


def _probe_call(number: int) -> ToolCall:
    return ToolCall(f"call{number:05}", _NAME, {"probe_key": "probe_value"})


def _written(prompt_builder: PromptBuilder, count: int) -> str:
    parameters: JsonValue = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key."}}}
    tool: JsonValue = {"type": "function", "function": {"name": _NAME, "description": "", "parameters": parameters}}
    turns: list[Turn[LaidOut]] = [
        Turn("user", ["?"], tools=(tool,)),
        Turn("assistant", [], tool_calls=tuple(map(_probe_call, range(count)))),
    ]
    try:
        return split_reasoning(last_answer(prompt_builder.renderer, turns).body)[1]
    except InputError:
        return ""


def kept_special_tokens(prompt_builder: PromptBuilder) -> frozenset[int]:
    """Control tokens are left out of an answer's text, but not those by which its calls are found."""
    form = call_form(prompt_builder)
    text = form.opening + form.middle + form.closing + (form.between or "")
    return (
        frozenset(index for token, index in prompt_builder.renderer.control_tokens.items() if token in text)
        - prompt_builder.stop_ids
    )


def tool_grammar(prompt_builder: PromptBuilder, use: ToolUse, answer_schema: dict[str, JsonValue] | None) -> str:
    """In llguidance's Lark. An answer that is no call follows `answer_schema`, if there is one."""
    form, lark = call_form(prompt_builder), _Lark(prompt_builder)
    if not form.is_own and not use.required:
        raise InputError(
            "This chat template writes calls in other than JSON, so tool_choice must be required, none or a function."
        )
    middle = lark.literal(form.middle)
    calls = [f"{json.dumps(name)} {middle} {_json(_closed(schema))}" for name, schema in use.schemas.items()]
    more = f"({lark.literal(form.between)} call)*" if use.several and form.between else ""
    rules = [
        "TEXT: /(?s:.+)/",
        "SPACE: /\\s{1,2}/",
        f"call: {' | '.join(calls)}",
        f"calls: call {more} {lark.literal(form.closing)}",
    ]
    if use.required or answer_schema:
        otherwise = "" if use.required or not answer_schema else f" | {_json(answer_schema)}"
        answer = f"({lark.literal(form.opening)} calls{otherwise})"
        if not prompt_builder.renderer.reasons:
            return "\n".join([f"start: SPACE? {answer}", *rules])
        thought = f"{'' if prompt_builder.renderer.opens_reasoning else lark.literal(THINK)} thought"
        return "\n".join([f"start: ({thought})? SPACE? {answer}", lark.until("thought", END_THINK), *rules])
    trigger = form.tag or form.opening
    head = lark.until("head", trigger, before="(?s:.*)" if form.tag else r"\s*")
    others = " | ".join(lark.ordinary_tokens(besides=trigger))
    free = f"(TEXT? ({others}))*" if others else ""
    start = f"start: {free} (TEXT? | head {lark.literal(form.opening.removeprefix(trigger))} calls)"
    return "\n".join([start, head, *rules])


def _closed(schema: dict[str, JsonValue]) -> dict[str, JsonValue]:
    """A function takes only the arguments that it lists, unless it says otherwise."""
    if "properties" in schema or not schema.keys() - {"type"}:
        return {"type": "object", "additionalProperties": False, **schema}
    return schema


def _json(schema: dict[str, JsonValue]) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': SEPARATORS})}"


class _Lark:
    """A grammar must name a special token by its id, where other tokens follow from the text."""

    def __init__(self, prompt_builder: PromptBuilder) -> None:
        table = token_table(prompt_builder)
        added = prompt_builder.tokenizer.added_tokens_decoder
        self.special = {token.content: index for index, token in added.items() if table.is_special_token(index)}
        self.control_ids = prompt_builder.control_ids

    def literal(self, text: str) -> str:
        present = sorted((token for token in self.special if token in text), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]
        return " ".join(
            f"<[{self.special[piece]}]>" if piece in self.special else json.dumps(piece) for piece in pieces if piece
        )

    def until(self, rule: str, end: str, before: str = "(?s:.*)") -> str:
        if end in self.special:
            return f"{rule}: TEXT? {self.literal(end)}"
        return f"{rule}[lazy]: /{before}/ {json.dumps(end)}"

    def ordinary_tokens(self, *, besides: str) -> list[str]:
        """The special ones that free text may hold."""
        free = [index for token, index in self.special.items() if index not in self.control_ids and token != besides]
        return [f"<[{','.join(map(str, free))}]>"] if free else []
