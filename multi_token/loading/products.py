"""The product of a few tokens with a matrix, whose weights are widened to float32 as they are read.

`scales` has, for each row and group of columns, a scale and an offset in bfloat16.
"""

import numpy as np
from numba import prange, types
from numba.extending import overload

from multi_token.loading.simd import (
    LANES,
    Vector,
    compiled,
    inlined,
    kernel,
    load,
    load_halves,
    prefetch,
    splat,
    store,
    times,
    times_plus,
    total,
)

ROWS, STEP = 4, 2 * LANES  # So many rows and columns are read at once.
Array = np.ndarray
Pair = tuple[Vector, Vector]
Sums = tuple[Vector, Vector, Vector, Vector]
Tile = tuple[Sums, Sums]


@inlined
def _spread(bfloat16: np.uint16) -> Vector:
    return splat(np.uint32(bfloat16 << 16).view(np.float32))


def _widen(weights: Array, scales: Array, row: int, column: int, group: int) -> Pair:
    raise NotImplementedError  # It exists only in compiled code, in the form that fits the weights' type.


@overload(_widen, jit_options={"forceinline": True, "_nrt": False}, strict=False)
def _widen_by_type(weights: types.Array, *_: object) -> object:
    def plain(weights: Array, scales: Array, row: int, column: int, group: int) -> Pair:
        prefetch(weights, row + ROWS, column)
        return load(weights, row, column), load(weights, row, column + LANES)

    def eight_bits(weights: Array, scales: Array, row: int, column: int, group: int) -> Pair:
        prefetch(weights, row + ROWS, column)
        scale = _spread(scales[row, group, 0])
        return times(load(weights, row, column), scale), times(load(weights, row, column + LANES), scale)

    def four_bits(weights: Array, scales: Array, row: int, column: int, group: int) -> Pair:
        prefetch(weights, row + ROWS, column >> 1)
        scale, offset = _spread(scales[row, group, 0]), _spread(scales[row, group, 1])
        low, high = load_halves(weights, row, column >> 1)
        return times_plus(low, scale, offset), times_plus(high, scale, offset)

    return {types.int8: eight_bits, types.uint8: four_bits}.get(weights.dtype, plain)


@inlined
def _added(sum: Vector, weights: Pair, inputs: Array, token: int, column: int) -> Vector:
    sum = times_plus(weights[0], load(inputs, token, column), sum)
    return times_plus(weights[1], load(inputs, token, column + LANES), sum)


@inlined
def _one_token(sums: Sums, inputs: Array, weights: Array, scales: Array, shift: int, token: int, row: int) -> Sums:
    """Adds its products with four rows."""
    first, second, third, fourth = sums
    for column in range(0, inputs.shape[1], STEP):
        group = column >> shift
        first = _added(first, _widen(weights, scales, row, column, group), inputs, token, column)
        second = _added(second, _widen(weights, scales, row + 1, column, group), inputs, token, column)
        third = _added(third, _widen(weights, scales, row + 2, column, group), inputs, token, column)
        fourth = _added(fourth, _widen(weights, scales, row + 3, column, group), inputs, token, column)
    return first, second, third, fourth


@inlined
def _added_for_four(sums: Sums, weights: Pair, inputs: Array, token: int, column: int) -> Sums:
    return (
        _added(sums[0], weights, inputs, token, column),
        _added(sums[1], weights, inputs, token + 1, column),
        _added(sums[2], weights, inputs, token + 2, column),
        _added(sums[3], weights, inputs, token + 3, column),
    )


@inlined
def _four_tokens(sums: Tile, inputs: Array, weights: Array, scales: Array, shift: int, token: int, row: int) -> Tile:
    """Adds their products with two rows."""
    first, second = sums
    for column in range(0, inputs.shape[1], STEP):
        group = column >> shift
        first = _added_for_four(first, _widen(weights, scales, row, column, group), inputs, token, column)
        second = _added_for_four(second, _widen(weights, scales, row + 1, column, group), inputs, token, column)
    return first, second


@inlined
def dot(first: Array, first_row: int, second: Array, second_row: int) -> float:
    sum = np.float32(0)
    whole = first.shape[1] // LANES * LANES
    sums = splat(0)
    for column in range(0, whole, LANES):
        sums = times_plus(load(first, first_row, column), load(second, second_row, column), sums)
    for column in range(whole, first.shape[1]):
        sum += first[first_row, column] * second[second_row, column]
    return sum + total(sums)


@compiled
def _rows(
    inputs: Array, weights: Array, scales: Array, shift: int, thin: Array, up: Array, outputs: Array, row: int
) -> None:
    """Four rows of the weights, and of `up`."""
    tokens, zeros = len(inputs), (splat(0), splat(0), splat(0), splat(0))
    whole = thin[:, :0] if thin.shape[1] % STEP else thin[:, : thin.shape[1]]  # A rank that vectors fit.
    for token in range(0, tokens - 3, 4):
        for pair in range(row, row + ROWS, 2):
            tile = _four_tokens((zeros, zeros), inputs, weights, scales, shift, token, pair)
            first, second = _four_tokens(tile, whole, up, scales, shift, token, pair)
            for place in range(4):
                outputs[token + place, pair] = total(first[place])
                outputs[token + place, pair + 1] = total(second[place])
    for token in range(tokens - tokens % 4, tokens):
        sums = _one_token(zeros, inputs, weights, scales, shift, token, row)
        for place, sum in enumerate(_one_token(sums, whole, up, scales, shift, token, row)):
            outputs[token, row + place] = total(sum)
    for token in range(tokens if thin.shape[1] % STEP else 0):
        for place in range(row, row + ROWS):
            outputs[token, place] += dot(thin, token, up, place)


@kernel
def multiply(
    given: Array, outputs: Array, weights: Array, scales: Array, shift: int, up: Array, down: Array, scale: float
) -> None:
    """given @ (weights + scale * up @ down).T, where a group has 2 ** `shift` columns."""
    inputs = given.copy()  # numba aligns it to a vector, and numpy does not.
    thin, nothing = np.empty((len(inputs), len(down)), np.float32), np.empty((len(inputs), 0), np.float32)
    for rank in range(0, len(down) - ROWS + 1, ROWS):
        _rows(inputs, down, scales, shift, nothing, nothing, thin, rank)
    for token in range(len(inputs)):
        for rank in range(len(down)):
            is_left = rank >= len(down) - len(down) % ROWS
            thin[token, rank] = scale * (dot(inputs, token, down, rank) if is_left else thin[token, rank])
    for block in prange(len(weights) // ROWS):
        _rows(inputs, weights, scales, shift, thin, up, outputs, int(block) * ROWS)
    if len(weights) % ROWS:
        _rows(inputs, weights, scales, shift, thin, up, outputs, len(weights) - ROWS)


@kernel
def widen(weights: Array, scales: Array, shift: int, outputs: Array) -> None:
    for row in prange(len(outputs)):
        for column in range(0, outputs.shape[1], STEP):
            low, high = _widen(weights, scales, int(row), column, column >> shift)
            store(outputs, row, column, low)
            store(outputs, row, column + LANES, high)


@compiled
def rms_norm(inputs: Array, weight: Array, epsilon: float, outputs: Array) -> None:
    for token in range(len(inputs)):
        factor = np.float32(1 / np.sqrt(dot(inputs, token, inputs, token) / len(weight) + epsilon))
        for column in range(len(weight)):
            outputs[token, column] = inputs[token, column] * factor * weight[column]
