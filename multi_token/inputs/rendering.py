"""A conversation as text, through the model's own chat template."""

import copy
import re
import secrets
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from pydantic import JsonValue
from transformers import PreTrainedTokenizerBase

from multi_token.errors import InputError, MultiTokenError
from multi_token.inputs import dialect
from multi_token.inputs.conversation import END_THINK, THINK, ToolCall, Turn, describe_tools, items_of, split_reasoning
from multi_token.inputs.dialect import QUESTION, Message
from multi_token.inputs.prompt import Media
from multi_token.modalities.base import ModalitySettings
from multi_token.modalities.segments import Description, FeatureRows, Markup, Segment

DROPPED_MEDIA = "The chat template drops or repeats a message that holds media."


@dataclass(frozen=True)
class LaidOut:
    media: Media
    segments: list[Segment]

    def feature_rows(self) -> list[tuple[Media, FeatureRows]]:
        return [(self.media, segment) for segment in self.segments if isinstance(segment, FeatureRows)]

    @property
    def is_described(self) -> bool:
        return any(isinstance(segment, Description) for segment in self.segments)


Turns = Sequence[Turn[LaidOut]]


def media_part(kind: str) -> dict[str, str]:
    """Some templates go by a part's type, and some by its keys."""
    return {"type": kind, kind: ""}


