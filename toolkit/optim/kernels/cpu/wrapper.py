"""LARSWrapper's scaling of the gradients."""

from typing import Any

import numpy as np

from toolkit.optim.kernels.cpu.lars import measure
from toolkit.optim.kernels.cpu.memory import load, store
from toolkit.optim.kernels.cpu.trust import larc_ratio_and_decay

__all__ = ["apply", "measure"]
ADAPTS = True


def apply(w: Any, g: Any, c: Any, m: Any, v: Any, n: int, scalars: Any, results: Any) -> None:
    ratio, decay = larc_ratio_and_decay(scalars[0], results)
    scale = np.float32(ratio)
    for i in range(n):
        store(g, i, scale * (load(g, i) + decay * load(w, i)))
