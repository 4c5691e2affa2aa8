"""What the rules share: access to scalars, and trust ratios."""

from typing import Any

import triton
import triton.language as tl

from toolkit.optim import lars

# Bits of MEASURE_WRITES and APPLY_WRITES.
WEIGHT, GRAD, FIRST_STATE, SECOND_STATE = (tl.constexpr(1 << bit) for bit in range(4))


def offsets(scalars: Any, names: str) -> list[Any]:
    """Where the named scalars lie in a row of the table."""
    return [tl.constexpr(scalars._fields.index(name)) for name in names.split()]


LR, DECAY, ADAPT, ETA, EPS, CLIP = offsets(lars.Scalars, "lr decay adapt eta eps clip")


@triton.jit
def square(values: tl.tensor) -> tl.tensor:
    # float64 neither drifts nor underflows.
    wide = values.to(tl.float64)
    return wide * wide


@triton.jit
def plain_ratio(adapt: tl.tensor, eta: tl.tensor, results: tl.tensor) -> tl.tensor:
    """η‖w‖/‖d‖."""
    weight_norm, step_norm = tl.sqrt(tl.load(results)), tl.sqrt(tl.load(results + 1))
    adapted = (adapt != 0) & (weight_norm != 0) & (step_norm != 0)
    return tl.where(adapted, eta * weight_norm / tl.where(adapted, step_norm, 1.0), 1.0)


@triton.jit
def larc_ratio_and_decay(s: tl.tensor, results: tl.tensor) -> tuple:
    """η‖w‖/(‖g‖ + λ‖w‖ + ε), and the λ that goes with it."""
    weight_norm, grad_norm = tl.sqrt(tl.load(results)), tl.sqrt(tl.load(results + 1))
    lr, decay, adapt = tl.load(s + LR), tl.load(s + DECAY), tl.load(s + ADAPT) != 0
    adapted = adapt & (weight_norm != 0) & (grad_norm != 0)
    bound = tl.where(adapted, grad_norm + decay * weight_norm + tl.load(s + EPS), 1.0)
    ratio = tl.load(s + ETA) * weight_norm / bound
    clipped = tl.where((lr == 0) | (ratio >= lr), 1.0, ratio / tl.where(lr == 0, 1.0, lr))
    ratio = tl.where(tl.load(s + CLIP) != 0, clipped, ratio)
    return tl.where(adapted, ratio, 1.0), tl.where(adapted == adapt, decay, 0.0)
