"""LARS with the ratio applied before the momentum: moco, simclr and larc."""

import triton
import triton.language as tl

from toolkit.optim.kernels.cuda import common
from toolkit.optim.kernels.cuda.common import larc_ratio_and_decay, plain_ratio
from toolkit.optim.lars import Scalars

ADAPTS = True
MEASURE_WRITES = 0
APPLY_WRITES = common.WEIGHT | common.FIRST_STATE
LR, DECAY, ADAPT, ETA, MOMENTUM, NESTEROV, LARC, LR_IN_MOMENTUM = common.offsets(
    Scalars, "lr decay adapt eta momentum nesterov larc lr_in_momentum"
)


@triton.jit
def measure(
    w: tl.tensor, g: tl.tensor, m: tl.tensor, v: tl.tensor, s: tl.tensor, results: tl.tensor
) -> tuple:
    decay = tl.where(tl.load(s + LARC) != 0, 0.0, tl.load(s + DECAY))
    return w, g, m, v, w, g + decay * w


@triton.jit
def apply(
    w: tl.tensor, g: tl.tensor, m: tl.tensor, v: tl.tensor, s: tl.tensor, results: tl.tensor
) -> tuple:
    if tl.load(s + LARC) != 0:
        ratio, decay = larc_ratio_and_decay(s, results)
    else:
        ratio = plain_ratio(tl.load(s + ADAPT), tl.load(s + ETA), results)
        decay = tl.load(s + DECAY)
    lr, inside, momentum = tl.load(s + LR), tl.load(s + LR_IN_MOMENTUM) != 0, tl.load(s + MOMENTUM)
    scaled = tl.where(inside, ratio * lr, ratio) * (g + decay * w)
    m = momentum * m + scaled
    step = tl.where(tl.load(s + NESTEROV) != 0, scaled + momentum * m, m)
    return w - tl.where(inside, 1.0, lr) * step, g, m, v, ratio, ratio
