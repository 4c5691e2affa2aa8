"""The tensors that one multi-tensor update works on, checked and in one memory layout."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from operator import attrgetter, is_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from toolkit.errors import Unsupported
from toolkit.optim.engine.checks import Group, check_gradient, describe
from toolkit.optim.engine.sharding import PLAIN, local, local_gradient, shard_groups

State = dict[str, Any]
COMPENSATION = "compensation"

_kind = attrgetter("dtype", "device")


class StateLayout(NamedTuple):
    """A parameter's optimizer state: tensors of its shape, and counters with their starts."""

    buffers: tuple[str, ...]
    counters: State


def state_dtype(weight_dtype: torch.dtype) -> torch.dtype:
    """The dtype of the state and the arithmetic, which is never narrower than float32."""
    return torch.float64 if weight_dtype is torch.float64 else torch.float32


def is_half(dtype: torch.dtype) -> bool:
    return dtype.itemsize == 2


def split_group(group: Group, members: Sequence[Tensor] | None = None) -> Iterator["Batch"]:
    """Sort the parameters that have gradients by device, dtypes and sharding."""
    kinds: dict[tuple[Any, ...], list[Tensor]] = {}
    for param in group["params"] if members is None else members:
        grad = param.grad
        if grad is not None:
            shards = None if type(param) in PLAIN else shard_groups(param)
            kind = (param.device, param.dtype, grad.dtype, grad.layout, type(param), shards)
            kinds.setdefault(kind, []).append(param)
    for (*_, shards), params in kinds.items():
        yield Batch(group, params, shards)


class Batch:
    """Parameters of one group, device and dtype.

    Element i of `weights`, `grads` and every list in `buffers` has the same shape and dense
    strides, so that a kernel may walk them all as flat arrays. A tensor that does not fit is
    stood in for by a copy, which `commit` writes back.
    """

    def __init__(self, group: Group, params: list[Any], shards: tuple[Any, ...] | None) -> None:
        check_gradient(params[0], params[0].grad, group)
        self.group = group
        self.params: list[Tensor] = params
        self.shards = shards
        self._own_weights = self._local(params)
        self._own_grads: list[Tensor] = [
            param.grad if shards is None else local_gradient(param) for param in params
        ]
        self.weights = [
            w if w.is_contiguous() or _is_dense(w.shape, w.stride()) else w.contiguous()
            for w in self._own_weights
        ]
        self.device, self.dtype = self.weights[0].device, self.weights[0].dtype
        self._strides = list(map(Tensor.stride, self.weights))
        self.grads = self._conform(self._own_grads, self._own_grads[0].dtype, "gradient")
        if group.get("maximize"):
            self.grads = list(torch._foreach_neg(self.grads))
        self.kahan = bool(group.get("kahan", True)) and is_half(self.dtype)
        self.states: list[State] = []
        self.buffers: list[list[Tensor]] = []
        self.compensation: list[Tensor] | None = None
        self.scalars: Sequence[Any] = ()
        self.ratios: Tensor | None = None
        self.is_deferred = False

    @property
    def is_in_place(self) -> bool:
        """Whether it works on the parameters and their gradients themselves, not on stand-ins."""
        return all(map(is_, self.weights, self.params)) and all(
            map(is_, self.grads, self._own_grads)
        )

    def one_by_one(self) -> list["Batch"]:
        return [Batch(self.group, [param], self.shards) for param in self.params]

    def attach_state(
        self, state: Mapping[Tensor, State], names: Sequence[str], counters: State
    ) -> None:
        """Look the state up, and create what is missing."""
        self.states = [state[param] for param in self.params]
        for entry in self.states:
            if not entry:
                entry.update(counters)
        self.buffers = [self._buffer(name) for name in names]
        if self.kahan:
            self.compensation = self._buffer(COMPENSATION)

    def commit(self, gradients: bool) -> None:
        """Finish a write to the weights, or to the gradients."""
        targets = self._own_grads if gradients else self._own_weights
        if gradients and self.group.get("maximize"):
            torch._foreach_neg_(self.grads)
        for target, written in zip(targets, self.grads if gradients else self.weights, strict=True):
            if target is not written:
                target.copy_(written)
        # Autograd cannot see a write through an address.
        torch.autograd.graph.increment_version(targets if gradients else self.params)

    def _local(self, tensors: list[Tensor]) -> list[Tensor]:
        return tensors if self.shards is None else [local(tensor) for tensor in tensors]

    def _buffer(self, name: str) -> list[Tensor]:
        dtype = state_dtype(self.dtype)
        for param, entry in zip(self.params, self.states, strict=True):
            if name not in entry:
                entry[name] = torch.zeros_like(param, dtype=dtype)
        stored = self._local([entry[name] for entry in self.states])
        fitting = self._conform(stored, dtype, f"state {name!r}")
        if fitting is not stored:
            for param, entry, old, new in zip(
                self.params, self.states, stored, fitting, strict=True
            ):
                if old is not new and self.shards is None:
                    entry[name] = new
                elif old is not new:
                    raise Unsupported(
                        f"the shard of {describe(param, self.group)} changed its dtype, device "
                        "or layout after the first step; build a new optimizer"
                    )
        return fitting

    def _conform(self, tensors: list[Tensor], dtype: torch.dtype, what: str) -> list[Tensor]:
        """The tensors in the weights' layout, with copies of any that have another."""
        # Whole lists at a time: after a sweep the caches are cold, and each call is dear.
        if (
            all(map(Tensor.is_same_size, tensors, self.weights))
            and list(map(Tensor.stride, tensors)) == self._strides
            and set(map(_kind, tensors)) == {(dtype, self.device)}
        ):
            return tensors
        fitting = []
        for param, weight, tensor in zip(self.params, self.weights, tensors, strict=True):
            if tensor.shape != weight.shape:
                raise Unsupported(
                    f"the {what} of {describe(param, self.group)} has shape {tuple(tensor.shape)}"
                )
            if _kind(tensor) != (dtype, self.device) or not _same_order(tensor, weight):
                tensor = torch.empty_like(weight, dtype=dtype).copy_(tensor)
            fitting.append(tensor)
        return fitting


def _same_order(tensor: Tensor, weight: Tensor) -> bool:
    strides = zip(weight.shape, tensor.stride(), weight.stride(), strict=True)
    return weight.numel() == 0 or all(size == 1 or a == b for size, a, b in strides)


@lru_cache(maxsize=4096)
def _is_dense(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Whether the elements fill one block of memory, in whatever order."""
    expected = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True
