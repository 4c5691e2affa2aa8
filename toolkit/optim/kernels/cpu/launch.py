"""Share tensors out among threads and run a rule's Numba kernels on them."""

from collections.abc import Generator
from functools import cache, lru_cache
from importlib import import_module
from itertools import pairwise
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from toolkit.optim.engine import tables
from toolkit.optim.engine.backends import Kernel, is_forked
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


class Launcher:
    """Launches a CPU kernel for tensors of fixed sizes, at any addresses."""

    def __init__(self, kernel: Kernel, sizes: tuple[int, ...], states: int) -> None:
        self.kernel, self.sizes, self.elements = kernel, sizes, sum(sizes)
        self.rule = import_module(f"{__package__}.{kernel.rule}")
        self.chunks, _ = tables.chunk_table(sizes, CHUNK)

    def launch(
        self, addresses: NDArray[np.int64], scalars: list[Any], sharded: bool
    ) -> Generator[Tensor, None, Tensor | None]:
        """Yields the sums of shards, and returns the trust ratios if the rule has any."""
        kernel, rule = self.kernel, self.rule
        scalar_type: Any = type(scalars[0])
        kind = (scalar_type, kernel.dtype, kernel.grad_dtype, kernel.compensated)
        measure = chunk_kernel(rule.measure, *kind).address if hasattr(rule, "measure") else 0
        apply = chunk_kernel(rule.apply, *kind).address

        table = tables.scalar_table(scalars)
        partials = np.zeros((len(self.chunks), tables.RESULTS))
        results = np.zeros((len(self.sizes), tables.RESULTS))
        sweep, threads = _choose_sweep(self.elements)
        layout = (
            kernel.dtype.itemsize,
            kernel.grad_dtype.itemsize,
            table.ctypes.data,
            table.strides[0],
            results.ctypes.data,
        )

        def run(measure: int, apply: int) -> None:
            job = np.array([measure, apply, *layout], np.int64)
            waves = _waves(self.sizes, threads, in_cache=bool(measure and apply))
            sweep(job, addresses, self.chunks, waves, partials, results)

        if measure and sharded:
            run(measure, 0)
            yield torch.from_numpy(results)
            run(0, apply)
        else:
            run(measure, apply)
        return torch.from_numpy(results[:, tables.RATIO]) if rule.ADAPTS else None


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
