"""Raise an error for settings and gradients that an update cannot honour."""

import math
from typing import Any

import torch
from torch import Tensor

from toolkit.errors import BadValue, Unsupported

Group = dict[str, Any]

# Other optimizers' switches, which arrive in hand-written groups and foreign state dicts.
_UNSUPPORTED = ("maximize", "dampening", "amsgrad", "centered", "trust_clip", "backend")
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_non_negative(settings: Group, *names: str) -> None:
    for name in names:
        if not 0 <= settings[name] < math.inf:
            raise BadValue(f"{name} must be finite and not negative, got {settings[name]}")


def check_fraction(name: str, value: float) -> None:
    if not 0 <= value < 1:
        raise BadValue(f"{name} must be in [0, 1), got {value}")


def check_betas(group: Group) -> None:
    if len(group["betas"]) != 2:
        raise BadValue(f"betas must be two numbers, got {group['betas']}")
    for index, beta in enumerate(group["betas"]):
        check_fraction(f"betas[{index}]", beta)


def check_common(group: Group) -> None:
    check_non_negative(group, "lr", "weight_decay", "eps")
    for name in _UNSUPPORTED:
        if group.get(name):
            raise BadValue(f"{name}={group[name]!r} is not supported as a setting of a group")


def check_gradient(param: Tensor, grad: Tensor, group: Group) -> None:
    if grad.layout is not torch.strided:
        raise Unsupported(
            f"{describe(param, group)} has a sparse gradient; only dense ones are supported "
            "(build the layer with sparse=False)"
        )
    if param.dtype not in _DTYPES or grad.dtype not in _DTYPES:
        raise Unsupported(
            f"{describe(param, group)} is {param.dtype} with a {grad.dtype} gradient; "
            "only real floating-point types of 16 bits or more are supported"
        )


def describe(param: Tensor, group: Group) -> str:
    """Name a parameter for an error message."""
    index = next(i for i, other in enumerate(group["params"]) if other is param)
    name = repr(group["param_names"][index]) if "param_names" in group else index
    return f"parameter {name} of shape {tuple(param.shape)}"
