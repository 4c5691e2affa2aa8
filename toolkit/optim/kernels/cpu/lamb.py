"""LAMB: the first pass updates the moments, and the second derives the direction again."""

from typing import Any

import numpy as np

from toolkit.optim.kernels.cpu.compiling import helper
from toolkit.optim.kernels.cpu.memory import load, load_weight, store_weight
from toolkit.optim.kernels.cpu.squares import sum_squares
from toolkit.optim.kernels.cpu.trust import plain_ratio

ADAPTS = True


@helper
def _direction(weight: Any, momentum: Any, variance: Any, s: Any) -> Any:
    return momentum * s.m_debias / (np.sqrt(variance * s.v_debias) + s.eps) + s.decay * weight


@helper
def _weight_and_step(arguments: Any, i: int) -> Any:
    w, _, c, m, v, s = arguments
    weight = load_weight(w, c, i)
    return weight, _direction(weight, m[i], v[i], s)


@helper
def _after_moments(arguments: Any, i: int) -> Any:
    w, g, c, m, v, s = arguments
    weight, grad = load_weight(w, c, i), load(g, i)
    m[i] = momentum = s.beta1 * m[i] + s.m_gain * grad
    v[i] = variance = s.beta2 * v[i] + s.v_gain * grad * grad
    return weight, _direction(weight, momentum, variance, s)


def measure(w: Any, g: Any, c: Any, m: Any, v: Any, n: int, scalars: Any, results: Any) -> None:
    sum_squares(_after_moments, _weight_and_step, (w, g, c, m, v, scalars[0]), n, results)


def apply(w: Any, g: Any, c: Any, m: Any, v: Any, n: int, scalars: Any, results: Any) -> None:
    s = scalars[0]
    scale = np.float32(s.lr * plain_ratio(s.adapt, 1.0, results))
    for i in range(n):
        weight = load_weight(w, c, i)
        store_weight(w, c, i, weight - scale * _direction(weight, m[i], v[i], s))
