"""Copy all that training changes to host memory, and put it back. Each rank takes its own part."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from toolkit.callbacks.gradients.watch import scaler_of
from toolkit.loop.buffers import can_be_restored, fits
from toolkit.optimization.build.inspection import all_optimizers, counters, parts
from toolkit.rules.names import join, parameter_names, without_wrappers
from toolkit.support import lightning_internals as internals
from toolkit.support.devices import local_shard

# By kind, and then by name. The kinds are "weights", "unsaved" for the buffers that a checkpoint
# leaves out, "optimizers" and "scaler".
State = dict[str, dict[str, Any]]


@torch.no_grad()
def copy_state(trainer: Trainer, reusing: State) -> State:
    """Copy the state into the tensors of an earlier copy, as far as they fit."""
    live: State = {"weights": {}, "unsaved": {}, "optimizers": {}}
    for kind, name, tensor in _tensors(trainer):
        live[kind][name] = tensor
    for prefix, optimizer, names in _optimizers(trainer):
        for key, entry in optimizer.state.items():
            live["optimizers"][f"{prefix} {names.get(key, key)}"] = entry
    live["optimizers"] |= {name: counted for name, _, counted in _groups(trainer)}
    live["scaler"] = scaler.state_dict() if (scaler := scaler_of(trainer)) else {}
    return _copied(live, reusing, lambda tensor, _: local_shard(tensor).to("cpu", copy=True))


@torch.no_grad()
def restore_state(trainer: Trainer, state: State) -> None:
    """Write a copy into the live tensors. Schedules and the place in the data go on."""
    for kind, name, tensor in _tensors(trainer):
        if _fits(tensor, state[kind].get(name)):
            local_shard(tensor).copy_(state[kind][name])
    entries = state["optimizers"]
    for prefix, optimizer, names in _optimizers(trainer):
        homes = {param: group for group in optimizer.param_groups for param in group["params"]}
        for key in dict.fromkeys(chain(optimizer.state, homes)):
            if (kept := entries.get(f"{prefix} {names.get(key, key)}")) is None:
                optimizer.state.pop(key, None)  # it had not been trained yet
            else:
                new = partial(_beside, key, homes.get(key, {}))
                optimizer.state[key] = _copied(kept, optimizer.state.get(key), new)
    for name, group, _ in _groups(trainer):
        group.update(entries.get(name, {}))
    if state["scaler"] and (scaler := scaler_of(trainer)):
        scaler.load_state_dict(state["scaler"])
    getattr(trainer.lightning_module, "on_rollback", lambda: None)()


def live_weights(trainer: Trainer) -> dict[str, Tensor]:
    """This rank's part of the live tensors, by their names among a copy's "weights"."""
    return {name: local_shard(tensor.detach()) for _, name, tensor in _tensors(trainer)}


def _tensors(trainer: Trainer) -> Iterator[tuple[str, str, Tensor]]:
    """The kind and the name of each weight and buffer, in the module and in callbacks' averages."""
    module = trainer.lightning_module
    if internals.shards_weights(trainer):
        for layer in module.modules():  # FSDP2 keeps the root whole after a lone forward pass
            getattr(layer, "reshard", lambda: None)()
    found = list(_of_module(module, ""))
    own_names = {name for _, name, _ in found}
    for callback in internals.callbacks_of(trainer):
        held = {f"{callback.state_key}.{name}": value for name, value in vars(callback).items()}
        has_a_model = any(isinstance(value, nn.Module) for value in held.values())
        for prefix, value in held.items():
            if isinstance(value, nn.Module):
                found += _of_module(value, prefix)
            elif isinstance(value, Tensor) and has_a_model:  # such as the count of SWA's models
                found.append(("unsaved", prefix, value))
            elif isinstance(value, dict):  # an average as people write it, by the weights' names
                found += [
                    ("weights", f"{prefix}.{name}", one)
                    for name, one in value.items()
                    if isinstance(one, Tensor) and without_wrappers(str(name)) in own_names
                ]
    seen = set()
    for kind, name, tensor in found:
        if id(tensor) not in seen and can_be_restored(tensor) and not tensor.is_meta:
            seen.add(id(tensor))
            yield kind, name, tensor


def _of_module(module: nn.Module, prefix: str) -> Iterator[tuple[str, str, Tensor]]:
    for path, layer in module.named_modules(prefix=prefix):
        own = chain(layer.named_parameters(recurse=False), layer.named_buffers(recurse=False))
        for name, tensor in own:
            kind = "unsaved" if name in layer._non_persistent_buffers_set else "weights"
            yield kind, without_wrappers(join(path, name)), tensor


def _optimizers(trainer: Trainer) -> Iterator[tuple[str, Optimizer, dict[Any, str]]]:
    """Each optimizer that has a state of its own, with a name for it and for its parameters."""
    names = {param: one[0] for param, one in parameter_names(trainer.lightning_module).items()}
    every = (inner for outer in trainer.optimizers for inner in all_optimizers(outer))
    # A wrapper may show the state of the optimizer inside it.
    by_state = {id(one.state): one for one in every if isinstance(getattr(one, "state", 0), dict)}
    for number, optimizer in enumerate(by_state.values()):
        params = (param for group in optimizer.param_groups for param in group["params"])
        numbers = {param: f"parameter {place}" for place, param in enumerate(params)}
        yield f"optimizer {number}", optimizer, numbers | names


def _groups(trainer: Trainer) -> Iterator[tuple[str, dict[str, Any], dict[str, Any]]]:
    """Each group of each optimizer, with a name for it and with its counters."""
    for index, optimizer in enumerate(trainer.optimizers):
        for part_number, part in enumerate(parts(optimizer)):
            for number, (group, counted) in enumerate(counters(part)):
                yield f"group {index}.{part_number}.{number}", group, counted


def _copied(source: Any, target: Any, new: Callable[[Tensor, Any], Tensor], key: Any = None) -> Any:
    """Copy nested values. A tensor goes into the target's, or else `new` makes one for its key."""
    if isinstance(source, Tensor):
        if not _fits(target, source):
            return new(source.detach(), key)
        local_shard(target).copy_(local_shard(source))
        return target
    if isinstance(source, dict):
        old = target if isinstance(target, dict) else {}
        return {name: _copied(value, old.get(name), new, name) for name, value in source.items()}
    if type(source) in (list, tuple, deque):
        olds = dict(enumerate(target)) if type(target) is type(source) else {}
        items = [_copied(value, olds.get(place), new, key) for place, value in enumerate(source)]
        return deque(items, source.maxlen) if type(source) is deque else type(source)(items)
    return copy.deepcopy(source)


def _fits(one: Any, other: Any) -> bool:
    dense = all(isinstance(side, Tensor) and side.layout is torch.strided for side in (one, other))
    return dense and fits(one, other)


def _beside(param: Any, group: dict[str, Any], kept: Tensor, key: Any) -> Tensor:
    """A new tensor of a parameter's state, placed as torch's `load_state_dict` places it."""
    stays_on_cpu = key == "step" and not (group.get("fused") or group.get("capturable"))
    if stays_on_cpu or not isinstance(param, Tensor):
        return kept.clone()
    if local_shard(param) is param or local_shard(param).shape != kept.shape:
        return kept.to(param.device, copy=True)
    local_shard(sharded := torch.empty_like(param, dtype=kept.dtype)).copy_(kept)
    return sharded
