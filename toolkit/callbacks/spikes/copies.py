"""The guard's two copies of a run, and their way into a checkpoint and out of it."""

import copy
import math
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist
from lightning.pytorch import Trainer

from toolkit.callbacks.gradients.history import FEWEST, History
from toolkit.callbacks.spikes.state import State, copy_state, live_weights, restore_state
from toolkit.support import lightning_internals as internals
from toolkit.support.ranks import from_all_ranks

_SHARDS = "spike_guard"  # in the first optimizer's state, in a folder of shards
_GROWTH = 10  # of a tensor's largest value, from which it is named


class Copy(NamedTuple):
    step: int
    histories: dict[int, History]  # by the optimizer's index
    state: State


class Copies:
    """A good copy, and a spare one: the next good copy, or a state that has been set aside.

    What is usual for a step belongs to the weights, so the histories go wherever those go.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.histories: dict[int, History] = defaultdict(History)  # of the live weights
        self.kept: dict[str, Copy] = {}  # "good" and "spare"

    def keep(self, name: str) -> None:
        reusing = self.kept[name].state if name in self.kept else {}
        state = copy_state(self.trainer, reusing)
        self.kept[name] = Copy(self.trainer.global_step, _own(self.histories), state)

    def restore(self, name: str) -> None:
        restore_state(self.trainer, self.kept[name].state)
        self.histories = _own(self.kept[name].histories)

    def complete_good_history(self) -> None:
        """Give a copy without a past the steps that followed it, so that it can judge a check."""
        of_copy = self.kept["good"].histories
        for index, history in self.histories.items():
            if len(of_copy[index].samples) <= FEWEST:
                of_copy[index] = copy.copy(history)

    def trust_spare(self) -> None:
        self.kept = {"good": self.kept["spare"], "spare": self.kept["good"]}

    def grown_weights(self, live: bool = False) -> dict[str, float]:
        """The few tensors, spare or live, that are far past the good copy's, with their peaks."""
        weights = live_weights(self.trainer) if live else self.kept["spare"].state["weights"]
        good, grown = self.kept["good"].state["weights"], {}
        for name, weight in weights.items():
            if name in good and weight.is_floating_point() and weight.numel():
                peak, earlier = (float(one.abs().max()) for one in (weight, good[name]))
                if not peak <= _GROWTH * max(earlier, 0.1) and math.isfinite(earlier):
                    grown[name] = peak
        found = [item for some in from_all_ranks(self.trainer, grown) for item in some.items()]
        found.sort(key=lambda item: -math.inf if math.isnan(item[1]) else -item[1])
        return dict(found[:3])

    # In a checkpoint. One process's state, or DDP's, is part of the callback's. Shards go by rank.

    def save(self, names: list[str], checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Give these copies as plain data. Where the state is sharded, all ranks must call it."""
        trainer, own_kinds = self.trainer, self._sharded_kinds()
        data: dict[str, Any] = {"histories": _as_data(self.histories), "kept": {}}
        shards = {}
        for name in names:
            step, histories, state = self.kept[name]
            shared = {kind: state[kind] for kind in state.keys() - {"unsaved", *own_kinds}}
            data["kept"][name] = step, _as_data(histories), shared
            shards[name] = {kind: state[kind] for kind in own_kinds}
        if not own_kinds:
            return data
        data["ranks"] = trainer.world_size
        if internals.saves_shards(trainer):
            # Only weights and optimizers are written by each rank. A tuple is stored in one piece.
            checkpoint["optimizer_states"][0][_SHARDS] = {str(trainer.global_rank): (shards,)}
        else:
            data["shards"] = _on_rank_zero(trainer, shards)
        return data

    def load(self, data: dict[str, Any]) -> bool:
        """Take what `save` gave, unless it was sharded in another way. Return whether it did."""
        trainer, is_sharded = self.trainer, bool(self._sharded_kinds())
        if data.get("ranks") != (trainer.world_size if is_sharded else None):
            return False
        if (shards := self._own_shards(data) if is_sharded else {}) is None:
            return False
        self.histories = _from_data(data["histories"])
        for name, (step, histories, shared) in data["kept"].items():
            state = {"unsaved": {}, **shared, **shards.get(name, {})}
            self.kept[name] = Copy(step, _from_data(histories), copy.deepcopy(state))
        return True

    def _sharded_kinds(self) -> list[str]:
        if internals.shards_weights(self.trainer):
            return ["weights", "optimizers"]
        return ["optimizers"] if internals.shards_state(self.trainer) else []

    def _own_shards(self, data: dict[str, Any]) -> dict[str, State] | None:
        rank, folder = self.trainer.global_rank, Path(self.trainer.ckpt_path or "")
        if "shards" in data:
            return data["shards"][rank]
        if not folder.is_dir():  # the shards have been joined into one file
            return None
        from torch.distributed import checkpoint  # slow to import, and rarely needed

        wanted: dict[str, Any] = {str(rank): None}
        checkpoint.load({"optimizer_0": {_SHARDS: wanted}}, checkpoint_id=folder, no_dist=True)
        return wanted[str(rank)][0]


def _on_rank_zero(trainer: Trainer, value: Any) -> list[Any] | None:
    """Gather each rank's value through host memory, as it may not fit on a GPU."""
    values = [None] * trainer.world_size if trainer.is_global_zero else None
    group: Any = dist.new_group(backend="gloo")
    dist.gather_object(value, values, group=group)
    dist.destroy_process_group(group)
    return values


def _own(histories: dict[int, History]) -> dict[int, History]:
    # A History replaces its lists and never changes them, so they can be shared.
    return defaultdict(History, {index: copy.copy(one) for index, one in histories.items()})


def _as_data(histories: dict[int, History]) -> dict[int, Any]:
    return {index: history.as_data() for index, history in histories.items()}


def _from_data(data: dict[int, Any]) -> dict[int, History]:
    return defaultdict(History, {index: History.from_data(one) for index, one in data.items()})
