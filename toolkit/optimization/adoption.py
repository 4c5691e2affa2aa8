"""Go on from a checkpoint that a plain `configure_optimizers` wrote."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch.optim import Optimizer

from toolkit.errors import BadValue
from toolkit.optim.engine.loading import StateDict
from toolkit.optim.engine.traits import Original
from toolkit.optimization import foreign
from toolkit.optimization.building import CONFIGURED, IDENTITY, plain_settings
from toolkit.optimization.changes import START_ANEW, Changes
from toolkit.optimization.combined import ADDED
from toolkit.optimization.growth import Growth
from toolkit.optimization.inspection import algorithm, defaults, layers, traits
from toolkit.optimization.planning import Planner
from toolkit.optimization.saved_order import with_names
from toolkit.rules.grouping import Group
from toolkit.support import lightning_internals as internals

# What schedulers, helpers and users leave in a group, and no optimizer reads.
_BOOKKEEPING = {
    *IDENTITY,
    *(ADDED, "adapt", "lr_scale", "initial_lr", "max_lr", "min_lr", "swa_lr"),
    *("base_momentum", "max_momentum"),
}


class Adoption:
    def __init__(self, planner: Planner, growth: Growth, changes: Changes) -> None:
        self.planner, self.growth, self.changes = planner, growth, changes
        self.assembly, self.scheduler = growth.assembly, planner.scheduler
        self.checkpoint = internals.loaded_checkpoint(growth.trainer)
        self._dropped: dict[str, Any] = {}

    def read(self, saved: StateDict) -> tuple[StateDict, list[Group]]:
        """The state dict with names, and the present groups with what the old ones had counted."""
        state = {key: _without_gaps(entry) for key, entry in saved["state"].items()}
        saved = saved | {"state": {key: entry for key, entry in state.items() if entry != {}}}
        saved, how = with_names(saved, self.assembly)
        self.growth.adopt(saved["param_groups"])
        self.growth.restore(saved["param_groups"], saved["state"])
        groups = [self._take_over(g, saved) for g in self.assembly.optimizer.param_groups]

        self.scheduler.run, self.scheduler.found = {}, {}
        self.scheduler.clock.adopt(self._position())
        self._take_over_plateaus()
        message = f"Took over a plain optimizer's state at step {self.scheduler.clock.step}, {how}"
        if dropped := ", ".join(f"{key}={value}" for key, value in self._dropped.items()):
            message += f". These settings of it have no counterpart now: {dropped}"
        rank_zero_info(message)
        return saved, groups

    def _take_over(self, group: Group, saved: StateDict) -> Group:
        part, merged = self.assembly.part_for(group), dict(group)
        members = dict(zip(group["param_names"], group["params"], strict=True))
        for source in saved["param_groups"][::-1]:
            keys = zip(source["param_names"], source["params"], strict=True)
            shared = {name: key for name, key in keys if name in members}
            if not shared:
                continue
            states = {
                members[n]: saved["state"][k] for n, k in shared.items() if k in saved["state"]
            }
            old = self._translated(source, states, part, group)
            settings = {name for layer in layers(part) for name in foreign.arguments(layer)}
            fixed, now = traits(part).fixed, group[CONFIGURED]
            compared = old.keys() & now.keys() & {*settings, *fixed} - {"lr"}
            then = {key: value for key, value in plain_settings(old).items() if key in compared}
            self.changes.note(group, then, {key: now[key] for key in then}, fixed)
            merged |= {k: v for k, v in old.items() if k not in settings and k not in _BOOKKEEPING}
            if source.get("lr") is not None:
                self.planner.adopted_lrs.setdefault(group["name"], []).append(float(source["lr"]))
        return merged

    def _translated(
        self, source: Group, states: Mapping[Any, dict[str, Any]], part: Optimizer, group: Group
    ) -> Group:
        """The saved group in the present optimizer's words, if its state means the same."""
        marks = {*source, *(key for entry in states.values() for key in entry)}
        own, name = defaults(part), algorithm(part)
        if original := _first_fitting(traits(part).originals, marks, source):
            for entry in states.values() if "step" in source else ():
                entry.setdefault("step", source["step"])  # timm counts for the whole group
            old = {original.renamed.get(key, key): value for key, value in source.items()}
            ignored = {*own, *_BOOKKEEPING, *original.when, "step", "max_lr_snapshot", "foreach"}
            self._dropped |= {key: v for key, v in old.items() if v and key not in ignored}
            return {key: value for key, value in old.items() if key in own} | dict(original.implies)
        # One library's versions only add settings. Two optimizers each have some of their own.
        extra = source.keys() - own.keys() - _BOOKKEEPING - {"weight_decay", "step"}
        missing = own.keys() - source.keys()
        if states and extra and missing:
            raise BadValue(
                f"the checkpoint's optimizer is not {name}, nor one that it replaces: it has "
                f"{', '.join(sorted(extra))} and lacks {', '.join(sorted(missing))}. {START_ANEW}"
            )
        if states:
            param = min(states, key=lambda param: param.numel())
            like = group | {key: source[key] for key in traits(part).fixed if key in source}
            needed = foreign.state_keys(layers(part)[-1], like, tuple(param.shape))
            if lacking := sorted(needed - states[param].keys()):
                raise BadValue(
                    f"the checkpoint's optimizer is not {name}: its state lacks "
                    f"{', '.join(lacking)}. {START_ANEW}"
                )
        return {key: value for key, value in source.items() if key not in extra or key in group}

    def _position(self) -> int:
        trainer = self.growth.trainer
        if self.assembly.module.automatic_optimization:
            return trainer.global_step
        # Lightning counts the steps of all optimizers together.
        counts = [_steps_taken(saved) for saved in self.checkpoint.get("optimizer_states", ())]
        if (own := counts[self.planner.index] if counts else 0) is not None:
            return own
        schedulers = [state.get("last_epoch", 0) for state in self.checkpoint["lr_schedulers"]]
        if len(schedulers) == len(counts) and sum(schedulers) == trainer.global_step:
            return schedulers[self.planner.index]
        if (unknown := counts.count(None)) > 1:
            rank_zero_warn(
                "the checkpoint does not say how many of its steps each optimizer took, so the "
                "schedules go on as if they had shared them equally"
            )
        return max(trainer.global_step - sum(filter(None, counts)), 0) // unknown

    def _take_over_plateaus(self) -> None:
        states = [s for s in self.checkpoint.get("lr_schedulers", ()) if "num_bad_epochs" in s]
        for plateau, _ in self.scheduler.plateaus.members if states else ():
            plateau.load_state_dict(states[min(self.planner.index, len(states) - 1)])


def _without_gaps(entry: Any) -> Any:
    if isinstance(entry, dict):
        return {key: value for key, value in entry.items() if value is not None}
    return entry


def _first_fitting(
    originals: tuple[Original, ...], marks: set[str], group: Group
) -> Original | None:
    for original in originals:
        if marks.issuperset(original.marks) and all(
            group.get(key, value) == value for key, value in original.when.items()
        ):
            return original
    return None


def _steps_taken(saved: StateDict) -> int | None:
    holders = [*saved["state"].values(), *saved["param_groups"]]
    steps = [
        int(holder["step"]) for holder in holders if isinstance(holder, dict) and "step" in holder
    ]
    return max(steps, default=None)
