"""Muon's step for the matrices of all groups, on one process or many."""

import math
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from toolkit.optim.engine import owners, sharding
from toolkit.optim.engine.orthogonal import Iteration, Matrix

_ADAMW_RMS = 0.2  # of a typical AdamW step, which a matrix's is scaled to


class Weight(NamedTuple):
    """A parameter that takes Muon's step. Under FSDP2, its tensors are this rank's shards."""

    param: Tensor
    values: Tensor
    grad: Tensor
    momentum: Tensor
    shards: tuple[Any, ...]  # the process groups that it is split over
    split: Callable[[Tensor], Sequence[Tensor]]  # a whole tensor into its matrices
    iteration: Iteration
    lr: float

    def matrices(self, grad: Tensor, momentum: Tensor) -> list[Matrix]:
        pairs = zip(self.split(grad), self.split(momentum), strict=True)
        return [Matrix(*pair, self.iteration) for pair in pairs]

    def step_size(self, matrix: Matrix) -> float:
        return -self.lr * _ADAMW_RMS * math.sqrt(max(matrix.shape))


def step_(weights: Sequence[Weight], ranks: Any) -> None:
    """Take Muon's step. The `ranks` share the work for the weights that each has a copy of."""
    kinds: dict[tuple[Any, ...], list[Weight]] = {}
    for weight in weights:
        kind = (weight.shards, weight.momentum.dtype) if weight.shards else ()
        kinds.setdefault(kind, []).append(weight)
    for kind, alike in kinds.items():
        if kind:
            _step_shards_(alike)
        else:
            _step_whole_(alike, ranks)


def _step_whole_(weights: list[Weight], ranks: Any) -> None:
    matrices: list[Matrix] = []
    targets: list[Tensor] = []
    sizes: list[float] = []
    for weight in weights:
        matrices += (own := weight.matrices(weight.grad, weight.momentum))
        targets += weight.split(weight.values)
        sizes += map(weight.step_size, own)
    for places, directions in owners.directions(matrices, ranks):
        moved = [targets[place] for place in places]
        _add_(moved, directions, [sizes[place] for place in places])


def _step_shards_(weights: list[Weight]) -> None:
    params = [weight.param for weight in weights]
    mixes = [torch.lerp(w.grad, w.momentum, w.iteration.momentum_weight) for w in weights]
    mixes = [sharding.for_group(mix, weights[0].shards[0]) for mix in mixes]
    outlines = [torch.empty(param.shape, device="meta") for param in params]
    matrices = list(map(Weight.matrices, weights, outlines, outlines))
    if len(weights[0].shards) == 1:
        costs = [sum(matrix.cost for matrix in some) for some in matrices]
        with owners.on_owners(mixes, params, costs, weights[0].shards[0]) as wholes:
            _orthogonalise_([(weights[place], whole) for place, whole in wholes.items()])
    else:  # with tensor parallelism too, where only DTensor knows the layout
        for place, weight in enumerate(weights):
            whole = sharding.joined(mixes[place], weight.param)
            _orthogonalise_([(weight, whole)])
            mixes[place] = sharding.own_shard(whole, weight.param)
    sizes = [weight.step_size(some[0]) for weight, some in zip(weights, matrices, strict=True)]
    values = [weight.values for weight in weights]
    _add_(values, [mix.to(own.device) for mix, own in zip(mixes, values, strict=True)], sizes)


def _orthogonalise_(mixes: list[tuple[Weight, Tensor]]) -> None:
    matrices = [matrix for weight, mix in mixes for matrix in weight.matrices(mix, mix)]
    for places, directions in owners.directions(matrices):
        torch._foreach_copy_([matrices[place].grad for place in places], directions)


def _add_(targets: list[Tensor], directions: list[Tensor], sizes: list[float]) -> None:
    for size, alike in groupby(range(len(sizes)), sizes.__getitem__):
        places = list(alike)
        torch._foreach_add_(
            [targets[n] for n in places], [directions[n] for n in places], alpha=size
        )
