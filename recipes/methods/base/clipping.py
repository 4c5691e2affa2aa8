"""DINO's gradient clipping."""

import torch
from torch import Tensor

from toolkit.support.workspace import Workspace


def clip_each_(grads: list[Tensor], limit: float) -> None:
    """Scale down each gradient whose own norm is above `limit`."""
    norms = torch.stack(torch._foreach_norm(grads))
    clipped = Workspace(grads, norms.dtype)
    clipped.scale_((limit / (norms + 1e-6)).clamp(max=1))
    torch._foreach_copy_(grads, clipped.tensors)
