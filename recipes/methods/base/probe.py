"""The linear probe, which must not change how the backbone trains."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from recipes.encoder.classifier import PROBE_EPS

Group = dict[str, Any]


class LinearProbe(nn.Sequential):
    """MAE's probe: BatchNorm without affine terms, then a linear layer.

    It starts at zero and draws no random number, so adding it changes nothing else in a run.
    """

    def __init__(self, width: int, classes: int) -> None:
        with torch.random.fork_rng(devices=[]):
            linear = nn.Linear(width, classes)
        for param in linear.parameters():
            nn.init.zeros_(param)
        super().__init__(nn.BatchNorm1d(width, affine=False, eps=PROBE_EPS), linear)

    def with_own_lr(self, groups: Iterable[Group], lr: float) -> list[Group]:
        """The groups, with the probe's parameters moved to groups of their own at the end."""
        probe: set[Tensor] = set(self.parameters())
        others, own = [], []
        for group in groups:
            others.append(_part_of(group, set(group["params"]) - probe))
            own.append(_part_of(group, probe, lr=lr, name=f"probe_{group['name']}"))
        return [group for group in others + own if group["params"]]

    @contextmanager
    def gradients_hidden(self) -> Iterator[None]:
        """Hide the probe's gradients, which must not add to the norm that clipping takes."""
        hidden = {param: param.grad for param in self.parameters()}
        self.zero_grad()
        yield
        for param, grad in hidden.items():
            param.grad = grad


def _part_of(group: Group, members: set[Tensor], **settings: Any) -> Group:
    kept = [param in members for param in group["params"]]
    lists = {key: list(compress(group[key], kept)) for key in ("params", "param_names")}
    return group | lists | settings
