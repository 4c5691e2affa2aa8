"""Copies of a module's buffers, to undo what a forward pass has done to them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from toolkit.support.devices import local_shard

_SMALL = 1 << 16  # elements; such a buffer is copied every time

Place = tuple[nn.Module, str]


class BufferBackup:
    """Copies of a module's buffers. A large one is copied again only if it has changed.

    Args:
        module: The model.
        with_teacher: Copy frozen parameters too, unless they outweigh the trained ones.
    """

    def __init__(self, module: nn.Module, with_teacher: bool = False) -> None:
        self._layers = {layer: name for name, layer in module.named_modules()}
        self._teacher = _frozen_parameters(module) if with_teacher else []
        self._copies: dict[Place, Tensor] = {}
        self._still: dict[Place, tuple[int, int]] = {}  # the large ones that have not moved
        self._saves = 0

    def save(self) -> None:
        self._saves += 1
        # A write through `.data` shows only in the values, so they are compared ever more rarely.
        compares = self._saves.bit_count() == 1
        pairs = []
        for place, buffer in self._buffers():
            copy = self._copies.get(place)
            if copy is None or not fits(copy, buffer):
                self._copies[place] = local_shard(buffer).detach().clone()
                if buffer.numel() > _SMALL:
                    self._still[place] = _stamp(buffer)
            elif self._has_moved(place, buffer) or (
                compares and not copy.equal(local_shard(buffer))
            ):
                self._still.pop(place, None)
                pairs.append((copy, local_shard(buffer)))
        _copy_all(pairs)

    def restore(self) -> None:
        _copy_all(
            [
                (local_shard(buffer), copy)
                for place, buffer in self._buffers()
                if (copy := self._copies.get(place)) is not None and fits(copy, buffer)
                if self._has_moved(place, buffer) or not local_shard(buffer).isfinite().all()
            ]
        )

    def earlier_values(self) -> dict[str, Tensor]:
        """The copies that differ from their tensors by now, by name. Sharded ones are left out."""
        return {
            f"{self._layers[layer]}.{name}".lstrip("."): copy
            for (layer, name), buffer in self._buffers()
            if (copy := self._copies.get((layer, name))) is not None
            if local_shard(buffer) is buffer and fits(copy, buffer) and not copy.equal(buffer)
        }

    def _has_moved(self, place: Place, buffer: Tensor) -> bool:
        return place not in self._still or self._still[place] != _stamp(buffer)

    def _buffers(self) -> Iterator[tuple[Place, Tensor]]:
        """List the buffers afresh each time, as a module may replace one."""
        for layer in self._layers:
            for name, buffer in layer._buffers.items():
                if buffer is not None and can_be_restored(buffer):
                    yield (layer, name), buffer
        for layer, name in self._teacher:
            yield (layer, name), getattr(layer, name)


@torch.no_grad()
def load_earlier_values(module: nn.Module, values: Mapping[str, Tensor]) -> None:
    for name, tensor in chain(module.named_buffers(), module.named_parameters()):
        if name in values and values[name].shape == tensor.shape:
            tensor.copy_(values[name])


def _frozen_parameters(module: nn.Module) -> list[Place]:
    params = [param for param in module.parameters() if not is_lazy(param)]
    if sum(param.numel() * (1 if param.requires_grad else -1) for param in params) < 0:
        return []
    return [
        (layer, name)
        for layer in module.modules()
        for name, param in layer.named_parameters(recurse=False)
        if not param.requires_grad and can_be_restored(param)
    ]


def can_be_restored(buffer: Tensor) -> bool:
    """Whether a buffer can be written to. An expanded one cannot, so it has not changed."""
    if is_lazy(buffer) or buffer.is_inference() or buffer.layout is not torch.strided:
        return False
    return buffer.is_contiguous() or 0 not in buffer.stride()


def _stamp(buffer: Tensor) -> tuple[int, int]:
    return local_shard(buffer).data_ptr(), buffer._version


def fits(one: Tensor, other: Tensor) -> bool:
    """Whether this rank's parts of two tensors have the same shape and dtype."""
    return (local_shard(one).shape, one.dtype) == (local_shard(other).shape, other.dtype)


@torch.no_grad()
def _copy_all(pairs: list[tuple[Tensor, Tensor]]) -> None:
    by_dtype = defaultdict(list)  # a mixed list would take a launch for each tensor
    for target, source in pairs:
        by_dtype[target.dtype].append((target, source))
    for alike in by_dtype.values():
        torch._foreach_copy_([target for target, _ in alike], [source for _, source in alike])
