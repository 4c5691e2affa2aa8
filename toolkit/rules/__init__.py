"""Which parameter gets which settings."""

import difflib
import math
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from toolkit.errors import BadType, BadValue
from toolkit.rules.exclusion import excluded_parameters
from toolkit.rules.naming import named_modules, parameter_names


@dataclass(frozen=True)
class Rule:
    """Settings for some parameters. Every matching rule applies, in order, key by key.

    Args:
        match: A wildcard over parameter names, a module type (everything inside such modules), or
            a predicate of a parameter's name and tensor. It must match something.
        weight_decay: Replaces the optimizer's.
        adapt: Whether a layer-wise optimizer applies its trust ratio.
        lr_scale: Multiplies the lr, and earlier rules' scales.
    """

    match: type[nn.Module] | str | Callable[[str, Tensor], bool]
    _: KW_ONLY
    weight_decay: float | None = None
    adapt: bool | None = None
    lr_scale: float | None = None

    def __post_init__(self) -> None:
        if isinstance(self.match, nn.Module) or not (
            isinstance(self.match, str) or callable(self.match)
        ):
            raise BadType(
                "a rule matches by name pattern, module type or predicate, "
                f"not by a {type(self.match).__name__} object"
            )
        for name in ("weight_decay", "lr_scale"):
            if (value := getattr(self, name)) is not None and not 0 <= value < math.inf:
                raise BadValue(f"{name} must be finite and not negative, got {value}")


class ParamGroup(dict[str, Any]):
    """A group whose `lr_scale` takes effect in any torch optimizer.

    An optimizer hands its defaults to each group through `setdefault`, which is the first moment
    that the lr is known. The key is used up there, lest timm's schedulers apply it again.
    """

    def setdefault(self, key: str, default: Any = None) -> Any:
        if key == "lr" and "lr_scale" in self and default is not None:
            self["lr"] = self.get("lr", default) * self.pop("lr_scale")
        return super().setdefault(key, default)


@dataclass(frozen=True)
class _Settings:
    weight_decay: float | None = None
    adapt: bool = True
    lr_scale: float = 1.0

    def after(self, rule: Rule) -> "_Settings":
        changes = {"weight_decay": rule.weight_decay, "adapt": rule.adapt}
        changes["lr_scale"] = None if rule.lr_scale is None else self.lr_scale * rule.lr_scale
        given: dict[str, Any] = {key: value for key, value in changes.items() if value is not None}
        return replace(self, **given)

    @property
    def name(self) -> str:
        decayed = self.weight_decay != 0
        parts = ["decay" if decayed else "no_decay"]
        if self.weight_decay:
            parts.append(f"{self.weight_decay:g}")
        if self.adapt != decayed:
            parts.append("adapt" if self.adapt else "no_adapt")
        if self.lr_scale != 1:
            parts.append(f"lr_x{self.lr_scale:.3g}")
        return "_".join(parts)


def param_groups(
    module: nn.Module, rules: Iterable[Rule] = (), *, exclude_bias_and_norm: bool = True
) -> list[dict[str, Any]]:
    """Named parameter groups for any torch optimizer.

    Every parameter is in exactly one, frozen ones too, so that they train once unfrozen. Groups
    and their members come in the model's order.
    """
    names = parameter_names(module)
    excluded = excluded_parameters(module) if exclude_bias_and_norm else set()
    settings = {p: _Settings(0.0, False) if p in excluded else _Settings() for p in names}
    for rule in rules:
        for param in _matching(rule, module, names):
            settings[param] = settings[param].after(rule)

    groups: dict[_Settings, ParamGroup] = {}
    for param, chosen in settings.items():
        if chosen not in groups:
            taken = any(group["name"] == chosen.name for group in groups.values())
            name = f"{chosen.name}_{len(groups)}" if taken else chosen.name
            group = ParamGroup(name=name, params=[], param_names=[], adapt=chosen.adapt)
            if chosen.weight_decay is not None:
                group["weight_decay"] = chosen.weight_decay
            if chosen.lr_scale != 1:
                group["lr_scale"] = chosen.lr_scale
            groups[chosen] = group
        groups[chosen]["params"].append(param)
        groups[chosen]["param_names"].append(names[param][0])
    return list(groups.values())


def _matching(
    rule: Rule, module: nn.Module, names: dict[nn.Parameter, list[str]]
) -> set[nn.Parameter]:
    match, hint = rule.match, ""
    if isinstance(match, str):
        found = {p for p, known in names.items() if any(fnmatchcase(n, match) for n in known)}
        if not found:
            every = [name for known in names.values() for name in known]
            hint = f". Near names: {', '.join(difflib.get_close_matches(match, every, cutoff=0))}"
    elif isinstance(match, type):
        owners = (owner for _, owner in named_modules(module) if _is_a(owner, match))
        found = {param for owner in owners for param in owner.parameters()}
    else:
        found = {p for p, known in names.items() if any(match(name, p) for name in known)}
    if not found:
        raise BadValue(f"the rule for {match!r} matches no parameter{hint}")
    return found


def _is_a(module: nn.Module, kind: type) -> bool:
    # A synchronised BatchNorm may say what it replaced, so that a rule holds on any number of GPUs.
    return isinstance(module, kind) or issubclass(getattr(module, "replaced", object), kind)
