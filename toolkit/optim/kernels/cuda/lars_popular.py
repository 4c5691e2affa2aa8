"""LARS with the ratio applied after the momentum: simclr_popular."""

import triton
import triton.language as tl

from toolkit.optim.kernels.cuda import common
from toolkit.optim.kernels.cuda.common import plain_ratio
from toolkit.optim.lars import Scalars

ADAPTS = True
MEASURE_WRITES = 0
APPLY_WRITES = common.WEIGHT | common.FIRST_STATE
LR, DECAY, ADAPT, ETA, MOMENTUM, NESTEROV = common.offsets(
    Scalars, "lr decay adapt eta momentum nesterov"
)


@triton.jit
def _momentum_and_step(w: tl.tensor, g: tl.tensor, m: tl.tensor, s: tl.tensor) -> tuple:
    decayed = g + tl.load(s + DECAY) * w
    m = tl.load(s + MOMENTUM) * m + decayed
    return m, tl.where(tl.load(s + NESTEROV) != 0, decayed + tl.load(s + MOMENTUM) * m, m)


@triton.jit
def measure(
    w: tl.tensor, g: tl.tensor, m: tl.tensor, v: tl.tensor, s: tl.tensor, results: tl.tensor
) -> tuple:
    _, step = _momentum_and_step(w, g, m, s)
    return w, g, m, v, w, step


@triton.jit
def apply(
    w: tl.tensor, g: tl.tensor, m: tl.tensor, v: tl.tensor, s: tl.tensor, results: tl.tensor
) -> tuple:
    ratio = plain_ratio(tl.load(s + ADAPT), tl.load(s + ETA), results)
    m, step = _momentum_and_step(w, g, m, s)
    return w - tl.load(s + LR) * ratio * step, g, m, v, ratio, ratio
