"""A linear layer on a CPU, with its weights in 32, 16, 8 or 4 bits. Its arithmetic is always in float32."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from multi_token.loading import products, simd

_ROTATED_BLOCK = 64
_SLICE_WEIGHTS = 2**19  # So many are widened at a time, which stay in the processor's cache.
_SLICE_ROWS = 256  # With fewer, torch's product slows down.
_MANY_TOKENS = 64  # From here on torch's own product is quicker, although the weights must be widened for it.
_AS_INTEGERS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}
_NO_FACTOR, _NO_SCALES = np.zeros((0, 0), np.float32), np.zeros((0, 0, 0), np.uint16)


class Update(NamedTuple):
    """LoRA's: scale * up @ down."""

    up: Tensor
    down: Tensor
    scale: float


@dataclass(frozen=True)
class Matrix:
    """A layer's weights. They are merged and widened only as they are read."""

    weight: Tensor
    updates: Sequence[Update] = ()
    lengths: Tensor | None = None  # DoRA's, for each row.

    @property
    def fits(self) -> bool:
        return len(self.weight) >= products.ROWS and not self.weight.shape[1] % products.STEP

    @property
    def is_read_in_place(self) -> bool:
        return self.fits and len(self.updates) <= 1 and self.lengths is None

    def rows(self, place: slice) -> Tensor:
        rows = self.weight[place].to(torch.float32, copy=True)
        for up, down, scale in self.updates:
            rows.addmm_(up[place], down, alpha=scale)
        return rows if self.lengths is None else rows.mul_(self.lengths[place, None] / rows.norm(dim=1, keepdim=True))

    def slices(self) -> Iterator[tuple[slice, Tensor]]:
        step = max(1, _SLICE_WEIGHTS // self.weight.shape[1])
        for start in range(0, len(self.weight), step):
            yield slice(start, start + step), self.rows(slice(start, start + step))


class LinearKernel:
    """In 32 and 16 bits a plain LoRA adapter stays apart, since merging it would fill all 32 bits of each weight.

    `in_place` reads the layer's own tensors, and so follows them as they learn.
    """

    def __init__(self, matrix: Matrix, bias: Tensor | None, bits: int, *, in_place: bool = False) -> None:
        self.height, self.width = matrix.weight.shape
        self.bias = None if bias is None else bias.numpy()
        self.scales, self.shift, self.update = _NO_SCALES, 0, None
        self.fits = matrix.fits
        self.is_rotated = self.fits and bits == 4
        if self.fits and bits <= 8:
            self.weight = self._quantised(matrix, bits)
        elif matrix.is_read_in_place:
            self.weight, self.update = matrix.weight.contiguous(), next(iter(matrix.updates), None)
        else:
            self.weight = matrix.rows(slice(None))
        if self.fits and self.weight.dtype == torch.float32 and not in_place:
            self.weight = _narrowed(self.weight, exactly=bits == 32)
        weights = self.weight.view(_AS_INTEGERS.get(self.weight.dtype, self.weight.dtype)).numpy()
        up, down = (factor.contiguous().numpy() for factor in self.update[:2]) if self.update else (_NO_FACTOR,) * 2
        self.operands = weights, self.scales, self.shift, up, down, float(self.update.scale if self.update else 0)

    def __call__(self, inputs: Tensor) -> Tensor:
        if not self.fits:
            return functional.linear(inputs, self.weight, None if self.bias is None else torch.from_numpy(self.bias))
        simd.use_torchs_threads()
        given = inputs.numpy(force=True)
        found = self.product(np.ascontiguousarray(given.reshape(-1, self.width)))
        return torch.from_numpy(found.reshape(*given.shape[:-1], self.height))

    def product(self, rows: np.ndarray) -> np.ndarray:
        """For a layer that `fits`."""
        if self.is_rotated:
            rows = _rotate(torch.from_numpy(rows)).numpy()
        outputs = np.empty((len(rows), self.height), np.float32)
        if len(rows) < _MANY_TOKENS:
            products.multiply(rows, outputs, *self.operands)
        else:
            self._multiply_in_torch(torch.from_numpy(rows), torch.from_numpy(outputs))
        return outputs if self.bias is None else np.add(outputs, self.bias, outputs)

    @torch.autocast("cpu", enabled=False)
    def _multiply_in_torch(self, rows: Tensor, outputs: Tensor) -> None:
        if self.weight.dtype == torch.float32:
            torch.mm(rows, self.weight.T, out=outputs)
        else:
            wide = torch.empty(min(self.height, max(_SLICE_ROWS, _SLICE_WEIGHTS // self.width)), self.width)
            for start in range(0, self.height, len(wide)):
                place, part = slice(start, start + len(wide)), wide[: self.height - start]
                products.widen(self.operands[0][place], self.scales[place], self.shift, part.numpy())
                torch.mm(rows, part.T, out=outputs[:, place])
        if self.update:
            outputs.addmm_(rows @ self.update.down.T, self.update.up.T, alpha=self.update.scale)

    def _quantised(self, matrix: Matrix, bits: int) -> Tensor:
        # Small models lose most by rounding, and have memory to spare.
        group = min(128 if self.width >= 4096 else 32, self.width & -self.width)
        height, self.shift = self.height, group.bit_length() - 1
        levels = torch.empty(height, self.width * bits // 8, dtype=torch.int8 if bits == 8 else torch.uint8)
        scales = torch.empty(height, self.width // group, 1 if bits == 8 else 2, dtype=torch.bfloat16)
        for place, weight in matrix.slices():
            groups = (_rotate(weight) if self.is_rotated else weight).unflatten(1, (-1, group))
            levels[place], scales[place] = _in_eight_bits(groups) if bits == 8 else _in_four_bits(groups)
        self.scales = scales.view(torch.uint16).numpy()
        return levels

    def check(self, matrix: Matrix, bits: int) -> None:
        """Against the plain product of its last rows, within what rounding the weights can do."""
        inputs = torch.randn(21, self.width, generator=torch.Generator().manual_seed(0))
        exact = inputs.double() @ matrix.rows(last := slice(-64, None)).double().T
        found = self(inputs)[:, last] - (0 if self.bias is None else torch.from_numpy(self.bias[last]))
        allowed = {32: 2e-5, 16: 1e-3, 8: 0.02, 4: 0.15}[bits] * exact.norm() + 1e-5 * exact.numel() ** 0.5
        if not (found - exact).norm() <= allowed:
            raise ArithmeticError(f"the results of a {bits}-bit kernel differ from the plain product's")


def _narrowed(weight: Tensor, *, exactly: bool) -> Tensor:
    """Most models are published in 16 bits. Kept so, they give float32's results from half the memory traffic."""
    for dtype in (torch.bfloat16, torch.float16):
        if all(rows.to(dtype).float().equal(rows) for rows in weight.split(256)):
            return weight.to(dtype)
    return weight if exactly else weight.half()


def _in_eight_bits(groups: Tensor) -> tuple[Tensor, Tensor]:
    scale = (groups.abs().amax(-1, True) / 127).clamp(min=1e-12).bfloat16()
    return groups.div_(scale).round_().clamp_(-127, 127).flatten(1), scale


def _in_four_bits(groups: Tensor) -> tuple[Tensor, Tensor]:
    low, high = groups.amin(-1, True), groups.amax(-1, True)
    scale = ((high - low) / 15.6).clamp(min=1e-12).bfloat16()  # Cutting the extremes a little pays.
    offset = ((high + low - 15 * scale.float()) / 2).bfloat16()
    halves = groups.sub_(offset).div_(scale).round_().clamp_(0, 15).view(len(groups), -1, 2, simd.LANES)
    return (halves[:, :, 0] + 16 * halves[:, :, 1]).flatten(1), torch.cat([scale, offset], -1)


@functools.cache
def _hadamard(size: int) -> Tensor:
    if size == 1:
        return torch.ones(1, 1)
    with torch.inference_mode(False):
        return torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), _hadamard(size // 2)) / 2**0.5


def _rotate(rows: Tensor) -> Tensor:
    """Spreads a large weight over its block, where it would take all of a group's 16 levels. It is its own inverse."""
    block = min(_ROTATED_BLOCK, rows.shape[-1] & -rows.shape[-1])
    return torch.mm(rows.reshape(-1, block), _hadamard(block)).view(rows.shape)
