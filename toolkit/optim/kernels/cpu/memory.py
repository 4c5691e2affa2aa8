"""Read and write float32 or bfloat16 elements as float32. The pointer's type picks the code."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import overload


def load(pointer: Any, i: int) -> Any:
    raise NotImplementedError("only for compiled code")


def store(pointer: Any, i: int, value: Any) -> None:
    raise NotImplementedError("only for compiled code")


def load_weight(w: Any, c: Any, i: int) -> Any:
    """A weight with its compensation, if there is one."""
    raise NotImplementedError("only for compiled code")


def store_weight(w: Any, c: Any, i: int, value: Any) -> None:
    """Round a weight, and keep the remainder as its compensation, if there is one."""
    raise NotImplementedError("only for compiled code")


@overload(load, strict=False)
def _load(pointer: Any, i: Any) -> Any:
    if pointer.dtype == types.float32:
        return lambda pointer, i: pointer[i]
    return lambda pointer, i: np.uint32(np.uint32(pointer[i]) << 16).view(np.float32)


@overload(store, strict=False)
def _store(pointer: Any, i: Any, value: Any) -> Any:
    def as_float32(pointer: Any, i: Any, value: Any) -> None:
        pointer[i] = value

    def as_bfloat16(pointer: Any, i: Any, value: Any) -> None:
        bits = np.float32(value).view(np.uint32)
        nearest_even = np.uint32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        pointer[i] = np.uint16(nearest_even) if value == value else np.uint16(0x7FC0)

    return as_float32 if pointer.dtype == types.float32 else as_bfloat16


@overload(load_weight, strict=False)
def _load_weight(w: Any, c: Any, i: Any) -> Any:
    if c == types.voidptr:
        return lambda w, c, i: load(w, i)
    return lambda w, c, i: load(w, i) + c[i]


@overload(store_weight, strict=False)
def _store_weight(w: Any, c: Any, i: Any, value: Any) -> Any:
    def plain(w: Any, c: Any, i: Any, value: Any) -> None:
        store(w, i, value)

    def compensated(w: Any, c: Any, i: Any, value: Any) -> None:
        store(w, i, value)
        c[i] = value - load(w, i)

    return plain if c == types.voidptr else compensated
