"""LaProp with caution: the first pass updates the moments and counts the agreeing signs."""

from typing import Any

import numpy as np

from toolkit.optim.kernels.cpu.compiling import helper
from toolkit.optim.kernels.cpu.laprop import update_moments
from toolkit.optim.kernels.cpu.memory import load, load_weight, store_weight
from toolkit.optim.laprop import MIN_AGREEMENT

ADAPTS = False


@helper
def _agreement(momentum: Any, grad: Any) -> Any:
    zero = np.float32(0)
    agree = ((momentum > zero) & (grad > zero)) | ((momentum < zero) & (grad < zero))
    return np.float32(1) if agree else zero


def measure(w: Any, g: Any, c: Any, m: Any, v: Any, n: int, scalars: Any, results: Any) -> None:
    s = scalars[0]
    count = np.int32(0)
    for i in range(n):
        grad = load(g, i)
        count = np.int32(count + (_agreement(update_moments(grad, m, v, i, s), grad) != 0))
    results[0] = count


def apply(w: Any, g: Any, c: Any, m: Any, v: Any, n: int, scalars: Any, results: Any) -> None:
    s = scalars[0]
    step_size = np.float32(s.step_size / max(results[0] / s.size, MIN_AGREEMENT))
    for i in range(n):
        step = m[i] * _agreement(m[i], load(g, i))  # a product, so that NaN shows
        store_weight(w, c, i, (load_weight(w, c, i) - step_size * step) * s.shrink)
