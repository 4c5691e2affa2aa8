"""Tell a model's own weights from an average that a callback has swapped in for a validation."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.nn.parameter import is_lazy

from toolkit.support.devices import local_shard
from toolkit.support.lightning_internals import lightnings_callbacks

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes


class OwnWeights:
    """A checksum of the weights as a validation starts, before any callback swaps them."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.module = trainer, trainer.lightning_module
        self._params = [param for param in self.module.parameters() if not is_lazy(param)]
        self._averages = lightnings_callbacks(trainer, "WeightAveraging")
        self._checksums = self._present_checksums()

    def are_in_place(self) -> bool:
        if not self.trainer.validating:
            return True
        return all(map(torch.equal, self._checksums, self._present_checksums()))

    def swap_in(self) -> bool:
        """Undo the swap of Lightning's own averaging. Return whether that was needed and enough."""
        if not self._averages or self.are_in_place():
            return False
        for average in self._averages[::-1]:
            average.on_validation_epoch_end(self.trainer, self.module)
        if not (helped := self.are_in_place()):
            self._swap_out()
        return helped

    @contextmanager
    def in_place(self) -> Iterator[bool]:
        """Swap them in for a while, and yield whether that was possible."""
        swapped = self.swap_in()
        try:
            yield swapped or self.are_in_place()
        finally:
            if swapped:
                self._swap_out()

    def _swap_out(self) -> None:
        for average in self._averages:
            average.on_validation_epoch_start(self.trainer, self.module)

    def _present_checksums(self) -> list[Tensor]:
        weights = (local_shard(param.detach()) for param in self._params)
        return [
            weight.view(bits).sum(dtype=bits)
            for weight in weights
            if type(weight) is Tensor and (bits := _INTEGERS.get(weight.itemsize))
        ]
