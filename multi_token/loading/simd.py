"""Vectors of eight floats for numba, which compiles our CPU kernels for the processor at hand.

Left to itself the compiler would not keep a tile of sums in registers, nor widen weights as it loads them.
"""

import contextlib
import os
import threading
from collections.abc import Callable
from types import FunctionType
from typing import TypeVar, cast

import numba
import numpy as np
import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

Function = TypeVar("Function", bound=Callable[..., object])
LANES = 8
_FLOATS, _INT = ir.VectorType(ir.FloatType(), LANES), ir.IntType(32)
_INTS = ir.VectorType(_INT, LANES)
_OPTIONS = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy"}  # A NaN must stay one.
# A prefetch that passes the caches by helps on AMD's processors, and halves the speed on Intel's.
_LOCALITY = 0 if binding.get_host_cpu_name().startswith("znver") else 3
_threads = threading.local()


class Vector(types.Type):
    pass


_VECTOR = Vector("Vector")
register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _cached(function: Function, **options: object) -> Function:
    dispatcher = numba.njit(**_OPTIONS, **options)(function)
    with contextlib.suppress(RuntimeError):  # No folder can be written, as in a read-only container.
        dispatcher.enable_caching()
    return cast(Function, dispatcher)


def kernel(function: Function) -> Function:
    """It keeps the GIL, since one of numba's thread pools cannot be used by two threads at once."""
    only_prange = dict.fromkeys(("comprehension", "numpy", "reduction", "setitem", "stencil", "fusion"), False)
    threaded = _cached(function, parallel=only_prange)
    # numba ends a forked child that uses OpenMP's threads. Its cache tells two builds apart only by their names.
    renamed = FunctionType(function.__code__, function.__globals__)
    renamed.__qualname__ += "_serial"
    serial, first_process = _cached(renamed), os.getpid()
    return cast(Function, lambda *arguments: (threaded if os.getpid() == first_process else serial)(*arguments))


def compiled(function: Function) -> Function:
    """For code that allocates nothing, and so need not count references to its arrays."""
    return _cached(function, _nrt=False)


def inlined(function: Function) -> Function:
    return cast(Function, numba.njit(forceinline=True, **_OPTIONS, _nrt=False)(function))


@inlined
def exp(power: np.float32) -> np.float32:
    """To float32's precision. The compiler can vectorise it, which it cannot do with the C library's."""
    bounded = np.float32(-87) if power < -87 else np.float32(87) if power > 87 else power
    twos = np.floor(bounded * np.float32(1.4426950409) + np.float32(0.5))
    rest, series = bounded - twos * np.float32(0.6931471806), np.float32(1)
    for order in range(7, 0, -1):
        series = np.float32(1) + series * rest * np.float32(1 / order)
    return series * np.int32((np.int32(twos) + 127) << 23).view(np.float32)


def use_torchs_threads() -> None:
    """Call it before a kernel. Where both use OpenMP they then share one team of workers."""
    if (wanted := torch.get_num_threads()) != getattr(_threads, "count", None):
        numba.set_num_threads(min(wanted, numba.config.NUMBA_NUM_THREADS))
        if torch.get_num_threads() != wanted:  # numba resets it as it starts.
            torch.set_num_threads(wanted)
        _threads.count = wanted


Arguments = list[ir.Value]
Emitter = Callable[[ir.IRBuilder, Arguments], ir.Value | None]
Intrinsic = tuple[object, Callable[..., ir.Value]]


def _emitting(result: types.Type, kinds: tuple[types.Type, ...], emit: Emitter) -> Intrinsic:
    """An array, a row and a column at the start of the arguments reach `emit` as one pointer."""

    def generate(context: types.Type, builder: ir.IRBuilder, _: object, values: Arguments) -> ir.Value:
        if isinstance(kinds[0], types.Array):
            array = context.make_array(kinds[0])(context, builder, values[0])
            values = [cgutils.get_item_pointer(context, builder, kinds[0], array, values[1:3]), *values[3:]]
        return emit(builder, values) or context.get_dummy_value()

    return result(*kinds), generate


