"""LARS with the ratio applied before the momentum: moco, simclr and larc."""

from typing import Any

import numpy as np

from toolkit.optim.kernels.cpu.memory import load, load_weight, store_weight
from toolkit.optim.kernels.cpu.trust import larc_ratio_and_decay, plain_ratio, square

ADAPTS = True


def measure(w: Any, g: Any, c: Any, m: Any, v: Any, n: int, scalars: Any, results: Any) -> None:
    s = scalars[0]
    decay = np.float32(0) if s.larc else s.decay
    weight_sum = step_sum = 0.0
    for i in range(n if s.adapt else 0):
        weight = load_weight(w, c, i)
        weight_sum += square(weight)
        step_sum += square(load(g, i) + decay * weight)
    results[0], results[1] = weight_sum, step_sum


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
