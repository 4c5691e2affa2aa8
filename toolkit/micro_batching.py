"""Run a large batch through a module at the memory of a small one."""

import random
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from numbers import Integral
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from toolkit.errors import BadType, BadValue
from toolkit.support.find_generators import KINDS
from toolkit.support.random_state import Generators
from toolkit.support.stand_ins import Buffers, buffers_of, standing_in

_TOLERANCE = 0.01  # between the passes, beyond which the cause is sought
_GPU_CHECKS = 8  # micro-batches of each module that are compared there, as each costs a sync
_checks: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()


def micro_batched(
    module: Callable[..., Any], inputs: Tensor | tuple[Tensor, ...], size: int | None
) -> Any:
    """Compute `module(inputs)` on `size` rows at a time, and again in the backward pass.

    A loss on the result sees the whole batch, but only one micro-batch's activations exist at a
    time. The second pass repeats the first one's random draws, and is an error if it still differs.
    BatchNorm normalises each micro-batch by itself, and its running statistics move once for each.

    Args:
        module: A module, or a method of one, that treats its rows independently. It may return a
            tensor, or tuples, lists and dicts of them, each with the batch as its first dimension.
        inputs: A tensor, or a tuple of the module's arguments.
        size: The most rows in a micro-batch. With None, or no more rows, it is a plain call.
            With a size of 2, BatchNorm and an odd number of rows, the last has 3.
    """
    owner = _owner(module)
    arguments = inputs if isinstance(inputs, tuple) else (inputs,)
    rows = _count_rows(arguments)
    if size is not None and (not isinstance(size, Integral) or size < 1):
        raise BadValue(f"a micro-batch's size must be a positive whole number, got {size!r}")
    if size is None or rows <= size:
        return module(*arguments)
    return _in_micro_batches(module, owner, arguments, _micro_batch_sizes(owner, rows, size))


def _owner(module: Callable[..., Any]) -> nn.Module:
    owner = module.__self__ if isinstance(module, MethodType) else module
    if not isinstance(owner, nn.Module):
        raise BadType(
            "micro_batched takes a module or one of its methods, so that it can find the buffers "
            f"which a second pass must not move; got a {type(module).__name__}"
        )
    if isinstance(owner, DistributedDataParallel):
        raise BadType("call micro_batched inside the module that DistributedDataParallel wraps")
    return owner


def _count_rows(arguments: tuple[Any, ...]) -> int:
    if not arguments or not all(isinstance(part, Tensor) and part.ndim for part in arguments):
        raise BadType("the inputs of micro_batched must be a tensor of rows, or a tuple of them")
    if len(counts := {part.shape[0] for part in arguments}) > 1:
        raise BadValue(f"the inputs must have the same number of rows, got {sorted(counts)}")
    return arguments[0].shape[0]


def _micro_batch_sizes(owner: nn.Module, rows: int, size: int) -> list[int]:
    sizes = [min(size, rows - start) for start in range(0, rows, size)]
    norms = (
        layer for layer in owner.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)
    )
    if sizes[-1] == 1 and size > 1 and any(layer.training for layer in norms):
        sizes[-2:] = (size - 1, 2) if size > 2 else (3,)  # BatchNorm cannot normalise one row
    return sizes


@torch._disable_dynamo  # a trace would cover the first pass, and not the second
def _in_micro_batches(
    module: Callable[..., Any], owner: nn.Module, arguments: tuple[Tensor, ...], sizes: list[int]
) -> Any:
    outputs, generators = [], Generators(_own_generators(owner))
    for micro_batch in zip(*(part.split(sizes) for part in arguments), strict=True):
        if torch.is_grad_enabled():
            repeatable = _Repeatable(module, owner, generators)
            # An early stop would end the second pass before it has an output to compare.
            with (
                _without_cached_casts(micro_batch[0].device.type),
                set_checkpoint_early_stop(False),
            ):
                output = checkpoint(repeatable, *micro_batch, use_reentrant=False)
        else:
            output = module(*micro_batch)
        outputs.append(tree_map(partial(_own_copy, count=len(micro_batch[0])), output))
    return tree_map(lambda *parts: None if parts[0] is None else torch.cat(parts), *outputs)


def _own_copy(rows: Any, count: int) -> Tensor | None:
    """Copy a view, such as a ViT's class token, which would keep the whole activation alive."""
    if rows is None:
        return None
    if not isinstance(rows, Tensor) or rows.shape[:1] != (count,):
        gave = list(rows.shape) if isinstance(rows, Tensor) else type(rows).__name__
        raise BadValue(
            f"micro_batched needs one row of output for each input, but {count} gave {gave}: "
            "compute losses and other sums over the batch outside it"
        )
    return rows.clone()