def _as_vector(builder: ir.IRBuilder, pointer: ir.Value, element: ir.Type) -> ir.Value:
    return builder.load(builder.bitcast(pointer, ir.VectorType(element, LANES).as_pointer()), align=1)


def _call(builder: ir.IRBuilder, name: str, result: ir.Type, values: Arguments, **options: object) -> ir.Value:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values, **options)


@intrinsic
def load(_: object, array: types.Array, row: types.Integer, column: types.Integer) -> Intrinsic:
    """From float32 or int8. numpy has no bfloat16, so uint16 stands for it, and int16 for float16."""

    def emit(builder: ir.IRBuilder, values: Arguments) -> ir.Value:
        if array.dtype == types.uint16:
            bits = builder.zext(_as_vector(builder, values[0], ir.IntType(16)), _INTS)
            return builder.bitcast(builder.shl(bits, _INTS([16] * LANES)), _FLOATS)
        if array.dtype == types.int16:
            return builder.fpext(_as_vector(builder, values[0], ir.HalfType()), _FLOATS)
        if array.dtype == types.int8:
            return builder.sitofp(_as_vector(builder, values[0], ir.IntType(8)), _FLOATS)
        return _as_vector(builder, values[0], ir.FloatType())

    return _emitting(_VECTOR, (array, types.intp, types.intp), emit)


@intrinsic
def load_halves(_: object, array: types.Array, row: types.Integer, column: types.Integer) -> Intrinsic:
    """The low four bits of eight bytes, and then the high four."""

    def emit(builder: ir.IRBuilder, values: Arguments) -> ir.Value:
        both = builder.zext(_as_vector(builder, values[0], ir.IntType(8)), _INTS)
        halves = builder.and_(both, _INTS([15] * LANES)), builder.lshr(both, _INTS([4] * LANES))
        return cgutils.pack_array(builder, [builder.sitofp(half, _FLOATS) for half in halves])

    return _emitting(types.UniTuple(_VECTOR, 2), (array, types.intp, types.intp), emit)


@intrinsic
def store(_: object, array: types.Array, row: types.Integer, column: types.Integer, vector: Vector) -> Intrinsic:
    def emit(builder: ir.IRBuilder, values: Arguments) -> None:
        builder.store(values[1], builder.bitcast(values[0], _FLOATS.as_pointer()), align=1)

    return _emitting(types.void, (array, types.intp, types.intp, vector), emit)


@intrinsic
def prefetch(_: object, array: types.Array, row: types.Integer, column: types.Integer) -> Intrinsic:
    """It may point past the end."""

    def emit(builder: ir.IRBuilder, values: Arguments) -> None:
        address = builder.bitcast(values[0], cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, _INT(0), _INT(_LOCALITY), _INT(1)])

    return _emitting(types.void, (array, types.intp, types.intp), emit)


@intrinsic
def splat(_: object, number: types.Number) -> Intrinsic:
    def emit(builder: ir.IRBuilder, values: Arguments) -> ir.Value:
        first = builder.insert_element(_FLOATS(None), values[0], _INT(0))
        return builder.shuffle_vector(first, first, _INTS(None))

    return _emitting(_VECTOR, (types.float32,), emit)


@intrinsic
def times(_: object, first: Vector, second: Vector) -> Intrinsic:
    return _emitting(_VECTOR, (first, second), lambda builder, values: builder.fmul(*values))


@intrinsic
def times_plus(_: object, first: Vector, second: Vector, added: Vector) -> Intrinsic:
    name = f"llvm.fmuladd.v{LANES}f32"
    return _emitting(_VECTOR, (first, second, added), lambda builder, values: _call(builder, name, _FLOATS, values))


@intrinsic
def total(_: object, vector: Vector) -> Intrinsic:
    def emit(builder: ir.IRBuilder, values: Arguments) -> ir.Value:
        start, name = ir.FloatType()(-0.0), f"llvm.vector.reduce.fadd.v{LANES}f32"
        return _call(builder, name, ir.FloatType(), [start, values[0]], fastmath=("reassoc",))

    return _emitting(types.float32, (vector,), emit)
