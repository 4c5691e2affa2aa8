"""Compare a kernel with the foreach update, on scratch tensors."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from toolkit.optim.engine.batch import COMPENSATION

if TYPE_CHECKING:
    from toolkit.optim.engine.backends import Kernel

# For each rule: an optimizer that uses it, and settings for groups that take its other branches.
# `toolkit.optim` fills this in, so that the engine imports no optimizer.
OPTIMIZERS: dict[str, tuple[Callable[..., Any], list[dict[str, Any]]]] = {}
# A shape, and how many elements past an aligned address its weights and its gradient begin. The
# first group has whole blocks with a tail, misaligned views, a vector, a scalar and an empty shard.
_FIRST_GROUP = [((91, 91), 0, 0), ((65, 65), 1, 0), ((65, 65), 0, 3), ((7,), 1, 1), ((), 0, 0)]
_FIRST_GROUP += [((0, 3), 0, 0)]
_MANY_BLOCKS = ((1500, 1500), 0, 0)  # more than one program adds up at a time
_MARGIN = 16  # elements on each side of a tensor, where a stray write would show


def compare_with_foreach(kernel: "Kernel") -> str | None:
    """Describe what differs after a step. It uses no global generator and no optimizer's hooks."""
    with torch.no_grad(), torch.device("cpu"):
        expected, found = _results(kernel, None), _results(kernel, kernel)
    for name, values in expected.items():
        # Half-precision values may be rounded the other way.
        tolerance = max(1e-4, 1.01 * torch.finfo(values.dtype).eps)
        wrong = ~torch.isclose(found[name].double(), values.double(), tolerance, atol=1e-5)
        if wrong.any():
            return f"{int(wrong.sum()):,} of {len(values):,} values of {name} differ"
    return None


def _results(like: "Kernel", kernel: "Kernel | None") -> dict[str, Tensor]:
    """The tensors that a second step writes. The first step is foreach's, and fills the state."""
    generator = torch.Generator().manual_seed(0)
    memory: dict[str, list[Tensor]] = {"the weights": [], "the gradients": []}

    def scratch(role: str, shape: tuple[int, ...], offset: int, dtype: torch.dtype) -> Tensor:
        start, size = _MARGIN + offset, math.prod(shape)
        values = torch.rand(start + size + _MARGIN, generator=generator, dtype=torch.float32) - 0.5
        memory[role].append(values.to(like.device, dtype))
        return memory[role][-1][start : start + size].view(shape)

    def parameter(shape: tuple[int, ...], offset: int, grad_offset: int) -> Tensor:
        param = scratch("the weights", shape, offset, like.dtype)
        param.grad = torch.empty_like(param)
        param.grad.data = scratch("the gradients", shape, grad_offset, like.grad_dtype)
        return param

    build, variants = OPTIMIZERS[like.rule]
    first = [*_FIRST_GROUP, _MANY_BLOCKS] if like.device.type == "cuda" else _FIRST_GROUP
    groups: list[dict[str, Any]] = [{"params": [parameter(*tensor) for tensor in first]}]
    groups += [{"params": [parameter((9, 5), 0, 0)]} | variant for variant in variants]
    groups = [group | {"kahan": like.compensated} for group in groups]
    optimizer = build(groups, lr=0.2, weight_decay=0.1)
    optimizer._plan_and_update(lambda batch: None)
    for gradient in memory["the gradients"]:
        gradient.copy_(gradient.flip(0))
    optimizer._plan_and_update(lambda batch: kernel)

    params = [param for group in optimizer.param_groups for param in group["params"]]
    for name in optimizer._buffers:
        memory[name] = [optimizer.state[param][name] for param in params]
    if like.compensated:
        memory["the compensated weights"] = [p + optimizer.state[p][COMPENSATION] for p in params]
    if ratios := optimizer.trust_ratios():
        memory["the trust ratios"] = [ratios[param] for param in params]
    return {name: torch.cat([t.flatten() for t in some]).cpu() for name, some in memory.items()}
