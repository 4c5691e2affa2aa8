"""The collectives that the methods and the data need across processes."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

if TYPE_CHECKING:
    from lightning.fabric import Fabric
    from lightning.pytorch import Trainer

Ranks: TypeAlias = "Trainer | Fabric | None"  # None is one process
Result = TypeVar("Result")
_alone = False  # a plain global, which torch.compile can trace


def gather(rows: Tensor) -> Tensor:
    """Every rank's rows, joined. Gradients flow back, as if one process held the whole batch."""
    return _Gather.apply(rows) if spans_processes() else rows


def own_rank() -> int:
    """The place of this process's rows among those that `gather` joins."""
    return dist.get_rank() if spans_processes() else 0


def mean_across_ranks(loss: Tensor) -> Tensor:
    """The mean of all ranks' losses, with the gradient of this one's: DDP averages those."""
    if not spans_processes():
        return loss
    return gather(loss.detach()[None]).mean() + (loss - loss.detach())


def spans_processes() -> bool:
    return not _alone and dist.is_initialized() and dist.get_world_size() > 1


@contextmanager
def among(processes: int) -> Iterator[None]:
    """Keep a run on one device out of any process group that an earlier run has left."""
    global _alone
    before, _alone = _alone, processes == 1
    try:
        yield
    finally:
        _alone = before


@contextmanager
def barrier_without_timeout(trainer: Ranks) -> Iterator[None]:
    """Let all ranks leave together, even if one works for longer than collectives wait."""
    if trainer is None or trainer.world_size == 1 or not dist.is_initialized():
        yield
        return
    group: Any = dist.new_group(timeout=timedelta(days=7))

    def meet() -> None:
        token = torch.zeros(1, device=trainer.strategy.root_device)
        work: Any = dist.all_reduce(token, group=group, async_op=True)
        while not work.is_completed():  # a blocking wait would hold up signal handlers
            time.sleep(0.01)
        work.wait()

    meet()  # NCCL connects at the first collective
    yield
    meet()
    dist.destroy_process_group(group)


def on_rank_zero(trainer: Ranks, work: Callable[[], Result]) -> Result:
    """Do the work on rank zero, however long it takes, and give every rank the result."""
    if trainer is None or trainer.world_size == 1 or not dist.is_initialized():
        return work()
    with barrier_without_timeout(trainer):
        result: Any = work() if trainer.is_global_zero else None
    return trainer.strategy.broadcast(result)


def shared_among_ranks(
    trainer: Ranks, sets: Sequence[Any], work: Callable[[Any], NDArray]
) -> NDArray:
    """A row for each image of these sets. Each rank does the `work` for its share of each set."""
    if trainer is None or trainer.world_size == 1 or not (dist.is_initialized() and any(sets)):
        return np.concatenate(list(map(work, sets)))
    count, rank = trainer.world_size, trainer.global_rank
    with barrier_without_timeout(trainer):
        own = [work(one.take(np.array_split(np.arange(len(one)), count)[rank])) for one in sets]
    dist.all_gather_object(everyones := [own] * count, own)
    return np.concatenate([rows for shares in zip(*everyones, strict=True) for rows in shares])


def gather_on_rank_zero(value: Any) -> list[Any]:
    """Every rank's value in their order on rank zero, and an empty list on the others."""
    values = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
    dist.gather_object(value, values)
    return values or []


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        rows = rows.contiguous()
        parts = [torch.empty_like(rows) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, rows)
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        # A sum, since DDP goes on to divide by the number of ranks.
        total = grads[0].clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total.chunk(dist.get_world_size())[dist.get_rank()]