def _without_cached_casts(device_type: str) -> torch.autocast:
    """Turn autocast's cache off, or micro-batches would add their gradients in 16 bits."""
    return torch.autocast(
        device_type, enabled=torch.is_autocast_enabled(device_type), cache_enabled=False
    )


class _Repeatable:
    """A micro-batch's pass. A repeat sees the same buffers and generators, and moves none."""

    def __init__(
        self, module: Callable[..., Any], owner: nn.Module, generators: Generators
    ) -> None:
        self.module, self.owner, self.generators = module, owner, generators
        self.random_state = generators.state()
        self.samples: list[Tensor] = []  # of the first output
        self.modes: list[bool] = []
        self.overwritten: Buffers | None = None

    def __call__(self, *micro_batch: Tensor) -> Any:
        live = buffers_of(self.owner)
        # Or a last, smaller one would bring a second graph that also fits the others, and their
        # repeat would run that one.
        with torch._dynamo.config.patch(automatic_dynamic_shapes=False):
            if self.overwritten is not None:
                with (
                    standing_in(_copies(live | self.overwritten), live),
                    self.generators.rewound(self.random_state),
                ):
                    output = self.module(*micro_batch)
                self._check_repeat(output, micro_batch)
                return output
            before, versions = _copies(live), _versions(live)
            output = self.module(*micro_batch)
        moved = versions.items() - _versions(buffers_of(self.owner)).items()
        self.overwritten = {place: before[place] for place, _ in moved}
        if micro_batch[0].is_cpu or _checks.get(self.owner, 0) < _GPU_CHECKS:
            _checks[self.owner] = _checks.get(self.owner, 0) + 1
            self.samples, self.modes = _samples(output), _modes(self.owner)
        return output

    def _check_repeat(self, output: Any, micro_batch: tuple[Tensor, ...]) -> None:
        if not self.samples or _are_close(self.samples, _samples(output)):
            return
        if not self._may_be_rounding(micro_batch):
            raise BadValue(
                f"{type(self.owner).__name__} gave another result in micro_batched's second "
                "pass, so its gradient would be wrong. Draw random numbers from a global "
                "generator or from one that is a module's attribute, and keep other state "
                "in buffers"
            )

    def _may_be_rounding(self, micro_batch: tuple[Tensor, ...]) -> bool:
        """Whether the module repeats itself, given the same kernels.

        The second pass may have had others, and a deep network magnifies a 16-bit rounding beyond
        any tolerance. Two more passes, in one thread, tell that from an unrepeated draw.
        """
        device = micro_batch[0].device
        tensors = (*micro_batch, *self.owner.parameters())
        has_16_bits = any(t.is_floating_point() and t.itemsize < 4 for t in tensors)
        is_precise = device.type == "cpu" and not (has_16_bits or torch.is_autocast_enabled("cpu"))
        if is_precise or self.modes != _modes(self.owner):
            return False
        live, generators = buffers_of(self.owner), Generators(_own_generators(self.owner), device)
        passes = []
        for _ in range(2):
            with (
                standing_in(_copies(live | (self.overwritten or {})), live),
                generators.rewound({}),
                _deterministic(),
                torch.no_grad(),
            ):
                passes.append(_samples(self.module(*micro_batch)))
        return _are_close(*passes)


@contextmanager
def _deterministic() -> Iterator[None]:
    was_on = torch.are_deterministic_algorithms_enabled()
    warned_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=warned_only or not was_on)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=warned_only)


def _are_close(firsts: list[Tensor], seconds: list[Tensor]) -> bool:
    return not any(
        first.shape != second.shape or (first - second).norm() > _TOLERANCE * first.norm()
        for first, second in zip(firsts, seconds, strict=True)
    )


def _modes(owner: nn.Module) -> list[bool]:
    return [layer.training for layer in owner.modules()]


def _own_generators(owner: nn.Module) -> dict[str, Any]:
    values = (value for layer in owner.modules() for value in vars(layer).values())
    found = (value for value in values if isinstance(value, KINDS))
    return {str(id(one)): one for one in found if not isinstance(one, random.SystemRandom)}


def _samples(output: Any) -> list[Tensor]:
    """The first values of each row."""
    tensors = [leaf.detach() for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
    rows = [tensor.reshape(len(tensor), -1) for tensor in tensors if tensor.ndim and tensor.numel()]
    return [some[:, :256].to(torch.float32, copy=True) for some in rows if some.is_floating_point()]


def _copies(buffers: Buffers) -> Buffers:
    return {place: buffer.clone() for place, buffer in buffers.items()}


def _versions(buffers: Buffers) -> Mapping[tuple[nn.Module, str], tuple[int, int]]:
    return {place: (id(buffer), buffer._version) for place, buffer in buffers.items()}
