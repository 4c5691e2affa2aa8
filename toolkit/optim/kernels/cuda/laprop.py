"""LaProp."""

import triton
import triton.language as tl

from toolkit.optim.kernels.cuda import common
from toolkit.optim.laprop import Scalars

ADAPTS = False
APPLY_WRITES = common.WEIGHT | common.FIRST_STATE | common.SECOND_STATE
BETA1, M_GAIN, BETA2, V_GAIN, V_DEBIAS, EPS, STEP_SIZE, SHRINK = common.offsets(
    Scalars, "beta1 m_gain beta2 v_gain v_debias eps step_size shrink"
)


@triton.jit
def update_moments(g: tl.tensor, m: tl.tensor, v: tl.tensor, s: tl.tensor) -> tuple:
    v = tl.load(s + BETA2) * v + tl.load(s + V_GAIN) * g * g
    scale = tl.sqrt_rn(v * tl.load(s + V_DEBIAS)) + tl.load(s + EPS)
    return tl.load(s + BETA1) * m + tl.load(s + M_GAIN) * (g / scale), v


@triton.jit
def apply(
    w: tl.tensor, g: tl.tensor, m: tl.tensor, v: tl.tensor, s: tl.tensor, results: tl.tensor
) -> tuple:
    m, v = update_moments(g, m, v, s)
    return (w - tl.load(s + STEP_SIZE) * m) * tl.load(s + SHRINK), g, m, v, 1.0, 1.0
