"""Structured answers: grammars that hold an answer to JSON or to a tool call, through llguidance."""

import copy
import functools
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from pydantic import JsonValue
from torch import Tensor

from multi_token.errors import InputError, summary
from multi_token.inputs.template import PromptBuilder

# Fixed, or a weak model may spend its whole budget on white space.
SEPARATORS: dict[str, JsonValue] = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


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
