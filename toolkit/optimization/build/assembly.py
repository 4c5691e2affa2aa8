"""Assemble a module's optimizer from its Optimization. Each setting is applied or an error."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer

from toolkit.errors import BadType, BadValue
from toolkit.optim import MultiTensorOptimizer
from toolkit.optimization.build import foreign
from toolkit.optimization.build.combined import Combined
from toolkit.optimization.build.inspection import (
    algorithm,
    defaults,
    traits,
    wrapper_chain,
)
from toolkit.rules import Rule, decide
from toolkit.rules.grouping import Group, Settings, apply_lr_scale, gather
from toolkit.rules.matching import Matcher, Names, as_list
from toolkit.rules.names import parameter_names
from toolkit.support.lightning_internals import is_lightnings
from toolkit.support.omegaconf import unpacked

if TYPE_CHECKING:
    from toolkit.optimization import Optimization

CONFIGURED = "configured"  # in each group: it tells a changed setting from a value that has moved
IDENTITY = ("params", "param_names", "name", "roles", CONFIGURED)


class Assembly:
    """An optimizer, and what the rules say of each of its parameters."""

    def __init__(
        self, optimization: Optimization, module: LightningModule, excludes_marked: bool
    ) -> None:
        self.optimization, self.module = optimization, module
        self.excludes_marked = excludes_marked
        self.names = _chosen(optimization, module)
        self.settings = self._decide(self.names, optimization.rules)

        by_factory: dict[int, list[Group]] = {id(None): []}
        for group in gather(self.settings, self.names):
            by_factory.setdefault(id(self.settings_of(group).optimizer), []).append(group)
        self._parts = {key: self._build(groups) for key, groups in by_factory.items() if groups}
        self.parts = list(self._parts.values())
        for part in self.parts:
            for index, group in enumerate(part.param_groups):
                self._name(group, index)  # the factory may have made groups of its own
                self.finalize_group(group, part)
            self._check(part)
        self.optimizer = self.parts[0] if len(self.parts) == 1 else Combined(self.parts)
        lr = defaults(self.parts[0]).get("lr")
        self.lr = float(lr) if isinstance(lr, int | float | Tensor) else None

    def settings_of(self, group: Group) -> Settings:
        return self.settings.get(group["params"][0], Settings()) if group["params"] else Settings()

    def part_for(self, group: Group) -> Optimizer:
        return self._parts.get(id(self.settings_of(group).optimizer), self.parts[0])

    def register_new_params(self, params: Iterable[nn.Parameter]) -> None:
        """Apply the rules to parameters that were not here at the start."""
        known = parameter_names(self.module)
        unseen = [param for param in params if param not in self.names]
        new = {p: known.get(p, [f"unnamed.{len(self.names) + n}"]) for n, p in enumerate(unseen)}
        fitting, matcher = [], Matcher(self.module, new)
        for rule in self.optimization.rules:
            if matches := [one for one in as_list(rule.match) if matcher.find(one)]:
                fitting.append(replace(rule, match=matches))
        self.names |= new
        self.settings |= self._decide(new, fitting)

    def finalize_group(self, group: Group, part: Optimizer) -> None:
        """Finish a group that `part` has taken, and note how it is configured."""
        group.update({key: unpacked(value) for key, value in group.items()})
        group.pop("roles", None)  # Muon has read them
        apply_lr_scale(group)
        if (lr := group.get("lr")) is not None:
            group["lr"] = lr.clone() if isinstance(lr, Tensor) else float(lr)
        self._check_options(group, part)
        asked = any(self.settings.get(p, Settings()).adapt_is_asked for p in group["params"])
        if asked and "adapt" in group and not traits(part).adapts:
            if any(map(foreign.is_layerwise, wrapper_chain(part))):
                foreign.apply_adapt(group, algorithm(part))
            elif group["adapt"]:
                raise BadValue(
                    f"a rule asks for adapt=True, but {algorithm(part)} does not read that switch"
                )
        group[CONFIGURED] = {"optimizer": algorithm(part), **plain_settings(group)}

    def _decide(self, names: Names, rules: Iterable[Rule]) -> dict[nn.Parameter, Settings]:
        excludes = self.optimization.exclude_bias_and_norm
        settings = decide(self.module, names, rules, excludes, self.excludes_marked)
        for param, chosen in settings.items():
            if chosen.role == "last_layer":  # whose stored form only a plain loop needs
                settings[param] = replace(chosen, role="head")
        return settings

    def _build(self, groups: list[Group]) -> Optimizer:
        own = self.settings_of(groups[0]).optimizer
        factory = own or self.optimization.optimizer
        try:
            part = factory([dict(group) for group in groups])
        except ValueError:
            if not (part := self._with_one_group(factory, groups)):
                raise
        if own is None and self.optimization.wrapper is not None:
            part = self.optimization.wrapper(part)
        if not hasattr(part, "param_groups"):
            raise BadType(f"optimizer must make an optimizer, but it made a {type(part).__name__}")
        return part

    def _with_one_group(self, factory: Any, groups: list[Group]) -> Optimizer | None:
        """Build an optimizer such as LBFGS, which takes one group and has no decay to exclude."""
        if self.optimization.rules or len(groups) == 1:
            return None
        with suppress(ValueError):
            part = factory(gather(dict.fromkeys(self.names, Settings()), self.names))
            return None if "weight_decay" in defaults(part) else part
        return None

    def _name(self, group: Group, index: int) -> None:
        self.register_new_params(group["params"])
        group.setdefault("name", f"group_{index}")
        if len(group.get("param_names", ())) != len(group["params"]):
            group["param_names"] = [self.names[param][0] for param in group["params"]]

    def _check_options(self, group: Group, part: Optimizer) -> None:
        settings, name = self.settings_of(group), algorithm(part)
        known = {option for inner in wrapper_chain(part) for option in foreign.group_options(inner)}
        if unknown := sorted(settings.options.keys() - known):
            raise BadValue(
                f"a rule sets {', '.join(unknown)}, which is no option of a group of {name}. "
                f"It has {', '.join(sorted(known))}"
            )
        if settings.weight_decay and "weight_decay" not in known and not traits(part).adapts:
            raise BadValue(f"a rule sets a weight decay, but {name} has none")
        inner = wrapper_chain(part)[-1]
        checks_its_groups = isinstance(inner, MultiTensorOptimizer)
        if settings.options and not checks_its_groups:
            try:
                foreign.replica(inner, group, (2, 2))
            except ValueError as error:
                raise BadValue(f"{name} rejects a rule's options: {error}") from error

    def _check(self, part: Optimizer) -> None:
        optimization, name, known = self.optimization, algorithm(part), traits(part)
        groups = part.param_groups
        if optimization.weight_decay_schedule and not any(
            "weight_decay" in defaults(other) for other in self.parts
        ):
            raise BadValue(f"a weight decay is scheduled, but {name} has none")
        drives = optimization.schedule or optimization.lr_scaling
        if any(g.get("lr") is None and (drives or self.settings_of(g).schedule) for g in groups):
            raise BadValue(f"a schedule or lr_scaling needs an lr, but {name} was given none")
        # The groups' `adapt` keys override the optimizer's own shortcut, so the two must agree.
        if known.exclusion not in (None, optimization.exclude_bias_and_norm):
            raise BadValue(
                f"exclude_bias_n_norm of {name} would have no effect: here "
                "Optimization(exclude_bias_and_norm=...) decides what is excluded"
            )
        strategy = self.module.trainer.strategy
        if known.whole_tensors and is_lightnings(strategy, "FSDPStrategy", "DeepSpeedStrategy"):
            raise BadValue(
                f"{name} needs statistics of whole layers, but FSDP1 and DeepSpeed flatten "
                "parameters across layers. Use FSDP2 (ModelParallelStrategy) or "
                "ZeroRedundancyOptimizer"
            )


def plain_settings(group: Mapping[str, Any]) -> dict[str, Any]:
    """A group's numbers, words and switches, in a form that compares and stores."""

    def plain(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [plain(item) for item in value]
        if isinstance(value, Tensor):
            return value.tolist()
        return float(value) if isinstance(value, float) else value  # NumPy's would not load

    kinds = int | float | str | tuple | list | Tensor
    return {k: plain(v) for k, v in group.items() if k not in IDENTITY and isinstance(v, kinds)}


def _chosen(optimization: Optimization, module: nn.Module) -> Names:
    names, wanted = parameter_names(module), optimization.parameters
    if not names:
        raise BadValue(f"{type(module).__name__} has no parameters to train")
    if wanted is None:
        return names
    return {param: names[param] for param in Matcher(module, names).require(wanted, "parameters")}
