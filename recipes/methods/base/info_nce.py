"""The cross-entropy of contrastive methods, in memory that is linear in the batch."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import logsigmoid

BLOCK = 1 << 25  # similarities held at a time


def info_nce(
    queries: Tensor, keys: Tensor, temperature: float, positives: Tensor, own: Tensor | None = None
) -> Tensor:
    """The mean loss of query i picking out each of the keys `positives[i]` from the negatives.

    A query's negatives are all the keys but its positives and the key `own[i]`.
    """
    no_negatives = positives if own is None else torch.cat([positives, own[:, None]], dim=1)
    queries = queries / temperature
    if len(queries) * len(keys) > BLOCK:
        return _InBlocks.apply(queries, keys, positives, no_negatives, torch.is_grad_enabled())
    logits = queries @ keys.T
    negatives = logits.scatter(1, no_negatives, _hidden(logits)).logsumexp(dim=1, keepdim=True)
    return -logsigmoid(logits.gather(1, positives) - negatives).mean()


def _hidden(logits: Tensor) -> float:
    """A logit that adds nothing to a sum. Infinity would give NaN for a batch of one image."""
    return torch.finfo(logits.dtype).min


class _InBlocks(torch.autograd.Function):
    """InfoNCE in blocks. The gradient is computed along, so that no block is computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        keys: Tensor,
        positives: Tensor,
        no_negatives: Tensor,
        tracked: bool,
    ) -> Tensor:
        query_grad, key_grad = (
            torch.zeros_like(side) if tracked and needed else None
            for side, needed in zip((queries, keys), ctx.needs_input_grad, strict=False)
        )
        losses = queries.new_empty(positives.shape)
        block = queries.new_empty(max(BLOCK // len(keys), 1), len(keys))
        for start in range(0, len(queries), len(block)):
            rows = slice(start, start + len(block))
            some = queries[rows]
            logits = torch.mm(some, keys.T, out=block[: len(some)])
            chosen = logits.gather(1, positives[rows])
            negatives = logits.scatter_(1, no_negatives[rows], _hidden(logits))
            largest = negatives.amax(dim=1, keepdim=True)
            totals = negatives.sub_(largest).exp_().sum(dim=1, keepdim=True)
            margins = chosen - largest - totals.log()
            losses[rows] = -logsigmoid(margins)
            # The chance of missing each positive pulls it near, and pushes the negatives away.
            misses = torch.sigmoid(-margins)
            errors = negatives.mul_(misses.sum(dim=1, keepdim=True) / totals)
            errors.scatter_(1, positives[rows], -misses)
            if query_grad is not None:
                query_grad[rows] = errors @ keys
            if key_grad is not None:
                key_grad.addmm_(errors.T, some)
        ctx.save_for_backward(query_grad, key_grad)
        ctx.count = losses.numel()
        return losses.mean()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        scale = grads[0] / ctx.count
        return *(grad if grad is None else grad * scale for grad in ctx.saved_tensors), *[None] * 3
