"""Translate the state dict of another library's optimizer that one of ours replaces."""

from collections.abc import Collection, Iterable, Sequence

from toolkit.errors import BadValue
from toolkit.optim.engine.batch import State
from toolkit.optim.engine.checks import Group
from toolkit.optim.engine.loading import StateDict
from toolkit.optim.engine.traits import Original

_SWITCHES = ("caution", "corrected_weight_decay", "decoupled_decay")  # of timm's, that we may lack


def translated(saved: StateDict, originals: Sequence[Original], own: Collection[str]) -> StateDict:
    """A state dict that gives the same steps in our optimizer, whose settings are `own`.

    One that no original wrote is returned as it is.
    """
    state, groups = {key: dict(entry) for key, entry in saved["state"].items()}, []
    for group in saved["param_groups"]:
        states = [state[key] for key in group["params"] if key in state]
        original = writer_of(group, states, originals)
        groups.append(translate_group(group, states, original, own) if original else group)
    return saved | {"state": state, "param_groups": groups}


def writer_of(
    group: Group, states: Iterable[State], originals: Sequence[Original]
) -> Original | None:
    """The original that wrote a group and its parameters' states, or None."""
    marks = {*group, *(key for entry in states for key in entry)}
    marked = [original for original in originals if marks.issuperset(original.marks)]
    for original in marked:
        if not _unmet(original, group):
            return original
    if marked:
        name = _unmet(marked[0], group)[0]
        raise BadValue(
            f"the saved optimizer has {name}={group[name]!r}, which is not supported: here it is "
            f"{marked[0].when[name]!r}"
        )
    return None


def translate_group(
    group: Group, states: Iterable[State], original: Original, own: Collection[str]
) -> Group:
    """A saved group in our words. `states` gain what the original kept for the whole group."""
    if limit := group.get("max_grad_norm"):
        raise BadValue(
            f"the saved optimizer has max_grad_norm={limit}, and ours does not clip. Clip before "
            f"the step, as Trainer(gradient_clip_val={limit}) does. For load_state_dict, also set "
            "max_grad_norm to None in the saved groups"
        )
    if lacking := [name for name in _SWITCHES if group.get(name) and name not in own]:
        raise BadValue(f"the saved optimizer has {lacking[0]}=True, which is not supported")
    used = {*original.when, "step", "always_adapt", "max_grad_norm"}.difference(own)
    ours = {original.renamed.get(key, key): v for key, v in group.items() if key not in used}
    if "step" in group:
        for entry in states:
            entry.setdefault("step", group["step"])
    if original.adapts_what_it_decays:
        ours["adapt"] = bool(group["weight_decay"] or group.get("always_adapt"))
    return ours | dict(original.implies)


def _unmet(original: Original, group: Group) -> list[str]:
    return [name for name, value in original.when.items() if group.get(name, value) != value]
