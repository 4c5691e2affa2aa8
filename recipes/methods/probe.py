"""Keep the online probe from changing how the backbone trains."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import compress
from typing import Any

from torch import Tensor

Group = dict[str, Any]


def with_own_lr(groups: Iterable[Group], probe: set[Tensor], lr: float) -> list[Group]:
    """The groups, with the probe's parameters moved to groups of their own at the end."""
    others, own = [], []
    for group in groups:
        others.append(_part_of(group, set(group["params"]) - probe))
        own.append(_part_of(group, probe, lr=lr, name=f"probe_{group['name']}"))
    return [group for group in others + own if group["params"]]


@contextmanager
def without_gradients(probe: set[Tensor]) -> Iterator[None]:
    hidden = {param: param.grad for param in probe}
    for param in hidden:
        param.grad = None
    yield
    for param, grad in hidden.items():
        param.grad = grad


def _part_of(group: Group, members: set[Tensor], **settings: Any) -> Group:
    kept = [param in members for param in group["params"]]
    lists = {key: list(compress(group[key], kept)) for key in ("params", "param_names")}
    return group | lists | settings
