"""LARSWrapper's scaling of the gradients."""

import triton
import triton.language as tl

from toolkit.optim.kernels.cuda import common
from toolkit.optim.kernels.cuda.common import larc_ratio_and_decay
from toolkit.optim.kernels.cuda.lars import measure

__all__ = ["apply", "measure"]
ADAPTS = True
MEASURE_WRITES = 0
APPLY_WRITES = common.GRAD


@triton.jit
def apply(
    w: tl.tensor, g: tl.tensor, m: tl.tensor, v: tl.tensor, s: tl.tensor, results: tl.tensor
) -> tuple:
    ratio, decay = larc_ratio_and_decay(s, results)
    return w, ratio * (g + decay * w), m, v, ratio, ratio
