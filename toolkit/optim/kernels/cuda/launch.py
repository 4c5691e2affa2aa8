"""Run a rule's Triton kernels over many tensors: at most three launches, and no sync."""

from collections.abc import Generator
from functools import lru_cache
from importlib import import_module
from typing import Any

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from toolkit.optim.engine import tables
from toolkit.optim.engine.backends import Kernel
from toolkit.optim.kernels.cuda.sweep import add_up, sweep
from toolkit.support.devices import upload

BLOCK = 4096
WARPS = 8
SUM_BLOCK = 512

_ELEMENTS = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


class Launcher:
    """Launches a GPU kernel for tensors of fixed sizes. Only a step's scalars are uploaded."""

    def __init__(self, kernel: Kernel, sizes: tuple[int, ...], states: int) -> None:
        self.kernel, self.tensors, self.states = kernel, len(sizes), states
        self.rule = import_module(f"{__package__}.{kernel.rule}")
        self.chunks, self.firsts = _chunks(sizes, kernel.device)
        self._addresses: tuple[NDArray[np.int64], Tensor] | None = None  # and their upload

    def launch(
        self, addresses: NDArray[np.int64], scalars: list[Any], sharded: bool
    ) -> Generator[Tensor, None, Tensor | None]:
        """Yields the sums, and returns the trust ratios if the rule has any."""
        device, programs = self.kernel.device, len(self.chunks)
        if self._addresses is None or not np.array_equal(self._addresses[0], addresses):
            self._addresses = addresses, _upload(addresses, device)
        inputs = self._addresses[1], _upload(tables.scalar_table(scalars), device), self.chunks
        results = torch.empty(self.tensors, tables.RESULTS, dtype=torch.float64, device=device)
        partials = torch.empty(programs, 2, dtype=torch.float64, device=device)

        def run(measures: bool) -> None:
            # Triton launches on the current device, which need not be the tensors'.
            with torch.cuda.device_of(results):
                sweep[programs,](
                    *(*inputs, results, partials, self.tensors),
                    **self.constants(len(scalars[0]), measures),
                    num_warps=WARPS,
                )
                if measures:
                    add_up[self.tensors,](self.firsts, partials, results, SUM_BLOCK)

        if hasattr(self.rule, "measure"):
            run(measures=True)
            yield results[:, : tables.RATIO]
        run(measures=False)
        return results[:, tables.RATIO] if self.rule.ADAPTS else None

    def constants(self, scalars: int, measures: bool) -> dict[str, Any]:
        """The constants that `sweep` is compiled for."""
        kernel, rule = self.kernel, self.rule
        return {
            "RULE": rule.measure if measures else rule.apply,
            "WRITES": int(rule.MEASURE_WRITES if measures else rule.APPLY_WRITES),
            "MEASURES": measures,
            "STATES": self.states,
            "W": _ELEMENTS[kernel.dtype],
            "G": _ELEMENTS[kernel.grad_dtype],
            "COMPENSATED": kernel.compensated,
            "SCALARS": scalars,
            "BLOCK": BLOCK,
        }


def _upload(table: NDArray[Any], device: torch.device) -> Tensor:
    return upload(torch.from_numpy(table), device)


@lru_cache(maxsize=256)
def _chunks(sizes: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    chunks, firsts = tables.chunk_table(sizes, BLOCK)
    return _upload(chunks, device), _upload(firsts, device)
