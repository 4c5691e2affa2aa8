"""Trust ratios from sums of squares."""

from typing import Any

import numpy as np

from toolkit.optim.engine.tables import RATIO
from toolkit.optim.kernels.cpu.compiling import helper


@helper
def plain_ratio(adapt: Any, eta: Any, results: Any) -> Any:
    """η‖w‖/‖d‖."""
    ratio = 1.0
    if adapt and results[0] != 0 and results[1] != 0:
        ratio = eta * np.sqrt(results[0]) / np.sqrt(results[1])
    results[RATIO] = ratio
    return ratio


@helper
def larc_ratio_and_decay(s: Any, results: Any) -> Any:
    """η‖w‖/(‖g‖ + λ‖w‖ + ε), and the λ that goes with it."""
    weight_norm, grad_norm = np.sqrt(results[0]), np.sqrt(results[1])
    ratio, decay = 1.0, s.decay
    if s.adapt and weight_norm != 0 and grad_norm != 0:
        ratio = s.eta * weight_norm / (grad_norm + s.decay * weight_norm + s.eps)
        if s.clip:
            ratio = 1.0 if s.lr == 0 or ratio >= s.lr else ratio / s.lr
    elif s.adapt:
        decay = np.float32(0)
    results[RATIO] = ratio
    return ratio, decay
