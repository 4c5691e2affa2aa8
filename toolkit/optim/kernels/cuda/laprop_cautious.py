"""LaProp with caution: the first pass updates the moments and counts the agreeing signs."""

import triton
import triton.language as tl

from toolkit.optim import laprop
from toolkit.optim.kernels.cuda import common
from toolkit.optim.kernels.cuda.laprop import update_moments

ADAPTS = False
MEASURE_WRITES = common.FIRST_STATE | common.SECOND_STATE
APPLY_WRITES = common.WEIGHT
STEP_SIZE, SHRINK, SIZE = common.offsets(laprop.Scalars, "step_size shrink size")
MIN_AGREEMENT = tl.constexpr(laprop.MIN_AGREEMENT)


@triton.jit
def _agreement(m: tl.tensor, g: tl.tensor) -> tl.tensor:
    return (((m > 0) & (g > 0)) | ((m < 0) & (g < 0))).to(tl.float32)


@triton.jit
def measure(
    w: tl.tensor, g: tl.tensor, m: tl.tensor, v: tl.tensor, s: tl.tensor, results: tl.tensor
) -> tuple:
    m, v = update_moments(g, m, v, s)
    agree = _agreement(m, g)
    return w, g, m, v, agree, agree


@triton.jit
def apply(
    w: tl.tensor, g: tl.tensor, m: tl.tensor, v: tl.tensor, s: tl.tensor, results: tl.tensor
) -> tuple:
    agree = tl.maximum(tl.load(results).to(tl.float32) / tl.load(s + SIZE), MIN_AGREEMENT)
    step = m * _agreement(m, g)  # a product, so that NaN shows
    return (w - tl.load(s + STEP_SIZE) / agree * step) * tl.load(s + SHRINK), g, m, v, 1.0, 1.0
