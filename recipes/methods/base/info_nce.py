"""The cross-entropy of contrastive methods, in memory that is linear in the batch."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import cross_entropy

BLOCK = 1 << 25  # similarities held at a time


def info_nce(
    queries: Tensor, keys: Tensor, temperature: float, targets: Tensor, own: Tensor | None = None
) -> Tensor:
    """The loss of query i picking out key `targets[i]` among all the keys, but for key `own[i]`."""
    if len(queries) * len(keys) > BLOCK:
        tracked = torch.is_grad_enabled()
        return _InBlocks.apply(queries / temperature, keys, targets, own, tracked)
    return cross_entropy(_hide_(queries @ keys.T / temperature, own), targets)


def _hide_(logits: Tensor, own: Tensor | None) -> Tensor:
    return logits if own is None else logits.scatter_(1, own[:, None], -torch.inf)


class _InBlocks(torch.autograd.Function):
    """InfoNCE in blocks. The gradient is computed along, so that no block is computed twice."""

    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, keys: Tensor, targets: Tensor, own: Tensor | None, tracked: bool
    ) -> Tensor:
        query_grad, key_grad = (
            torch.zeros_like(side) if tracked and needed else None
            for side, needed in zip((queries, keys), ctx.needs_input_grad, strict=False)
        )
        losses = queries.new_empty(len(queries), 1)
        block = queries.new_empty(max(BLOCK // len(keys), 1), len(keys))
        for start in range(0, len(queries), len(block)):
            rows = slice(start, start + len(block))
            some, right = queries[rows], targets[rows, None]
            logits = torch.mm(some, keys.T, out=block[: len(some)])
            _hide_(logits, None if own is None else own[rows])
            chosen = logits.sub_(logits.amax(dim=1, keepdim=True)).gather(1, right)
            totals = logits.exp_().sum(dim=1, keepdim=True)
            losses[rows] = totals.log() - chosen
            # The softmax less the right answer, times `totals`, which the thin side divides out.
            errors = logits.scatter_add_(1, right, -totals)
            if query_grad is not None:
                query_grad[rows] = errors @ keys / totals
            if key_grad is not None:
                key_grad.addmm_(errors.T, some / totals)
        ctx.save_for_backward(query_grad, key_grad)
        ctx.count = len(queries)
        return losses.mean()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        scale = grads[0] / ctx.count
        return *(grad if grad is None else grad * scale for grad in ctx.saved_tensors), *[None] * 3
