"""Raise an error for settings and gradients that an update cannot honour."""

import math
from typing import Any

import torch
from torch import Tensor

from toolkit.errors import BadValue, Unsupported

Group = dict[str, Any]

# Other optimizers' switches, which arrive in hand-written groups and foreign state dicts.
_UNSUPPORTED = ("dampening", "amsgrad", "centered", "trust_clip", "backend", "differentiable")
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_non_negative(settings: Group, *names: str) -> None:
    for name in names:
        if not 0 <= settings[name] < math.inf:
            raise BadValue(f"{name} must be finite and not negative, got {settings[name]}")


def check_fraction(name: str, value: float) -> None:
    if not 0 <= value < 1:
        raise BadValue(f"{name} must be in [0, 1), got {value}")


def betas_of(group: Group) -> tuple[float, float]:
    """A group's betas as numbers. As in torch, they may be tensors."""
    first, second = group["betas"]
    return float(first), float(second)


def check_betas(group: Group) -> None:
    if len(group["betas"]) != 2:
        raise BadValue(f"betas must be two numbers, got {group['betas']}")
    if any(isinstance(beta, Tensor) and beta.numel() != 1 for beta in group["betas"]):
        raise BadValue("a tensor among the betas must have one element")
    for index, beta in enumerate(group["betas"]):
        check_fraction(f"betas[{index}]", beta)


def check_common(group: Group) -> None:
    if group["lr"] is None:
        raise BadValue("there is no lr: give one to the optimizer, or in each of its groups")
    if isinstance(group["lr"], Tensor) and group["lr"].numel() != 1:
        raise BadValue("a tensor lr must have one element")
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
    if param.is_complex():
        raise Unsupported(
            f"{describe(param, group)} is {param.dtype}, and complex weights are not supported: "
            "give it one of torch's optimizers, as Rule(..., optimizer=...) does"
        )
    if param.dtype not in _DTYPES or grad.dtype not in _DTYPES:
        raise Unsupported(
            f"{describe(param, group)} is {param.dtype} with a {grad.dtype} gradient; "
            "only real floating-point types of 16 bits or more are supported"
        )


def check_not_captured() -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise Unsupported(
            "this optimizer is not capturable: a CUDA graph would freeze its lr and its count of "
            "steps. Capture the forward and backward passes, and step outside the graph"
        )


def describe(param: Tensor, group: Group) -> str:
    """Name a parameter for an error message."""
    index = next(i for i, other in enumerate(group["params"]) if other is param)
    name = repr(group["param_names"][index]) if "param_names" in group else index
    return f"parameter {name} of shape {tuple(param.shape)}"
