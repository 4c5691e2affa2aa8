"""LAMB: the first pass updates the moments, and the second derives the direction again."""

import triton
import triton.language as tl

from toolkit.optim.kernels.cuda import common
from toolkit.optim.kernels.cuda.common import plain_ratio
from toolkit.optim.lamb import Scalars

ADAPTS = True
MEASURE_WRITES = common.FIRST_STATE | common.SECOND_STATE
APPLY_WRITES = common.WEIGHT
LR, DECAY, ADAPT, BETA1, M_GAIN, M_DEBIAS, BETA2, V_GAIN, V_DEBIAS, EPS = common.offsets(
    Scalars, "lr decay adapt beta1 m_gain m_debias beta2 v_gain v_debias eps"
)


@triton.jit
def _direction(w: tl.tensor, m: tl.tensor, v: tl.tensor, s: tl.tensor) -> tl.tensor:
    scale = tl.sqrt_rn(v * tl.load(s + V_DEBIAS)) + tl.load(s + EPS)
    return m * tl.load(s + M_DEBIAS) / scale + tl.load(s + DECAY) * w


@triton.jit
def measure(
    w: tl.tensor, g: tl.tensor, m: tl.tensor, v: tl.tensor, s: tl.tensor, results: tl.tensor
) -> tuple:
    m = tl.load(s + BETA1) * m + tl.load(s + M_GAIN) * g
    v = tl.load(s + BETA2) * v + tl.load(s + V_GAIN) * g * g
    return w, g, m, v, w, _direction(w, m, v, s)


@triton.jit
def apply(
    w: tl.tensor, g: tl.tensor, m: tl.tensor, v: tl.tensor, s: tl.tensor, results: tl.tensor
) -> tuple:
    ratio = plain_ratio(tl.load(s + ADAPT), 1.0, results)
    scale = tl.load(s + LR) * ratio
    return w - scale * _direction(w, m, v, s), g, m, v, ratio, ratio
