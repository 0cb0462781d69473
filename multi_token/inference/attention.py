"""Attention for many sequences flattened into one row, registered through transformers' own interface."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from multi_token.inference.block_manager import BLOCK_SIZE
from multi_token.inference.cache import KVCache

ATTENTION = "multi_token_flat"
_HARMLESS = {
    "logits_to_keep",
    "output_hidden_states",
    "position_ids",
    "use_cache",
    "cache_position",
    "output_attentions",
    "output_router_logits",
    "return_dict",
}


@dataclass(frozen=True)
class Group:
    """Sequences that one call attends for: any number with one new token each, or one with several."""

    tables: Tensor  # (sequences, blocks)
    positions: Tensor  # (sequences, new tokens)
    length: int  # No sequence is longer.
    sees_all: bool = False  # Every new token stands at the last of those positions.
    two_way: Sequence[tuple[slice, Collection[str]]] = ()  # New tokens that see one another, and in which layers.


class _Reading:
    """What every layer on one device, and with one window, would otherwise compute again for a group."""

    def __init__(self, group: Group, like: Tensor, window: int | None) -> None:
        self.group = group
        self.is_chunk = group.positions.shape[1] > 1
        device = like.device
        tables = group.tables.to(device)
        positions = group.positions.to(device)
        columns = torch.arange(group.length, device=device)
        places = tables[:, columns // BLOCK_SIZE] * BLOCK_SIZE + columns % BLOCK_SIZE
        self.written = places.gather(1, positions).flatten()
        # Masked places are still multiplied, so they repeat the first one, which cannot hold another's NaN.
        self.read = places.where(columns <= positions[:, -1:], places[:, :1]).flatten()
        self.mask = None
        if not group.sees_all or group.length > (window or group.length):
            distance = positions[:, None, :, None] - columns
            hidden = (distance < 0) | (distance >= (window or group.length))
            for tokens, kinds in group.two_way:
                if ("sliding_attention" if window else "full_attention") in kinds:
                    first = group.length - positions.shape[1]
                    among = ..., tokens, slice(first + tokens.start, first + tokens.stop)
                    hidden[among] = distance[among] >= (window or group.length)
            self.mask = torch.zeros_like(hidden, dtype=like.dtype).masked_fill_(hidden, -torch.inf)


class AttentionMetadata:
    """Where each token of the flat row belongs. The groups' tokens follow one another."""

    def __init__(self, store: KVCache, groups: Sequence[Group]) -> None:
        self.store, self.groups = store, groups
        self.sizes = [group.positions.numel() for group in groups]
        self.positions = torch.cat([group.positions.flatten() for group in groups])
        self._readings: dict[tuple[torch.device, int | None], tuple[Tensor, list[_Reading]]] = {}

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """(1, heads, tokens, size) in, (1, tokens, heads, size) out."""
        if (kind := (query.device, window)) not in self._readings:
            made = [_Reading(group, query, window) for group in self.groups]
            self._readings[kind] = torch.cat([reading.written for reading in made]), made
        written, readings = self._readings[kind]
        _, heads, tokens, key_size = key.shape
        value_size = value.shape[3]
        self.store.write(layer, written, torch.cat([key, value], 3).transpose(1, 2).reshape(tokens, -1))
        queries = query.transpose(1, 2).reshape(tokens, heads, -1, key_size)
        outputs = []
        for reading, group_queries in zip(
            readings, queries.split(self.sizes) if len(readings) > 1 else [queries], strict=True
        ):
            stored = self.store.read(layer, reading.read)
            size = key_size + value_size
            length, row = reading.group.length, heads * size
            # CUDA's fast kernels take a mask or grouped heads, but not both. So the heads that share keys stand in as
            # a sequence of queries, or else, for a chunk, as heads that all read the same memory.
            if reading.is_chunk:
                group_queries = group_queries.permute(1, 2, 0, 3)
                shape = (heads, group_queries.shape[1], length)
                strides = (size, 0, row, 1)
            else:
                shape = (group_queries.shape[0], heads, length)
                strides = (length * row, size, row, 1)
            keys = stored.as_strided((*shape, key_size), strides)
            values = stored.as_strided((*shape, value_size), strides, key_size)
            output = scaled_dot_product_attention(group_queries, keys, values, reading.mask, scale=scale)
            outputs.append(output.permute(2, 0, 1, 3) if reading.is_chunk else output)
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).reshape(1, tokens, -1, value_size)


def _flat_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *,
    attention_metadata: AttentionMetadata,
    windows: Sequence[int | None],
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    **extra: object,
) -> tuple[Tensor, None]:
    for name, given in extra.items():
        if given is not None and name not in _HARMLESS:
            raise NotImplementedError(f"its attention takes {name}")
    layer = cast(int, module.layer_idx)
    # Some families state their window only in the mask, which is not built for this function.
    window = sliding_window or windows[layer]
    return attention_metadata.attend(layer, query, key, value, scaling, window), None


AttentionInterface.register(ATTENTION, _flat_attention)
