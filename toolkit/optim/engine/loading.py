"""Read a state dict: match it to the parameters, check it and keep its precision."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from toolkit.errors import BadValue
from toolkit.optim.engine.batch import COMPENSATION, State, is_half, state_dtype
from toolkit.optim.engine.checks import Group, describe
from toolkit.support.group_roles import MARKED

StateDict = dict[str, Any]

_ALIASES = {"mu": "momentum_buffer"}  # MoCo's and MAE's name


def parameter_names(groups: Iterable[Group]) -> list[str]:
    return [name for group in groups for name in group.get("param_names", ())]


def regroup(saved: StateDict, groups: Sequence[Group]) -> StateDict:
    """A state dict with the settings of `groups`, and the saved state matched by name."""
    by_name = {
        name: saved["state"][key]
        for group in saved["param_groups"]
        for name, key in zip(group["param_names"], group["params"], strict=True)
        if key in saved["state"]
    }
    names = parameter_names(groups)
    index = {name: position for position, name in enumerate(names)}
    if lost := by_name.keys() - index.keys():
        raise BadValue(f"the saved optimizer has state for unknown parameters: {sorted(lost)}")
    # Some optimizers keep entries that belong to no parameter.
    owned = {key for group in saved["param_groups"] for key in group["params"]}
    shared = {key: value for key, value in saved["state"].items() if key not in owned}
    return saved | {
        "state": shared | {index[name]: state for name, state in by_name.items()},
        "param_groups": [
            {**group, "params": [index[name] for name in group["param_names"]]} for group in groups
        ],
    }


def align(saved: StateDict, groups: Sequence[Group]) -> StateDict:
    """Line a state dict up with `groups`, which also supply the settings that it lacks."""
    if len(saved["param_groups"]) == len(groups):
        saved = saved | {"param_groups": list(_with_whole_settings(saved["param_groups"], groups))}
    old, new = (
        [group.get("param_names") for group in side] for side in (saved["param_groups"], groups)
    )
    are_named = None not in old and None not in new
    old_names, new_names = (set(parameter_names(side)) for side in (saved["param_groups"], groups))
    if old != new and are_named and old_names == new_names:
        if kept := _as_before_marks(saved["param_groups"], groups):
            return regroup(saved, kept)
        warnings.warn(
            "the parameters are grouped differently than when the optimizer was saved: "
            "their state is matched by name, and the groups keep their present settings",
            stacklevel=2,
        )
        return regroup(saved, groups)
    had, has = (
        [len(group["params"]) for group in side] for side in (saved["param_groups"], groups)
    )
    if len(had) != len(has):
        raise BadValue(
            f"the saved state has a different number of parameter groups: {len(had)}, where the "
            f"optimizer has {len(has)}"
        )
    if had != has:
        raise BadValue(f"the saved groups hold {had} parameters, but the optimizer's hold {has}")
    merged = [{**group, **kept} for group, kept in zip(groups, saved["param_groups"], strict=True)]
    return {**saved, "param_groups": merged}


def _with_whole_settings(saved: Sequence[Group], groups: Sequence[Group]) -> Iterable[Group]:
    """Give each part of a group that was split the settings of the whole.

    torch's `set_state_dict` gives those, with all the names of the whole, to only some parts.
    """
    whole = {name: group for group in saved for name in group.get("param_names", ())}
    for kept, group in zip(saved, groups, strict=True):
        names = group.get("param_names")
        if names and names[0] in whole and len(kept.get("param_names", ())) != len(kept["params"]):
            kept = whole[names[0]] | {"params": kept["params"]} | _identity(group)
        yield kept


def _identity(group: Group) -> Group:
    return {key: group[key] for key in ("name", "param_names") if key in group}


def _as_before_marks(saved: Sequence[Group], groups: Sequence[Group]) -> list[Group] | None:
    """`groups` with their saved settings, if they differ only in what marks have split off."""
    place_of = {name: place for place, group in enumerate(saved) for name in group["param_names"]}
    kept, taken = [], set()
    for group in groups:
        place, *others = {place_of[name] for name in group["param_names"]} or [None]
        is_marked = MARKED in str(group.get("name")).split("_")
        if place is None or others or (place in taken and not is_marked):
            return None
        if not is_marked:
            taken.add(place)
        kept.append(group | saved[place] | _identity(group))
    return kept if len(groups) > len(saved) else None


def saved_states(
    saved: StateDict, groups: Sequence[Group]
) -> Iterable[tuple[Tensor, Group, State]]:
    """Yield each parameter that has state in an aligned state dict, its group and its state."""
    for live, kept in zip(groups, saved["param_groups"], strict=True):
        group = kept | {"params": live["params"]}  # as it will be once loaded
        for param, key in zip(live["params"], kept["params"], strict=True):
            if state := saved["state"].get(key):
                yield param, group, {_ALIASES.get(name, name): v for name, v in state.items()}


def check_shapes(state: State, names: Iterable[str], param: Tensor, group: Group) -> None:
    for name in names:
        shape = getattr(state[name], "shape", None)
        if shape != param.shape:
            found = "is no tensor" if shape is None else f"has shape {tuple(shape)}"
            raise BadValue(f"the saved {name!r} of {describe(param, group)} {found}")


def read_state(
    state: State, param: Tensor, group: Group, buffers: Sequence[str], counters: Mapping[str, Any]
) -> State:
    """A checked copy of one parameter's state, on its device and in its layout."""
    expected = {*buffers, *counters}
    if state.keys() - {COMPENSATION} != expected:
        raise BadValue(
            f"the saved state of {describe(param, group)} holds {sorted(state)}, not "
            f"{sorted(expected)}: it comes from another optimizer"
        )
    if COMPENSATION in state and is_half(param.dtype):
        buffers = [*buffers, COMPENSATION]
    check_shapes(state, buffers, param, group)
    dtype = state_dtype(param.dtype)
    return {name: type(zero)(state[name]) for name, zero in counters.items()} | {
        name: torch.empty_like(param, dtype=dtype).copy_(state[name].detach()) for name in buffers
    }
