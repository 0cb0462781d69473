"""Chooses the next tokens of a whole batch at once, on the model's device, with no sort of the vocabulary."""

import math
import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from multi_token.inference.structured import Constraint
from multi_token.settings.sampling import SamplingOptions

NOT_FINITE = -1  # Stands for the token of a row whose logits are not.
_GREEDY_BELOW = 1e-5
_LOG2_E = math.log2(math.e)
_BAND = 512  # A draw picks a band of so many tokens, and then one of them.


class Sampler:
    """Its random numbers depend only on its seed and on the place in the answer, not on the batch or on drafts."""

    def __init__(self, options: SamplingOptions, constraint: Constraint | None = None) -> None:
        self.options, self.constraint = options, constraint
        self.seed = secrets.randbits(64) if options.seed is None else options.seed % 2**64
        self.is_greedy = options.temperature < _GREEDY_BELOW
        self.penalises = options.repetition_penalty != 1 or bool(options.presence_penalty or options.frequency_penalty)

    def adjust(self, logits: Tensor, prompt: list[int], answer: list[int], draft: list[int]) -> None:
        """In place, with a row of logits for the present and for after each token of the draft."""
        if self.penalises:
            for drafted, row in enumerate(logits):
                self._penalise(row, prompt, answer + draft[:drafted])
        if bias := self.options.logit_bias:
            tokens = torch.tensor(list(bias), device=logits.device)
            amounts = logits.new_tensor(list(bias.values()))
            logits.index_add_(1, tokens, amounts.expand(len(logits), -1))
        if self.constraint:
            self.constraint.restrict(logits, draft)

    def _penalise(self, logits: Tensor, prompt: list[int], answer: list[int]) -> None:
        options = self.options
        if options.repetition_penalty != 1:
            seen = torch.tensor(list({*prompt, *answer}), device=logits.device)
            repeated = logits[seen]
            logits[seen] = torch.where(
                repeated < 0, repeated * options.repetition_penalty, repeated / options.repetition_penalty
            )
        if counts := Counter(answer):
            penalties = [options.frequency_penalty * count + options.presence_penalty for count in counts.values()]
            logits[torch.tensor(list(counts), device=logits.device)] -= logits.new_tensor(penalties)


class Draw(NamedTuple):
    sampler: Sampler
    place: int  # In its answer.


def choose(logits: Tensor, draws: Sequence[Draw]) -> list[int]:
    """A token for each row of adjusted float32 logits, which are used up."""
    random = [row for row, draw in enumerate(draws) if not draw.sampler.is_greedy]
    if len(random) == len(draws):
        peaks = logits.amax(-1)
        tokens = _sample(logits.sub_(peaks[:, None]), list(draws))
    else:
        peaks, tokens = logits.max(-1)
        if random:
            rows = torch.tensor(random, device=logits.device)
            tokens[rows] = _sample(logits[rows].sub_(peaks[rows, None]), [draws[row] for row in random])
    return tokens.masked_fill_(~peaks.isfinite(), NOT_FINITE).tolist()


def _sample(logits: Tensor, draws: list[Draw]) -> Tensor:
    """Each row's largest logit is 0. The filters act in transformers' order: top_k, top_p, min_p, typical_p."""
    options = [draw.sampler.options for draw in draws]
    odds = logits.mul_(logits.new_tensor([[_LOG2_E / option.temperature] for option in options])).exp2_()
    if any(counts := [option.top_k if option.top_k < logits.shape[1] else 0 for option in options]):
        ranks = torch.tensor(counts, device=odds.device)[:, None]
        least = odds.topk(max(counts)).values.gather(1, (ranks - 1).clamp(min=0)) * (ranks > 0)
        odds = _kept(odds, torch.ge, least)
    candidates = odds
    if any(option.min_p or option.typical_p < 1 for option in options):
        candidates = _kept(odds, torch.ge, odds.new_tensor([[option.min_p] for option in options]))
    for row, option in enumerate(options):
        if option.typical_p < 1:
            in_nucleus = _leading(odds[row] / odds[row].sum(), -odds[row].log(), option.top_p)
            candidates[row] = _typical(candidates[row] * in_nucleus, option.typical_p)
    tokens = _draw(candidates, draws, attempt=0)
    top_p = [option.top_p if option.top_p < 1 and option.typical_p == 1 else torch.inf for option in options]
    if min(top_p) >= 1:
        return tokens
    return _within_nucleus(tokens, odds, odds.new_tensor(top_p) * odds.sum(-1), draws, attempt=1)


def _kept(odds: Tensor, compare: Callable[..., Tensor], bounds: Tensor) -> Tensor:
    """Zero where the comparison fails. On a CPU a mask of floats is several times quicker than one of booleans."""
    return compare(odds, bounds, out=torch.empty_like(odds)).mul_(odds)


def _within_nucleus(tokens: Tensor, odds: Tensor, mass: Tensor, draws: list[Draw], attempt: int) -> Tensor:
    """A token is outside if likelier ones hold the `mass` already. Drawing again among those keeps the right odds."""
    likelier = _kept(odds, torch.gt, odds.gather(1, tokens[:, None]))
    held = likelier.sum(-1)
    outside = ((held >= mass) & (held > 0)).nonzero()[:, 0]
    if again := [draws[row] for row in outside.tolist()]:
        likelier = likelier[outside]
        tokens[outside] = _within_nucleus(_draw(likelier, again, attempt), likelier, mass[outside], again, attempt + 1)
    return tokens


def _draw(odds: Tensor, draws: list[Draw], attempt: int) -> Tensor:
    """By a race of exponential clocks, whose winner, unlike a place in a running sum, rounding hardly ever changes."""
    size = odds.shape[1]
    whole = size - size % _BAND
    bands = torch.cat([odds[:, :whole].unflatten(1, (whole // _BAND, _BAND)).sum(-1), odds[:, whole:].sum(-1, True)], 1)
    generators = (np.random.default_rng([draw.sampler.seed, draw.place, attempt]) for draw in draws)
    times = np.stack([rng.standard_exponential(_BAND + bands.shape[1], np.float32) for rng in generators])
    clocks = torch.from_numpy(times + 1e-20).to(odds.device)
    tokens = (bands / clocks[:, _BAND:]).argmax(-1, True) * _BAND + torch.arange(_BAND, device=odds.device)
    inside = tokens.clamp(max=size - 1)
    winners = (odds.gather(1, inside) * (tokens < size) / clocks[:, :_BAND]).argmax(-1, True)
    return inside.gather(1, winners)[:, 0]


def _typical(odds: Tensor, mass: float) -> Tensor:
    odds = odds / odds.sum()
    return odds * _leading(odds, (odds.log() + torch.special.entr(odds).sum()).abs(), mass)


def _leading(odds: Tensor, rank: Tensor, mass: float) -> Tensor:
    """Marks the fewest tokens of the lowest rank that hold the mass, found by bisection."""
    if mass >= 1:
        return odds > 0
    low, high = rank.min(), rank.where(odds > 0, 0).max()
    for _ in range(30):
        middle = (low + high) / 2
        is_enough = odds.where(rank <= middle, 0).sum() >= mass
        low = low.where(is_enough, middle)
        high = middle.where(is_enough, high)
    return rank <= high
