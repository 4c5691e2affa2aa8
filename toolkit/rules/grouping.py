"""Gather parameters with equal settings into named groups."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from toolkit.errors import BadValue
from toolkit.rules.matching import Names
from toolkit.support.group_roles import MARKED, Role, add_roles

Group = dict[str, Any]


@dataclass(frozen=True)
class Settings:
    """The settings that the exclusion and the rules have decided for one parameter."""

    weight_decay: float | None = None
    adapt: bool = True
    lr_scale: float = 1.0
    options: Mapping[str, Any] = field(default_factory=dict)
    schedule: Any = None
    optimizer: Any = None
    name: str | None = None
    adapt_is_asked: bool = False  # by a rule, and so not to be dropped
    role: Role | None = None
    # What a marked parameter would have without its mark, as it had up to format 3. Its group is
    # only ever split from that one, so torch cannot take a stored group for one with other members.
    unmarked: "Settings | None" = None

    def after(self, changes: Mapping[str, Any]) -> "Settings":
        given = {key: value for key, value in changes.items() if value is not None}
        given["lr_scale"] = self.lr_scale * given.get("lr_scale", 1)
        options = given["options"] = {**self.options, **given.get("options", {})}
        given |= {key: options.pop(key) for key in ("weight_decay", "adapt") if key in options}
        given["unmarked"] = self.unmarked and self.unmarked.after(changes)
        return replace(self, **given, adapt_is_asked=self.adapt_is_asked or "adapt" in given)

    @cached_property
    def key(self) -> tuple[Any, ...]:
        plain = (self.weight_decay, self.adapt, self.lr_scale, repr(sorted(self.options.items())))
        unmarked = self.unmarked.key if self.unmarked and self.is_marked else None
        return (*plain, id(self.schedule), id(self.optimizer), self.name, unmarked)

    @property
    def is_marked(self) -> bool:
        """Whether a mark decides something that the rules have not."""
        other = self.unmarked or self
        return (self.weight_decay, self.adapt) != (other.weight_decay, other.adapt)

    @property
    def summary(self) -> str:
        decayed = self.weight_decay != 0
        parts = ["decay" if decayed else "no_decay"]
        if self.weight_decay:
            parts.append(f"{self.weight_decay:g}")
        if self.adapt != decayed:
            parts.append("adapt" if self.adapt else "no_adapt")
        if self.is_marked:
            parts.append(MARKED)
        if self.lr_scale != 1:
            parts.append(f"lr_x{self.lr_scale:.3g}")
        if self.name is None:
            parts += self.options
            if self.schedule is not None:
                parts.append("scheduled")
            if self.optimizer is not None:
                kind = getattr(self.optimizer, "func", self.optimizer)
                parts.append(kind.__name__ if isinstance(kind, type) else "own_optimizer")
        return "_".join(parts)


def gather(settings: Mapping[nn.Parameter, Settings], names: Names) -> list[Group]:
    """Gather parameters into groups. Groups and members come in the order of `settings`."""
    members: dict[tuple[Any, ...], list[nn.Parameter]] = {}
    for param, chosen in settings.items():
        members.setdefault(chosen.key, []).append(param)
    same_name = Counter(settings[params[0]].name for params in members.values())

    groups: dict[str, Group] = {}
    for params in members.values():
        chosen = settings[params[0]]
        name = chosen.name or chosen.summary
        if chosen.name and same_name[name] > 1 and chosen.summary != "decay":
            name = f"{name}_{chosen.summary}"
        while name in groups:
            name = f"{name}_{len(groups)}"
        group: Group = groups.setdefault(name, {"name": name, "params": params})
        group |= {"param_names": [names[param][0] for param in params], "adapt": chosen.adapt}
        group |= chosen.options
        # For Muon. They have no groups of their own, which other optimizers do not need.
        roles = {param: role for param in params if (role := settings[param].role)}
        if roles and (chosen.adapt or chosen.is_marked):  # a stored run may adapt the marked
            add_roles(group, roles)
        if chosen.weight_decay is not None:
            group["weight_decay"] = chosen.weight_decay
        if chosen.lr_scale != 1:
            group["lr_scale"] = chosen.lr_scale
    return list(groups.values())


def apply_lr_scale(group: Group) -> None:
    """Multiply a group's lr by `lr_scale`, and remove the key, which timm would apply again."""
    if (scale := float(group.pop("lr_scale", 1))) == 1:
        return
    if not isinstance(group.get("lr"), int | float | Tensor):
        raise BadValue("a rule scales the lr, but the optimizer has none: give it one")
    group["lr"] = group["lr"] * scale
