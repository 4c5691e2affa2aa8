"""Run a module with other tensors in place of its buffers."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

Buffers = dict[tuple[nn.Module, str], Tensor]


def buffers_of(module: nn.Module) -> Buffers:
    return {
        (layer, name): buffer
        for layer in module.modules()
        for name, buffer in layer.named_buffers(recurse=False)
        if not nn.parameter.is_lazy(buffer)
    }


@contextmanager
def standing_in(copies: Buffers, live: Buffers) -> Iterator[None]:
    try:
        for (layer, name), copy in copies.items():
            setattr(layer, name, copy)
        yield
    finally:
        for (layer, name), buffer in live.items():
            setattr(layer, name, buffer)


def with_rank_zeros_buffers(model: nn.Module | None) -> AbstractContextManager[None]:
    """Use the buffers that DDP hands out at its next forward pass. All ranks call it together.

    Until that pass each rank has its own BatchNorm statistics, and checkpoints hold rank 0's.
    """
    if not (isinstance(model, DistributedDataParallel) and model.broadcast_buffers):
        return nullcontext()
    named = model.module.named_buffers()
    shared = {id(buffer) for name, buffer in named if name not in model.parameters_to_ignore}
    live = {place: one for place, one in buffers_of(model).items() if id(one) in shared}
    copies = {
        place: buffer.detach().clone(memory_format=torch.contiguous_format)
        for place, buffer in live.items()
    }
    for copy in copies.values():
        dist.broadcast(copy, src=0)
    return standing_in(copies, live)
