"""Weights split over processes (DTensors, as FSDP2 makes them)."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from toolkit.errors import Unsupported

PLAIN = (nn.Parameter, Tensor)


def shard_groups(param: Tensor) -> tuple[Any, ...] | None:
    """The process groups that a DTensor is split over, or None for any other tensor."""
    from torch.distributed.tensor import DTensor  # slow to import, and rarely needed

    if not isinstance(param, DTensor):
        return None
    return tuple(
        param.device_mesh.get_group(dim)
        for dim, placement in enumerate(param.placements)
        if not placement.is_replicate()
    )


def local(tensor: Any) -> Tensor:
    return tensor.to_local()


def local_gradient(param: Any) -> Tensor:
    # Tensor parallelism can leave a gradient as partial sums.
    if param.grad.placements != param.placements:
        param.grad = param.grad.redistribute(placements=param.placements)
    return local(param.grad)


def joined(shard: Tensor, param: Any) -> Tensor:
    """The whole of a tensor that is split as `param` is."""
    from torch.distributed.tensor import DTensor

    split = {"shape": param.shape, "stride": param.stride()}
    return DTensor.from_local(shard, param.device_mesh, param.placements, **split).full_tensor()


def own_shard(whole: Tensor, param: Any) -> Tensor:
    """Cut this process's part from a tensor that all ranks have, sharded as `param` is."""
    from torch.distributed.tensor import distribute_tensor

    shaped = whole.view(param.shape)
    return local(distribute_tensor(shaped, param.device_mesh, param.placements, src_data_rank=None))


def for_group(tensor: Tensor, group: Any) -> Tensor:
    """Move a tensor to a device that a process group serves, as NCCL takes no offloaded one."""
    served = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return tensor if tensor.device.type in served else tensor.to(served[0])


def run_across_shards(updates: Sequence[tuple[Iterator[Tensor], tuple[Any, ...] | None]]) -> None:
    """Run each update to its end. Sharded ones pause at their sums, until all can be added up."""
    waiting = defaultdict(list)
    for update, shards in updates:
        for sums in update:
            if shards:
                waiting[shards].append((update, sums))
                break
    for shards, paused in waiting.items():
        _add_across_shards([sums for _, sums in paused], shards)
        for update, _ in paused:
            if next(update, None) is not None:
                raise Unsupported("an update of sharded tensors may yield its sums only once")


def _add_across_shards(sums: Sequence[Tensor], groups: tuple[Any, ...]) -> None:
    """Turn sums over shards into sums over whole tensors, in place, in one collective a group."""
    flat = torch.cat([part.flatten() for part in sums])
    for group in groups:
        dist.all_reduce(flat := for_group(flat, group), group=group)
    for part, total in zip(sums, flat.split([part.numel() for part in sums]), strict=True):
        part.copy_(total.view_as(part))
