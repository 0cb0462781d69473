"""Replies in the shapes of OpenAI's protocol: chat completions, whole or streamed, and the entries of /v1/models."""

import json
import secrets
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from multi_token.inference.completion import Completion, TokenScore, Update, certain_end
from multi_token.inference.structured import token_table
from multi_token.inference.tool_calls import Call, CallForm, Schema, call_form, read_calls
from multi_token.inputs.conversation import END_THINK, THINK
from multi_token.inputs.processor import Processor
from multi_token.inputs.template import PromptBuilder
from multi_token.modalities.base import Modality
from multi_token.projectors.description import DescriptionSettings
from multi_token.serving.errors import explain
from multi_token.serving.requests import Request
from multi_token.serving.service import Answers

_MOST_LABELS = 100


class ChatReply:
    def __init__(self, model: str, prompt_builder: PromptBuilder, request: Request, answers: Answers) -> None:
        self.request, self.answers, self.prompt_builder = request, answers, prompt_builder
        self.header = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self.readers: dict[Completion, AnswerReader] = {}

    def _read(self, update: Update) -> "Parts":
        completion, tools = update.completion, self.request.tools
        if completion not in self.readers:
            if not update.text and not update.finish_reason:
                return Parts()
            may_reason = not completion.prompt.settled_answer and (
                tools or self.request.options.required_schema is None
            )
            self.readers[completion] = AnswerReader(
                in_reasoning=bool(may_reason) and completion.stream.starts_in_reasoning,
                form=call_form(self.prompt_builder) if tools else None,
                schemas=tools.schemas if tools else {},
            )
        return self.readers[completion].add(update.text, update.finish_reason)

    def whole(self) -> dict[str, object]:
        scores: dict[Completion, list[TokenScore]] = {completion: [] for completion in self.answers.completions}
        for update in self.answers.updates:
            self._read(update)
            scores[update.completion] += [update.score] if update.score else []
        choices = [
            {
                "index": index,
                "message": {
                    "role": "assistant",
                    "content": None if reader.whole.calls else "",
                    **_fields(reader.whole),
                },
                "logprobs": self._logprobs(scores[completion]),
                "finish_reason": self._finish_reason(completion),
            }
            for index, (completion, reader) in enumerate(
                (completion, self.readers[completion]) for completion in scores
            )
        ]
        return {
            **self.header,
            "object": "chat.completion",
            "choices": choices,
            "usage": self._usage(),
            **self.answers.recognition(),
        }

    def events(self, updates: Iterator[Update]) -> Iterator[str]:
        try:
            for index in range(self.request.choices):
                yield self._chunk(index, {"role": "assistant", "content": ""})
            for update in updates:
                index = self.answers.completions.index(update.completion)
                delta = _fields(self._read(update), numbered=True)
                if delta or update.score:
                    yield self._chunk(index, delta or {"content": ""}, [update.score] if update.score else [])
                if update.finish_reason:
                    yield self._chunk(index, {}, finish_reason=self._finish_reason(update.completion))
            if self.request.include_usage:
                yield self._event(choices=[], usage=self._usage())
        except Exception as error:
            yield f"data: {json.dumps(explain(error)[0])}\n\n"
        yield "data: [DONE]\n\n"

    def _finish_reason(self, completion: Completion) -> str | None:
        has_called = completion.finish_reason == "stop" and self.readers[completion].whole.calls
        return "tool_calls" if has_called else completion.finish_reason

    def _chunk(
        self,
        index: int,
        delta: Mapping[str, object],
        scores: Sequence[TokenScore] = (),
        finish_reason: str | None = None,
    ) -> str:
        logprobs = self._logprobs(scores) if scores else None
        return self._event(
            choices=[{"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}],
            **(self.answers.recognition() if finish_reason else {}),
        )

    def _event(self, **fields: object) -> str:
        return f"data: {json.dumps({**self.header, 'object': 'chat.completion.chunk', **fields})}\n\n"

    def _usage(self) -> dict[str, object]:
        usage = self.answers.usage()
        cached = {"cached_tokens": self.answers.completions[0].cached_tokens}
        return {**usage, "total_tokens": sum(usage.values()), "prompt_tokens_details": cached}

    def _logprobs(self, scores: Sequence[TokenScore]) -> dict[str, object] | None:
        if self.request.top_logprobs is None:
            return None
        content = [
            {
                **self._token(score.token, score.logprob),
                "top_logprobs": [self._token(*other) for other in score.alternatives],
            }
            for score in scores
        ]
        return {"content": content}

    def _token(self, token: int, logprob: float) -> dict[str, object]:
        table = token_table(self.prompt_builder)
        raw = table.decode_bytes([token]) if token < table.vocab_size else b""
        return {"token": raw.decode(errors="replace"), "logprob": max(logprob, -9999.0), "bytes": list(raw)}


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


class AnswerReader:
    """`add` gives what is new, and holds back what may prove to be a tag. Calls come at the end."""

    def __init__(self, *, in_reasoning: bool, form: CallForm | None, schemas: Mapping[str, Schema]) -> None:
        self.form, self.schemas, self.was_opened_by_prompt = form, schemas, in_reasoning
        self.whole = Parts()
        self._in_reasoning, self._in_calls, self._has_begun = in_reasoning, False, False
        self._held = ""

    def add(self, text: str, finish_reason: str | None = None) -> Parts:
        self._held += text
        new, is_last = Parts(), finish_reason is not None
        if not self._has_begun:
            if THINK.startswith(self._held.lstrip()) and not is_last:
                return new
            self._has_begun, self._held = True, self._held.lstrip()
            if self._held.startswith(THINK):
                self._in_reasoning, self.was_opened_by_prompt, self._held = True, False, self._held.removeprefix(THINK)
        if self._in_reasoning:
            new.reasoning, has_ended = self._take_until(END_THINK, is_first=not self.whole.reasoning, is_last=is_last)
            self.whole.reasoning += new.reasoning
            if has_ended:
                self._in_reasoning, self._held = False, self._held.removeprefix(END_THINK)
            elif (
                finish_reason == "stop" and self.was_opened_by_prompt
            ):  # It was taught to answer straight after the generation prompt.
                self._in_reasoning, self._held, self.whole.reasoning = False, self.whole.reasoning, ""
        if not self._in_reasoning and not self._in_calls:
            new.content, self._in_calls = self._take_until(
                self._trigger(), is_first=not self.whole.content, is_last=is_last
            )
            self.whole.content += new.content
        if self.form and self._in_calls and is_last:
            self.whole.calls = new.calls = read_calls(self._held, self.form, self.schemas)
        return new

    def _trigger(self) -> str | None:
        if self.form is None or self.form.tag:
            return self.form.tag if self.form else None
        opening, start = self.form.opening.lstrip(), self._held.lstrip()
        return opening if not self.whole.content and opening.startswith(start[: len(opening)]) else None

    def _take_until(self, tag: str | None, *, is_first: bool, is_last: bool) -> tuple[str, bool]:
        """The text that is certain to stand before the tag, and whether the tag has come."""
        held = self._held.lstrip() if is_first else self._held
        end, has_come = len(held), False
        if tag and tag in held:
            end, has_come = held.index(tag), True
        elif tag and not is_last:
            end = certain_end(held, [tag])
        taken = held[:end].rstrip()
        self._held = held[end if has_come else len(taken) :]
        return taken, has_come


def _fields(parts: Parts, *, numbered: bool = False) -> dict[str, object]:
    calls = [
        {
            **({"index": index} if numbered else {}),
            "id": secrets.token_hex(5)[:9],  # Mistral's template insists on nine characters.
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }
        for index, call in enumerate(parts.calls)
    ]
    fields = {"reasoning_content": parts.reasoning, "content": parts.content, "tool_calls": calls}
    return {name: value for name, value in fields.items() if value}


def describe_model(name: str, processor: Processor, created: int) -> dict[str, object]:
    modalities = [
        {
            "media_type": modality.media_type,
            **modality.settings.model_dump(include={"name", "placeholder", "data_key"}),
            "question": processor.questions.get(modality.settings.name),
            "labels": _labels(modality),
        }
        for modality in processor.modalities.values()
    ]
    model = {"id": name, "object": "model", "created": created, "owned_by": "multi_token"}
    return {**model, "max_model_len": processor.context, "modalities": modalities}


def _labels(modality: Modality) -> list[str] | None:
    """None unless it is a sense from labels."""
    if not isinstance(settings := modality.settings.for_projector(), DescriptionSettings):
        return None
    listed = (getattr(head, "labels", None) or getattr(head, "tags", ()) for head in settings.heads.values())
    return [label for labels in listed for label in labels][:_MOST_LABELS]
