"""Walk the chunks of a batch, on one thread or several, and call a rule's kernels on each."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, prange, types
from numba.extending import intrinsic

from toolkit.optim.engine.tables import (
    COMPENSATION,
    FIRST_STATE,
    GRAD,
    LENGTH,
    RATIO,
    RESULTS,
    SECOND_STATE,
    START,
    TENSOR,
    WEIGHT,
)
from toolkit.optim.kernels.cpu.compiling import compiled, helper

MEASURE, APPLY = 0, 1


@intrinsic
def _call(context: Any, address: Any, arguments: Any) -> Any:
    """Call a kernel by address, so that one compiled sweep serves every rule and dtype."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words = [builder.extract_value(values[1], i) for i in range(len(arguments))]
        kind = ir.FunctionType(ir.VoidType(), [word.type for word in words])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), words)
        return context.get_dummy_value()

    return types.void(address, arguments), generate


@njit
def _visit(
    phase: int, first: int, last: int, job: Any, addresses: Any, chunks: Any, scratch: Any
) -> None:
    """Run one phase over a range of chunks. `job` is laid out by `launch`."""
    weight_bytes, grad_bytes, scalars, scalar_bytes, results = (
        job[2],
        job[3],
        job[4],
        job[5],
        job[6],
    )
    for chunk in range(first, last):
        tensor, start = chunks[chunk, TENSOR], chunks[chunk, START]
        arguments = (
            addresses[WEIGHT, tensor] + start * weight_bytes,
            addresses[GRAD, tensor] + start * grad_bytes,
            addresses[COMPENSATION, tensor] + start * 4,
            addresses[FIRST_STATE, tensor] + start * 4,
            addresses[SECOND_STATE, tensor] + start * 4,
            chunks[chunk, LENGTH],
            scalars + tensor * scalar_bytes,
            # Every chunk of a tensor applies the same ratio, so all may write it.
            scratch + chunk * RESULTS * 8 if phase == MEASURE else results + tensor * RESULTS * 8,
        )
        _call(job[phase], arguments)


@helper
def _add_up(first: int, last: int, chunks: Any, partials: Any, results: Any) -> None:
    # In the order of the chunks, whichever thread measured them.
    for chunk in range(first, last):
        for column in range(RATIO):
            results[chunks[chunk, TENSOR], column] += partials[chunk, column]


def _threaded(
    job: Any, addresses: Any, chunks: Any, waves: Any, partials: Any, results: Any
) -> None:
    scratch, threads = np.int64(partials.ctypes.data), waves.shape[1] - 1
    for wave in range(len(waves)):
        for phase in range(2):
            if job[phase]:
                for t in prange(threads):
                    _visit(
                        phase, waves[wave, t], waves[wave, t + 1], job, addresses, chunks, scratch
                    )
                if phase == MEASURE:
                    _add_up(waves[wave, 0], waves[wave, threads], chunks, partials, results)


def _serial(job: Any, addresses: Any, chunks: Any, waves: Any, partials: Any, results: Any) -> None:
    scratch = np.int64(partials.ctypes.data)
    for wave in range(len(waves)):
        for phase in range(2):
            if job[phase]:
                _visit(phase, waves[wave, 0], waves[wave, 1], job, addresses, chunks, scratch)
                if phase == MEASURE:
                    _add_up(waves[wave, 0], waves[wave, 1], chunks, partials, results)


serial_sweep = compiled(njit, _serial, nogil=True)


def threaded_sweep() -> Any:
    return compiled(njit, _threaded, nogil=True, parallel=True)
