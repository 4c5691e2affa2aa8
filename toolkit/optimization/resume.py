"""Load an optimizer from a checkpoint so that the user's present settings win."""

from typing import Any

from lightning.pytorch.utilities import rank_zero_info
from torch.optim import Optimizer

from toolkit.errors import BadValue
from toolkit.optim.engine.checks import Group
from toolkit.optim.engine.loading import StateDict, parameter_names, regroup
from toolkit.optimization.inspection import algorithm, is_zero

CONFIGURED = "configured"
_IDENTITY = ("params", "param_names", "name", CONFIGURED)
# These decide what the state holds, or its units.
_FIXED = ("optimizer", "variant", "amsgrad", "centered")


def prepare_for_resume(optimizer: Optimizer) -> None:
    """Note in each group how it was configured.

    That tells a setting which the user has changed from a value which moved during the run.
    """
    for group in optimizer.param_groups:
        settings = {
            key: list(value) if isinstance(value, tuple) else value
            for key, value in group.items()
            if key not in _IDENTITY and isinstance(value, int | float | str | tuple | list)
        }
        group[CONFIGURED] = {"optimizer": algorithm(optimizer), **settings}
    optimizer.register_load_state_dict_pre_hook(_reconcile)


def log_change(setting: str, old: Any, new: Any) -> None:
    rank_zero_info(f"Changed {setting}: {old} -> {new}")


def _reconcile(optimizer: Optimizer, saved: StateDict) -> StateDict:
    groups, old_groups = optimizer.param_groups, saved["param_groups"]
    if not all(CONFIGURED in group for group in old_groups[:1]):
        raise BadValue(
            "the checkpoint's optimizer was not set up by an Optimization, so its state cannot be "
            "matched to parameters by name. Start from its weights with load_from_checkpoint"
        )
    if isinstance(old_groups[0]["params"][0], str):
        # A distributed checkpoint, which has matched the state by name already.
        old_groups = [
            old | {"param_names": new["param_names"]}
            for old, new in zip(old_groups, groups, strict=True)
        ]
    home = {name: group for group in old_groups for name in group["param_names"]}
    changes: dict[tuple[str, str, str], list[str]] = {}
    merged = [_merge(group, home, changes) for group in groups]
    result = regroup(saved | {"param_groups": old_groups}, merged)
    if is_zero(optimizer):
        # It has placed the state by position, and will read the settings from this very list.
        if parameter_names(old_groups) != parameter_names(groups):
            raise BadValue("ZeroRedundancyOptimizer cannot resume with parameters regrouped")
        old_groups[:] = result["param_groups"]
    for (key, old, new), names in changes.items():
        log_change(f"{key} of {', '.join(dict.fromkeys(names))}", old, new)
    return result


def _merge(
    group: Group, home: dict[str, Group], changes: dict[tuple[str, str, str], list[str]]
) -> Group:
    """The saved group, with every setting that has changed since taken from `group`."""
    sources = {id(home[name]): home[name] for name in group["param_names"] if name in home}
    merged = group | next(iter(sources.values()), {})
    now = group.get(CONFIGURED, {})
    for source in sources.values():
        then = source.get(CONFIGURED, {})
        for key in then | now:
            if then.get(key) == now.get(key):
                continue
            if key in _FIXED:
                raise BadValue(
                    f"cannot resume with {key} {now.get(key)}: the checkpoint holds the state of "
                    f"{key} {then.get(key)}. Start from its weights with load_from_checkpoint"
                )
            change = (key, str(then.get(key)), str(now.get(key)))
            changes.setdefault(change, []).append(group["name"])
            merged[key] = group.get(key)
            merged.pop(f"initial_{key}", None)
    if "initial_weight_decay" in merged:  # scheduled then, but perhaps not now
        merged["weight_decay"] = merged.pop("initial_weight_decay")
    return merged | {key: group[key] for key in _IDENTITY if key in group}
