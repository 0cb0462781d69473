"""A conversation as turns of text, media and tool calls, with each item in the place where it stands."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, Literal, TypeVar, cast

from pydantic import JsonValue

from multi_token.errors import InputError
from multi_token.settings.text import parse_json

Role = Literal["system", "user", "assistant", "tool"]
Part = TypeVar("Part")
Other = TypeVar("Other")
THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: JsonValue

    def as_text(self) -> str:
        """For a template that has no form of its own."""
        call = json.dumps({"name": self.name, "arguments": self.arguments}, ensure_ascii=False)
        return f"<tool_call>\n{call}\n</tool_call>"


def describe_tools(tools: tuple[JsonValue, ...]) -> str:
    """For a template that has no form of its own."""
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    return f"You may call these tools:\n<tools>\n{listed}\n</tools>"


def parse_tools(given: object) -> tuple[JsonValue, ...]:
    tools = _objects(given, "tools")
    return tuple(tool if "function" in tool else {"type": "function", "function": tool} for tool in tools)


def parse_calls(given: object, where: str, *, earlier: int, unused: set[str]) -> tuple[ToolCall, ...]:
    calls = []
    for number, call in enumerate(_objects(given, where), start=earlier):
        inner = call.get("function")
        fields = {
            key: value
            for key, value in {**call, **(inner if isinstance(inner, dict) else {})}.items()
            if value is not None
        }
        name = fields.pop("name", None)
        arguments = fields.pop("parameters" if "parameters" in fields else "arguments", {})
        if not isinstance(name, str):
            raise InputError(f"{where}: each call needs a name.")
        identity = str(fields.pop("id", f"call{number:05}"))  # Mistral's template insists on nine characters.
        calls.append(ToolCall(identity, name, _parsed(arguments or {}, f"{where}: arguments")))
        unused.update(f"tool_calls.{key}" for key in fields.keys() - {"function", "type"})
    return tuple(calls)


def _parsed(given: object, where: str) -> JsonValue:
    """Tables hold such values as JSON in a text."""
    try:
        return parse_json(given if isinstance(given, str) else json.dumps(given))
    except (InputError, TypeError, RecursionError) as error:
        raise InputError(f"{where}: {error}.") from error


def _objects(given: object, where: str) -> list[dict[str, JsonValue]]:
    value = _parsed(given or [], where)
    objects = []
    for entry in value if isinstance(value, list) else [value]:
        if not isinstance(entry := _parsed(entry, where), Mapping):
            raise InputError(f"{where} must be a list of objects.")
        objects.append(dict(entry))
    return objects


@dataclass(frozen=True, eq=False)
class Item:
    """One piece of media, as the user gave it."""

    modality: str
    given: object
    field: str  # Where it stands in the row, for messages.
    root: Path | None = None  # Where its row's relative paths start.


@dataclass(frozen=True)
class Turn(Generic[Part]):
    """Its media are first `Item`s, then `Media` once they have been read."""

    role: Role
    parts: list[str | Part]
    context_only: bool = False  # An answer that is read, but not learned.
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    answers_call: ToolCall | None = None  # For a tool's turn.
    tools: tuple[JsonValue, ...] = ()  # The first turn holds those that the conversation offers.

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def is_learned(self) -> bool:
        return self.role == "assistant" and not self.context_only

    @property
    def answer(self) -> str:
        """What it is compared with in a score."""
        return "\n".join(filter(None, [self.text, *(call.as_text() for call in self.tool_calls)]))

    @property
    def is_in_capitals(self) -> bool:
        """A few capitals, as in "OK" or "B", say nothing about how the rows are written."""
        return self.text.isupper() and len(self.text.split()) >= 4

    def with_parts(self, parts: Iterable[str | Other]) -> "Turn[Other]":
        return replace(cast(Turn[Other], self), parts=list(parts))


Conversation = list[Turn[Item]]


def items_of(turns: Iterable[Turn[Part]]) -> list[Part]:
    return [part for turn in turns for part in turn.parts if not isinstance(part, str)]


def with_items(turns: Iterable[Turn[Part]], items: Iterable[Other | str]) -> list[Turn[Other]]:
    """The same turns with these in place of their media, in order."""
    remaining = iter(items)
    return [
        turn.with_parts([part if isinstance(part, str) else next(remaining) for part in turn.parts]) for turn in turns
    ]


def asked_text(turns: Sequence[Turn[Part]]) -> str:
    """The words of the system message and of the last turn."""
    asking = [*(turn for turn in turns[:-1] if turn.role == "system"), turns[-1]]
    return " ".join(part for turn in asking for part in turn.parts if isinstance(part, str))


def require_question(turns: Conversation) -> None:
    if turns[-1].role not in ("user", "tool"):
        raise InputError(f"The last message must be the user's, not the {turns[-1].role}'s.")


def split_reasoning(text: str) -> tuple[str, str]:
    """The reasoning that an answer opens with, if it has any, and the rest."""
    reasoning, found, rest = text.partition(END_THINK)
    return (reasoning.strip().removeprefix(THINK).strip(), rest.lstrip()) if found else ("", text)
