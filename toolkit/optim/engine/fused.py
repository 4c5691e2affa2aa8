"""One kernel's launches over the tensors of any number of groups."""

from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from toolkit.optim.engine import tables
from toolkit.optim.engine.backends import Kernel
from toolkit.optim.engine.batch import COMPENSATION, Batch, State
from toolkit.optim.engine.checks import Group
from toolkit.optim.engine.sharding import PLAIN

ScalarsOf = Callable[[Group, list[Tensor], list[State]], list[Any]]

_grad, _dtype, _nbytes = map(attrgetter, ("grad", "dtype", "nbytes"))


class Operands(NamedTuple):
    """The tensors that a fused update reads and writes in one step."""

    addresses: NDArray[np.int64]
    states: list[State]


class FusedUpdate:
    """A kernel launch for one step's batches. It serves later steps until a tensor changes.

    It holds no gradient and no state tensor, so that whoever frees those gets the memory back.
    """

    def __init__(self, kernel: Kernel, batches: Sequence[Batch], buffers: Sequence[str]) -> None:
        self.kernel = kernel
        self.is_sharded, self.has_state = bool(batches[0].shards), bool(buffers)
        self.params: list[Tensor] = []
        self.ratios: Tensor | None = None
        self._groups: list[tuple[Group, list[Tensor], slice]] = []
        for batch in batches:
            rows = slice(len(self.params), len(self.params) + len(batch.params))
            self._groups.append((batch.group, batch.params, rows))
            self.params += batch.params
        names = [COMPENSATION, *buffers] if kernel.compensated else buffers
        self._buffers = list(map(itemgetter, names))

        weights = [weight for batch in batches for weight in batch.weights]
        grads = [grad for batch in batches for grad in batch.grads]
        stored = [tensor for batch in batches for tensor in batch.compensation or ()]
        for place in range(len(buffers)):
            stored += [tensor for batch in batches for tensor in batch.buffers[place]]
        self._layout = _layout(weights, grads, stored)
        self.first_addresses = tables.address_table(weights, grads, stored, kernel.compensated)
        module = import_module(f"toolkit.optim.kernels.{kernel.package}.launch")
        self._launcher = module.Launcher(kernel, tuple(map(Tensor.numel, weights)), len(buffers))

    def operands(self, states: list[State]) -> Operands | None:
        """The operands for a later step, or None if any tensor but a gradient has moved."""
        grads: list[Any] = list(map(_grad, self.params))
        if not set(map(type, grads)).issubset(PLAIN):
            return None
        try:
            stored = list(chain.from_iterable(map(buffer, states) for buffer in self._buffers))
            if _layout(self.params, grads, stored) != self._layout:
                return None
            addresses = self.first_addresses.copy()
            addresses[tables.GRAD] = tables.addresses_of(grads)
        except (KeyError, RuntimeError):  # state that was cleared, or a sparse or freed tensor
            return None
        return Operands(addresses, states)

    def run(self, operands: Operands, scalars_of: ScalarsOf) -> Iterator[Tensor]:
        """Run the update. Like `_foreach`, it yields the sums that must cover whole tensors."""
        scalars = []
        for group, params, rows in self._groups:
            scalars += scalars_of(group, params, operands.states[rows])
        self.ratios = yield from self._launcher.launch(operands.addresses, scalars, self.is_sharded)


def _layout(weights: list[Tensor], grads: list[Tensor], stored: list[Tensor]) -> list[Any]:
    """The properties of the tensors that must stay the same from step to step.

    This is most of a step's time in Python, so it reads nothing that follows from the rest: a
    tensor at the same address is on the same device, and strides and size give the shape.
    """
    tensors = [*weights, *grads, *stored]
    return [
        list(map(Tensor.data_ptr, weights + stored)),
        list(map(Tensor.stride, tensors)),
        list(map(_nbytes, tensors)),
        list(map(_dtype, weights + grads)),
        list(map(Tensor.get_device, grads)),
    ]
