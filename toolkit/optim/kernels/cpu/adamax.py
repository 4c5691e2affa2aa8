"""Adamax."""

from typing import Any

from toolkit.optim.kernels.cpu.memory import load, load_weight, store_weight

ADAPTS = False


def apply(w: Any, g: Any, c: Any, m: Any, u: Any, n: int, scalars: Any, results: Any) -> None:
    s = scalars[0]
    for i in range(n):
        grad = load(g, i)
        m[i] = momentum = s.beta1 * m[i] + s.m_gain * grad
        faded = s.beta2 * u[i]
        u[i] = peak = faded if faded > abs(grad) else abs(grad)
        step = s.step_size * (momentum / (peak + s.eps))
        store_weight(w, c, i, load_weight(w, c, i) * s.shrink - step)
