"""Several optimizers as one, so that Lightning's automatic optimization can drive them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from toolkit.errors import BadValue
from toolkit.optim.engine.checks import Group
from toolkit.optim.engine.loading import StateDict

ADDED = "added_in_run"  # in a group that joined late: how, and in which turn


class Combined(Optimizer):
    """Runs the closure once, and steps each of `parts`. Its state dict has torch's usual form."""

    def __init__(self, parts: Sequence[Optimizer]) -> None:
        if any(isinstance(part, torch.optim.LBFGS) for part in parts):
            raise BadValue("LBFGS runs the closure many times, so it cannot share a step")
        self.__setstate__({"parts": list(parts)})  # Optimizer.__init__ would make groups of its own

    def __setstate__(self, state: dict[str, Any]) -> None:
        first, *others = parts = state["parts"]
        defaults = {k: v for k, v in first.defaults.items() if all(k in p.defaults for p in others)}
        if "betas" not in defaults and any("betas" in part.defaults for part in parts):
            defaults["momentum"] = None
        super().__setstate__(state | {"defaults": defaults})
        self._show_momentum()
        # Lightning asks whether this exists before it saves.
        if sharded := [part for part in parts if hasattr(part, "consolidate_state_dict")]:
            self.consolidate_state_dict = partial(_consolidate, sharded)

    def __getstate__(self) -> dict[str, Any]:
        return {"parts": self.parts}

    parts: list[Optimizer]

    @property
    def param_groups(self) -> list[Group]:  # type: ignore[override]
        """The parts' own dicts. Those added last come last, where callbacks look for them."""
        groups = (group for part in self.parts for group in part.param_groups)
        return sorted(groups, key=lambda group: group.get(ADDED, {}).get("turn", 0))

    @property
    def state(self) -> dict[Any, Any]:  # type: ignore[override]
        return {key: entry for part in self.parts for key, entry in part.state.items()}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for part in self.parts:
            part.step()
        self._show_momentum()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for part in self.parts:
            part.zero_grad(set_to_none)

    def add_param_group(self, param_group: Group) -> None:
        self.parts[0].add_param_group(param_group)

    def state_dict(self) -> StateDict:
        live = self.param_groups
        numbers = {p: n for n, p in enumerate(p for group in live for p in group["params"])}
        state: dict[int, Any] = {}
        packed, shared = {}, []
        for part in self.parts:
            saved = part.state_dict()
            entries = dict(saved["state"])
            for group, kept in zip(part.param_groups, saved["param_groups"], strict=True):
                keys = [numbers[param] for param in group["params"]]
                pairs = zip(kept["params"], keys, strict=True)
                state |= {new: entries.pop(old) for old, new in pairs if old in entries}
                packed[id(group)] = kept | {"params": keys}
            shared.append(entries)  # which belong to no parameter
        result = {"state": state, "param_groups": [packed[id(group)] for group in live]}
        return result | ({"shared": shared} if any(shared) else {})

    def load_state_dict(self, state_dict: StateDict) -> None:
        live, state = self.param_groups, state_dict["state"]
        if len(live) != len(state_dict["param_groups"]):
            raise BadValue("the saved optimizer has another number of groups")
        saved = dict(zip(map(id, live), state_dict["param_groups"], strict=True))
        shared = state_dict.get("shared", [{}] * len(self.parts))
        for part, entries in zip(self.parts, shared, strict=True):
            groups = [saved[id(group)] for group in part.param_groups]
            numbers = {k: n for n, k in enumerate(k for group in groups for k in group["params"])}
            own = entries | {number: state[key] for key, number in numbers.items() if key in state}
            groups = [g | {"params": [numbers[key] for key in g["params"]]} for g in groups]
            part.load_state_dict({"state": own, "param_groups": groups})

    def _show_momentum(self) -> None:
        """Give all groups the key for momentum that LearningRateMonitor reads in each."""
        if "momentum" not in self.defaults:
            return
        for part in self.parts:
            if "betas" in part.defaults and "momentum" not in part.defaults:
                for group in part.param_groups:
                    group["momentum"] = group["betas"][0]


def _consolidate(parts: Sequence[Any]) -> None:
    for part in parts:
        part.consolidate_state_dict()
