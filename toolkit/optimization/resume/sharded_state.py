"""Fit a trial step's optimizer state to a checkpoint, which FSDP2 reads into that state."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from toolkit.optim import Muon
from toolkit.optimization.build.assembly import Assembly
from toolkit.optimization.build.inspection import all_optimizers

StateKeys = Mapping[str, Collection[str]]  # by the parameter's name


def stored_entries(path: Path, weights_only: bool | None) -> dict[str, Any]:
    """A checkpoint's entries. A folder of shards gives all but the weights and the state."""
    file = path if path.is_file() else path / "meta.pt"
    return torch.load(file, map_location="cpu", mmap=True, weights_only=weights_only)


def announce_state(assembly: Assembly, path: Path, weights_only: bool | None) -> None:
    """Tell each Muon which keys the checkpoint has for each parameter."""
    muons = [one for one in all_optimizers(assembly.optimizer) if isinstance(one, Muon)]
    if not muons:
        return
    index = assembly.module.trainer.optimizers.index(assembly.optimizer)
    if path.is_file():
        saved = stored_entries(path, weights_only)
        keys = _by_name(saved["optimizer_states"][index]["state"], assembly.module)
    else:
        keys = _keys_in_shards(path, f"optimizer_{index}.state.")
    for muon in muons:
        for param, names in assembly.names.items():
            muon._expect_state(param, keys.get(names[0], ()))


def _by_name(state: Mapping[int | str, Collection[str]], module: nn.Module) -> StateKeys:
    """Match saved state by name, as Lightning numbers it in the module's order there."""
    names = [name for name, _ in module.named_parameters()]
    return {names[key] if isinstance(key, int) else key: keys for key, keys in state.items()}


def _keys_in_shards(folder: Path, prefix: str) -> StateKeys:
    from torch.distributed.checkpoint import FileSystemReader

    keys = defaultdict(set)
    for entry in FileSystemReader(folder).read_metadata().state_dict_metadata:
        name, _, key = entry.removeprefix(prefix).rpartition(".")
        keys[name].add(key)
    return keys
