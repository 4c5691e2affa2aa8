"""Layer-wise optimizers, rules and schedules for any LightningModule."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from toolkit.depth import layer_decay
from toolkit.rules import Rule, param_groups
from toolkit.schedules import (
    Schedule,
    WarmupConstant,
    WarmupCosine,
    WarmupLinear,
    WarmupPolynomial,
    WarmupStep,
)

if TYPE_CHECKING:
    from toolkit.mixin import OptimizerMixin
    from toolkit.optimization import Optimization

__all__ = [
    "Optimization",
    "OptimizerMixin",
    "Rule",
    "Schedule",
    "WarmupConstant",
    "WarmupCosine",
    "WarmupLinear",
    "WarmupPolynomial",
    "WarmupStep",
    "layer_decay",
    "param_groups",
]

# These need Lightning, which users of the optimizers alone should not wait for.
_ON_FIRST_USE = {"Optimization": "toolkit.optimization", "OptimizerMixin": "toolkit.mixin"}


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_ON_FIRST_USE[name]), name)
