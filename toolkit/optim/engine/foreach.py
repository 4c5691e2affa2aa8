"""Helpers of the foreach updates: float32 views of half tensors, norms and trust ratios."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress

import torch
from torch import Tensor

from toolkit.optim.engine.batch import Batch, is_half, state_dtype
from toolkit.optim.engine.checks import Group, betas_of
from toolkit.support.devices import constant, sum_dtype
from toolkit.support.workspace import Workspace


def widened(batch: Batch, tensors: list[Tensor]) -> list[Tensor]:
    dtype = state_dtype(batch.dtype)
    return tensors if tensors[0].dtype is dtype else Workspace(tensors, dtype).tensors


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
        # Widened first, as arithmetic on mixed dtypes takes a launch for each tensor.
        torch._foreach_copy_(batch.compensation, batch.weights)
        torch._foreach_sub_(weights, batch.compensation)
        torch._foreach_copy_(batch.compensation, weights)


def squared_norms(*lists: Sequence[Tensor]) -> Tensor:
    """The squared norms, with a row for each list and a column for each tensor."""
    dtype = sum_dtype(lists[0][0].device)
    norms = [torch._foreach_norm(list(tensors), 2, dtype=dtype) for tensors in lists]
    return torch.stack([torch.stack(row) for row in norms]).square()


def column(batch: Batch, name: str) -> list[float]:
    """The values of one scalar for all tensors."""
    return [getattr(scalars, name) for scalars in batch.scalars]


def device_column(batch: Batch, name: str) -> Tensor:
    return constant(tuple(column(batch, name)), sum_dtype(batch.device), batch.device)


def adam_moments_(batch: Batch, grads: list[Tensor], v_debias: list[float]) -> list[Tensor]:
    """Move Adam's m and v, and return √v̂ + ε."""
    (m, v), (beta1, beta2) = batch.buffers, betas_of(batch.group)
    torch._foreach_mul_(m, beta1)
    torch._foreach_add_(m, grads, alpha=1 - beta1)
    torch._foreach_mul_(v, beta2)
    torch._foreach_addcmul_(v, grads, grads, value=1 - beta2)
    scales = list(torch._foreach_mul(v, v_debias))
    torch._foreach_sqrt_(scales)
    torch._foreach_add_(scales, batch.group["eps"])
    return scales


def add_decay_(batch: Batch, steps: list[Tensor], weights: list[Tensor]) -> None:
    """s ← s + λw. A batch has one λ, though some of its tensors may be exempt."""
    decays = column(batch, "decay")
    if decay := max(decays):
        decayed = [list(compress(side, decays)) for side in (steps, weights)]
        torch._foreach_add_(decayed[0], decayed[1], alpha=decay)


def adapted(params: list[Tensor], group: Group, exclude_bias_n_norm: bool) -> list[bool]:
    """Whether each tensor is adapted: by the group's `adapt` key, or else by its dimensions."""
    if "adapt" in group or not exclude_bias_n_norm:
        return [bool(group.get("adapt", True))] * len(params)
    return [param.ndim > 1 for param in params]


def decay_of(group: Group, adapt: bool) -> float:
    """A group's weight decay, which is 0 where adaptation is off without an `adapt` key."""
    return group.get("weight_decay", 0.0) if adapt or "adapt" in group else 0.0


def adapt_(batch: Batch, weights: list[Tensor], steps: Workspace, eta: float) -> Iterator[Tensor]:
    """s ← qs, with q = η‖w‖/‖s‖."""
    if _adapts_nothing(batch):
        return
    yield (sums := squared_norms(weights, steps.tensors))
    norms = sums.sqrt()
    batch.ratios = (eta * norms[0] / norms[1]).where(_is_adapted(batch, norms), 1)
    steps.scale_(batch.ratios)


def larc_(batch: Batch, weights: list[Tensor], grads: Workspace) -> Iterator[Tensor]:
    """g ← q(g + λw), with LARC's ratio."""
    if _adapts_nothing(batch):
        add_decay_(batch, grads.tensors, weights)
        return
    yield (sums := squared_norms(weights, grads.tensors))
    norms, shared, decay = sums.sqrt(), batch.scalars[0], max(column(batch, "decay"))
    ratios = shared.eta * norms[0] / (norms[1] + decay * norms[0] + shared.eps)
    if shared.clip:
        ratios = (ratios / shared.lr).clamp(max=1) if shared.lr else torch.ones_like(ratios)
    batch.ratios = ratios.where(_is_adapted(batch, norms), 1)
    add_decay_(batch, grads.tensors, weights)
    # A zero gradient also switches the decay off, which leaves no step at all.
    grads.scale_(batch.ratios.masked_fill(_adapts(batch) & (norms[1] == 0), 0))


def _adapts(batch: Batch) -> Tensor:
    return constant(tuple(column(batch, "adapt")), torch.bool, batch.device)


def _is_adapted(batch: Batch, norms: Tensor) -> Tensor:
    """A mask of the tensors that get a trust ratio. A NaN norm counts, so that it shows."""
    return _adapts(batch) & (norms != 0).all(dim=0)


def _adapts_nothing(batch: Batch) -> bool:
    """Whether a batch needs no norms. If so, its ratios are noted as all 1."""
    if any(column(batch, "adapt")):
        return False
    batch.ratios = torch.ones(len(batch.params), dtype=sum_dtype(batch.device), device=batch.device)
    return True
