"""Structured answers: grammars that hold an answer to JSON or to a tool call, through llguidance."""

import copy
import functools
import json
import re
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from pydantic import JsonValue
from torch import Tensor

from multi_token.errors import InputError, summary
from multi_token.inference.tool_calls import (
    NAME,
    CallForm,
    Pairs,
    Schema,
    ToolUse,
    alternatives,
    call_form,
    properties_of,
)
from multi_token.inputs.template import PromptBuilder

# Fixed, or a weak model may spend its whole budget on white space.
SEPARATORS: dict[str, JsonValue] = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_DEEPEST = 8  # Of the values that are not written as JSON.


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


def token_table(prompt_builder: PromptBuilder) -> LLTokenizer:
    return _token_table(prompt_builder.original)


@functools.lru_cache(maxsize=16)
def _token_table(prompt_builder: PromptBuilder) -> LLTokenizer:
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


def schema_grammar(prompt_builder: PromptBuilder, schema: Schema) -> str:
    """An answer that is JSON, after the header that the template puts before every answer."""
    if not (header := prompt_builder.renderer.lead).strip():
        return json_grammar(schema)
    lark = _Lark(prompt_builder)
    return lark.grammar(f"({lark.literal(header)})? {_json(schema)}")


def tool_grammar(prompt_builder: PromptBuilder, use: ToolUse, answer_schema: Schema | None) -> str:
    """An answer that is no call follows `answer_schema`, if there is one."""
    form, lark, renderer = call_form(prompt_builder), _Lark(prompt_builder), prompt_builder.renderer
    if not form.is_own and not use.required:
        raise InputError(
            "This chat template's form for calls cannot be read, so tool_choice must be required, none or a function."
        )
    calls, opening, reasoning = _Calls(lark, form, use), form.opening.lstrip(), renderer.reasoning
    header = "" if reasoning.closing in renderer.lead else renderer.lead.strip()
    thought = ""
    if renderer.reasons:
        start = "" if renderer.opens_reasoning else lark.literal(reasoning.opening)
        thought = (
            f"(SPACE? {start} {lark.until(reasoning.closing)})?" if start else f"({lark.until(reasoning.closing)})?"
        )
    if use.required or answer_schema or header:
        other = f" | {lark.literal(header)} {_json(answer_schema) if answer_schema else 'TEXT'}"
        return lark.grammar(f"{thought} SPACE? ({calls.after(opening)}{'' if use.required else other})")
    trigger = form.tag or opening
    head = lark.until(trigger, before="(?s:.*)" if form.tag else r"\s*")
    others = lark.ordinary_tokens(besides=trigger)
    free = f"(TEXT? {others})*" if others else ""
    thought = "" if reasoning.is_usual else thought  # Those marks are free text.
    return lark.grammar(f"{thought} {free} (TEXT? | {head} {calls.after(opening.removeprefix(trigger))})")


def _json(schema: Schema) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': SEPARATORS})}"


def _closed(schema: Schema) -> Schema:
    """A function takes only the arguments that it lists, unless it says otherwise."""
    if "properties" in schema or not schema.keys() - {"type"}:
        return {"type": "object", "additionalProperties": False, **schema}
    return schema


class _Lark:
    """A grammar must name a special token by its id, where other tokens follow from the text."""

    def __init__(self, prompt_builder: PromptBuilder) -> None:
        table = token_table(prompt_builder)
        added = prompt_builder.tokenizer.added_tokens_decoder
        self.special = {token.content: index for index, token in added.items() if table.is_special_token(index)}
        self.control_ids = prompt_builder.control_ids
        self.rules = ["TEXT: /(?s:.+)/", "SPACE: /\\s{1,2}/"]

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self.rules])

    def rule(self, body: str, *, name: str = "rule", suffix: str = "") -> str:
        name = f"{name}_{len(self.rules)}"
        self.rules.append(f"{name}{suffix}: {body}")
        return name

    def _pieces(self, text: str) -> list[str]:
        present = sorted((token for token in self.special if token in text), key=len, reverse=True)
        return [*filter(None, re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text])]

    def literal(self, text: str) -> str:
        return " ".join(
            f"<[{self.special[piece]}]>" if piece in self.special else json.dumps(piece) for piece in self._pieces(text)
        )

    def until(self, end: str, before: str = "(?s:.*)") -> str:
        """Any text, and then `end`."""
        first, *rest = self._pieces(end)
        if first in self.special:
            return f"TEXT? {self.literal(end)}"
        if rest:  # A special token follows, which no text can hold.
            return f"{self.rule(f'/{before}/ {json.dumps(first)}', name='UNTIL')} {self.literal(''.join(rest))}"
        return self.rule(f"/{before}/ {json.dumps(end)}", suffix="[lazy]")

    def ordinary_tokens(self, *, besides: str) -> str:
        """The special ones that free text may hold."""
        free = [
            index for token, index in self.special.items() if index not in self.control_ids and token not in besides
        ]
        return f"<[{','.join(map(str, free))}]>" if free else ""


