"""Make a group's `lr_scale` take effect in any torch optimizer, whose lr is not known yet."""

from functools import cache, wraps
from typing import Any, Self

from torch import Tensor
from torch.optim import Optimizer

from toolkit.errors import BadValue


class PendingScale(float):
    """A scale that the optimizer applies when it takes the group.

    The mark is on the value, so the group is a plain dict: it may be copied in any way, and
    torch.compile can read it. Other libraries' `lr_scale` keys are left to their schedulers.
    """

    def __new__(cls, scale: float) -> Self:
        _watch_arriving_groups()
        return super().__new__(cls, scale)


def apply_scale(group: dict[str, Any]) -> None:
    """The key is used up, lest timm's schedulers apply it again."""
    if (scale := float(group.pop("lr_scale", 1))) == 1:
        return
    if not isinstance(group.get("lr"), int | float | Tensor):
        raise BadValue("a rule scales the lr, but the optimizer has none: give it one")
    group["lr"] = group["lr"] * scale


@cache
def _watch_arriving_groups() -> None:
    # torch has no hook for this moment, and any later one comes after schedulers have read the lr.
    add = Optimizer.add_param_group

    @wraps(add)
    def add_param_group(self: Optimizer, param_group: dict[str, Any]) -> None:
        add(self, param_group)
        if isinstance(param_group.get("lr_scale"), PendingScale):
            apply_scale(param_group)

    Optimizer.add_param_group = add_param_group  # type: ignore[method-assign]
