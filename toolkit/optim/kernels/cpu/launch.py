"""Share a batch out among threads and run a rule's Numba kernels on it."""

from collections.abc import Iterator
from functools import cache, lru_cache
from importlib import import_module
from itertools import pairwise
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from toolkit.optim.engine.backends import is_forked
from toolkit.optim.engine.batch import Batch
from toolkit.optim.kernels import tables
from toolkit.optim.kernels.cpu.compiling import chunk_kernel
from toolkit.optim.kernels.cpu.sweep import serial_sweep, threaded_sweep

CHUNK = 16_384
# Tensors are measured and updated in waves of about this many elements, so that the second pass
# finds them in the cache.
WAVE = 262_144
# Below this many elements, waking a thread costs more than it saves.
THREADED_FROM = 65_536
# The fixed cost of a chunk, in elements.
_CHUNK_COST = 128


def launch(batch: Batch, kernel: str) -> Iterator[Tensor]:
    rule = import_module(f"{__package__}.{kernel}")
    scalar_type: Any = type(batch.scalars[0])
    kind = (scalar_type, batch.dtype, batch.grads[0].dtype, bool(batch.compensation))
    measure = chunk_kernel(rule.measure, *kind).address if hasattr(rule, "measure") else 0
    apply = chunk_kernel(rule.apply, *kind).address

    sizes = tables.tensor_sizes(batch)
    addresses, scalars = tables.address_table(batch), tables.scalar_table(batch)
    chunks, _ = tables.chunk_table(sizes, CHUNK)
    partials = np.zeros((len(chunks), tables.RESULTS))
    results = np.zeros((len(sizes), tables.RESULTS))
    sweep, threads = _choose_sweep(sum(sizes))
    layout = (
        batch.dtype.itemsize,
        batch.grads[0].dtype.itemsize,
        scalars.ctypes.data,
        scalars.strides[0],
        results.ctypes.data,
    )

    def run(measure: int, apply: int) -> None:
        job = np.array([measure, apply, *layout], np.int64)
        waves = _waves(sizes, threads, in_cache=bool(measure and apply))
        sweep(job, addresses, chunks, waves, partials, results)

    if measure and batch.shards:
        run(measure, 0)
        yield torch.from_numpy(results)
        run(0, apply)
    else:
        run(measure, apply)
    if rule.ADAPTS:
        batch.ratios = torch.from_numpy(results[:, tables.RATIO])


def _choose_sweep(elements: int) -> tuple[Any, int]:
    threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    # OpenMP's threads do not survive a fork.
    if threads == 1 or elements < THREADED_FROM or is_forked():
        return serial_sweep, 1
    wanted = torch.get_num_threads()
    sweep = _started_sweep()
    numba.set_num_threads(threads)
    # Numba shares torch's OpenMP runtime, and resets its thread count on starting.
    if torch.get_num_threads() != wanted:
        torch.set_num_threads(wanted)
    return sweep, threads


_started_sweep = cache(threaded_sweep)


@lru_cache(maxsize=256)
def _waves(sizes: tuple[int, ...], threads: int, in_cache: bool) -> NDArray[np.int64]:
    """A row for each wave of whole tensors: the chunk where each thread starts, and the end."""
    chunks, firsts = tables.chunk_table(sizes, CHUNK)
    cost = np.concatenate([[0], (chunks[:, tables.LENGTH] + _CHUNK_COST).cumsum()])
    limit = WAVE * threads if in_cache else cost[-1]
    edges = [0]
    for begin, end in pairwise(firsts):
        if begin > edges[-1] and cost[end] - cost[edges[-1]] > limit:
            edges.append(begin)
    edges.append(firsts[-1])
    shares = np.linspace(cost[edges[:-1]], cost[edges[1:]], threads + 1, axis=1)
    return np.ascontiguousarray(cost.searchsorted(shares))
