"""LaProp."""

from typing import Any

import numpy as np

from toolkit.optim.kernels.cpu.compiling import helper
from toolkit.optim.kernels.cpu.memory import load, load_weight, store_weight

ADAPTS = False


@helper
def update_moments(grad: Any, m: Any, v: Any, i: int, s: Any) -> Any:
    v[i] = variance = s.beta2 * v[i] + s.v_gain * grad * grad
    m[i] = momentum = s.beta1 * m[i] + s.m_gain * (grad / (np.sqrt(variance * s.v_debias) + s.eps))
    return momentum


def apply(w: Any, g: Any, c: Any, m: Any, v: Any, n: int, scalars: Any, results: Any) -> None:
    s = scalars[0]
    for i in range(n):
        momentum = update_moments(load(g, i), m, v, i, s)
        store_weight(w, c, i, (load_weight(w, c, i) - s.step_size * momentum) * s.shrink)
