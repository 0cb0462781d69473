"""How a model writes calls of tools, found by having its chat template write some, and how to read them back."""

import ast
import contextlib
import functools
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from pydantic import JsonValue

from multi_token.errors import InputError
from multi_token.inputs.conversation import ToolCall, Turn, split_reasoning
from multi_token.inputs.dialect import probe_tool
from multi_token.inputs.rendering import LaidOut, last_answer
from multi_token.inputs.template import PromptBuilder

Schema = dict[str, JsonValue]
NAME = "probe_tool"
_SPELLINGS = {"True": "true", "False": "false", "None": "null"}  # A template may print a value as Python does.
_TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")


@dataclass(frozen=True)
class Pairs:
    """Arguments that are no JSON object: KEY opening VALUE closing, with a separator between two."""

    text: tuple[str, str]  # The opening and the closing of a string.
    other: tuple[str, str]  # Those of any other value.
    separator: str
    # What follows the name of a call with no arguments, in place of the form's `closing` and of its `between`.
    bare_closing: str
    bare_between: str | None
    escapes: bool  # A string has backslashes, as in Python.
    sorts: bool  # By key.
    bare_keys: bool  # A nested value is not JSON: its keys have no quotes, and its strings those of `text`.


@dataclass(frozen=True)
class CallForm:
    """Calls read: opening NAME middle ARGUMENTS (between NAME middle ARGUMENTS)* closing."""

    opening: str
    middle: str  # It may repeat the name.
    closing: str
    between: str | None  # None where the template takes only one call.
    pairs: Pairs | None = None  # None for a JSON object.
    closing_of_several: str | None = None
    is_own: bool = True  # Or else the model has learned another, which cannot be read.

    @property
    def tag(self) -> str | None:
        """What starts a call, also after other text. With no tag, only the start of an answer can be a call."""
        match = _TAG.match(self.opening.lstrip())
        return match[0] if match else None


@dataclass(frozen=True)
class ToolUse:
    """What one request allows."""

    schemas: Mapping[str, Schema]  # Of each tool's arguments, by its name.
    required: bool
    several: bool


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str  # JSON, unless the answer was cut.


def call_form(prompt_builder: PromptBuilder) -> CallForm:
    return _call_form(prompt_builder.original)


@functools.lru_cache(maxsize=16)
def _call_form(prompt_builder: PromptBuilder) -> CallForm:
    """A template whose form cannot be made out gets our plain one."""
    written = functools.partial(_written, prompt_builder)
    as_json = re.compile(rf'{NAME}(.*?)\{{\s*"probe_key"\s*:\s*"probe_value"\s*\}}', re.DOTALL)
    arguments: Schema = {"probe_key": "probe_value"}
    one_call, two_calls = as_json.split(written(arguments)), as_json.split(written(arguments, arguments))
    if len(one_call) == 3:
        between, closing_of_several = two_calls[2::2] if len(two_calls) == 5 else (None, None)
        return CallForm(one_call[0], one_call[1], one_call[2], between, closing_of_several=closing_of_several)
    with contextlib.suppress(ValueError):
        return _form_with_pairs(prompt_builder)
    opening, middle, closing = as_json.split(ToolCall("", NAME, arguments).as_text())
    return CallForm(opening, middle, closing, f"{closing}\n{opening}", is_own=False)


def _written(prompt_builder: PromptBuilder, *arguments: Schema) -> str:
    """An answer that makes a call with each of these."""
    calls = tuple(ToolCall("call00000", NAME, given) for given in arguments)
    turns: list[Turn[LaidOut]] = [
        Turn("user", ["?"], tools=(probe_tool(NAME),)),
        Turn("assistant", [], tool_calls=calls),
    ]
    try:
        return split_reasoning(last_answer(prompt_builder.renderer, turns).body)[1]
    except InputError:
        return ""


def _form_with_pairs(prompt_builder: PromptBuilder) -> CallForm:
    """Raises ValueError if the template's text does not fall into the pieces that are expected."""
    written, slots = functools.partial(_written, prompt_builder), re.compile("key_[ab]|value_[ab]|7301|7302")
    head, text_opening, text_next, _, text_end = slots.split(written({"key_a": "value_a", "key_b": "value_b"}))
    _, other_opening, other_next, _, other_end = slots.split(written({"key_a": 7301, "key_b": 7302}))
    opening, middle = head.split(NAME, 1)
    # A tag is not cut in two, since it may be one token.
    text_closing, other_closing = (
        re.sub(r"<[^<>]*$", "", os.path.commonprefix(pair)) for pair in ((text_next, text_end), (other_next, other_end))
    )
    if not text_closing:
        raise ValueError("nothing ends a string")
    after_first = slots.split(written({"key_a": 7301}, {"key_b": 7302}))[2:-2]
    between = after_first[0].removeprefix(other_closing).partition(NAME)[0] if after_first else None
    bare_closing = written({}).removeprefix(opening + NAME)
    bare_between = written({}, {}).removeprefix(opening + NAME).removesuffix(NAME + bare_closing) if between else None
    odd = written({"key_b": "a\nb", "key_a": {"inner": 1}})
    pairs = Pairs(
        (text_opening, text_closing),
        (other_opening, other_closing),
        other_next.removeprefix(other_closing),
        bare_closing,
        bare_between,
        escapes="a\\nb" in odd,
        sorts=odd.index("key_a") < odd.index("key_b"),
        bare_keys="{inner:" in odd,
    )
    return CallForm(opening, middle, other_end.removeprefix(other_closing), between, pairs)


