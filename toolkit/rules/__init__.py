"""Rules, which give parameters their settings."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from toolkit.errors import BadType, BadValue
from toolkit.rules.exclusion import excluded_parameters, marked_parameters
from toolkit.rules.grouping import Settings, apply_lr_scale, gather
from toolkit.rules.matching import Match, Matcher, Names, check_match
from toolkit.rules.names import parameter_names
from toolkit.rules.roles import roles
from toolkit.schedules import Schedule
from toolkit.support.group_roles import FOR_ADAMW
from toolkit.support.omegaconf import open_to_omegaconf, unpacked

AnySchedule = Schedule | Callable[[Optimizer], LRScheduler] | Callable[..., float]
_NO_OPTIONS = {"params", "param_names", "name", "lr_scale", "roles"}


@open_to_omegaconf
@dataclass(frozen=True)
class Rule:
    """Settings for some parameters. Every matching rule applies, in order, key by key.

    Args:
        match: A wildcard over parameter names, a module type (everything inside such modules), or
            a predicate of a parameter's name and tensor; or a list, for any of several. Each must
            match something.
        weight_decay: Replaces the optimizer's.
        adapt: Whether a layer-wise optimizer applies its trust ratio, and Muon its own step.
        lr_scale: Multiplies the lr, and earlier rules' scales.
        options: Any other settings of the optimizer, such as {"betas": (0.9, 0.95)}.
        schedule: The schedule for these parameters, in place of the Optimization's.
        optimizer: Makes another optimizer for these parameters, as `partial(AdamW, lr=1e-3)` does.
        name: The name of their group, in the table and in the logs.
    """

    match: list[Match] | Match
    _: KW_ONLY
    weight_decay: float | None = None
    adapt: bool | None = None
    lr_scale: float | None = None
    options: dict[str, Any] | None = None
    schedule: AnySchedule | None = None
    optimizer: Callable[[Iterable], Optimizer] | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "match", unpacked(self.match))
        check_match(self.match, "a rule")
        object.__setattr__(self, "options", unpacked(self.options))
        if not isinstance(self.options, Mapping | None):
            raise BadType(f"a rule's options must be a dict, got {self.options!r}")
        options = self.options or {}
        taken = {name for name in ("weight_decay", "adapt") if getattr(self, name) is not None}
        if misplaced := options.keys() & (_NO_OPTIONS | taken):
            raise BadValue(f"{min(misplaced)} cannot be among this rule's options")
        numbers = {"weight_decay": self.weight_decay, "lr_scale": self.lr_scale} | options
        for name in ("weight_decay", "lr_scale", "lr"):
            if (value := numbers.get(name)) is not None and not 0 <= value < math.inf:
                raise BadValue(f"{name} must be finite and not negative, got {value}")
        if self.optimizer is not None:
            check_factory(self.optimizer)


def check_factory(optimizer: object) -> None:
    if not callable(optimizer):
        raise BadType(
            "optimizer must make an optimizer from parameter groups, as "
            f"partial(LARS, lr=0.3) does; got a {type(optimizer).__name__}"
        )


def param_groups(
    module: nn.Module,
    rules: Iterable[Rule] = (),
    *,
    lr: float | None = None,
    exclude_bias_and_norm: bool = True,
    exclude_marked: bool = True,
) -> list[dict[str, Any]]:
    """Named parameter groups for any torch optimizer.

    Every parameter is in exactly one, frozen ones too, so that they train once unfrozen. Groups
    and their members come in the model's order.

    Args:
        module: The model.
        rules: Settings for some parameters, on top of the default exclusion.
        lr: Written to each group, times its rules' `lr_scale`. A rule that scales the lr needs it.
        exclude_bias_and_norm: Give biases, norm parameters and tokens neither decay nor adaptation.
        exclude_marked: Let that exclusion include parameters marked `_no_weight_decay`, and those
            that a module's `no_weight_decay_keywords()` match. They get groups of their own.
    """
    names = parameter_names(module)
    settings = decide(module, names, unpacked(rules), exclude_bias_and_norm, exclude_marked)
    if any(chosen.schedule or chosen.optimizer for chosen in settings.values()):
        raise BadValue("groups cannot hold a rule's schedule or optimizer: use an Optimization")
    groups = gather(settings, names)
    for group in groups:
        if lr is not None:
            group.setdefault("lr", lr)
        if "lr_scale" in group and "lr" not in group:
            raise BadValue(
                "a rule scales the lr, so param_groups needs it: give the optimizer's lr here "
                "too, as in param_groups(model, rules, lr=1e-3)"
            )
        apply_lr_scale(group)
    return groups


def decide(
    module: nn.Module, names: Names, rules: Iterable[Rule], excludes: bool, excludes_marked: bool
) -> dict[nn.Parameter, Settings]:
    """The settings of each parameter in `names`."""
    excluded = excluded_parameters(module) if excludes else set()
    marked = marked_parameters(module) - excluded if excludes and excludes_marked else set()
    plain, plain_excluded, matcher = Settings(), Settings(0.0, False), Matcher(module, names)
    settings = {p: plain_excluded if p in excluded else plain for p in names}
    settings |= {p: Settings(0.0, False, unmarked=Settings()) for p in names if p in marked}
    for rule in rules:
        changes = {field.name: getattr(rule, field.name) for field in fields(Rule)[1:]}
        for param in matcher.require(rule.match, "the rule for"):
            settings[param] = settings[param].after(changes)
    for param, role in roles(module).items():
        # A rule's `adapt` overrides the choice of AdamW.
        if param in settings and not (role in FOR_ADAMW and settings[param].adapt_is_asked):
            settings[param] = replace(settings[param], role=role)
    return settings
