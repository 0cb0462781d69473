"""What a chat template takes and writes, found by rendering made-up conversations. No family is known by name."""

import itertools
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date

from jinja2 import TemplateError
from pydantic import JsonValue
from transformers import PreTrainedTokenizerBase

from multi_token.digests import digest
from multi_token.errors import InputError, MultiTokenError, summary
from multi_token.inputs.conversation import END_THINK, THINK, ToolCall

Message = dict[str, JsonValue]  # As a chat template takes it.
Content = Callable[[str], JsonValue]  # Makes a message's content of a text.
QUESTION, ANSWER, THOUGHT = "Any question?", "probe_answer", "probe_thought"
_SWITCHES = ("enable_thinking", "thinking")


def apply_template(
    tokenizer: PreTrainedTokenizerBase,
    messages: Sequence[Message],
    *,
    add_generation_prompt: bool = False,
    tools: Sequence[JsonValue] = (),
    **variables: JsonValue,
) -> str:
    options = {"enable_thinking": False, **variables, "add_generation_prompt": add_generation_prompt}
    try:
        return tokenizer.apply_chat_template(list(messages), tools=list(tools) or None, tokenize=False, **options)
    except (TemplateError, TypeError, ValueError) as error:
        raise InputError(f"The chat template refuses these messages: {summary(error)}.") from error


def _tried(tokenizer: PreTrainedTokenizerBase, *messages: Message, **options: JsonValue) -> str:
    try:
        return apply_template(tokenizer, messages, **options)  # type: ignore[arg-type]
    except InputError:
        return ""


def thinking_switch(tokenizer: PreTrainedTokenizerBase) -> str | None:
    """The variable that changes the generation prompt so that the model reasons, while it is off."""
    for content, name in itertools.product((QUESTION, [{"type": "text", "text": QUESTION}]), _SWITCHES):
        question: Message = {"role": "user", "content": content}  # type: ignore[dict-item]
        off, on = (_tried(tokenizer, question, add_generation_prompt=True, **{name: value}) for value in (False, True))
        if off != on:
            return name
    return None


def switch_thinking_on(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """In the template itself, so that checkpoints and exports keep it."""
    template = tokenizer.get_chat_template()
    if switch := thinking_switch(tokenizer):
        tokenizer.chat_template = f"{{% set {switch} = true %}}{template}"
    elif not without_switch(template)[1]:
        raise MultiTokenError("The chat template has no such switch. Remove --enable_thinking.")
    return tokenizer


def without_switch(template: str) -> tuple[str, str | None]:
    """The template as it was before `switch_thinking_on`, and the switch that this has set."""
    found = re.match(rf"\{{% set ({'|'.join(_SWITCHES)}) = true %\}}", template)
    return (template[found.end() :], found[1]) if found else (template, None)


def switch_and_state(tokenizer: PreTrainedTokenizerBase) -> tuple[str | None, bool]:
    switched_on = without_switch(tokenizer.get_chat_template())[1]
    return switched_on or thinking_switch(tokenizer), switched_on is not None


def with_date(template: str, day: date) -> str:
    """A template that prints this day where it would print the present one."""
    return re.sub(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""", lambda call: json.dumps(day.strftime(call[2])), template)


@dataclass(frozen=True)
class Reasoning:
    """An answer that reasons reads: opening THOUGHT closing, and then as one that does not."""

    opening: str = THINK
    closing: str = END_THINK
    as_part: bool = False  # The template takes it as a part of the content, and not under a key.
    is_own: bool = False  # Or else the template has no form for it.

    @property
    def is_usual(self) -> bool:
        return self.closing == END_THINK

    def added_to(self, message: Message, thought: str) -> Message:
        if not self.as_part:  # Each family has its own name for it.
            return message | dict.fromkeys(("reasoning_content", "reasoning", "thinking"), thought)
        content = message["content"]
        parts = content if isinstance(content, list) else [{"type": "text", "text": content}] * bool(content)
        return {**message, "content": [{"type": "thinking", "thinking": thought}, *parts]}


def find_reasoning(tokenizer: PreTrainedTokenizerBase, content: Content, header: str) -> Reasoning:
    on: dict[str, JsonValue] = {thinking_switch(tokenizer) or "enable_thinking": True}
    question: Message = {"role": "user", "content": content(QUESTION)}
    prompt = _tried(tokenizer, question, add_generation_prompt=True, **on)
    for as_part in (False, True):
        answer = Reasoning(as_part=as_part).added_to({"role": "assistant", "content": content(ANSWER)}, THOUGHT)
        text = _tried(tokenizer, question, answer, **on)
        found = re.search(f"(.*){THOUGHT}(.*){ANSWER}", text.rpartition(QUESTION)[2], re.S)
        if not found or "'type'" in found[0]:  # It has printed the list of parts.
            continue
        if END_THINK in found[2] or not (closing := found[2].removesuffix(header).strip()):
            return Reasoning(as_part=as_part, is_own=True)
        generation_prompt = prompt.rpartition(QUESTION)[2]
        opening = (
            found[1].removeprefix(generation_prompt).strip() or generation_prompt.split()[-1]
        )  # That may have opened it already.
        return Reasoning(opening, closing, as_part, is_own=True)
    return Reasoning()


@dataclass(frozen=True)
class CallInput:
    """How a template must be given an answer's calls."""

    arguments_as_text: bool = False
    null_content: bool = False
    short_ids: bool = False  # Of nine letters or digits.

    def id_of(self, call: ToolCall) -> str:
        return digest(call.id)[:9] if self.short_ids and not re.fullmatch("[A-Za-z0-9]{9}", call.id) else call.id

    def fields(self, calls: Sequence[ToolCall], *, has_content: bool) -> Message:
        written: list[JsonValue] = []
        for call in calls:
            arguments = json.dumps(call.arguments, ensure_ascii=False) if self.arguments_as_text else call.arguments
            function: JsonValue = {"name": call.name, "arguments": arguments}
            written.append({"id": self.id_of(call), "type": "function", "function": function})
        return {"tool_calls": written, **({"content": None} if self.null_content and not has_content else {})}


def probe_tool(name: str) -> JsonValue:
    parameters: JsonValue = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key."}}}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


def find_call_input(tokenizer: PreTrainedTokenizerBase, content: Content) -> CallInput | None:
    """None if the template has no form for calls."""
    call = ToolCall("call_of_any_length", "probe_call", {"probe_key": "probe_value"})
    question: Message = {"role": "user", "content": content(QUESTION)}
    for short_ids, null_content, as_text in itertools.product((False, True), repeat=3):
        way = CallInput(as_text, null_content, short_ids)
        answer: Message = {"role": "assistant", "content": content(""), **way.fields([call], has_content=False)}
        result: Message = {"role": "tool", "content": content("1"), "tool_call_id": way.id_of(call), "name": call.name}
        if call.name in _tried(tokenizer, question, answer, result, tools=[probe_tool("probe_other")]):
            return way
    return None


def lists_tools(tokenizer: PreTrainedTokenizerBase, content: Content) -> bool:
    question: Message = {"role": "user", "content": content(QUESTION)}
    return "probe_tool" in _tried(tokenizer, question, tools=[probe_tool("probe_tool")], add_generation_prompt=True)


def has_system_role(tokenizer: PreTrainedTokenizerBase, content: Content) -> bool:
    rules: Message = {"role": "system", "content": content("probe_rules")}
    return "probe_rules" in _tried(tokenizer, rules, {"role": "user", "content": content(QUESTION)})