class _Calls:
    def __init__(self, lark: _Lark, form: CallForm, use: ToolUse) -> None:
        self.lark, self.form, self.use = lark, form, use
        self.tails = {name: lark.rule(self._tail(name, schema)) for name, schema in use.schemas.items()}
        lark.rules.append(f"next_call: {self.after('')}")

    def after(self, opening: str) -> str:
        """The opening and the name are one lexeme: the lexer would not go back from a header that starts alike."""
        return f"({' | '.join(f'{self.lark.literal(opening + name)} {tail}' for name, tail in self.tails.items())})"

    def _ending(self, closings: Sequence[str | None], between: str | None) -> str:
        options = [self.lark.literal(closing) for closing in dict.fromkeys(closings) if closing]
        options += [f"{self.lark.literal(between)} next_call"] if between and self.use.several else []
        return f"({' | '.join(options)}){'?' * ('' in closings)}" if options else ""

    def _tail(self, name: str, schema: Schema) -> str:
        """What follows a tool's name."""
        form, literal = self.form, self.lark.literal
        middle, ending = (
            form.middle.replace(NAME, name),
            self._ending([form.closing, form.closing_of_several], form.between),
        )
        if not (pairs := form.pairs):
            return f"{literal(middle)} {_json(_closed(schema))} {ending}"
        some, may_be_none = self._members(
            schema, pairs, pairs.separator, lambda value: self._value(value, schema, pairs)
        )
        options = [f"{literal(middle)} {some} {ending}"] if some else []
        if may_be_none:
            between = pairs.bare_between and pairs.bare_between.replace(NAME, name)
            options.append(self._ending([pairs.bare_closing.replace(NAME, name)], between))
        return " | ".join(options)

    def _members(
        self, schema: Schema, pairs: Pairs, separator: str, value: Callable[[JsonValue], str]
    ) -> tuple[str, bool]:
        """A rule for one or more of an object's properties in their order, and whether it may have none."""
        properties, required = properties_of(schema), schema.get("required")
        some, may_be_none = "", True
        for key in reversed(sorted(properties) if pairs.sorts else list(properties)):
            rest = f"({self.lark.literal(separator)} {some}){'?' * may_be_none}" if some else ""
            is_required = isinstance(required, list) and key in required
            without = f" | {some}" if some and not is_required else ""
            some = self.lark.rule(f"{json.dumps(key)} {value(properties[key])} {rest}{without}")
            may_be_none &= not is_required
        return some, may_be_none

    def _value(self, given: JsonValue, root: Schema, pairs: Pairs) -> str:
        literal, options = self.lark.literal, []
        for schema in alternatives(given, root):
            if schema.get("type") == "string":
                options.append(f"{literal(pairs.text[0])} {self._string(schema, pairs)}")
            else:
                options.append(
                    f"{literal(pairs.other[0])} {self._other(schema, root, pairs, 0)} {literal(pairs.other[1])}"
                )
        return f"({' | '.join(options)})"

    def _string(self, schema: Schema, pairs: Pairs) -> str:
        closing = pairs.text[1]
        if isinstance(values := schema.get("enum") or ("const" in schema and [schema["const"]]), list):
            return f"({' | '.join(self.lark.literal(f'{value}{closing}') for value in values)})"
        if pairs.escapes:
            return self.lark.rule(f"/([^{closing}\\\\]|\\\\.)*/ {json.dumps(closing)}", name="ESCAPED")
        return self.lark.until(closing)

    def _other(self, schema: Schema, root: Schema, pairs: Pairs, depth: int) -> str:
        kind = schema.get("type")
        if kind in ("boolean", "null") and not pairs.bare_keys:
            return '("true" | "false" | "True" | "False")' if kind == "boolean" else '("null" | "None")'
        if kind not in ("array", "object", "string") or not pairs.bare_keys:
            return _json({**schema, **{table: root[table] for table in ("$defs", "definitions") if table in root}})
        if depth > _DEEPEST:
            raise InputError(f"tools: this model's form for calls takes values at most {_DEEPEST} levels deep.")

        def nested(given: JsonValue) -> str:
            options = (self._other(option, root, pairs, depth + 1) for option in alternatives(given, root))
            return self.lark.rule(" | ".join(options))

        if kind == "string":
            return f"{self.lark.literal(pairs.text[1])} {self._string(schema, pairs)}"
        if kind == "array":
            entry = nested(schema.get("items"))
            return f'"[" ({entry} ("," {entry})*)? "]"'
        some, may_be_none = self._members(schema, pairs, ",", lambda given: f'":" {nested(given)}')
        if not some:  # It lists no properties, and so takes any.
            scalar = nested({"type": ["string", "number", "boolean", "null"]})
            some = self.lark.rule(f'/\\w+/ ":" {scalar} ("," /\\w+/ ":" {scalar})*')
        return f'"{{" {some}{"?" * may_be_none} "}}"'
