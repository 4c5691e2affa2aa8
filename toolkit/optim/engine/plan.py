"""A step's plan for its tensors, kept for the next step."""

from typing import Any

from torch.optim import Optimizer

from toolkit.optim.engine.fused import FusedUpdate, Operands


class Plan:
    """The fused updates that made up a whole step.

    Nothing has to tell it of a change: each step compares all that it was derived from.

    Args:
        updates: Together they cover every parameter that has a gradient.
        optimizer: Whose step it was.
        settings: The settings that chose the kernels.
    """

    def __init__(self, updates: list[FusedUpdate], optimizer: Optimizer, settings: Any) -> None:
        self.updates, self._settings = updates, settings
        self._members = _members(optimizer)
        groups = optimizer.param_groups
        self._idle = [param for group in groups for param in group["params"] if param.grad is None]
        # A tensor hashes in Python, so its state is found faster by its place in the dict.
        places = {id(param): place for place, param in enumerate(optimizer.state)}
        self._places = [
            [places[id(param)] for param in update.params] if update.has_state else []
            for update in updates
        ]

    def operands(self, optimizer: Optimizer, settings: Any) -> list[Operands] | None:
        """The operands of each update for this step, or None if the plan no longer holds."""
        if settings != self._settings or _members(optimizer) != self._members:
            return None
        if any(param.grad is not None for param in self._idle):
            return None
        states, found = list(optimizer.state.values()), []
        for update, places in zip(self.updates, self._places, strict=True):
            if (operands := update.operands([states[place] for place in places])) is None:
                return None
            found.append(operands)
        return found


def _members(optimizer: Optimizer) -> list[list[int]]:
    """The ids of the groups and parameters, which stay unique as the plan refers to them all."""
    groups = ([id(group), *map(id, group["params"])] for group in optimizer.param_groups)
    return [*groups, list(map(id, optimizer.state))]
