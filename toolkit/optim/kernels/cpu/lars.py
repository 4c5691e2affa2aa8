"""LARS with the ratio applied before the momentum: moco, simclr and larc."""

from typing import Any

import numpy as np

from toolkit.optim.kernels.cpu.compiling import helper
from toolkit.optim.kernels.cpu.memory import load, load_weight, store_weight
from toolkit.optim.kernels.cpu.squares import sum_squares
from toolkit.optim.kernels.cpu.trust import larc_ratio_and_decay, plain_ratio

ADAPTS = True


@helper
def _weight_and_step(arguments: Any, i: int) -> Any:
    w, g, c, decay = arguments
    weight = load_weight(w, c, i)
    return weight, load(g, i) + decay * weight


def measure(w: Any, g: Any, c: Any, m: Any, v: Any, n: int, scalars: Any, results: Any) -> None:
    s = scalars[0]
    if s.adapt:
        decay = np.float32(0) if s.larc else s.decay
        sum_squares(_weight_and_step, _weight_and_step, (w, g, c, decay), n, results)


def apply(w: Any, g: Any, c: Any, m: Any, v: Any, n: int, scalars: Any, results: Any) -> None:
    s = scalars[0]
    if s.larc:
        ratio, decay = larc_ratio_and_decay(s, results)
    else:
        ratio, decay = plain_ratio(s.adapt, s.eta, results), s.decay
    scale = np.float32(ratio * s.lr if s.lr_in_momentum else ratio)
    lr = np.float32(1) if s.lr_in_momentum else s.lr
    for i in range(n):
        weight = load_weight(w, c, i)
        scaled = scale * (load(g, i) + decay * weight)
        m[i] = momentum = s.momentum * m[i] + scaled
        step = scaled + s.momentum * momentum if s.nesterov else momentum
        store_weight(w, c, i, weight - lr * step)
