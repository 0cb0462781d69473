"""Group relative policy optimisation: the model samples several answers to a row, and learns from their rewards."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NotRequired, cast

import numpy as np
import torch
from accelerate.utils import extract_model_from_parallel, gather_object
from pydantic import JsonValue
from torch import Tensor, nn
from torch.nn import functional
from transformers import TrainingArguments

from multi_token.data.dataset import Example
from multi_token.digests import digest
from multi_token.errors import MultiTokenError, quoted
from multi_token.inference.completion import Completion
from multi_token.inputs import collation
from multi_token.inputs.collation import Packer
from multi_token.inputs.prompt import IGNORE, Prompt
from multi_token.settings.sampling import SamplingOptions
from multi_token.settings.training import GrpoSettings
from multi_token.training.distributed import is_sharded
from multi_token.training.objectives.base import Objective, ObjectiveData, TrainingBatch, register_objective
from multi_token.training.rewards import Reward

logger = logging.getLogger(__name__)
_LONG_WHILE = 100  # Groups.
_SHOWN = 3


class SampledBatch(TrainingBatch):
    advantages: NotRequired[Tensor]  # For each label.
    rewards: NotRequired[dict[str, float]]  # In validation, their sums.


@register_objective("grpo")
class Grpo(Objective):
    Settings = GrpoSettings
    settings: GrpoSettings
    learning_rates = {"frozen": 1e-4, "lora": 1e-5, "full": 1e-6}
    scores = ("reward",)
    reads_answers = False
    needs_checked_rows = False

    def __init__(self, settings: GrpoSettings) -> None:
        super().__init__(settings)
        if not settings.reward_funcs:
            raise MultiTokenError("--objective grpo needs --reward_funcs, such as exact_match.")
        self.weights = np.array(settings.reward_weights or [1.0] * len(settings.reward_funcs))
        if len(self.weights) != len(settings.reward_funcs):
            raise MultiTokenError(
                f"--reward_weights needs a number for each of the {len(settings.reward_funcs)} rewards."
            )
        self.rewards: dict[str, Reward] = {}
        for reward in map(Reward, settings.reward_funcs):
            self.rewards[f"{reward.name}_{len(self.rewards) + 1}" if reward.name in self.rewards else reward.name] = (
                reward
            )
        self.columns = [name for reward in self.rewards.values() for name in reward.parameters]
        self.longest_answer = settings.max_completion_length
        self.reference: dict[str, Tensor] = {}  # With `beta`, the weights that learn, as they began.
        self._figures: defaultdict[str, list[float]] = defaultdict(list)
        self._flat_groups = 0

    def adjust(self, arguments: TrainingArguments) -> None:
        """As in TRL, batch sizes count answers. The trainer counts rows, and a group is never split."""
        size, group = arguments.per_device_train_batch_size, self.settings.num_generations
        rows, left = divmod(size * arguments.gradient_accumulation_steps, group)
        if left or (size > group and size % group):
            raise MultiTokenError(
                f"--per_device_train_batch_size counts answers. Make it a multiple of --num_generations, {group}."
            )
        arguments.per_device_train_batch_size = max(1, size // group)
        arguments.gradient_accumulation_steps = rows // arguments.per_device_train_batch_size
        if self.settings.beta and is_sharded(arguments):
            raise MultiTokenError("--beta keeps the first weights whole, which FSDP and DeepSpeed do not. Use DDP.")

    def check_row(self, example: Example) -> None:
        if not example.references and (
            scores := [name for name, reward in self.rewards.items() if not reward.function]
        ):
            raise ValueError(f"It has no answer, which the reward {scores[0]} needs.")

    def setup(self, model: nn.Module, data: ObjectiveData) -> None:
        self.data = data
        if self.settings.beta and not self.reference:
            weights = extract_model_from_parallel(model, keep_torch_compile=False).named_parameters()
            self.reference = {name: weight.detach().clone() for name, weight in weights if weight.requires_grad}

    def _answer(self, examples: Sequence[Example], count: int, temperature: float) -> list[list[Completion]]:
        """An answer's seed follows from the row and the step alone, however the rows are shared among batches."""

        def options(example: Example) -> Iterator[SamplingOptions]:
            for index in range(count):
                seed = int(digest((self.data.seed, self.data.step(), example.digest, index))[:15], 16)
                yield SamplingOptions.parse(
                    {"max_new_tokens": self.longest_answer, "temperature": temperature, "seed": seed}
                )

        return self.data.answer(
            [example.prompt for example in examples], [list(options(example)) for example in examples]
        )

    def _rewards(self, example: Example, answers: Sequence[Completion]) -> dict[str, np.ndarray]:
        """Each one, and their weighted sum. That is NaN for an answer to which none applies."""
        each = np.array([reward.of(example, answers, self.data.trainer_state()) for reward in self.rewards.values()])
        total = np.where(np.isnan(each).all(0), np.nan, self.weights @ np.nan_to_num(each))
        return {
            **{f"rewards/{name}/mean": values for name, values in zip(self.rewards, each, strict=True)},
            "reward": total,
        }

    def _advantages(self, rewards: np.ndarray) -> np.ndarray:
        if len(np.unique(known := rewards[~np.isnan(rewards)])) < 2:
            return np.zeros(len(rewards))
        spread = known.std(ddof=1) + 1e-4 if self.settings.scale_rewards == "group" else 1
        return np.nan_to_num((rewards - known.mean()) / spread)

    def collate(self, examples: Sequence[Example], packer: Packer) -> SampledBatch:
        settings, sampled = self.settings, []
        groups = self._answer(examples, settings.num_generations, settings.temperature)
        for example, answers in zip(examples, groups, strict=True):
            advantages = self._advantages((rewards := self._rewards(example, answers))["reward"])
            self._note(example, answers, rewards, is_flat=not advantages.any())
            for answer, advantage in zip(answers, advantages, strict=True):
                if answer.finish_reason == "stop" or not settings.mask_truncated_completions:
                    sampled.append((_answered(example.prompt, answer.tokens), advantage))
        count = sum(collation.target_counts([prompt for prompt, _ in sampled]))
        # An answer with no advantage has no gradient. One must stay, since every rank takes every backward pass.
        learned = [pair for pair in sampled if pair[1] or settings.beta] or sampled[:1]
        prompts, gains = zip(*learned or [(_answered(examples[0].prompt, groups[0][0].tokens[:1]), 0)], strict=True)
        return {
            "count": max(count, 1),
            "inputs": packer.arrange(prompts, shared_prompts=True),
            "labels": collation.targets(prompts),
            "advantages": torch.tensor(np.repeat(gains, collation.target_counts(prompts)), dtype=torch.float32),
        }

    def loss(self, model: nn.Module, batch: TrainingBatch) -> Tensor:
        """A batch is learned from once, so the ratio to the policy that sampled it is 1, and nothing is clipped."""
        reference = None
        if self.settings.beta:
            inner = extract_model_from_parallel(model, keep_torch_compile=False)
            first = {name: weight.to(inner.device) for name, weight in self.reference.items()}
            with torch.no_grad():
                reference = self._logprobs(torch.func.functional_call(inner, first, (), batch["inputs"]).logits, batch)
        logprobs = self._logprobs(model(**batch["inputs"]).logits, batch)
        losses = -cast(SampledBatch, batch)["advantages"]
        if reference is not None:
            losses = losses + self.settings.beta * ((reference - logprobs).expm1() - (reference - logprobs))
        return (losses * (logprobs - logprobs.detach()).exp()).sum()

    def _logprobs(self, logits: Tensor, batch: TrainingBatch) -> Tensor:
        return -functional.cross_entropy(logits.float() / self.settings.temperature, batch["labels"], reduction="none")

    def collate_for_validation(self, examples: Sequence[Example], packer: Packer) -> SampledBatch:
        """The rewards of the greedy answers. A reward that does not apply counts as 0."""
        pairs = zip(examples, self._answer(examples, 1, 0), strict=True)
        rewards = [self._rewards(example, answers) for example, answers in pairs]
        sums = {name: float(np.nansum([row[name] for row in rewards])) for name in rewards[0]}
        return {"count": len(examples), "inputs": collation.Batch(), "labels": torch.empty(0), "rewards": sums}

    def measure(self, model: nn.Module, batch: TrainingBatch) -> dict[str, Tensor]:
        """Training's loss says nothing about progress, so that of validation is the reward with its sign turned."""
        sums = {name: torch.tensor(total) for name, total in cast(SampledBatch, batch)["rewards"].items()}
        return {"loss": -sums["reward"], **sums}

    def _note(
        self, example: Example, answers: Sequence[Completion], rewards: Mapping[str, np.ndarray], *, is_flat: bool
    ) -> None:
        for name, values in rewards.items():
            self._figures[name] += values[~np.isnan(values)].tolist()
        self._figures["completions/mean_length"] += [len(answer.tokens) for answer in answers]
        self._figures["frac_reward_zero_std"].append(is_flat)
        by_text = dict(zip((answer.text for answer in answers), rewards["reward"], strict=True))
        self.remarks = [
            f"Sampled for {example.place}:",
            *(f"{by_text[text]:.3g}  {quoted(text)}" for text in [*by_text][:_SHOWN]),
        ]
        self._flat_groups = self._flat_groups + 1 if is_flat else 0
        if self._flat_groups and not self._flat_groups % _LONG_WHILE:
            logger.warning(
                "In each of the last %d groups all answers got the same reward, so nothing is being learned. Unless "
                "they are all right, start from a supervised run, or add a reward for a partly right answer.",
                self._flat_groups,
            )

    def figures(self) -> Mapping[str, float]:
        ranks, self._figures = gather_object([dict(self._figures)]), defaultdict(list)
        joined = {name: [value for rank in ranks for value in rank[name]] for name in ranks[0]}
        return {name: float(np.mean(values)) for name, values in joined.items() if values}

    def state_dict(self) -> Mapping[str, Tensor]:
        return self.reference

    def load_state_dict(self, state: Mapping[str, JsonValue | Tensor]) -> None:
        self.reference = cast(dict[str, Tensor], dict(state))


def _answered(question: Prompt, tokens: list[int]) -> Prompt:
    return Prompt(question.ids + tokens, question.spans, [IGNORE] * len(question.ids) + tokens)
