"""Adamax."""

import triton
import triton.language as tl

from toolkit.optim.adamax import Scalars
from toolkit.optim.kernels.cuda import common

ADAPTS = False
APPLY_WRITES = common.WEIGHT | common.FIRST_STATE | common.SECOND_STATE
BETA1, M_GAIN, BETA2, EPS, STEP_SIZE, SHRINK = common.offsets(
    Scalars, "beta1 m_gain beta2 eps step_size shrink"
)


@triton.jit
def apply(
    w: tl.tensor, g: tl.tensor, m: tl.tensor, u: tl.tensor, s: tl.tensor, results: tl.tensor
) -> tuple:
    m = tl.load(s + BETA1) * m + tl.load(s + M_GAIN) * g
    u = tl.maximum(tl.load(s + BETA2) * u, tl.abs(g), propagate_nan=tl.PropagateNan.ALL)
    step = tl.load(s + STEP_SIZE) * (m / (u + tl.load(s + EPS)))
    return w * tl.load(s + SHRINK) - step, g, m, u, 1.0, 1.0
