"""Run a rule's Triton kernels on a batch: at most three launches, and no wait for the device."""

from collections.abc import Iterator
from functools import lru_cache
from importlib import import_module
from typing import Any

import torch
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from toolkit.optim.engine.batch import Batch
from toolkit.optim.kernels import tables
from toolkit.optim.kernels.cuda.sweep import add_up, sweep
from toolkit.support.devices import upload

BLOCK = 4096
WARPS = 8
SUM_BLOCK = 512

_ELEMENTS = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


def launch(batch: Batch, kernel: str) -> Iterator[Tensor]:
    rule, device = import_module(f"{__package__}.{kernel}"), batch.device
    addresses = _upload(tables.address_table(batch), device)
    scalars = _upload(tables.scalar_table(batch), device)
    chunks, firsts = _chunks(tables.tensor_sizes(batch), device)
    tensors = len(batch.weights)
    results = torch.empty(tensors, tables.RESULTS, dtype=torch.float64, device=device)
    partials = torch.empty(len(chunks), 2, dtype=torch.float64, device=device)

    def run(measures: bool) -> None:
        # Triton launches on the current device, which need not be the tensors'.
        with torch.cuda.device_of(results):
            sweep[len(chunks),](
                *(addresses, scalars, chunks, results, partials, tensors),
                **constants(batch, rule, measures),
                num_warps=WARPS,
            )
            if measures:
                add_up[tensors,](firsts, partials, results, SUM_BLOCK)

    if hasattr(rule, "measure"):
        run(measures=True)
        yield results[:, : tables.RATIO]
    run(measures=False)
    if rule.ADAPTS:
        batch.ratios = results[:, tables.RATIO]


def constants(batch: Batch, rule: Any, measures: bool) -> dict[str, Any]:
    """What `sweep` is compiled for."""
    writes = rule.MEASURE_WRITES if measures else rule.APPLY_WRITES
    return {
        "RULE": rule.measure if measures else rule.apply,
        "WRITES": int(writes),
        "MEASURES": measures,
        "STATES": len(batch.buffers),
        "W": _ELEMENTS[batch.dtype],
        "G": _ELEMENTS[batch.grads[0].dtype],
        "COMPENSATED": bool(batch.compensation),
        "SCALARS": len(batch.scalars[0]),
        "BLOCK": BLOCK,
    }


def _upload(table: NDArray[Any], device: torch.device) -> Tensor:
    return upload(torch.from_numpy(table), device)


@lru_cache(maxsize=256)
def _chunks(sizes: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    chunks, firsts = tables.chunk_table(sizes, BLOCK)
    return _upload(chunks, device), _upload(firsts, device)
