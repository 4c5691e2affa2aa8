"""A batch as plain arrays of addresses and scalars, so that one launch covers all of it."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from toolkit.optim.engine.batch import Batch

# Rows of the address table. A row that an update does not use holds zeros.
WEIGHT, GRAD, COMPENSATION, FIRST_STATE, SECOND_STATE = range(ROWS := 5)
# Columns of the per-tensor results: two sums, and the trust ratio that was applied.
RATIO = 2
RESULTS = 3
# Columns of the chunk table.
TENSOR, START, LENGTH = range(3)


def address_table(batch: Batch) -> NDArray[np.int64]:
    table = np.zeros((ROWS, len(batch.weights)), np.int64)
    for row, tensors in enumerate((batch.weights, batch.grads, batch.compensation, *batch.buffers)):
        if tensors:
            table[row] = addresses = list(map(Tensor.data_ptr, tensors))
            if min(addresses) < 2**36:
                _check_allocated(tensors)
    return table


def _check_allocated(tensors: list[Tensor]) -> None:
    """Offloading frees the storage under a tensor, whose address is then just its offset."""
    for tensor in tensors:
        if tensor.untyped_storage().nbytes() < tensor.nbytes:
            raise RuntimeError(f"the memory of a tensor of shape {tuple(tensor.shape)} was freed")


def scalar_table(batch: Batch) -> NDArray[np.float32]:
    # Most tensors share one row, which is converted once.
    distinct: dict[Any, int] = {}
    rows = [distinct.setdefault(scalars, len(distinct)) for scalars in batch.scalars]
    return np.array(list(distinct), np.float32)[rows]


def tensor_sizes(batch: Batch) -> tuple[int, ...]:
    return tuple(map(Tensor.numel, batch.weights))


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
