"""The traits of other libraries' optimizers, which declare none."""

import inspect
import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from toolkit.errors import BadValue
from toolkit.optim import MultiTensorOptimizer, Traits

_LAYERWISE = re.compile(r"lars|larc|lamb", re.IGNORECASE)
_WHOLE_TENSORS = re.compile(
    r"muon|adafactor|novograd|adamp$|sgdp$|kron|shampoo|soap", re.IGNORECASE
)
_SWITCH = "always_adapt"  # timm's: without it, whatever is decayed is adapted
# Copied into each group, but never read from there.
_FOR_ALL_GROUPS = {"max_grad_norm", "initial_accumulator_value", "differentiable", "verbose"}
_ONLY_IN_GROUPS = {"timm.optim.muon": {"use_fallback", "use_muon"}}


def guessed_traits(optimizer: Optimizer) -> Traits:
    whole = is_layerwise(optimizer) or _WHOLE_TENSORS.search(type(optimizer).__name__)
    return Traits(whole_tensors=bool(whole), fixed=("amsgrad", "centered"))


def is_layerwise(optimizer: Optimizer) -> bool:
    """Whether an optimizer has a trust ratio, but does not read a group's `adapt`."""
    if hasattr(optimizer, "traits"):
        return False
    has_switch = _SWITCH in getattr(optimizer, "defaults", {})
    return has_switch or bool(_LAYERWISE.search(type(optimizer).__name__))


def adapts(group: Mapping[str, Any]) -> bool | None:
    """Whether such an optimizer adapts a group, if that is known."""
    return bool(group["weight_decay"] or group[_SWITCH]) if _SWITCH in group else None


def apply_adapt(group: dict[str, Any], name: str) -> None:
    """Make such an optimizer follow a rule's `adapt`."""
    if not group["adapt"] and group.get("weight_decay"):
        raise BadValue(
            f"a rule asks for adapt=False, but {name} adapts whatever it decays: add "
            "weight_decay=0 to the rule, or use LARS or LAMB from toolkit.optim"
        )
    if _SWITCH in group:
        group[_SWITCH] = group["adapt"]
    elif group["adapt"]:
        raise BadValue(f"a rule asks for adapt=True, but {name} does not read that switch")


def group_options(optimizer: Optimizer) -> set[str]:
    """The settings that may differ between its groups."""
    known = set(getattr(optimizer, "defaults", ()))
    if hasattr(optimizer, "traits"):
        shared = {"maximize"} if isinstance(optimizer, MultiTensorOptimizer) else set()
        return known | shared | set(optimizer.traits.group_options)
    return known - _FOR_ALL_GROUPS | _ONLY_IN_GROUPS.get(type(optimizer).__module__, set())


def arguments(optimizer: Optimizer) -> set[str]:
    """The names of its constructors' arguments. A group's other keys change during a run."""
    bases: list[Any] = [kind for kind in type(optimizer).__mro__ if kind not in (Optimizer, object)]
    return {name for kind in bases for name in inspect.signature(kind.__init__).parameters}


def replica(
    optimizer: Optimizer, group: Mapping[str, Any], shape: tuple[int, ...]
) -> Optimizer | None:
    """The same class over one tensor, with a group's settings given to its constructor.

    Most optimizers check values only there. None if the class cannot be built like this.
    """
    settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
    taken = inspect.signature(type(optimizer)).parameters
    given = {key: value for key, value in settings.items() if key in taken}
    param = nn.Parameter(torch.ones(shape))
    param.grad = torch.ones(shape)
    try:
        return type(optimizer)([settings | {"params": [param]}], **given)
    except (TypeError, AttributeError):
        return None


def state_keys(optimizer: Optimizer, group: Mapping[str, Any], shape: tuple[int, ...]) -> set[str]:
    """The keys of the state that a trial step makes for a tensor of this shape."""
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        try:
            trial: Any = replica(optimizer, group, shape)
            trial.step()
            return set(trial.state[trial.param_groups[0]["params"][0]])
        except Exception:  # it wants a closure, sparse gradients, a GPU or a mode
            return set()
