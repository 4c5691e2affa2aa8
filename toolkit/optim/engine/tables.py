"""Tensors as plain arrays of addresses and scalars, so that one launch covers all of them."""

from functools import lru_cache
from itertools import chain, groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

# Rows of the address table. A row that an update does not use holds zeros.
WEIGHT, GRAD, COMPENSATION, FIRST_STATE, SECOND_STATE = range(ROWS := 5)
# Columns of the per-tensor results: two sums, and the trust ratio that was applied.
RATIO = 2
RESULTS = 3
# Columns of the chunk table.
TENSOR, START, LENGTH = range(3)


def address_table(
    weights: list[Tensor], grads: list[Tensor], stored: list[Tensor], compensated: bool
) -> NDArray[np.int64]:
    """Build the table of the tensors' addresses. `stored` has the state tensors row by row."""
    rows = addresses_of([*weights, *grads, *stored]).reshape(-1, len(weights))
    table, states = np.zeros((ROWS, len(weights)), np.int64), rows[COMPENSATION:]
    table[:COMPENSATION] = rows[:COMPENSATION]
    table[COMPENSATION if compensated else FIRST_STATE :][: len(states)] = states
    return table


def addresses_of(tensors: list[Tensor]) -> NDArray[np.int64]:
    addresses = np.fromiter(map(Tensor.data_ptr, tensors), np.int64, len(tensors))
    if addresses.min() < 2**36:
        _check_allocated(tensors)
    return addresses


def _check_allocated(tensors: list[Tensor]) -> None:
    """Refuse a tensor whose storage offloading has freed, as its address is then invalid."""
    for tensor in tensors:
        if tensor.untyped_storage().nbytes() < tensor.nbytes:
            raise RuntimeError(f"the memory of a tensor of shape {tuple(tensor.shape)} was freed")


def scalar_table(scalars: list[Any]) -> NDArray[np.float32]:
    # Neighbours mostly have the same scalars, which are converted once.
    distinct, counts = zip(*((row, len(list(run))) for row, run in groupby(scalars)), strict=True)
    rows = np.fromiter(chain.from_iterable(distinct), np.float32)
    return rows.reshape(len(distinct), -1).repeat(counts, axis=0)


@lru_cache(maxsize=256)
def chunk_table(sizes: tuple[int, ...], chunk: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Cut tensors into chunks; also return where each tensor's chunks begin, and the last end.

    The cuts depend on nothing but a tensor's size, which fixes the order of every sum. An empty
    tensor gets one chunk too: as an empty shard, it still reports its ratio.
    """
    elements = np.array(sizes, np.int64)
    counts = np.maximum(-(-elements // chunk), 1)
    firsts = np.concatenate([[0], counts.cumsum()])
    tensor = np.repeat(np.arange(len(sizes)), counts)
    start = (np.arange(firsts[-1]) - firsts[tensor]) * chunk
    return np.stack([tensor, start, np.minimum(elements[tensor] - start, chunk)], axis=1), firsts
