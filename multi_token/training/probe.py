"""Fits a `description` projector to features: its heads, their confidence, and what counts as familiar."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from multi_token.projectors.description import DescriptionProjector, Head, LabelHead, NumberHead

_PENALTIES = (1000, 100, 10, 1, 0.1, 0.01)  # On the squared weights, for features of unit size.
_TEMPERATURES = torch.logspace(-1, 1, 41)
_FOLDS, _ENOUGH_HELD_OUT = 5, 2000
Fold = tuple[Tensor, Tensor]  # The indices that are fitted, and those that are held out.


@dataclass(frozen=True)
class Features:
    summaries: Tensor  # (items, size)
    targets: list[Tensor]  # For each head, (items, its size).
    groups: Sequence[str]  # Copies of one item are never on both sides of a fold.
    held_out: int = 0  # The last so many are validation rows, which nothing is fitted to.

    def folds(self) -> list[Fold]:
        """The validation rows if there are any, and otherwise each fifth of the rows in turn."""
        count = len(self.groups)
        if self.held_out:
            return [(torch.arange(count - self.held_out), torch.arange(count - self.held_out, count))]
        names = sorted(set(self.groups))
        random.Random(0).shuffle(names)
        fold_of = {name: place % _FOLDS for place, name in enumerate(names)}
        numbers = torch.tensor([fold_of[name] for name in self.groups])
        needed = min(_FOLDS, len(names), math.ceil(_ENOUGH_HELD_OUT * _FOLDS / count))
        if len(names) < 2:
            return [(torch.arange(count), torch.arange(count))]
        return [((numbers != fold).nonzero()[:, 0], (numbers == fold).nonzero()[:, 0]) for fold in range(needed)]


def fit_heads(projector: DescriptionProjector, features: Features) -> float:
    """Each head's penalty and temperature are those that suit held-out rows best. Returns the loss on those rows."""
    count, folds, total = len(features.groups) - features.held_out, features.folds(), 0.0
    center, spread = features.summaries[:count].mean(0), _spread(features.summaries[:count])
    heads = list(zip(projector.settings.heads.values(), projector.heads, features.targets, strict=True))
    for head, layer, targets in heads:
        inputs = (features.summaries - center) / spread
        for other, _, others_targets in heads:
            if other is not head and isinstance(head, LabelHead) and isinstance(other, LabelHead):
                inputs = _recombined(inputs, targets, others_targets)
        inputs = functional.pad(inputs, (0, 1), value=1)
        starts = [inputs.new_zeros(head.size, inputs.shape[1])] * len(folds)
        wanted = torch.cat([targets[held] for _, held in folds])
        best = math.inf, 1.0, 1.0, starts[0]
        for penalty in _PENALTIES:
            starts = [
                _solve(head, inputs[fitted], targets[fitted], penalty, start)
                for (fitted, _), start in zip(folds, starts, strict=True)
            ]
            outputs = torch.cat([inputs[held] @ weights.T for (_, held), weights in zip(folds, starts, strict=True)])
            loss, temperature = _calibrate(head, outputs, wanted)
            if loss > 1.05 * best[0]:
                break
            best = min(best, (loss, temperature, penalty, starts[0]), key=lambda trial: trial[0])
        weights = _solve(head, inputs[:count], targets[:count], *best[2:]) / best[1]
        weight = weights[:, :-1] / spread
        layer.load_state_dict({"weight": weight, "bias": weights[:, -1] - weight @ center})
        total += best[0]
    return total


def _recombined(inputs: Tensor, labels: Tensor, others: Tensor) -> Tensor:
    """Moves each item to a random label of another column, where some pairs of the two never occur.

    A head would otherwise learn that those pairs cannot occur. The two columns' effects are taken to add up.
    """
    design = torch.cat([labels, others], 1)
    if (labels.T @ others).all() or torch.linalg.matrix_rank(design) < design.shape[1] - 1:  # Or one decides the other.
        return inputs
    effects = (torch.linalg.pinv(design) @ inputs)[labels.shape[1] :]
    shuffled = others[torch.randperm(len(others), generator=torch.Generator().manual_seed(0))]
    return inputs + (shuffled - others) @ effects


def _spread(summaries: Tensor) -> Tensor:
    """Of each feature. One that never varies gets a scale all the same."""
    deviations = summaries.std(0, correction=0)
    return deviations.where(deviations > 1e-6 * summaries.abs().amax(0), deviations.mean().clamp(min=1e-6))


@torch.enable_grad()
def _solve(head: Head, inputs: Tensor, targets: Tensor, penalty: float, start: Tensor) -> Tensor:
    """The last input is a constant, and its weight is the bias."""
    weights = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS(
        [weights], max_iter=100, history_size=10, tolerance_grad=1e-4, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimizer.zero_grad()
        loss = (head.loss(inputs @ weights.T, targets) + penalty / 2 * weights[:, :-1].square().sum()) / len(inputs)
        loss.backward()
        return loss.detach()

    optimizer.step(objective)
    return weights.detach()


def _calibrate(head: Head, outputs: Tensor, targets: Tensor) -> tuple[float, float]:
    """The least mean loss, and its temperature. As in Platt's method, n rows never justify more than 1 - 1/n."""
    if isinstance(head, NumberHead):
        return float(head.loss(outputs, targets)) / len(targets), 1.0
    doubt = 1 / (len(targets) + 2)
    smoothed = targets.lerp(targets.mean(1, keepdim=True) if isinstance(head, LabelHead) else 1 - targets, doubt)
    return min((float(head.loss(outputs / heat, smoothed)) / len(targets), float(heat)) for heat in _TEMPERATURES)


def fit_familiarity(projector: DescriptionProjector, features: Features) -> None:
    """The radius takes in 98.5% of the held-out items. It is wider where those are few, or are all much alike."""
    settings, count = projector.settings, len(features.groups) - features.held_out
    projector.center.copy_(features.summaries[:count].mean(0))
    projector.spread.copy_(_spread(features.summaries[:count]))
    points = projector.placed(features.summaries)

    def prototypes(among: Tensor) -> Tensor:
        centres = _cluster_centres(among, settings.prototypes)
        return functional.normalize(centres) if settings.by_direction else centres

    distances = torch.cat(
        [torch.cdist(points[held], prototypes(points[fitted])).amin(1) for fitted, held in features.folds()]
    )
    usual, rare = distances.quantile(distances.new_tensor([0.9, 0.985]))
    margin = (rare - usual) * min(1, 50 / len(distances))
    projector.prototypes.copy_(prototypes(points[:count]))
    projector.radius.copy_(max(rare + margin, 0.5 * points.var(0, correction=0).sum().sqrt(), torch.tensor(1e-3)))


def _cluster_centres(points: Tensor, count: int) -> Tensor:
    """With too few different points, some are repeated."""
    from sklearn.cluster import KMeans  # It takes a second.

    some = points[:: len(points) // 20_000 + 1].unique(dim=0)
    clusters = KMeans(min(count, len(some)), n_init=1, max_iter=20, random_state=0).fit(some.cpu().numpy())
    centres = torch.from_numpy(clusters.cluster_centers_).to(points)
    return centres[torch.arange(count) % len(centres)]
