"""The callbacks' agreement across ranks, with one collective and one sync between them."""

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from toolkit.support.devices import upload
from toolkit.support.lightning_internals import callbacks_of


class SharedFlags(Callback):
    """A callback with flags that all ranks must act on together."""

    _polled: list[bool] | None = None

    def flags(self) -> list[bool]:
        """The flags of this rank alone."""
        raise NotImplementedError

    def agreed_flags(self, trainer: Trainer) -> list[bool]:
        """The flags that are set on any rank. It polls unless another callback has."""
        if trainer.world_size == 1:
            return self.flags()
        if self._polled is None:
            poll(trainer, torch.empty(0, device=trainer.strategy.root_device))
        agreed, self._polled = self._polled, None
        assert agreed is not None
        return agreed


def poll(trainer: Trainer, values: Tensor) -> list[float]:
    """The sum of each value over the ranks. The callbacks' flags travel with them."""
    if trainer.world_size == 1:
        return values.tolist()
    callbacks = callbacks_of(trainer)
    by_owner = {owner: owner.flags() for owner in callbacks if isinstance(owner, SharedFlags)}
    flags = torch.tensor([flag for own in by_owner.values() for flag in own], dtype=values.dtype)
    joined = torch.cat([upload(flags, values.device), values])
    if dist.is_initialized():
        dist.all_reduce(joined)  # the strategy's `reduce` adds a barrier
    else:
        joined = trainer.strategy.all_gather(joined).sum(dim=0)
    results = iter(joined.tolist())
    for owner, own in by_owner.items():
        owner._polled = [bool(next(results)) for _ in own]
    return list(results)
