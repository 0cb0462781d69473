"""Rewards, in TRL's signature: a user's functions, and every score of `evaluate`."""

import inspect
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar, cast

import numpy as np

from multi_token.data.dataset import Example
from multi_token.data.records import Record
from multi_token.errors import MultiTokenError, quoted, suggestion, summary
from multi_token.evaluation.metrics import METRICS, Comparison
from multi_token.inference.completion import Completion
from multi_token.plugins import Registry
from multi_token.settings.training import name_of

RewardFunction = Callable[..., object]
Function = TypeVar("Function", bound=RewardFunction)
REWARDS = Registry[RewardFunction]("reward", "rewards", reserved=METRICS.built_in)


def register_reward(name: str) -> Callable[[Function], Function]:
    """A decorator that makes a function available to `--reward_funcs`.

    As in TRL, the function gets `prompts`, `completions`, `completion_ids`, `trainer_state` and each of the rows' other
    columns as keywords, and returns a number for each completion, or None where it does not apply.

    Args:
        name: The reward's name.

    Example:
        @multi_token.register_reward("short")
        def short(completion_ids, **others):
            return [-len(ids) for ids in completion_ids]
    """

    def register(function: Function) -> Function:
        REWARDS.add(name, function, module=function.__module__)
        return function

    return register


class Reward:
    def __init__(self, given: str | RewardFunction) -> None:
        self.name, self.function = name_of(given), None
        if not isinstance(given, str):
            self.function = given
        elif given in REWARDS.names() and given not in METRICS.built_in:
            self.function = REWARDS[given]
        elif given not in METRICS.names():
            known = sorted({*REWARDS.names(), *METRICS.names()})
            raise MultiTokenError(
                f"There is no reward {given!r}.{suggestion(given, known)} For one of your own, pass --plugin FILE.py. "
                f"These are known: {', '.join(known)}."
            )
        self.parameters = inspect.signature(self.function).parameters if self.function else {}

    def of(self, example: Example, answers: Sequence[Completion], trainer_state: object) -> list[float]:
        """For one row's answers. NaN stands for None."""
        try:
            given = self._call(example, answers, trainer_state) if self.function else self._score(example, answers)
        except Exception as error:
            raise self._fault(example, f"raised {type(error).__name__}: {summary(error)}") from error
        values = given.tolist() if hasattr(given, "tolist") else given
        if not isinstance(values, list | tuple) or len(values) != len(answers):
            raise self._fault(example, f"gave {quoted(given)}, and not a list of {len(answers)} numbers")
        values = [value.item() if getattr(value, "ndim", None) == 0 else value for value in values]
        for value in values:
            if value is not None and not (isinstance(value, numbers.Real) and math.isfinite(value)):
                raise self._fault(example, f"gave {quoted(value)}, which is not a finite number")
        return [math.nan if value is None else float(value) for value in values]

    def _fault(self, example: Example, what: str) -> MultiTokenError:
        return MultiTokenError(f"{example.place}: the reward {self.name} {what}.")

    def _call(self, example: Example, answers: Sequence[Completion], trainer_state: object) -> object:
        """A row of messages gets messages, and any other row gets texts."""
        is_chat = any(isinstance(example.row.get(key), list) for key in ("prompt", "messages", "conversations"))
        question = list(example.question) if is_chat else example.question[-1]["content"]
        columns: dict[str, object] = {**example.row, "prompts": example.row.get("prompt") or question}
        keywords: dict[str, object] = {
            str(key): [value] * len(answers) for key, value in columns.items() if key != "prompt"
        }
        keywords["completions"] = [
            [{"role": "assistant", "content": answer.text}] if is_chat else answer.text for answer in answers
        ]
        keywords |= {"completion_ids": [list(answer.tokens) for answer in answers], "trainer_state": trainer_state}
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in self.parameters.values()):
            keywords = {key: value for key, value in keywords.items() if key in self.parameters}
        return cast(RewardFunction, self.function)(**keywords)

    def _score(self, example: Example, answers: Sequence[Completion]) -> np.ndarray:
        """Each answer's own score, with its sign turned where less is better."""
        record = Record(example.place, cast(Mapping[str, object], example.row), Path())
        comparisons = [Comparison([example.references], [answer.text], [record]) for answer in answers]
        if self.name not in ("mae", "r2"):
            sign = 1 if METRICS[self.name].greater_is_better else -1
            return sign * np.array([comparison[self.name] for comparison in comparisons])
        # One row has no R², so its squared error stands in. An answer that is no number is the worst of its group.
        errors = np.array([comparison["mae"] for comparison in comparisons]) ** (2 if self.name == "r2" else 1)
        return -np.where([comparison["unparsable"] for comparison in comparisons], 2 * errors.max() + 1, errors)
