"""Read and write a block of any supported dtype as float32. A mask of None means a full block."""

import triton
import triton.language as tl


@triton.jit
def pointers(
    address: tl.tensor, DTYPE: tl.constexpr, ALIGNED: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    # bfloat16 goes as bits: Triton's interpreter would truncate where a GPU rounds.
    base = address.to(tl.pointer_type(tl.uint16 if tl.bfloat16 == DTYPE else DTYPE))
    if ALIGNED:
        base = tl.multiple_of(base, 16)  # brings 128-bit accesses
    return base + tl.arange(0, BLOCK)


@triton.jit
def widen(stored: tl.tensor) -> tl.tensor:
    if stored.dtype == tl.uint16:
        values = (stored.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        values = stored.to(tl.float32)
    return values


@triton.jit
def load(block: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if mask is None:  # noqa: SIM108
        stored = tl.load(block)
    else:
        stored = tl.load(block, mask=mask, other=0)
    return widen(stored)


@triton.jit
def store(block: tl.tensor, values: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Round to the nearest value of the block's dtype, and return that as float32."""
    if block.dtype.element_ty == tl.uint16:
        bits = values.to(tl.uint32, bitcast=True)
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        stored = tl.where(values == values, nearest_even, 0x7FC0).to(tl.uint16)
    else:
        stored = values.to(block.dtype.element_ty)
    tl.store(block, stored, mask=mask)
    return widen(stored)
