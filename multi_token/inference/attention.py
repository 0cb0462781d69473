"""Attention for many sequences flattened into one row, registered through transformers' own interface."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from multi_token.inference import paged_attention
from multi_token.inference.cache import KVCache
from multi_token.inference.scheduler import MOST_TOKENS
from multi_token.loading.simd import LANES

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

    def __init__(self, group: Group, like: Tensor, window: int | None, block_size: int) -> None:
        self.group, self.like, self.window = group, like, window
        self.is_chunk = group.positions.shape[1] > 1
        self.tables, self.positions = group.tables.to(like.device), group.positions.to(like.device)
        self.columns = columns = torch.arange(group.length, device=like.device)
        self.places = self.tables[:, columns // block_size] * block_size + columns % block_size
        self.written = self.places.gather(1, self.positions).flatten()

    @functools.cached_property
    def for_cpu(self) -> tuple[np.ndarray, np.ndarray]:
        """For each token."""
        return self.places.numpy().repeat(self.positions.shape[1], 0), self.positions.numpy().flatten() + 1

    @functools.cached_property
    def for_cuda(self) -> tuple[Tensor, Tensor]:
        return self.tables.int().contiguous(), self.positions[:, 0].int() + 1

    @functools.cached_property
    def gathered(self) -> Tensor:
        """Masked places are still multiplied, so they repeat the first one, which cannot hold another's NaN."""
        return self.places.where(self.columns <= self.positions[:, -1:], self.places[:, :1]).flatten()

    @functools.cached_property
    def mask(self) -> Tensor | None:
        group, reach = self.group, self.window or self.group.length
        if group.sees_all and group.length <= reach:
            return None
        distance = self.positions[:, None, :, None] - self.columns
        hidden = (distance < 0) | (distance >= reach)
        for tokens, kinds in group.two_way:
            if ("sliding_attention" if self.window else "full_attention") in kinds:
                first = group.length - self.positions.shape[1]
                among = ..., tokens, slice(first + tokens.start, first + tokens.stop)
                hidden[among] = distance[among] >= reach
        return torch.zeros_like(hidden, dtype=self.like.dtype).masked_fill_(hidden, -torch.inf)


class AttentionMetadata:
    """Where each token of the flat row belongs. The groups' tokens follow one another."""

    def __init__(self, kv_cache: KVCache, groups: Sequence[Group]) -> None:
        self.kv_cache, self.groups = kv_cache, groups
        self.sizes = [group.positions.numel() for group in groups]
        self.positions = torch.cat([group.positions.flatten() for group in groups])
        self.is_decoding = all(group.positions.shape[1] <= 1 + MOST_TOKENS and not group.two_way for group in groups)
        self._readings: dict[tuple[torch.device, int | None], tuple[Tensor, list[_Reading]]] = {}

    def readings(self, like: Tensor, window: int | None) -> tuple[Tensor, list[_Reading]]:
        """With the rows of the KV cache that this step writes."""
        if (kind := (like.device, window)) not in self._readings:
            made = [_Reading(group, like, window, self.kv_cache.block_size) for group in self.groups]
            self._readings[kind] = torch.cat([reading.written for reading in made]), made
        return self._readings[kind]

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """(1, heads, tokens, size) in, (1, tokens, heads, size) out."""
        written, readings = self.readings(query, window)
        _, heads, tokens, size = key.shape
        self.kv_cache.write(layer, written, torch.cat([key, value], 3).transpose(1, 2).reshape(tokens, -1))
        queries = query.transpose(1, 2).reshape(tokens, -1)
        has_kernel = self.kv_cache.reads_in_place and size == value.shape[3] and not size % LANES
        outputs = []
        for reading, group_queries in zip(
            readings, queries.split(self.sizes) if len(readings) > 1 else [queries], strict=True
        ):
            if has_kernel and not reading.is_chunk:
                outputs.append(self._in_place(layer, reading, group_queries, size, scale))
            else:
                outputs.append(
                    self._gathered(layer, reading, group_queries.view(len(group_queries), heads, -1, size), scale)
                )
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0])[None]

    def _in_place(self, layer: int, reading: _Reading, queries: Tensor, size: int, scale: float | None) -> Tensor:
        rows = self.kv_cache.layers[layer]
        if self.kv_cache.reads_in_place == "cuda":
            blocks = rows.view(self.kv_cache.blocks, self.kv_cache.block_size, -1, 2 * size)
            heads = queries.view(len(queries), -1, size)
            return paged_attention.on_cuda(heads, blocks, *reading.for_cuda, scale, reading.window)
        arrays = np.ascontiguousarray(queries.numpy()), rows.numpy(), *reading.for_cpu
        window, outputs = reading.window or reading.group.length, queries.new_empty(queries.shape)
        paged_attention.on_cpu(*arrays, size, scale or size**-0.5, window, outputs.numpy())
        return outputs.view(len(outputs), -1, size)

    def _gathered(self, layer: int, reading: _Reading, queries: Tensor, scale: float | None) -> Tensor:
        """`queries` is (tokens, heads of keys, heads that share each, size)."""
        stored = self.kv_cache.read(layer, reading.gathered)
        tokens, heads, shared, key_size = queries.shape
        length, row = reading.group.length, stored.shape[1]
        size = row // heads
        # CUDA's fast kernels take a mask or grouped heads, but not both. So the heads that share keys stand in as
        # a sequence of queries, or else, for a chunk, as heads that all read the same memory.
        if reading.is_chunk:
            queries, shape, strides = queries.permute(1, 2, 0, 3), (heads, shared, length), (size, 0, row, 1)
        else:
            shape, strides = (tokens, heads, length), (length * row, size, row, 1)
        keys = stored.as_strided((*shape, key_size), strides)
        values = stored.as_strided((*shape, size - key_size), strides, key_size)
        output = scaled_dot_product_attention(queries, keys, values, reading.mask, scale=scale)
        return (output.permute(2, 0, 1, 3) if reading.is_chunk else output).reshape(tokens, heads * shared, -1)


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
