"""Reads OpenAI's chat completions. A field is accepted at any value that changes nothing here."""

import inspect
import json
from collections.abc import Mapping
from typing import Literal

from pydantic import Field, JsonValue

from multi_token.errors import InputError, TooLargeError, quoted, suggestion
from multi_token.inference.tool_calls import ToolUse
from multi_token.inputs.conversation import require_question
from multi_token.inputs.messages import parse_conversation
from multi_token.inputs.processor import Processor
from multi_token.inputs.rendering import Renderer
from multi_token.modalities.native import NativeVideo
from multi_token.modalities.video import Video
from multi_token.serving.requests import Request, read_sampling, split_body
from multi_token.settings.base import Settings
from multi_token.settings.sampling import SamplingOptions

# These are for OpenAI's records, billing, caches and speed.
_INERT = {
    *("model", "user", "store", "metadata", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}
_NEUTRAL: Mapping[str, list[object]] = {
    "modalities": [["text"]],
    "verbosity": ["medium"],
    "functions": [[]],
    "function_call": ["none", "auto"],
}
_MOST_CHARACTERS = 10_000


class _StreamOptions(Settings):
    include_usage: bool | None = False
    include_obfuscation: bool | None = False


class _ChatOptions(Settings):
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=16)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    logprobs: bool = False
    top_logprobs: int | None = Field(None, ge=0, le=20)
    tool_choice: str | dict[str, JsonValue] = "auto"
    parallel_tool_calls: bool = True


class _Function(Settings):
    name: str = Field(pattern=r"^[\w.:-]{1,128}$")
    description: str | None = None
    parameters: dict[str, JsonValue] | None = None
    strict: bool | None = None  # The schema is always enforced.


class _Tool(Settings):
    type: Literal["function"]
    function: _Function


class _Allowed(Settings):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


def read_chat(body: Mapping[str, object], processor: Processor, defaults: SamplingOptions) -> Request:
    row, rest = split_body(body, processor)
    sampling = {key: rest.pop(key) for key in SamplingOptions.model_fields if key in rest}
    chat = _ChatOptions.parse(_without_neutral(rest), strict=True)
    given = (chat.max_tokens, chat.max_completion_tokens, sampling.get("max_new_tokens"))
    limits = [limit for limit in given if limit is not None]
    if any(limit != limits[0] for limit in limits):
        raise InputError("max_tokens and max_completion_tokens differ. Give one of them.")
    if chat.top_logprobs and not chat.logprobs:
        raise InputError("top_logprobs needs logprobs to be true.")
    tools = _tool_use(row.get("tools", []), chat)
    if tools is None:  # A model that is shown tools may call them.
        row.pop("tools", None)
    turns = parse_conversation(row, processor.modalities, placeholders_need_key=True)
    require_question(turns)
    return Request(
        turns,
        read_sampling({**sampling, **({"max_new_tokens": limits[0]} if limits else {})}, defaults),
        choices=chat.n,
        top_logprobs=(chat.top_logprobs or 0) if chat.logprobs else None,
        tools=tools,
        stream=chat.stream,
        include_usage=bool(chat.stream_options.include_usage),
    )


def _without_neutral(fields: Mapping[str, object]) -> dict[str, object]:
    for name in fields.keys() & _NEUTRAL.keys():
        if fields[name] not in _NEUTRAL[name]:
            allowed = " or ".join(map(repr, _NEUTRAL[name]))
            raise InputError(f"{name} is supported only as {allowed}, not {quoted(fields[name])}.")
    return {name: value for name, value in fields.items() if name not in _INERT and name not in _NEUTRAL}


def _parse_tool(given: object, where: str) -> _Function:
    if not isinstance(given, dict):
        raise InputError(f"{where} must be an object.")
    return _Tool.parse(given, where=where).function


def _tool_use(given: object, chat: _ChatOptions) -> ToolUse | None:
    if not isinstance(given, list):
        raise InputError("tools must be a list.")
    functions = [_parse_tool(tool, f"tools[{index}]") for index, tool in enumerate(given)]
    schemas = {function.name: function.parameters or {} for function in functions}
    if len(schemas) < len(functions):
        raise InputError("Two tools have the same name.")
    choice = chat.tool_choice
    names = list(schemas)
    several = chat.parallel_tool_calls
    if isinstance(choice, dict) and isinstance(limited := choice.get("allowed_tools"), dict):
        allowed = _Allowed.parse(limited, where="tool_choice")
        choice = allowed.mode
        names = [tool.function.name for tool in allowed.tools]
    elif isinstance(choice, dict):
        choice, names, several = "required", [_parse_tool(choice, "tool_choice").name], False
    if choice not in ("none", "auto", "required"):
        raise InputError(f"tool_choice must be none, auto, required or a function, not {quoted(choice)}.")
    if unknown := [name for name in names if name not in schemas]:
        raise InputError(f"tool_choice: there is no tool {unknown[0]}.{suggestion(unknown[0], schemas)}")
    if choice == "required" and not names:
        raise InputError("tool_choice is required, and there are no tools.")
    if choice == "none" or not names:
        return None
    return ToolUse({name: schemas[name] for name in names}, required=choice == "required", several=several)


class _VideoOptions(Settings):
    num_frames: int | None = Field(None, ge=-1, le=256)  # -1 leaves it to the model.
    fps: float | None = Field(None, ge=-1, le=1000)


class _MediaOptions(Settings):
    video: _VideoOptions = _VideoOptions.parse({})
    image: Settings = Settings()
    audio: Settings = Settings()


class _PromptOptions(Settings):
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: dict[str, JsonValue] = {}
    media_io_kwargs: _MediaOptions = _MediaOptions()


def take_prompt_options(body: dict[str, object], processor: Processor) -> Processor:
    """Removes those fields from the body, and gives a processor that follows them."""
    options = _PromptOptions.take(body)
    if variables := _variables(options, processor.prompt_builder.renderer):
        processor = processor.with_template_variables(variables)
    video = options.media_io_kwargs.video
    changes = {name: value for name, value in (("frames", video.num_frames), ("fps", video.fps)) if (value or 0) > 0}
    for name, modality in processor.modalities.items():
        if modality.media_type == "video" and any(
            getattr(modality.settings, key, None) != changes[key] for key in changes
        ):
            if not isinstance(modality, Video | NativeVideo) or name in processor.recognisers:
                raise InputError(f"media_io_kwargs.video: {name} takes only the frames that it was trained on.")
            processor = processor.with_settings(name, changes).salted(processor.fingerprints[name], [name])
    return processor


def _variables(options: _PromptOptions, renderer: Renderer) -> dict[str, JsonValue]:
    """Only those that the template reads, since the others change nothing."""
    variables, effort, tokenizer = dict(options.chat_template_kwargs), options.reasoning_effort, renderer.tokenizer
    if len(json.dumps(variables)) > _MOST_CHARACTERS:
        raise TooLargeError(f"chat_template_kwargs has more than {_MOST_CHARACTERS} characters.")
    ours = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters, *tokenizer.special_tokens_map}
    if taken := sorted(variables.keys() & ours):
        raise InputError(f"chat_template_kwargs.{taken[0]} cannot be set.")
    if effort == "none" and renderer.switch:
        variables.setdefault(renderer.switch, False)
    elif effort == "none" and renderer.reasons and not renderer.takes("reasoning_effort"):
        raise InputError("reasoning_effort: this model always reasons.")
    elif effort:
        variables.setdefault("reasoning_effort", effort)
    return {name: value for name, value in variables.items() if renderer.takes(name)}
