"""Tell a model's own weights from an average that a callback has swapped in for a validation."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from toolkit.support.devices import local_shard
from toolkit.support.lightning_internals import lightnings_callbacks

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes


class OwnWeights:
    """A checksum of the weights as a validation starts, before any callback swaps them."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.module = trainer, trainer.lightning_module
        self._tensors = [tensor for _, tensor in stored_tensors(self.module)]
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
        """Each tensor's sum, and that of its bits, which shows what the first rounds off."""
        sums = []
        for tensor in self._tensors:
            weight = local_shard(tensor.detach())
            is_plain = type(weight) is Tensor and weight.layout is torch.strided
            if is_plain and (bits := _INTEGERS.get(weight.itemsize)):
                sums += [weight.sum().nan_to_num(), weight.view(bits).sum(dtype=bits)]
        return sums


def stored_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the weights and buffers that a checkpoint holds. `state_dict` would gather shards."""
    for prefix, layer in module.named_modules():
        own = (*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False))
        for name, tensor in own:
            if name not in layer._non_persistent_buffers_set and not is_lazy(tensor):
                yield f"{prefix}.{name}", tensor
