"""The fields of a chat request that change how its prompt is made: its template's variables, and a video's frames."""

import inspect
import json
from typing import Literal

from pydantic import Field, JsonValue

from multi_token.errors import InputError, TooLargeError
from multi_token.inputs.processor import Processor
from multi_token.inputs.rendering import Renderer
from multi_token.modalities.native import NativeVideo
from multi_token.modalities.video import Video
from multi_token.settings.base import Settings

_MOST_CHARACTERS = 10_000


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