def kept_special_tokens(prompt_builder: PromptBuilder) -> frozenset[int]:
    """Control tokens are left out of an answer's text, but not those by which its calls are found."""
    form = call_form(prompt_builder)
    pieces = [*form.pairs.text, *form.pairs.other, form.pairs.separator] if form.pairs else []
    text = "".join([form.opening, form.middle, form.closing, form.between or "", *pieces])
    kept = frozenset(index for token, index in prompt_builder.renderer.control_tokens.items() if token in text)
    return kept - prompt_builder.stop_ids


def alternatives(schema: JsonValue, root: Schema) -> Iterator[Schema]:
    """The schemas of one type each, of which a value must fit one."""
    schema = schema if isinstance(schema, dict) else {}
    if isinstance(reference := schema.get("$ref"), str) and reference.count("/") == 2:
        _, table, name = reference.split("/")
        definitions = root.get(table)
        found = definitions.get(name) if isinstance(definitions, dict) else None
        yield from alternatives(found, {})  # One step is enough for a type, and ends a cycle.
    elif isinstance(options := schema.get("anyOf") or schema.get("oneOf"), list):
        yield from (inner for option in options for inner in alternatives(option, root))
    elif isinstance(kinds := schema.get("type"), list):
        yield from ({**schema, "type": kind} for kind in kinds)
    elif "type" not in schema and isinstance(values := schema.get("enum") or [schema.get("const", "")], list):
        yield {**schema, "type": "string"} if all(isinstance(value, str) for value in values) else schema
    else:
        yield schema


def properties_of(schema: Schema) -> Schema:
    return properties if isinstance(properties := schema.get("properties"), dict) else {}


def read_calls(text: str, form: CallForm, schemas: Mapping[str, Schema]) -> list[Call]:
    """`text` starts with the form's opening, and has followed its grammar."""
    names = "|".join(map(re.escape, sorted(schemas, key=len, reverse=True)))
    position, calls = len(form.opening.lstrip()), []
    start = re.compile(f"({names})" if form.pairs else f"({names}){re.escape(form.middle)}")
    while match := start.match(text, position):
        if form.pairs:
            arguments, position = _read_pairs(
                text, match.end(), form.middle.replace(NAME, match[1]), form.pairs, schemas[match[1]]
            )
        else:
            try:
                position = json.JSONDecoder().raw_decode(text, match.end())[1]
            except (ValueError, RecursionError):
                position = len(text)
            arguments = text[match.end() : position]
        calls.append(Call(match[1], arguments))
        has_none = form.pairs and arguments == "{}"
        between = form.pairs.bare_between if form.pairs and has_none else form.between
        if not between or not text.startswith(between := between.replace(NAME, match[1]), position):
            break
        position += len(between)
    return calls


def _read_pairs(text: str, position: int, before: str, pairs: Pairs, schema: Schema) -> tuple[str, int]:
    """One call's arguments as JSON, and where they end."""
    arguments: Schema = {}
    keys = "|".join(map(re.escape, properties_of(schema))) or "(?!)"
    openings = "|".join(map(re.escape, sorted({pairs.text[0], pairs.other[0]}, key=len, reverse=True)))
    while pair := re.compile(f"{re.escape(before)}({keys})({openings})").match(text, position):
        kinds = {option.get("type") for option in alternatives(properties_of(schema)[pair[1]], schema)}
        try:
            arguments[pair[1]], position = _read_value(text, pair.end(), pairs, pair[2], kinds)
        except (ValueError, SyntaxError, RecursionError):
            return json.dumps(arguments, ensure_ascii=False)[:-1], len(text)
        before = pairs.separator
    return json.dumps(arguments, ensure_ascii=False), position


def _read_value(text: str, start: int, pairs: Pairs, opening: str, kinds: set[JsonValue]) -> tuple[JsonValue, int]:
    closing = pairs.text[1]
    if opening == pairs.text[0] and "string" in kinds:
        letter = r"(?:\\.|[^\\])" if pairs.escapes else "."
        if not (found := re.compile(f"({letter}*?){re.escape(closing)}", re.S).match(text, start)):
            raise ValueError("it was cut")
        if pairs.escapes:
            return ast.literal_eval(closing + found[1].replace("\n", "\\n") + closing), found.end()
        if pairs.text == pairs.other and kinds != {"string"}:  # Nothing tells a string from another value.
            with contextlib.suppress(ValueError):
                value = json.loads(_SPELLINGS.get(found[1], found[1]))
                return found[1] if isinstance(value, str) else value, found.end()
        return found[1], found.end()
    if word := re.compile("|".join(_SPELLINGS)).match(text, start):
        return json.loads(_SPELLINGS[word[0]]), word.end() + len(pairs.other[1])
    if pairs.bare_keys and text[start : start + 1] in ("[", "{"):
        return _read_nested(text, start, closing)
    value, end = json.JSONDecoder().raw_decode(text, start)
    return value, end + len(pairs.other[1])


def _read_nested(text: str, start: int, quote: str) -> tuple[JsonValue, int]:
    parts, depth, mark = [], 0, re.escape(quote)
    for token in re.compile(rf"{mark}(.*?){mark}|(?<=[{{,])([^\s\[\]{{}},:]+):|.", re.S).finditer(text, start):
        string, key = token.groups()
        parts.append(json.dumps(string) if string is not None else f"{json.dumps(key)}:" if key else token[0])
        depth += {"[": 1, "{": 1, "]": -1, "}": -1}.get(token[0], 0)
        if not depth:
            return json.loads("".join(parts)), token.end()
    raise ValueError("it was cut")
