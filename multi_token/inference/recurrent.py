"""The state of a hybrid model's recurrent layers. Each sequence has its own, beside its blocks of keys and values."""

import copy
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import LinearAttentionCacheLayerMixin
from transformers.modeling_layers import GradientCheckpointingLayer


@dataclass(eq=False)
class RecurrentState:
    cache: DynamicCache | None = None


def recurrent_layers(config: PreTrainedConfig) -> list[int]:
    layers = enumerate(DynamicCache(config=config).layers)
    return [index for index, layer in layers if isinstance(layer, LinearAttentionCacheLayerMixin)]


def find_mixers(lm: nn.Module) -> list[nn.Module]:
    """The parts of its layers that keep a recurrent state."""
    indices = recurrent_layers(lm.config)
    return [
        part
        for layer in lm.modules()
        if isinstance(layer, GradientCheckpointingLayer)
        for part in layer.children()
        if getattr(part, "layer_idx", None) in indices and not type(part).__name__.endswith("Attention")
        if "cache" in inspect.signature(part.forward).parameters
    ]


class RecurrentMixers:
    """Runs the stock mixers on a flat row: on each chunk alone, and on all single tokens at once."""

    def __init__(self, config: PreTrainedConfig) -> None:
        self.config = config
        self._calls: list[tuple[DynamicCache, int, int]] = []  # A cache, its sequences, and the tokens of each.
        self._batch: tuple[list[RecurrentState], DynamicCache] | None = None

    def take_over(self, mixers: Sequence[nn.Module]) -> None:
        for mixer in mixers:
            vars(mixer)["forward"] = functools.partial(self._mix, mixer.forward)

    def plan(self, sequences: Sequence[tuple[RecurrentState, int, int]]) -> None:
        """Each with the tokens that it has had and those that it now gets, in the order of the flat row."""
        earlier, self._batch, self._calls = self._batch, None, []
        for is_single, group in itertools.groupby(sequences, lambda entry: entry[1] > 0 and entry[2] == 1):
            if is_single:
                states = [state for state, _, _ in group]
                self._batch = earlier if earlier and earlier[0] == states else (states, _joined(states))
                self._calls.append((self._batch[1], len(states), 1))
                continue
            for state, past_length, count in group:
                state.cache = state.cache if past_length else DynamicCache(config=self.config)
                self._calls.append((state.cache, 1, count))

    def _mix(self, forward: Callable[..., Tensor], hidden_states: Tensor, *_: object, **__: object) -> Tensor:
        parts = hidden_states[0].split([rows * count for _, rows, count in self._calls])
        outputs = [
            forward(part.unflatten(0, (rows, count)), cache=cache).flatten(0, 1)
            for part, (cache, rows, count) in zip(parts, self._calls, strict=True)
        ]
        return torch.cat(outputs)[None]


def _joined(states: Sequence[RecurrentState]) -> DynamicCache:
    """One cache for them all. Theirs become views of it, and so follow it, since it is updated in place."""
    joined = copy.deepcopy(states[0].cache)
    for whole, *parts in zip(_tables(joined), *(_tables(state.cache) for state in states), strict=True):
        for key in [key for key, tensor in whole.items() if tensor is not None]:
            whole[key] = torch.cat([part[key] for part in parts])
            for part, row in zip(parts, whole[key].split(1), strict=True):
                part[key] = row
    return joined


def _tables(cache: DynamicCache) -> Iterator[dict[int, Tensor]]:
    for layer in cache.layers:
        if isinstance(layer, LinearAttentionCacheLayerMixin):
            yield from (layer.conv_states, layer.recurrent_states)