class Renderer:
    """Control tokens are those that frame a conversation. Typed in a message they stay text.

    Every other added token keeps its id, in prompts and in answers.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, modalities: Mapping[str, ModalitySettings], stop_ids: Collection[int]
    ) -> None:
        # Marks that pass through a template. They are random, so no user's text holds one.
        self.break_mark, self.description_mark, self.probe, self._media_mark = (
            f"\ue000{secrets.token_hex(8)}\ue001" for _ in range(4)
        )
        self.tokenizer, self.modalities = tokenizer, modalities
        self.content_as_parts = any(settings.template_part for settings in modalities.values())
        self.variables: Mapping[str, JsonValue] = {}  # For the template.
        self.closes_reasoning = True  # Before an answer that has none, where the prompt has opened it.
        self.call_input = dialect.find_call_input(tokenizer, self._as_content)
        self._lists_tools = dialect.lists_tools(tokenizer, self._as_content)
        self._has_system_role = dialect.has_system_role(tokenizer, self._as_content)
        added = {token.content: index for index, token in tokenizer.added_tokens_decoder.items()}
        answered = self._read_generation_prompt()
        tail = answered.partition(self.probe)[2]
        closers = [token for token in added if token.strip() and tail.lstrip().startswith(token)]
        self.end_of_turn = max(closers, key=len, default=tokenizer.eos_token)
        if self.end_of_turn not in added:
            raise MultiTokenError("Neither the chat template nor the tokenizer has a token that ends an answer.")
        self.added_end = "" if closers else self.end_of_turn  # Without one the model would never learn to stop.
        self.stop_ids = {*stop_ids, added[self.end_of_turn], tokenizer.eos_token_id} - {None}
        self.stop_ids |= {added[token] for token in self._end_of_calls()}
        self.stop_pattern = re.compile("|".join(re.escape(token) for token in added if added[token] in self.stop_ids))
        self.control_tokens = self._control_tokens(answered)
        emitted = {
            settings.template_token or settings.placeholder
            for settings in modalities.values()
            if settings.template_part
        }
        self._control_start = re.compile(
            "|".join(f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in {*self.control_tokens, *emitted})
        )

    def _read_generation_prompt(self) -> str:
        """Notes how it leads into an answer. Gives the text of a question that is answered with the probe."""
        asked, answered = self._try_template()
        generation_prompt, opening = (
            text.rpartition(QUESTION)[2] for text in (asked, answered.partition(self.probe)[0])
        )
        # What stands between the generation prompt and the answer, such as a space.
        self.lead = opening[len(generation_prompt) :] if opening.startswith(generation_prompt) else ""
        if not self.variables:
            self.reasoning = dialect.find_reasoning(self.tokenizer, self._as_content, self.lead)
            self.switch, is_on = dialect.switch_and_state(self.tokenizer)
        else:
            is_on = bool(self.variables.get(self.switch or ""))
        self.opens_reasoning = asked.rstrip().endswith(self.reasoning.opening)
        self.forbids_thinking = not self.opens_reasoning and self.switch is not None and not is_on
        has_form = self.reasoning.is_own or "enable_thinking" in str(self.tokenizer.chat_template)
        self.reasons = self.opens_reasoning or (has_form and not self.forbids_thinking)
        return answered

    def takes(self, variable: str) -> bool:
        return variable.isidentifier() and bool(re.search(rf"\b{variable}\b", self.tokenizer.get_chat_template()))

    def with_variables(self, variables: Mapping[str, JsonValue]) -> "Renderer":
        """A copy that gives the template these as well. They override a switch that training has turned on."""
        changed = copy.copy(self)
        template, switched_on = dialect.without_switch(self.tokenizer.get_chat_template())
        given = {name: self._escape_json(value) for name, value in variables.items()}
        changed.variables = {**({switched_on: True} if switched_on else {}), **given, "chat_template": template}
        changed._read_generation_prompt()
        return changed

    def render(self, turns: Turns, *, add_generation_prompt: bool) -> str:
        """With a mark for each span. With the generation prompt it ends where the assistant starts to write."""
        tools = [self._escape_json(tool) for tool in turns[0].tools] if self._lists_tools else []
        text = self.apply(
            [self._message(turn) for turn in self._without_missing_forms(turns)], add_generation_prompt, tools
        )
        for name, settings in self.modalities.items():
            if settings.template_part:  # The template has written a placeholder for each item.
                first, *rest = text.split(settings.template_token or settings.placeholder)
                items = [self.item_text(item) for item in items_of(turns) if item.media["modality"] == name]
                if len(items) != len(rest):
                    raise InputError(DROPPED_MEDIA)
                text = first + "".join(item + following for item, following in zip(items, rest, strict=True))
        return text

    def check_nothing_is_dropped(self, turns: Turns) -> None:
        """Templates pass over roles that they do not know, and some over all system messages but the first."""
        marked = list(turns)
        at_risk = [index for index, turn in enumerate(turns) if turn.role in ("system", "tool")]
        for index in at_risk:
            marked[index] = turns[index].with_parts([f"{self.probe}{index};"])
        calling = [index for index, turn in enumerate(turns) if turn.tool_calls]
        for index in calling:
            calls = (replace(call, name=f"{self.probe}{index}.{n};") for n, call in enumerate(turns[index].tool_calls))
            marked[index] = replace(turns[index], tool_calls=tuple(calls))
        if turns[0].tools:
            marked[0] = replace(marked[0], tools=(dialect.probe_tool(f"{self.probe}tools;"),))
        if not at_risk and not calling and not turns[0].tools:
            return
        text = self.render(marked, add_generation_prompt=True)
        questions = [index for index, turn in enumerate(turns) if turn.role == "user"]
        if questions and turns[-1].role == "tool":  # Mistral's shows the system message only beside a last question.
            text += self.render(marked[: questions[-1] + 1], add_generation_prompt=True)
        if turns[0].tools and f"{self.probe}tools;" not in text:
            raise InputError("The chat template drops the tools. Give another with --chat_template.")
        for index in calling:
            if any(call.name not in text for call in marked[index].tool_calls):
                raise InputError(f"The chat template drops a call of messages[{index}]. Give it a message of its own.")
        for index in at_risk:
            if f"{self.probe}{index};" not in text:
                raise InputError(f"The chat template drops messages[{index}], a {turns[index].role} message.")

    def mark(self, modality: str) -> str:
        return f"{self._media_mark}{modality}\ue001"

    def item_text(self, item: LaidOut) -> str:
        text = ""
        for segment in item.segments:
            if isinstance(segment, FeatureRows):
                text += self.mark(item.media["modality"])
            elif isinstance(segment, Description):
                text += self.description_mark + self.escape(segment.text) + self.description_mark
            else:
                text += segment.text if isinstance(segment, Markup) else self.escape(segment)
        return text

    def escape(self, text: str) -> str:
        return self._control_start.sub(lambda match: match[0] + self.break_mark, text)

    def _escape_json(self, value: JsonValue) -> JsonValue:
        if isinstance(value, dict):
            return {self.escape(key): self._escape_json(entry) for key, entry in value.items()}
        if isinstance(value, list):
            return [self._escape_json(entry) for entry in value]
        return self.escape(value) if isinstance(value, str) else value

    def _try_template(self) -> tuple[str, str]:
        """A question with the generation prompt, and the same question answered with the probe."""
        question: list[Message] = [{"role": "user", "content": self._content([QUESTION])}]
        try:
            asked = self.apply(question, True)
            answered = self.apply([*question, {"role": "assistant", "content": self._content([self.probe])}], False)
        except InputError as error:
            raise MultiTokenError(f"{error} Give another with --chat_template.") from error
        if self.probe not in answered:
            raise MultiTokenError("The chat template drops the assistant's text. Give another with --chat_template.")
        return asked, answered

    def _end_of_calls(self) -> list[str]:
        """Some templates end an answer that calls a tool with a token of its own."""
        if not self.call_input:
            return []
        calls = [ToolCall(f"call0000{number}", "probe_call", {}) for number in range(2)]
        answer = {
            "role": "assistant",
            "content": self._as_content(""),
            **self.call_input.fields(calls, has_content=False),
        }
        try:
            text = self.apply([{"role": "user", "content": self._as_content(QUESTION)}, answer], False)
        except InputError:
            return []
        text = text.rpartition(QUESTION)[2].partition("probe_call")[2]
        tokens = self.tokenizer.added_tokens_decoder
        if any(tokens[index].content in text for index in self.stop_ids if index in tokens):
            return []
        special = (token.content for token in tokens.values() if token.special)
        return [token for token in special if text.endswith(token) and text.count(token) == 1]

    def _control_tokens(self, rendered: str) -> dict[str, int]:
        tokenizer = self.tokenizer
        framing = [str(tokenizer.chat_template), rendered]
        framing += [
            f"{settings.placeholder}{settings.template_token}{settings.before}{settings.after}"
            for settings in self.modalities.values()
        ]
        named = {tokenizer.bos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id, *self.stop_ids}
        control = {}
        for index, token in tokenizer.added_tokens_decoder.items():
            frames = token.special and any(token.content in text for text in framing)
            frames |= token.content in rendered and token.content[0] in "<["  # Some tokenizers mark none as special.
            if index in named or (frames and token.content not in (THINK, END_THINK)):
                control[token.content] = index
        return control

    def _without_missing_forms(self, turns: Turns) -> Turns:
        """Tools, calls and results become plain text where the template has no form for them."""
        plain = list(turns)
        if turns[0].tools and not self._lists_tools:
            described = describe_tools(turns[0].tools)
            if turns[0].role == "system":
                plain[0] = turns[0].with_parts([*turns[0].parts, f"\n\n{described}"])
            elif self._has_system_role:
                plain.insert(0, Turn("system", [described]))
            else:
                plain[0] = turns[0].with_parts([f"{described}\n\n", *turns[0].parts])
        for index, turn in enumerate([] if self.call_input else plain):
            if turn.role == "tool":
                plain[index] = Turn("user", ["<tool_response>\n", *turn.parts, "\n</tool_response>"])
            elif turn.tool_calls:
                calls = "\n".join(call.as_text() for call in turn.tool_calls)
                plain[index] = replace(turn, parts=[*turn.parts, "\n" * bool(turn.parts) + calls], tool_calls=())
        return plain

    def _message(self, turn: Turn[LaidOut]) -> Message:
        if turn.role == "assistant" and not self.reasoning.is_usual:  # A <think> block gets the template's own form.
            reasoning, turn = _apart(turn)
            turn = replace(turn, reasoning=reasoning)
        pieces: list[str | dict[str, str]] = []
        for part in turn.parts:
            if isinstance(part, str):
                pieces.append(self.escape(part))
            elif kind := self.modalities[part.media["modality"]].template_part:
                pieces.append(media_part(kind))
            else:
                pieces.append(self.item_text(part))
        if turn.role == "assistant" and self.added_end and not turn.tool_calls:
            last = str(pieces.pop()) if pieces and isinstance(pieces[-1], str) else ""
            pieces.append(last.rstrip() + self.added_end + last[len(last.rstrip()) :])
        message: Message = {"role": turn.role, "content": self._content(pieces)}
        if turn.tool_calls and self.call_input:
            calls = [
                ToolCall(self.escape(call.id), self.escape(call.name), self._escape_json(call.arguments))
                for call in turn.tool_calls
            ]
            message |= self.call_input.fields(calls, has_content=bool(pieces))
        if turn.reasoning:
            message = self.reasoning.added_to(message, self.escape(turn.reasoning))
        if (call := turn.answers_call) and self.call_input:
            message |= {"tool_call_id": self.escape(self.call_input.id_of(call)), "name": self.escape(call.name)}
        return message

    def _as_content(self, text: str) -> JsonValue:
        return self._content([text])

    def _content(self, pieces: Sequence[str | dict[str, str]]) -> JsonValue:
        parts: list[dict[str, str]] = []
        for piece in pieces or [""]:
            if isinstance(piece, str) and parts and "text" in parts[-1]:
                parts[-1]["text"] += piece
            else:
                parts.append({"type": "text", "text": piece} if isinstance(piece, str) else piece)
        return [{**part} for part in parts] if self.content_as_parts else parts[0]["text"]

    def apply(self, messages: list[Message], add_generation_prompt: bool, tools: Sequence[JsonValue] = ()) -> str:
        return dialect.apply_template(
            self.tokenizer, messages, add_generation_prompt=add_generation_prompt, tools=tools, **self.variables
        )


@dataclass(frozen=True)
class Answer:
    prompt: str
    body: str
    ending: str  # The token at which generation stops, and whatever the template puts after it.


def last_answer(renderer: Renderer, turns: Turns) -> Answer:
    if len(turns) == 1:
        raise InputError("It starts with an answer, and so has no prompt for it.")
    prompt = renderer.render(turns[:-1], add_generation_prompt=True)
    text, form = _continuation(renderer, turns, prompt), renderer.reasoning
    if renderer.closes_reasoning and prompt.rstrip().endswith(form.opening) and form.closing not in text:
        text = f"{form.closing}\n\n{text.lstrip()}"
    if stop := renderer.stop_pattern.search(text):
        return Answer(prompt, text[: stop.start()], text[stop.start() :])
    return Answer(prompt, text.rstrip(), renderer.end_of_turn)


def _continuation(renderer: Renderer, turns: Turns, prompt: str) -> str:
    *history, turn = turns
    reasoning, plain = _apart(turn)
    rendered = renderer.render(turns, add_generation_prompt=False)
    if rendered.startswith(prompt) and renderer.escape(reasoning) in rendered[len(prompt) :]:
        return _checked(renderer, plain, rendered[len(prompt) :])
    if reasoning:
        form = renderer.reasoning
        opening = "" if prompt.rstrip().endswith(form.opening) else f"{form.opening}\n"
        rest = _continuation(renderer, [*history, plain], prompt).lstrip()
        return f"{opening}{renderer.escape(reasoning)}\n{form.closing}\n\n{rest}"
    head = renderer.render([*history, Turn("assistant", [renderer.probe])], add_generation_prompt=False).partition(
        renderer.probe
    )[0]
    head = head.removesuffix(renderer.lead)
    if not rendered.startswith(head):
        raise InputError("The chat template rewrites an answer, so its labels are unknown. See --chat_template.")
    return _checked(renderer, plain, rendered[len(head) :])


def _apart(turn: Turn[LaidOut]) -> tuple[str, Turn[LaidOut]]:
    """Its reasoning, from its own key or from its text, and the turn without it."""
    if not turn.parts or not isinstance(first := turn.parts[0], str) or END_THINK not in first:
        return turn.reasoning, replace(turn, reasoning="")
    if turn.reasoning:
        raise InputError(f"An answer has both reasoning_content and a {THINK} block. Keep one.")
    reasoning, rest = split_reasoning(first)
    return reasoning, turn.with_parts([rest, *turn.parts[1:]])


def _checked(renderer: Renderer, turn: Turn[LaidOut], text: str) -> str:
    if any(text.count(name) < count for name, count in Counter(call.name for call in turn.tool_calls).items()):
        raise InputError("The chat template drops some of an answer's tool_calls.")
    if turn.tool_calls and renderer.escape(turn.text.strip()) not in text:
        raise InputError("The chat template drops the content of an answer that has tool_calls.")
    return text
