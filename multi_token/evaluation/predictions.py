"""Runs a model on many rows in batches: the answers that it writes, and how likely it finds given ones."""

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from pydantic import JsonValue
from torch import Tensor
from torch.nn import functional
from tqdm.auto import tqdm

from multi_token.data.dataset import Conversations
from multi_token.data.records import Record
from multi_token.errors import InputError, MultiTokenError, quoted
from multi_token.evaluation.answer_kinds import final_text, json_value
from multi_token.inference.completion import Completion, FinishReason
from multi_token.inference.frontend import EngineFrontend
from multi_token.inference.sampler import Sampler
from multi_token.inference.structured import ForcedTokens
from multi_token.inputs import collation
from multi_token.inputs.collation import Packer
from multi_token.inputs.conversation import Conversation, Turn, items_of, with_items
from multi_token.inputs.processor import FeatureStore, Processor, encode_media
from multi_token.inputs.prompt import IGNORE, Media, Prompt
from multi_token.media.source import Access
from multi_token.settings.sampling import SamplingOptions

Value = TypeVar("Value")
Question = tuple[Record, Conversation]
_MOST_CHOICES_AT_ONCE = 128


@dataclass(frozen=True)
class Prediction:
    text: str
    finish_reason: FinishReason | None  # "stop", or "length" if the answer was cut.
    probabilities: dict[str, float] | None = None  # For each choice. They sum to 1.
    # With an aligned sense: how likely its items were recognised rightly, and whether any is unlike those in training.
    confidence: float | None = None
    unfamiliar: bool | None = None

    @property
    def fields(self) -> dict[str, JsonValue]:
        """Those of an answer that is a JSON object."""
        value = json_value(final_text(self.text))
        return value if isinstance(value, dict) else {}


def in_batches(values: Iterable[Value], total: int | None, size: int, label: str) -> Iterator[list[Value]]:
    remaining = iter(tqdm(values, label, total, leave=False, delay=1, disable=None))
    while batch := list(itertools.islice(remaining, size)):
        yield batch


def question_of(turns: Conversation) -> Conversation:
    """A row without the answer that it may end in."""
    return turns[:-1] if turns[-1].role == "assistant" else turns


def check_choices(choices: Sequence[str], options: SamplingOptions) -> None:
    if len(choices) == 1:
        raise MultiTokenError(f"--choices needs two or more, with spaces between them, not only {quoted(choices[0])}.")
    if faulty := [text for text, count in Counter(map(str.strip, choices)).items() if count > 1 or not text]:
        raise MultiTokenError(f"--choices: {quoted(faulty[0])} is empty, or is given twice.")
    if choices and (unused := options.model_dump(exclude_defaults=True, exclude={"max_new_tokens", "seed"})):
        raise MultiTokenError(f"With --choices nothing is sampled. Remove --{min(unused)}.")


