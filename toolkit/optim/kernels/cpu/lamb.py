"""LAMB: the first pass updates the moments, and the second derives the direction again."""

from typing import Any

import numpy as np

from toolkit.optim.kernels.cpu.compiling import helper
from toolkit.optim.kernels.cpu.memory import load, load_weight, store_weight
from toolkit.optim.kernels.cpu.trust import plain_ratio, square

ADAPTS = True


@helper
def _direction(weight: Any, momentum: Any, variance: Any, s: Any) -> Any:
    return momentum * s.m_debias / (np.sqrt(variance * s.v_debias) + s.eps) + s.decay * weight


def measure(w: Any, g: Any, c: Any, m: Any, v: Any, n: int, scalars: Any, results: Any) -> None:
    s = scalars[0]
    weight_sum = step_sum = 0.0
    for i in range(n):
        weight, grad = load_weight(w, c, i), load(g, i)
        m[i] = momentum = s.beta1 * m[i] + s.m_gain * grad
        v[i] = variance = s.beta2 * v[i] + s.v_gain * grad * grad
        weight_sum += square(weight)
        step_sum += square(_direction(weight, momentum, variance, s))
    results[0], results[1] = weight_sum, step_sum


def apply(w: Any, g: Any, c: Any, m: Any, v: Any, n: int, scalars: Any, results: Any) -> None:
    s = scalars[0]
    scale = np.float32(s.lr * plain_ratio(s.adapt, 1.0, results))
    for i in range(n):
        weight = load_weight(w, c, i)
        store_weight(w, c, i, weight - scale * _direction(weight, m[i], v[i], s))
