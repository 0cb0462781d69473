"""The original's prompt: Mistral's template of 2023, tokenised piece by piece.

Both are pinned here, since the tokenizer files that Mistral publishes today give other ids.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from multi_token.errors import InputError
from multi_token.inputs.conversation import items_of
from multi_token.inputs.prompt import IGNORE, Prompt
from multi_token.inputs.rendering import Turns
from multi_token.inputs.template import PromptBuilder
from multi_token.modalities.base import ModalitySettings

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}{% if turn.role == 'user' %}[INST] {{ turn.content }} [/INST]"
    "{% else %}{{ turn.content + eos_token + ' ' }}{% endif %}{% endfor %}"
)
_LITERALS = {"<unk>": 0, "<s>": 1, "</s>": 2}


class OriginalPromptBuilder(PromptBuilder):
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        modalities: Mapping[str, ModalitySettings],
        stop_ids: Collection[int],
        sentencepiece_file: Path | None,
    ) -> None:
        tokenizer.chat_template = CHAT_TEMPLATE
        super().__init__(tokenizer, modalities, stop_ids)
        self._sentencepiece = None
        if sentencepiece_file:
            from sentencepiece import SentencePieceProcessor

            self._sentencepiece = SentencePieceProcessor(model_file=str(sentencepiece_file))

    def training_prompts(self, turns: Turns, limit: int) -> list[Prompt]:
        answers = tuple(index for index, turn in enumerate(turns) if turn.is_learned)
        return [replace(self.question(turns), answers=answers)]

    def question(self, turns: Turns) -> Prompt:
        """The original labelled every prompt, and never had a generation prompt."""
        marks = "|".join(re.escape(self.renderer.mark(name)) for name in self.modalities)
        prompt = Prompt([], [], [])
        spans = (rows for item in items_of(turns) for rows in item.feature_rows())
        context_only = {index + 1 for index, turn in enumerate(turns) if turn.context_only}  # The first part is <s>.
        for number, part in enumerate(_instructions_and_the_rest(self._text(turns))):
            is_instruction = "[INST]" in part
            for index, piece in enumerate(re.split(marks, part)):
                if index and not is_instruction:
                    raise InputError("This checkpoint takes media only in the user's turns.")
                if index:
                    self.append_span(prompt, *next(spans))
                ids = self._piece_ids(piece)
                prompt.ids.extend(ids)
                prompt.labels.extend([IGNORE] * len(ids) if is_instruction or number in context_only else ids)
        prompt.labels[0] = IGNORE  # Nothing predicts the first token.
        return prompt

    def _text(self, turns: Turns) -> str:
        text = "<s>"
        for index, turn in enumerate(turns):
            if turn.role != ("user", "assistant")[index % 2]:
                raise InputError("This checkpoint takes user and assistant turns alternately, and no system message.")
            if turn.tools or turn.tool_calls or turn.reasoning:
                raise InputError("This checkpoint takes no tools, tool_calls or reasoning_content.")
            content = "".join(part if isinstance(part, str) else self.renderer.item_text(part) for part in turn.parts)
            content = content.replace(self.renderer.break_mark, "")
            text += f"{content}</s> " if index % 2 else f"[INST] {content} [/INST]"
        return text

    def _piece_ids(self, piece: str) -> list[int]:
        ids = []
        for stretch in filter(None, re.split("(<unk>|<s>|</s>)", piece)):
            if stretch in _LITERALS:
                ids.append(_LITERALS[stretch])
            elif self._sentencepiece:
                ids += self._sentencepiece.encode(stretch)
            else:
                ids += [token.id for token in self._encoder.model.tokenize("▁" + stretch.replace(" ", "▁"))]
        return ids


def _instructions_and_the_rest(text: str) -> list[str]:
    parts, position = [], 0
    while (start := text.find("[INST]", position)) >= 0 and (end := text.find("[/INST]", start)) >= 0:
        parts += [text[position:start], text[start : end + len("[/INST]")]]
        position = end + len("[/INST]")
    return [*parts, text[position:]]
