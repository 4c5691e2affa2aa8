"""The one pass over a step's gradients."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from toolkit.optim.engine.sharding import local_gradient
from toolkit.support.devices import constant, local_shard, sum_dtype, upload

_LARGE = 1 << 20  # elements, past which a CPU's running sum in float32 drifts


@torch.no_grad()
def squared_norms(params: Sequence[Tensor], device: torch.device, at_least: torch.dtype) -> Tensor:
    """The squared norm of this rank's part of each gradient, or 0 where there is none.

    Args:
        params: The parameters.
        device: Where the result goes. Offloaded gradients lie elsewhere.
        at_least: The narrowest dtype in which to add up.
    """
    by_kind: dict[Any, dict[int, Tensor]] = defaultdict(dict)
    for place, param in enumerate(params):
        if param.grad is not None:
            own = local_gradient(param) if hasattr(param, "placements") else param.grad
            grad = _real_values(own)
            by_kind[grad.device, grad.dtype][place] = grad
    norms = torch.zeros(len(params), dtype=sum_dtype(device), device=device)
    for (_, own_dtype), grads in by_kind.items():
        dtype = torch.promote_types(own_dtype, at_least)
        shortened = [_by_rows(grad, dtype) for grad in grads.values()]
        found = upload(torch.stack(torch._foreach_norm(shortened, 2, dtype)), device)
        norms.index_copy_(0, constant(tuple(grads), torch.int64, device), found.to(norms.dtype))
    return norms.square_()


def norm_of(grad: Tensor) -> Tensor:
    """The norm of this rank's part of one gradient, in at least float32."""
    values = _real_values(local_shard(grad.detach()))
    dtype = torch.promote_types(values.dtype, torch.float32)
    return vector_norm(_by_rows(values, dtype), dtype=dtype)


def _real_values(grad: Tensor) -> Tensor:
    """A dense, real tensor that has the norm of this one."""
    grad = grad.coalesce().values() if grad.is_sparse else grad
    return torch.view_as_real(grad.resolve_conj()) if grad.is_complex() else grad


def shard_count(param: Tensor) -> int:
    """The number of different parts that the ranks hold of a parameter."""
    placements = enumerate(getattr(param, "placements", ()))
    return math.prod(
        param.device_mesh.size(dim)  # type: ignore[attr-defined]
        for dim, placement in placements
        if not placement.is_replicate()
    )


def _by_rows(grad: Tensor, dtype: torch.dtype) -> Tensor:
    if grad.numel() > _LARGE and grad.is_cpu and grad.ndim > 1:
        return vector_norm(grad, dim=tuple(range(1, grad.ndim)), dtype=dtype)
    return grad
