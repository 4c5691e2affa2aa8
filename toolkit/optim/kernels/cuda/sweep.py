"""The two kernels: one runs a rule over every chunk of a batch, one adds up each tensor's sums."""

import triton
import triton.language as tl

from toolkit.optim.engine import tables
from toolkit.optim.kernels.cuda.common import (
    FIRST_STATE,
    GRAD,
    SECOND_STATE,
    WEIGHT,
    sum_of_squares,
)
from toolkit.optim.kernels.cuda.memory import load, pointers, store

RESULTS, RATIO = tl.constexpr(tables.RESULTS), tl.constexpr(tables.RATIO)


@triton.jit
def _block(
    w_at: tl.tensor,
    g_at: tl.tensor,
    c_at: tl.tensor,
    m_at: tl.tensor,
    v_at: tl.tensor,
    length: tl.tensor,
    scalars: tl.tensor,
    results: tl.tensor,
    partials: tl.tensor,
    RULE: tl.constexpr,
    WRITES: tl.constexpr,
    MEASURES: tl.constexpr,
    STATES: tl.constexpr,
    W: tl.constexpr,
    G: tl.constexpr,
    COMPENSATED: tl.constexpr,
    FULL: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    mask = None if FULL else tl.arange(0, BLOCK) < length
    w_block, g_block = pointers(w_at, W, FULL, BLOCK), pointers(g_at, G, FULL, BLOCK)
    c_block = pointers(c_at, tl.float32, FULL, BLOCK)
    m_block = pointers(m_at, tl.float32, FULL, BLOCK)
    v_block = pointers(v_at, tl.float32, FULL, BLOCK)

    w, g = load(w_block, mask), load(g_block, mask)
    if COMPENSATED:
        w += load(c_block, mask)
    m = load(m_block, mask) if STATES > 0 else g
    v = load(v_block, mask) if STATES > 1 else g

    w, g, m, v, first, second = RULE(w, g, m, v, scalars, results)

    if WEIGHT & WRITES:
        rounded = store(w_block, w, mask)
        if COMPENSATED:
            store(c_block, w - rounded, mask)
    if GRAD & WRITES:
        store(g_block, g, mask)
    if FIRST_STATE & WRITES:
        store(m_block, m, mask)
    if SECOND_STATE & WRITES:
        store(v_block, v, mask)
    if MEASURES:
        if not FULL:
            first, second = tl.where(mask, first, 0), tl.where(mask, second, 0)
        tl.store(partials, sum_of_squares(first))
        tl.store(partials + 1, sum_of_squares(second))
    else:
        tl.store(results + RATIO, first)  # the same value from every chunk of the tensor


@triton.jit(do_not_specialize=["tensors"])
def sweep(
    addresses: tl.tensor,
    scalars: tl.tensor,
    chunks: tl.tensor,
    results: tl.tensor,
    partials: tl.tensor,
    tensors: tl.tensor,
    RULE: tl.constexpr,
    WRITES: tl.constexpr,
    MEASURES: tl.constexpr,
    STATES: tl.constexpr,
    W: tl.constexpr,
    G: tl.constexpr,
    COMPENSATED: tl.constexpr,
    SCALARS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Apply a rule, with a program for each chunk. `engine.tables` describes the tables."""
    chunk = tl.program_id(0).to(tl.int64)
    tensor = tl.load(chunks + 3 * chunk)
    start = tl.load(chunks + 3 * chunk + 1)
    length = tl.load(chunks + 3 * chunk + 2).to(tl.int32)
    row = addresses + tensor
    w_at = tl.load(row) + start * (W.primitive_bitwidth // 8)
    g_at = tl.load(row + tensors) + start * (G.primitive_bitwidth // 8)
    c_at = tl.load(row + 2 * tensors) + start * 4
    m_at = tl.load(row + 3 * tensors) + start * 4
    v_at = tl.load(row + 4 * tensors) + start * 4
    scalars += tensor * SCALARS
    results += tensor * RESULTS
    partials += chunk * 2

    # Shards and views into buckets are not always aligned.
    if (length == BLOCK) & ((w_at | g_at | c_at | m_at | v_at) % 16 == 0):
        _block(
            w_at, g_at, c_at, m_at, v_at, length, scalars, results, partials,
            RULE, WRITES, MEASURES, STATES, W, G, COMPENSATED, True, BLOCK,
        )  # fmt: skip
    else:
        _block(
            w_at, g_at, c_at, m_at, v_at, length, scalars, results, partials,
            RULE, WRITES, MEASURES, STATES, W, G, COMPENSATED, False, BLOCK,
        )  # fmt: skip


@triton.jit
def add_up(firsts: tl.tensor, partials: tl.tensor, results: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Add up each tensor's sums. It uses no atomics, so the order is the same on every rank."""
    tensor = tl.program_id(0)
    start, end = tl.load(firsts + tensor), tl.load(firsts + tensor + 1)
    first, second = tl.zeros([BLOCK], tl.float64), tl.zeros([BLOCK], tl.float64)
    while start < end:
        chunk = start + tl.arange(0, BLOCK)
        first += tl.load(partials + 2 * chunk, mask=chunk < end, other=0)
        second += tl.load(partials + 2 * chunk + 1, mask=chunk < end, other=0)
        start += BLOCK
    tl.store(results + tensor * RESULTS, tl.sum(first))
    tl.store(results + tensor * RESULTS + 1, tl.sum(second))
