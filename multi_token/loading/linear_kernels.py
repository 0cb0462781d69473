"""A linear layer's product on a CPU, from PyTorch's own kernels. Each is checked against exact arithmetic."""

import contextlib
import functools
import mmap
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from multi_token import compat

_ROTATED_BLOCK = 64
_FLOAT32_NOISE = 1e-6  # About what summing in another order does to a product.
_SLICE_WEIGHTS = 2**19  # So many are widened at a time, which stay in the processor's cache.
_HUGE_WEIGHTS = 2**23
_CHECKED_ROWS = 32  # At each end of a matrix.


@dataclass(frozen=True)
class Part:
    weight: Tensor
    updates: Sequence[tuple[Tensor, Tensor]] = ()  # LoRA's, each the product of two thin matrices.
    lengths: Tensor | None = None  # DoRA's, for each row.


def _empty_rows(height: int, width: int) -> Tensor:
    """A large matrix asks for huge pages: faulting in small ones takes longer than filling them."""
    if height * width < _HUGE_WEIGHTS or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(height, width)
    pages = mmap.mmap(-1, 4 * height * width, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.float32).view(height, width)


class Matrix:
    """The weights of one or more layers, one under another. They are merged and widened only as they are read."""

    def __init__(self, *parts: Part) -> None:
        self.parts = parts
        self.height = sum(len(part.weight) for part in parts)
        self.width = parts[0].weight.shape[1]

    def rows(self, start: int, stop: int) -> Tensor:
        found = _empty_rows(min(stop, self.height) - start, self.width)
        first = 0
        for part in self.parts:
            wanted = slice(max(start - first, 0), max(stop - first, 0))
            rows = found[max(first - start, 0) :][: len(part.weight[wanted])].copy_(part.weight[wanted])
            for up, down in part.updates:
                rows.addmm_(up[wanted], down)
            if part.lengths is not None:
                rows.mul_(part.lengths[wanted, None] / rows.norm(dim=1, keepdim=True))
            first += len(part.weight)
        return found

    def slices(self) -> Iterator[tuple[slice, Tensor]]:
        step = max(1, _SLICE_WEIGHTS // self.width // 64) * 64  # The 4-bit kernel interleaves up to 64 rows.
        for start in range(0, self.height, step):
            yield slice(start, start + step), self.rows(start, start + step)

    def ends(self) -> tuple[list[int], Tensor]:
        """The rows that are checked, and their weights."""
        count = min(_CHECKED_ROWS, self.height)
        last = self.height - count
        weights = torch.cat([self.rows(0, count), self.rows(last, self.height)])
        return [*range(count), *range(last, self.height)], weights


class LinearKernel(ABC):
    rounding: float  # How far its weights may be from the real ones.
    noise = 2e-5  # How far its results may be from exact arithmetic on those weights.

    def __init__(self, matrix: Matrix, bias: Tensor | None) -> None:
        self.bias = bias
        rows, real = matrix.ends()
        self._check(rows, real, self.pack(matrix, rows))

    @abstractmethod
    def pack(self, matrix: Matrix, rows: list[int]) -> Tensor:
        """Returns those rows as they have been rounded."""

    @abstractmethod
    def __call__(self, inputs: Tensor) -> Tensor: ...

    def _check(self, rows: list[int], real: Tensor, rounded: Tensor) -> None:
        """On inputs that no kernel needs to round."""
        levels = _activation_levels() if has_fbgemm() else 1
        steps = torch.randint(-levels, levels + 1, (2, real.shape[1]), generator=torch.Generator().manual_seed(0))
        steps[:, 0] = levels
        inputs = _rotate(steps.float() / 64)
        products = inputs.double() @ rounded.double().T
        exact = products if self.bias is None else products + self.bias[rows]
        is_exact = (self(inputs)[:, rows] - exact).norm() <= self.noise * max(products.norm(), exact.norm())
        if not (is_exact and (rounded - real).norm() <= self.rounding * real.norm() + 1e-7 * real.numel() ** 0.5):
            raise ArithmeticError(f"the results of {type(self).__name__} differ from the plain product's")


class Float32Linear(LinearKernel):
    """oneDNN, with the weights laid out once in the order that it reads them."""

    rounding = 0

    def pack(self, matrix: Matrix, rows: list[int]) -> Tensor:
        self.linear = compat.onednn_linear(weight := matrix.rows(0, matrix.height), self.bias)
        return weight[rows]

    def __call__(self, inputs: Tensor) -> Tensor:
        return self.linear(inputs)


class Float16Linear(LinearKernel):
    """FBGEMM: weights in 16 bits, arithmetic in 32."""

    rounding = 1e-3

    def pack(self, matrix: Matrix, rows: list[int]) -> Tensor:
        rounded = (weight := matrix.rows(0, matrix.height))[rows].half().float()
        self.packed = torch.ops.quantized.linear_prepack_fp16(weight, self.bias)
        self.linear = torch.ops.quantized.linear_dynamic_fp16.op
        return rounded

    def __call__(self, inputs: Tensor) -> Tensor:
        return self.linear(inputs, self.packed)


class Int8Linear(LinearKernel):
    """FBGEMM: weights and activations in 8 bits.

    Language models have a few huge activations, which would take the whole range. A rotation spreads them over their
    block, and is undone in the weights. Each token has its own scale, so its result does not depend on its batch.
    """

    rounding = 0.05

    def pack(self, matrix: Matrix, rows: list[int]) -> Tensor:
        levels = torch.empty(matrix.height, matrix.width, dtype=torch.int8)
        scales = torch.empty(matrix.height, 1)
        for place, weight in matrix.slices():
            weight = _rotate(weight)
            scales[place] = weight.abs().amax(1, True).clamp(min=1e-12) / 127
            levels[place] = weight.div_(scales[place]).round_()
        self.packed = _pack_int8(levels, scales[:, 0])
        self.levels = _activation_levels()
        self.floor = torch.tensor(1e-12)  # A Python number would be wrapped and converted at every call.
        self.linear = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32.op
        return _rotate(levels[rows] * scales[rows])

    def __call__(self, inputs: Tensor) -> Tensor:
        inputs = _rotate(inputs)
        peaks = inputs.abs().amax(-1, keepdim=True).add_(self.floor)
        outputs = self.linear(inputs.div_(peaks), 1 / self.levels, self.levels + 1, self.packed).mul_(peaks)
        return outputs if self.bias is None else outputs.add_(self.bias)


class Int4Linear(LinearKernel):
    """torch's own: rotated weights in 4 bits, with a scale and a middle for each group, and activations in 16."""

    rounding, noise = 0.15, 4e-3

    @staticmethod
    def fits(matrix: Matrix) -> bool:
        return matrix.height % 16 == 0 and matrix.width % 32 == 0

    def pack(self, matrix: Matrix, rows: list[int]) -> Tensor:
        # Small models lose most by rounding, and have memory to spare.
        self.group = 128 if matrix.width >= 4096 and matrix.width % 128 == 0 else 32
        self.packed = torch.empty(matrix.height, matrix.width // 2, dtype=torch.uint8)
        self.scales = torch.empty(matrix.width // self.group, matrix.height, 2, dtype=torch.bfloat16)
        rounded = {}
        for place, weight in matrix.slices():
            groups = _rotate(weight).unflatten(1, (-1, self.group))
            low, high = groups.amin(-1, True), groups.amax(-1, True)
            scale = ((high - low) / 15.6).clamp(min=1e-12).bfloat16().float()  # Cutting the extremes a little pays.
            middle = ((high + low + scale) / 2).bfloat16().float()
            levels = groups.sub_(middle).div_(scale).round_().clamp_(-8, 7)
            self.packed[place] = compat.pack_int4(levels.flatten(1) + 8)
            self.scales[:, place] = torch.cat([scale, middle], -1).transpose(0, 1)
            for index in (row - place.start for row in rows if place.start <= row < place.stop):
                rounded[place.start + index] = (levels[index] * scale[index] + middle[index]).flatten()
        return _rotate(torch.stack([rounded[row] for row in rows]))

    def __call__(self, inputs: Tensor) -> Tensor:
        rows = _rotate(inputs).reshape(-1, inputs.shape[-1]).bfloat16()
        outputs = compat.int4_linear(rows, self.packed, self.group, self.scales).float().view(*inputs.shape[:-1], -1)
        return outputs if self.bias is None else outputs.add_(self.bias)


def make_linear_kernel(matrix: Matrix, bias: Tensor | None, bits: int) -> LinearKernel:
    """Call it inside `fbgemm_engine`."""
    if bits == 4 and Int4Linear.fits(matrix):
        return Int4Linear(matrix, bias)
    if bits <= 8:
        return Int8Linear(matrix, bias)
    # Most models are published in 16 bits. Kept so, they give float32's results from half the memory traffic.
    slices = (weight for _, weight in matrix.slices())
    if bits == 16 or (
        has_fbgemm() and all((part - part.half()).norm() <= _FLOAT32_NOISE * part.norm() for part in slices)
    ):
        return Float16Linear(matrix, bias)
    return Float32Linear(matrix, bias)


def has_fbgemm() -> bool:
    return "fbgemm" in torch.backends.quantized.supported_engines


@contextlib.contextmanager
def fbgemm_engine() -> Iterator[None]:
    engine = torch.backends.quantized.engine
    torch.backends.quantized.engine = "fbgemm" if has_fbgemm() else engine
    try:
        with warnings.catch_warnings(action="ignore"):  # That quantised tensors are deprecated.
            yield
    finally:
        torch.backends.quantized.engine = engine


@functools.cache
def _hadamard(size: int) -> Tensor:
    if size == 1:
        return torch.ones(1, 1)
    with torch.inference_mode(False):
        return torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), _hadamard(size // 2)) / 2**0.5


def _rotate(rows: Tensor) -> Tensor:
    """Its own inverse."""
    shape = rows.shape
    block = min(_ROTATED_BLOCK, shape[-1] & -shape[-1])
    return torch.mm(rows.reshape(-1, block), _hadamard(block)).view(shape)


def _pack_int8(levels: Tensor, scales: Tensor) -> torch.ScriptObject:
    return torch.ops.quantized.linear_prepack(compat.int8_matrix(levels, scales), None)


@functools.cache
def _activation_levels() -> int:
    """All eight bits where the largest product comes out right. Without VNNI, pairs are summed in 16 bits: seven."""
    ones = torch.ones(64, 64)
    packed = _pack_int8((127 * ones).to(torch.int8), ones[0] / 127)
    sums = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32(ones, 1 / 127, 128, packed)
    return 127 if torch.allclose(sums, 64 * ones, rtol=1e-3) else 63
