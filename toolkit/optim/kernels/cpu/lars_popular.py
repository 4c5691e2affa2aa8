"""LARS with the ratio applied after the momentum: simclr_popular."""

from typing import Any

import numpy as np

from toolkit.optim.kernels.cpu.compiling import helper
from toolkit.optim.kernels.cpu.memory import load, load_weight, store_weight
from toolkit.optim.kernels.cpu.squares import sum_squares
from toolkit.optim.kernels.cpu.trust import plain_ratio

ADAPTS = True


@helper
def _momentum_and_step(weight: Any, grad: Any, previous: Any, s: Any) -> Any:
    decayed = grad + s.decay * weight
    momentum = s.momentum * previous + decayed
    return momentum, decayed + s.momentum * momentum if s.nesterov else momentum


@helper
def _weight_and_step(arguments: Any, i: int) -> Any:
    w, g, c, m, s = arguments
    weight = load_weight(w, c, i)
    return weight, _momentum_and_step(weight, load(g, i), m[i], s)[1]


def measure(w: Any, g: Any, c: Any, m: Any, v: Any, n: int, scalars: Any, results: Any) -> None:
    s = scalars[0]
    if s.adapt:
        sum_squares(_weight_and_step, _weight_and_step, (w, g, c, m, s), n, results)


def apply(w: Any, g: Any, c: Any, m: Any, v: Any, n: int, scalars: Any, results: Any) -> None:
    s = scalars[0]
    scale = np.float32(s.lr * plain_ratio(s.adapt, s.eta, results))
    for i in range(n):
        weight = load_weight(w, c, i)
        m[i], step = _momentum_and_step(weight, load(g, i), m[i], s)
        store_weight(w, c, i, weight - scale * step)
