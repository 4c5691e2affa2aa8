"""Compile with Numba, through a cache that is neither stale nor required."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import torch
from numba import types

_ELEMENTS = {torch.float32: types.float32, torch.bfloat16: types.uint16}

# Never `fastmath=True`, which assumes that there is no NaN. Nor "reassoc": it would cancel the
# rounding errors that the sums keep.
_FASTMATH = {"contract"}

helper = numba.njit(inline="always", error_model="numpy")


@cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


def compiled(compiler: Callable[..., Any], function: Any, *signature: Any, **options: Any) -> Any:
    # Numba names its cache after the function and watches only that one file, so it would miss
    # a changed helper.
    function.__qualname__ = f"{function.__name__}_{_source_digest()}"
    try:
        return compiler(*signature, cache=True, error_model="numpy", **options)(function)
    except (RuntimeError, OSError):  # nowhere to write: compile in every process
        return compiler(*signature, error_model="numpy", **options)(function)


@cache
def chunk_kernel(
    function: Any, scalars: Any, weight: torch.dtype, grad: torch.dtype, compensated: bool
) -> Any:
    """A rule's `measure` or `apply` as a C function, for one combination of dtypes."""
    floats = types.CPointer(types.float32)
    signature = types.void(
        types.CPointer(_ELEMENTS[weight]),
        types.CPointer(_ELEMENTS[grad]),
        floats if compensated else types.voidptr,
        floats,
        floats,
        types.int64,
        types.CPointer(types.NamedUniTuple(types.float32, len(scalars._fields), scalars)),
        types.CPointer(types.float64),
    )
    return compiled(numba.cfunc, function, signature, fastmath=_FASTMATH)
