"""The stored form of a head that a model does not name, in Muon's state dict.

Up to format 3 such a last layer took Muon's step, and its state was `momentum_buffer` alone. In a
plain loop, torch reads a distributed checkpoint into the state dict of a fresh optimizer, which
cannot know the file, and fails on any key that the file lacks. So a fresh state has that key
alone, and the rest of AdamW's state travels in a setting that every format has, which torch stores
as one object. Where that brings nothing, the layer keeps Muon's step.
"""

from collections.abc import Container, Iterable, Mapping, Sequence

from torch import Tensor

from toolkit.optim.engine.batch import State
from toolkit.optim.engine.checks import Group
from toolkit.optim.engine.loading import StateDict

_CARRIER = "precision"


def announce(states: Mapping[Tensor, State], layers: Iterable[Tensor]) -> None:
    """Add the stored key to live states, as torch reads a flattened state dict by their keys."""
    for layer in layers:
        if "exp_avg" in (state := states.get(layer, {})):
            state["momentum_buffer"] = state["exp_avg"]


def packed(saved: StateDict, groups: Sequence[Group], layers: Container[Tensor]) -> StateDict:
    """A state dict in which `layers` have the stored form. Under FSDP2, all ranks must call it."""
    state = dict(saved["state"])
    for group, kept in zip(groups, saved["param_groups"], strict=True):
        carried = {}
        for place, (param, key) in enumerate(zip(group["params"], kept["params"], strict=True)):
            if param not in layers or "exp_avg" not in (entry := state.get(key, {})):
                continue
            squares = entry["exp_avg_sq"]
            whole = squares.full_tensor() if hasattr(squares, "full_tensor") else squares
            carried[place] = {"exp_avg_sq": whole, "step": entry["step"]}
            if entry["step"] == 1 and not whole.any():  # after torch's trial step
                entry = {k: v for k, v in entry.items() if k not in ("exp_avg", *carried[place])}
            state[key] = entry | {"momentum_buffer": saved["state"][key]["exp_avg"]}
        if carried:
            kept[_CARRIER] = (kept[_CARRIER], carried)
    return saved | {"state": state}


def unpacked(saved: StateDict) -> StateDict:
    """A state dict in torch's ordinary form again."""
    state, groups = {key: _as_read(entry) for key, entry in saved["state"].items()}, []
    for group in saved["param_groups"]:
        if isinstance(group.get(_CARRIER), tuple):
            setting, carried = group[_CARRIER]
            group = group | {_CARRIER: setting}
            for place, rest in carried.items():
                entry = dict(state[key := group["params"][place]])
                average = entry.pop("momentum_buffer", entry.get("exp_avg"))
                squares = _split_like(rest["exp_avg_sq"], average)
                state[key] = entry | rest | {"exp_avg": average, "exp_avg_sq": squares}
        groups.append(group)
    return saved | {"state": state, "param_groups": groups}


def _as_read(entry: State) -> State:
    """A state without the empty dicts that torch leaves for keys which a flattened one lacks."""
    if "momentum_buffer" not in entry:
        return entry
    return {key: value for key, value in entry.items() if not isinstance(value, dict)}


def _split_like(whole: Tensor, other: Tensor) -> Tensor:
    from torch.distributed.tensor import DTensor, distribute_tensor  # slow to import

    if not isinstance(other, DTensor):
        return whole
    return distribute_tensor(whole, other.device_mesh, other.placements, src_data_rank=None)