class Predictor:
    def __init__(
        self, frontend: EngineFrontend, options: SamplingOptions, *, batch_size: int, choices: Sequence[str] = ()
    ) -> None:
        check_choices(choices, options)
        frontend.samplers(options)  # So that a wrong option is not blamed on each row.
        self.frontend, self.options, self.batch_size = frontend, options, batch_size
        self.chunk_size = 4 * batch_size  # Enough to refill the slots that finish first.
        self.choices = {choice: _tokens_of(choice, frontend.processor) for choice in choices}

    def answer_all(self, data: Conversations, questions: Iterable[Question], total: int) -> list[Prediction]:
        """Raises for the first row that cannot be answered."""
        predictions = []
        for chunk in in_batches(questions, total, self.chunk_size, "Answers"):
            for outcome in self.answer(data, chunk):
                if isinstance(outcome, InputError):
                    raise outcome
                predictions.append(outcome)
        return predictions

    def answer(
        self, data: Conversations, questions: Sequence[Question], *, seed: int | None = None
    ) -> list[Prediction | InputError]:
        """Where the options have no seed, the rows count theirs up from `seed`."""
        seeds = [None if seed is None else seed + index for index in range(len(questions))]
        read = [self._read(data, *question) for question in questions]
        _encode_together(data, [turns for turns in read if isinstance(turns, list)])
        prompts = [self._prompt(data, record, turns) for (record, _), turns in zip(questions, read, strict=True)]
        try:
            encoded = iter(
                data.processor.encode([prompt for prompt in prompts if isinstance(prompt, Prompt)], data.store)
            )
        except InputError as error:
            if len(questions) == 1:
                return [data.blame(questions[0][0], error)]
            # Finds the row at fault.
            return [
                self.answer(data, [question], seed=row_seed)[0]
                for question, row_seed in zip(questions, seeds, strict=True)
            ]
        rows = [
            prompt if isinstance(prompt, InputError) else self._completions(next(encoded), row_seed)
            for prompt, row_seed in zip(prompts, seeds, strict=True)
        ]
        at_once = min(self.batch_size * len(self.choices), _MOST_CHOICES_AT_ONCE) or self.batch_size
        self.frontend.engine.run(
            [completion for row in rows if isinstance(row, list) for completion in row], at_once=at_once
        )
        return [row if isinstance(row, InputError) else self._prediction(row) for row in rows]

    def _read(self, data: Conversations, record: Record, turns: Conversation) -> list[Turn[Media]] | InputError:
        try:
            if not turns:
                raise InputError("It has no question.")
            return data.processor.read(turns, Access(), data.store)
        except InputError as error:
            return data.blame(record, error)

    def _prompt(
        self, data: Conversations, record: Record, turns: list[Turn[Media]] | InputError
    ) -> Prompt | InputError:
        if isinstance(turns, InputError):
            return turns
        try:
            prompt = data.processor.build(turns, data.store)
            room = max(map(len, self.choices.values()), default=1)
            context = self.frontend.processor.context
            if len(prompt.ids) + room > context:
                raise InputError(
                    f"The prompt has {len(prompt.ids)} tokens, and the context holds {context}, the answer included."
                )
        except InputError as error:
            return data.blame(record, error)
        return prompt

    def _completions(self, prompt: Prompt, seed: int | None) -> list[Completion]:
        """One, or one for each choice. Those share the projected media, and in the engine the prompt's blocks."""
        frontend = self.frontend
        if not self.choices or self._chances(prompt):
            options = self.options.model_copy(update={"seed": seed}) if self.options.seed is None else self.options
            return [frontend.completion(prompt, frontend.samplers(options)[0])]
        prompt = frontend.projected(prompt)
        samplers = [
            Sampler(SamplingOptions.parse({"max_new_tokens": len(tokens)}), ForcedTokens(tokens))
            for tokens in self.choices.values()
        ]
        return [frontend.completion(prompt, sampler, top_logprobs=0) for sampler in samplers]

    def _prediction(self, completions: list[Completion]) -> Prediction:
        prompt = completions[0].prompt
        if not self.choices:
            return Prediction(
                completions[0].text, completions[0].finish_reason, None, prompt.confidence, prompt.unfamiliar
            )
        if not (odds := self._chances(prompt)):
            best = max(completion.logprob for completion in completions)
            pairs = zip(self.choices, completions, strict=True)
            odds = {choice: math.exp(completion.logprob - best) for choice, completion in pairs}
        total = sum(odds.values())
        chances = {choice: chance / total for choice, chance in odds.items()}
        return Prediction(max(odds, key=odds.__getitem__), "stop", chances, prompt.confidence, prompt.unfamiliar)

    def _chances(self, prompt: Prompt) -> dict[str, float]:
        """The projector's own, where it has settled the answer and every choice is one of its labels."""
        known = prompt.recognitions[0].probabilities if prompt.settled_answer else {}
        if not all(choice.strip() in known for choice in self.choices):
            return {}
        return {choice: max(known[choice.strip()], 1e-30) for choice in self.choices}


def _encode_together(data: Conversations, conversations: list[list[Turn[Media]]]) -> None:
    """In place, the items that must be recognised before their prompts are built, which would encode them singly."""
    encoders = {name: data.processor.encoders[name] for name in data.processor.recognisers}
    with contextlib.suppress(InputError), torch.no_grad():  # Building the prompts finds the row at fault.
        items = iter(encode_media(encoders, [item for turns in conversations for item in items_of(turns)], data.store))
        for turns in conversations:
            turns[:] = with_items(turns, items)


def _tokens_of(choice: str, processor: Processor) -> list[int]:
    """As training would label them, up to the end of the turn, so that a choice loses nothing by starting another."""
    prompt = processor.training_prompts([Turn("user", ["?"]), Turn("assistant", [choice.strip()])])[-1]
    tokens = [label for label in prompt.labels if label != IGNORE]
    return tokens[: 1 + next(index for index, token in enumerate(tokens) if token in processor.prompt_builder.stop_ids)]


def answer_logprobs(logits: Tensor, targets: Tensor, counts: Sequence[int]) -> Tensor:
    """For each prompt, the sum over its `counts` targets."""
    tokens = -functional.cross_entropy(logits.float(), targets.to(logits.device), reduction="none")
    return torch.stack([answer.sum() for answer in tokens.split(list(counts))])


@torch.no_grad()
def logprobs_of(packer: Packer, prompts: Sequence[Prompt], store: FeatureStore | None) -> list[float]:
    prompts = packer.model.processor.encode(prompts, store)
    logits = packer.model(**packer.arrange(prompts)).logits
    return answer_logprobs(logits, collation.targets(prompts), collation.target_counts(prompts)).tolist()
