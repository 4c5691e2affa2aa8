"""Values from all the processes of a Trainer."""

from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.pytorch import Trainer
from torch import Tensor

from toolkit.support.devices import upload


def replicas(trainer: Trainer) -> int:
    """The number of processes with different data. Tensor-parallel ones share theirs."""
    sampling = trainer.distributed_sampler_kwargs or {}
    return sampling.get("num_replicas", trainer.world_size)


def sum_over_replicas(trainer: Trainer, count: float | Tensor) -> float | Tensor:
    """Sum a count over the processes with different data, without a sync with the device."""
    if trainer.world_size == 1:
        return count
    device = trainer.strategy.root_device
    total = upload(torch.as_tensor(count, dtype=torch.float64).clone(), device)
    if dist.is_initialized():
        dist.all_reduce(total)  # the strategy's `reduce` adds a barrier
    else:
        total = trainer.strategy.reduce(total, reduce_op="sum")
    copies = trainer.world_size // replicas(trainer)
    return total if copies == 1 else total / copies


def from_all_ranks(trainer: Trainer | Fabric, value: Any) -> list[Any]:
    """Gather each rank's value, in their order. All ranks must call it together."""
    values = [value] * trainer.world_size
    if trainer.world_size > 1 and dist.is_initialized():
        dist.all_gather_object(values, value)
    return values
