"""Helpers of the Triton rules: access to scalars, and trust ratios."""

from typing import Any

import triton
import triton.language as tl

from toolkit.optim import lars

# Bits of MEASURE_WRITES and APPLY_WRITES.
WEIGHT, GRAD, FIRST_STATE, SECOND_STATE = (tl.constexpr(1 << bit) for bit in range(4))


def offsets(scalars: Any, names: str) -> list[Any]:
    """The places of the named scalars in a row of the table."""
    return [tl.constexpr(scalars._fields.index(name)) for name in names.split()]


LR, DECAY, ADAPT, ETA, EPS, CLIP = offsets(lars.Scalars, "lr decay adapt eta eps clip")


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _wide_power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 1023).to(tl.int64) << 52).to(tl.float64, bitcast=True)


@triton.jit
def sum_of_squares(values: tl.tensor) -> tl.tensor:
    """A block's sum of squares. Only the result is float64, at which consumer GPUs are slow.

    The block is scaled to about 1 first, lest its squares leave float32's range.
    """
    exponent = (tl.max(tl.abs(values)).to(tl.int32, bitcast=True) >> 23 & 0xFF) - 127
    exponent = tl.minimum(exponent, 126)
    scaled = values * _power_of_two(-exponent)
    return tl.sum(scaled * scaled).to(tl.float64) * _wide_power_of_two(2 * exponent)


@triton.jit
def _root(total: tl.tensor) -> tl.tensor:
    """The float32 root of a float64 sum, which may itself be beyond float32's range."""
    half = ((total.to(tl.int64, bitcast=True) >> 52 & 0x7FF).to(tl.int32) - 1023) >> 1
    half = tl.minimum(tl.maximum(half, -126), 127)
    return tl.sqrt_rn((total * _wide_power_of_two(-2 * half)).to(tl.float32)) * _power_of_two(half)


@triton.jit
def plain_ratio(adapt: tl.tensor, eta: tl.tensor, results: tl.tensor) -> tl.tensor:
    """η‖w‖/‖d‖."""
    weight_norm, step_norm = _root(tl.load(results)), _root(tl.load(results + 1))
    adapted = (adapt != 0) & (weight_norm != 0) & (step_norm != 0)
    return tl.where(adapted, eta * weight_norm / tl.where(adapted, step_norm, 1.0), 1.0)


@triton.jit
def larc_ratio_and_decay(s: tl.tensor, results: tl.tensor) -> tuple:
    """η‖w‖/(‖g‖ + λ‖w‖ + ε), and the λ that goes with it."""
    weight_norm, grad_norm = _root(tl.load(results)), _root(tl.load(results + 1))
    lr, decay, adapt = tl.load(s + LR), tl.load(s + DECAY), tl.load(s + ADAPT) != 0
    adapted = adapt & (weight_norm != 0) & (grad_norm != 0)
    bound = tl.where(adapted, grad_norm + decay * weight_norm + tl.load(s + EPS), 1.0)
    ratio = tl.load(s + ETA) * weight_norm / bound
    clipped = tl.where((lr == 0) | (ratio >= lr), 1.0, ratio / tl.where(lr == 0, 1.0, lr))
    ratio = tl.where(tl.load(s + CLIP) != 0, clipped, ratio)
    return tl.where(adapted, ratio, 1.0), tl.where(adapted == adapt, decay, 0.0)
