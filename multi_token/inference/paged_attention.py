"""Attention for one new token of each sequence, which reads the blocks of keys and values where they are."""

import inspect

import numpy as np
import torch
from numba import prange
from torch import Tensor
from torch.nn.attention import varlen

from multi_token.loading import simd
from multi_token.loading.simd import LANES, compiled, kernel, load, prefetch, splat, store, times_plus, total

Array = np.ndarray
FLASH_BLOCK_SIZE = 256  # FlashAttention takes no smaller blocks.
_STRETCH = 64  # The places that one task attends to. Being fixed, they keep a result apart from its batch.


def has_flash_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    is_recent = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return is_recent and dtype.itemsize == 2 and "block_table" in inspect.signature(varlen.varlen_attn).parameters


def on_cuda(
    queries: Tensor, blocks: Tensor, tables: Tensor, lengths: Tensor, scale: float | None, window: int | None
) -> Tensor:
    """`queries` is (sequences, heads, size), and `blocks` is (blocks, places, heads, key and value)."""
    keys, values = blocks.split(queries.shape[2], 3)
    starts = torch.arange(len(queries) + 1, dtype=torch.int32, device=queries.device)
    options = {"scale": scale, "window_size": (window - 1, 0) if window else (-1, -1), "enable_gqa": True}
    longest = tables.shape[1] * blocks.shape[1]
    return varlen.varlen_attn(  # type: ignore[return-value]
        queries,
        keys,
        values,
        starts,
        None,
        1,
        longest,
        seqused_k=lengths,
        block_table=tables,
        **options,  # type: ignore[arg-type]
    )


def on_cpu(
    queries: Array, rows: Array, places: Array, lengths: Array, size: int, scale: float, window: int, outputs: Array
) -> None:
    """`queries` and `outputs` are (tokens, heads * size). `places` has the row of each position that a token sees."""
    simd.use_torchs_threads()
    _attend(queries, rows, places, lengths, size, float(scale), window, outputs.reshape(len(outputs), -1, size))


@compiled
def _largest(numbers: Array) -> float:
    largest = numbers[0]
    for index in range(len(numbers)):
        largest = max(largest, numbers[index])
    return largest


@compiled
def _attend_to_stretch(
    query: Array, rows: Array, places: Array, size: int, scale: float, scores: Array, sums: Array, norms: Array
) -> None:
    """Each head's values, weighted by exp(score - peak), go to `sums`, and the peak and their weight to `norms`."""
    heads, shared = len(sums), len(sums) * 2 * size // rows.shape[1]
    for index in range(len(places)):
        place = places[index]
        for column in range(0, rows.shape[1], 2 * LANES):
            prefetch(rows, place + 2, column)
        for head in range(heads):
            start, products = head // shared * 2 * size, splat(0)
            for column in range(0, size, LANES):
                products = times_plus(load(query, 0, head * size + column), load(rows, place, start + column), products)
            scores[head, index] = scale * total(products)
    for head in range(heads):
        peak, weight = _largest(scores[head, : len(places)]), np.float32(0)
        for index in range(len(places)):
            scores[head, index] = simd.exp(scores[head, index] - peak)
            weight += scores[head, index]
        norms[head, 0], norms[head, 1] = peak, weight
        start = (head // shared * 2 + 1) * size
        for column in range(0, size, 2 * LANES):
            second = min(column + LANES, size - LANES)
            low = high = splat(0)
            for index in range(len(places)):
                place = places[index]
                low = times_plus(splat(scores[head, index]), load(rows, place, start + column), low)
                high = times_plus(splat(scores[head, index]), load(rows, place, start + second), high)
            store(sums, head, column, low)
            store(sums, head, second, high)


@kernel
def _attend(
    queries: Array, rows: Array, places: Array, lengths: Array, size: int, scale: float, window: int, outputs: Array
) -> None:
    count, heads = len(queries), queries.shape[1] // size
    stretches = -(-min(places.shape[1], window) // _STRETCH)
    sums = np.empty((count, stretches, heads, size), np.float32)
    norms = np.empty((count, stretches, heads, 2), np.float32)
    scores = np.empty((count, stretches, heads, _STRETCH), np.float32)
    for task in prange(count * stretches):
        sequence, part = divmod(np.intp(task), stretches)
        first = max(lengths[sequence] - window, 0) + part * _STRETCH
        if first < lengths[sequence]:
            stretch = places[sequence, first : min(first + _STRETCH, lengths[sequence])]
            query, at = queries[sequence : sequence + 1], (sequence, part)
            _attend_to_stretch(query, rows, stretch, size, scale, scores[at], sums[at], norms[at])
    for sequence in range(count):
        used = -(-min(lengths[sequence], window) // _STRETCH)
        _join(sums[sequence, :used], norms[sequence, :used], outputs[sequence])


@compiled
def _join(sums: Array, norms: Array, outputs: Array) -> None:
    for head in range(len(outputs)):
        peak, weight = _largest(norms[:, head, 0]), np.float32(0)
        for column in range(outputs.shape[1]):
            outputs[head, column] = 0
        for part in range(len(sums)):
            share = simd.exp(norms[part, head, 0] - peak)
            weight += share * norms[part, head, 1]
            for column in range(outputs.shape[1]):
                outputs[head, column] += share * sums[part, head, column]
        for column in range(outputs.shape[1]):
            outputs[head, column] /= weight
