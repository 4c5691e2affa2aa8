"""Plain values from all the processes of a Trainer."""

from typing import Any

import torch.distributed as dist
from lightning.pytorch import Trainer


def from_all_ranks(trainer: Trainer, value: Any) -> list[Any]:
    """Gather each rank's value, in their order. All ranks must call it together."""
    values = [value] * trainer.world_size
    if trainer.world_size > 1 and dist.is_initialized():
        dist.all_gather_object(values, value)
    return values
