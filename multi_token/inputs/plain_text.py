"""Everyday questions with no media, on which a language model's behaviour is held still, or is measured."""

from importlib import resources
from typing import Literal

import yaml

from multi_token.inputs.conversation import Turn
from multi_token.inputs.processor import Processor
from multi_token.inputs.prompt import IGNORE, Prompt


def plain_prompts(processor: Processor, part: Literal["anchors", "held_out"]) -> list[Prompt]:
    """Labelled on the answers. The end of the turn is left out, since some bases have yet to learn it."""
    pairs = yaml.safe_load(resources.files(__package__).joinpath("plain_text.yaml").read_text("utf-8"))[part]
    prompts = [
        processor.training_prompts([Turn("user", [question]), Turn("assistant", [answer])])[-1]
        for question, answer in pairs.items()
    ]
    for prompt in prompts:
        prompt.labels[:] = [IGNORE if label in processor.prompt_builder.stop_ids else label for label in prompt.labels]
    return [prompt for prompt in prompts if len(prompt.ids) <= processor.context]
