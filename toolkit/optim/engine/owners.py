"""Give each of Muon's matrices one rank that orthogonalises it, and pass the results on."""

import heapq
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from toolkit.optim.engine.orthogonal import Matrix, orthogonalised, stacks


def assign(costs: Sequence[int], ranks: int) -> list[int]:
    """Assign matrices to ranks: the costliest first, to the rank with the least work so far."""
    loads, owners = [(0, rank) for rank in range(ranks)], [0] * len(costs)
    for place in sorted(range(len(costs)), key=lambda place: -costs[place]):
        load, owners[place] = loads[0]
        heapq.heapreplace(loads, (load + costs[place], owners[place]))
    return owners


def directions(
    matrices: Sequence[Matrix], ranks: "dist.ProcessGroup | None" = None
) -> Iterator[tuple[list[int], list[Tensor]]]:
    """Yield some places at a time, with their matrices orthogonalised in their own shapes.

    Args:
        matrices: On every one of `ranks` the same.
        ranks: The ranks that share the work.
    """
    shared = _shared(matrices, ranks) if ranks and ranks.size() > 1 and matrices else None
    for places in stacks(matrices):
        members = [matrices[place] for place in places]
        like = members[0].momentum
        if shared is None:
            results = list(orthogonalised(members).to(like))
        else:
            results = [shared[place] for place in places]
            if (results[0].dtype, results[0].device) != (like.dtype, like.device):
                results = list(torch.stack(results).to(like))
        yield places, list(map(Matrix.view, members, results))


def _shared(matrices: Sequence[Matrix], ranks: "dist.ProcessGroup") -> Sequence[Tensor]:
    """Share the work: each rank fills its part of a buffer of zeros, and these are added up.

    An all-gather would pad each part to the largest, and parts of equal cost differ in size.
    """
    owners = assign([matrix.cost for matrix in matrices], ranks.size())
    dtype = reduce(torch.promote_types, {matrix.iteration.dtype for matrix in matrices})
    sizes = [matrix.momentum.numel() for matrix in matrices]
    buffer = matrices[0].momentum.new_zeros(sum(sizes), dtype=dtype)
    slots = buffer.split(sizes)
    own = [place for place, owner in enumerate(owners) if owner == ranks.rank()]
    for some in stacks([matrices[place] for place in own]):
        stack = orthogonalised([matrices[own[index]] for index in some])
        torch._foreach_copy_([slots[own[index]] for index in some], stack.flatten(1).unbind())
    dist.all_reduce(buffer, group=ranks)
    return slots


@contextmanager
def on_owners(
    shards: Sequence[Tensor], params: Sequence[Any], costs: Sequence[int], ranks: Any
) -> Iterator[dict[int, Tensor]]:
    """The whole tensors that this rank owns, by place. What it writes to them reaches the shards.

    Args:
        shards: This rank's shards of tensors that are split as `params` are.
        params: DTensors, each split along one dimension over `ranks`.
        costs: The cost of the work on each tensor.
        ranks: The process group that the tensors are split over.
    """
    owners, count = assign(costs, ranks.size()), ranks.size()
    held: list[list[Tensor]] = [[] for _ in range(count)]  # by the owner that each goes to
    for shard, owner in zip(shards, owners, strict=True):
        held[owner].append(shard)
    own = [place for place, owner in enumerate(owners) if owner == ranks.rank()]
    wholes = {place: shards[place].new_empty(params[place].shape) for place in own}
    splits = [_as_sharded(wholes[place], params[place], count) for place in own]
    pieces = [[split[rank] for split in splits] for rank in range(count)]
    _all_to_all(held, pieces, shards[0], ranks)
    yield wholes
    _all_to_all(pieces, held, shards[0], ranks)


def _as_sharded(whole: Tensor, param: Any, count: int) -> list[Tensor]:
    """A view for each rank. As in a DTensor, the last ones may be smaller, or empty."""
    (dim,) = (placement.dim for placement in param.placements if not placement.is_replicate())
    size = -(-whole.shape[dim] // count)
    return list(whole.tensor_split([size * rank for rank in range(1, count)], dim))


def _all_to_all(
    sources: list[list[Tensor]], targets: list[list[Tensor]], like: Tensor, ranks: Any
) -> None:
    """Send each rank its list of `sources`, and fill its list of `targets` with what it sends."""
    sent, received = (
        [sum(map(Tensor.numel, some)) for some in side] for side in (sources, targets)
    )
    outgoing, incoming = like.new_empty(sum(sent)), like.new_empty(sum(received))
    if tensors := [tensor for some in sources for tensor in some]:
        torch._foreach_copy_(_cut(outgoing, tensors), tensors)
    dist.all_to_all_single(incoming, outgoing, received, sent, group=ranks)
    if tensors := [tensor for some in targets for tensor in some]:
        torch._foreach_copy_(tensors, _cut(incoming, tensors))


def _cut(flat: Tensor, like: list[Tensor]) -> list[Tensor]:
    return list(map(Tensor.view_as, flat.split([tensor.numel() for tensor in like]), like))
