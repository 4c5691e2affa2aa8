"""The optimizers and settings with which each kernel is compared with foreach."""

from functools import partial
from typing import Any

import torch

from toolkit.optim.adamax import Adamax
from toolkit.optim.engine import self_check
from toolkit.optim.lamb import LAMB
from toolkit.optim.laprop import LaProp
from toolkit.optim.lars import LARS
from toolkit.optim.wrapper import LARSWrapper


def _wrapped_sgd(params: Any, backend: Any = "auto", **settings: Any) -> LARSWrapper:
    return LARSWrapper(torch.optim.SGD(params, **settings), eta=0.5, backend=backend)


_LARS = partial(LARS, trust_coefficient=0.5)
self_check.OPTIMIZERS |= {
    "lars": (_LARS, [{"variant": "simclr", "nesterov": True}, {"variant": "larc", "clip": True}]),
    "lars_popular": (partial(_LARS, variant="simclr_popular"), [{"nesterov": True}]),
    "wrapper": (_wrapped_sgd, [{"adapt": False}]),
    "lamb": (LAMB, [{"adapt": False}]),
    "laprop": (LaProp, [{"betas": (0.5, 0.7)}]),
    "laprop_cautious": (partial(LaProp, caution=True), [{"betas": (0.5, 0.7)}]),
    "adamax": (Adamax, [{"bias_correction": False}]),
}
