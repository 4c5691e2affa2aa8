"""Muon's Newton-Schulz iteration, on stacks of matrices."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import hardshrink

Precision = Literal["auto", "bfloat16", "float16", "float32"]

_A, _B, _C = 3.4445, -4.775, 2.0315
_MIN_NORM = 1e-7
# A dead unit's momentum fades into denormal numbers, which slow a CPU's products many times over.
_NEGLIGIBLE = 1e-11
# An iteration magnifies the rounding in the Gram matrix twelvefold, so after this many it is
# computed afresh.
_GRAM_STEPS = {torch.bfloat16: 2, torch.float16: 3, torch.float32: 5, torch.float64: 5}
# Elements in one stack, which must keep all the threads or the whole GPU busy.
_CPU_STACK, _GPU_STACK = 1 << 23, 1 << 26
_BAND = 128  # rows; thinner products lose more speed than their triangle saves


def iteration_dtype(precision: Precision, like: Tensor) -> torch.dtype:
    """Under "auto", 16 bits where the device multiplies them natively, and so far faster."""
    if precision != "auto":
        return getattr(torch, precision)
    if like.dtype is torch.float64:
        return torch.float64
    if like.is_cuda:
        return torch.float16  # all values are near 1, so it beats bfloat16 by three bits
    native = torch.cpu._is_avx512_bf16_supported() and torch.backends.mkldnn.is_available()
    return torch.bfloat16 if like.is_cpu and native else torch.float32


def matrix_shape(tensor: Tensor) -> tuple[int, int]:
    return tensor.shape[0], tensor.numel() // tensor.shape[0]


def stacks(tensors: Sequence[Tensor]) -> Iterator[list[int]]:
    """The places of those that go through the iteration together."""
    alike: dict[tuple[int, int], list[int]] = {}
    for place, tensor in enumerate(tensors):
        alike.setdefault(matrix_shape(tensor), []).append(place)
    limit = _CPU_STACK if tensors[0].is_cpu else _GPU_STACK
    for (rows, columns), places in alike.items():
        count = max(limit // (rows * columns), 1)
        yield from (places[start : start + count] for start in range(0, len(places), count))


def empty_stack(like: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """A stack, and a view of each matrix with the shape and, if it can, the strides of its tensor.

    The order of the columns does not matter, so channels-last weights need no rearranging.
    """
    rows, columns = matrix_shape(like[0])
    stack = like[0].new_empty(len(like), rows, columns)
    return stack, [
        stack.as_strided(tensor.shape, tensor.stride(), place * rows * columns)
        if tensor.stride(0) == columns
        else stack[place].view(tensor.shape)
        for place, tensor in enumerate(like)
    ]


def orthogonalise_(stack: Tensor, steps: int, dtype: torch.dtype) -> None:
    """Move the singular values of each matrix close to 1."""
    x = _normalise_(stack)
    if x.is_cpu and dtype is torch.float32:  # 16-bit products treat denormal numbers as zero
        x = hardshrink(x, _NEGLIGIBLE)
    x = x.to(dtype)
    short, long = sorted(x.shape[1:])
    # From this ratio on, products of small matrices save more than they cost.
    together = _GRAM_STEPS[dtype] if long > 1.5 * short else 1
    with nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False):
        for done in range(0, steps, together):
            x = _iterate(x, min(together, steps - done))
    stack.copy_(x)


def _normalise_(stack: Tensor) -> Tensor:
    """Give each matrix a norm of 1. Summing in float64 would cost a copy of the stack."""
    peaks = torch.maximum(stack.amax((1, 2), keepdim=True), -stack.amin((1, 2), keepdim=True))
    stack.div_(peaks.clamp_(min=1))  # so that no square overflows
    rows = torch.linalg.vector_norm(stack, dim=2, keepdim=True)  # one long sum would drift
    return stack.div_(torch.linalg.vector_norm(rows, dim=1, keepdim=True).clamp_(min=_MIN_NORM))


def _iterate(x: Tensor, steps: int) -> Tensor:
    """`steps` times X ← ZX, with Z = aI + bA + cA² and A = XXᵀ; for a tall X, from the right.

    Since the next A is ZAZ, the Zs can be multiplied up without touching X.
    """
    tall = x.shape[1] > x.shape[2]
    gram = _symmetric_product(x.mT, x) if tall else _symmetric_product(x, x.mT)
    product = None
    for left in reversed(range(steps)):
        factor = _symmetric_product(gram, gram, polynomial=True)
        factor.diagonal(dim1=1, dim2=2).add_(_A)
        # This one is symmetric too, but mirroring its rounding would triple the error.
        product = factor if product is None else factor @ product
        if left:
            gram = _symmetric_product(_symmetric_product(factor, gram), factor)
    assert product is not None
    return x @ product.mT if tall else product @ x


def _symmetric_product(left: Tensor, right: Tensor, polynomial: bool = False) -> Tensor:
    """LR, or with `polynomial` bL + cLR. A CPU computes one triangle of it, in bands of rows."""

    def block(rows: slice, columns: slice) -> Tensor:
        sides = left[:, rows], right[:, :, columns]
        if polynomial:
            return torch.baddbmm(left[:, rows, columns], *sides, beta=_B, alpha=_C)
        return torch.bmm(*sides)

    side = left.shape[1]
    if not left.is_cpu or left.itemsize < 4 or side < 2 * _BAND:
        return block(slice(None), slice(None))
    result = left.new_empty(len(left), side, side)
    for start in range(0, side, _BAND):
        rows, end = slice(start, start + _BAND), start + _BAND
        result[:, rows, start:] = band = block(rows, slice(start, None))
        result[:, end:, rows] = band[:, :, _BAND:].mT
    return result
