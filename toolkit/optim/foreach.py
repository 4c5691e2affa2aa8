"""What the foreach updates share: float32 views of half tensors, norms and trust ratios."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from toolkit.optim.batch import Batch, is_half, state_dtype
from toolkit.optim.checks import Group


def widened(batch: Batch, tensors: list[Tensor]) -> list[Tensor]:
    dtype = state_dtype(batch.dtype)
    return tensors if tensors[0].dtype is dtype else [tensor.to(dtype) for tensor in tensors]


@contextmanager
def master_weights(batch: Batch) -> Iterator[list[Tensor]]:
    """Weights to update in place. Half ones are widened, and rounded back afterwards.

    What rounding loses goes into the compensation, and is added again at the next step.
    """
    weights = widened(batch, batch.weights)
    if batch.compensation:
        torch._foreach_add_(weights, batch.compensation)
    yield weights
    if is_half(batch.dtype):
        torch._foreach_copy_(batch.weights, weights)
    if batch.compensation:
        torch._foreach_sub_(weights, batch.weights)
        torch._foreach_copy_(batch.compensation, weights)


def sum_dtype(device: torch.device) -> torch.dtype:
    """float32 sums drift on large tensors, and squares of 1e-21 underflow. MPS has no float64."""
    return torch.float32 if device.type == "mps" else torch.float64


def squared_norms(*lists: Sequence[Tensor]) -> Tensor:
    """One row per list, one column per tensor."""
    dtype = sum_dtype(lists[0][0].device)
    norms = [torch._foreach_norm(list(tensors), 2, dtype=dtype) for tensors in lists]
    return torch.stack([torch.stack(row) for row in norms]).square()


def column(batch: Batch, name: str) -> list[float]:
    """One of the scalars, for every tensor."""
    return [getattr(scalars, name) for scalars in batch.scalars]


def device_column(batch: Batch, name: str) -> Tensor:
    values = torch.tensor(column(batch, name), dtype=sum_dtype(batch.device))
    return values.to(batch.device, non_blocking=True)


def scale_(tensors: Sequence[Tensor], factors: Tensor) -> None:
    """Multiply each tensor by its own factor, which stays on the device."""
    torch._foreach_mul_(list(tensors), factors.to(tensors[0].dtype).unbind())


def decay_and_adapt(param: Tensor, group: Group, exclude_bias_n_norm: bool) -> tuple[float, bool]:
    """A group's own `adapt` key replaces the shortcut of judging by dimensions."""
    if "adapt" in group:
        return group["weight_decay"], bool(group["adapt"])
    if exclude_bias_n_norm and param.ndim <= 1:
        return 0.0, False
    return group["weight_decay"], True


def is_adapted(batch: Batch, norms: Tensor) -> Tensor:
    """Where a trust ratio applies: elsewhere it is 1. A NaN norm counts, so that it shows."""
    return (device_column(batch, "adapt") != 0) & (norms != 0).all(dim=0)


def larc_directions(
    batch: Batch, weights: list[Tensor], grads: list[Tensor], norms: Tensor
) -> list[Tensor]:
    """q(g + λw) with LARC's ratio, given ‖w‖ and ‖g‖."""
    shared, decay = batch.scalars[0], device_column(batch, "decay")
    adapted = is_adapted(batch, norms)
    ratios = shared.eta * norms[0] / (norms[1] + decay * norms[0] + shared.eps)
    if shared.clip:
        ratios = (ratios / shared.lr).clamp(max=1) if shared.lr else torch.ones_like(ratios)
    batch.ratios = ratios.where(adapted, 1)
    # A zero norm also switches the decay off.
    decay = decay.where(adapted | (device_column(batch, "adapt") == 0), 0)
    directions = list(torch._foreach_mul(weights, decay.to(weights[0].dtype).unbind()))
    torch._foreach_add_(directions, grads)
    scale_(directions, batch.ratios)
    return directions
