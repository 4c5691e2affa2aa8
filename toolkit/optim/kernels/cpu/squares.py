"""Sums of squares as exact as float64's, from float32 arithmetic."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray, types
from numba.core import cgutils
from numba.extending import intrinsic

from toolkit.optim.kernels.cpu.compiling import helper

# Independent running sums, which the compiler turns into vectors.
LANES = 64
# Outside these bounds a sum's squares may have underflowed or overflowed, and are scaled.
_TINY, _HUGE = 2.0**-60, 2.0**120
_UP, _DOWN = np.float32(2.0**80), np.float32(2.0**-72)


@intrinsic
def _on_the_stack(context: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return cgutils.alloca_once(builder, context.get_value_type(types.float32), 4 * LANES)

    return types.CPointer(types.float32)(), generate


@intrinsic
def _plus_square(context: Any, addend: Any, value: Any) -> Any:
    """addend + value², rounded once."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        addend, value = values
        kind = ir.FunctionType(value.type, [value.type] * 3)
        fused = builder.module.declare_intrinsic("llvm.fmuladd", [value.type], kind)
        return builder.call(fused, [value, value, addend])

    return types.float32(types.float32, types.float32), generate


@helper
def _add(sums: Any, row: int, lane: int, value: Any) -> None:
    """Add to a row of sums. The next row collects what rounding took from this one."""
    before = sums[row, lane]
    sums[row, lane] = after = _plus_square(before, value)
    sums[row + 1, lane] += _plus_square(before - after, value)


@helper
def _add_pair(sums: Any, lane: int, values: Any, first_scale: Any, second_scale: Any) -> None:
    _add(sums, 0, lane, values[0] * first_scale)
    _add(sums, 2, lane, values[1] * second_scale)


@helper
def _sweep(pair: Any, arguments: Any, n: int, first_scale: Any, second_scale: Any) -> Any:
    sums = carray(_on_the_stack(), (4, LANES))
    for lane in range(min(n, LANES)):
        sums[0, lane] = sums[1, lane] = sums[2, lane] = sums[3, lane] = 0
    whole = n - n % LANES
    for start in range(0, whole, LANES):
        for lane in range(LANES):
            _add_pair(sums, lane, pair(arguments, start + lane), first_scale, second_scale)
    for lane in range(n - whole):
        _add_pair(sums, lane, pair(arguments, whole + lane), first_scale, second_scale)
    first_sum = second_sum = 0.0
    for lane in range(min(n, LANES)):
        first_sum += np.float64(sums[0, lane]) + np.float64(sums[1, lane])
        second_sum += np.float64(sums[2, lane]) + np.float64(sums[3, lane])
    return first_sum / np.float64(first_scale) ** 2, second_sum / np.float64(second_scale) ** 2


@helper
def _scale_for(total: float) -> Any:
    return _UP if total < _TINY else np.float32(1) if total < _HUGE else _DOWN


@helper
def sum_squares(pair: Any, again: Any, arguments: Any, n: int, results: Any) -> None:
    """Sum the squares of both values of `pair(arguments, i)`, for i below n.

    `again` gives the same values without side effects, for a chunk that needs scaling.
    """
    one = np.float32(1)
    first, second = _sweep(pair, arguments, n, one, one)
    first_scale, second_scale = _scale_for(first), _scale_for(second)
    if first_scale != one or second_scale != one:
        first, second = _sweep(again, arguments, n, first_scale, second_scale)
    results[0], results[1] = first, second
