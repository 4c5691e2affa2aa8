"""Muon's Newton-Schulz iteration, on stacks of matrices."""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import hardshrink

from toolkit.optim.engine.products import multiplied, symmetric_product
from toolkit.support.devices import cpu_multiplies

Precision = Literal["auto", "bfloat16", "float16", "float32"]

# Each iteration maps a singular value s to as + bs³ + cs⁵.
COEFFICIENTS = [(3.4445, -4.775, 2.0315)]  # the last of them serve all further iterations
_MIN_NORM = 1e-7
# A dead unit's momentum fades into denormal numbers, which slow a CPU's products many times over.
_NEGLIGIBLE = 1e-11
# An iteration magnifies the rounding in the Gram matrix twelvefold, so after this many it is
# computed afresh.
_GRAM_STEPS = {torch.bfloat16: 2, torch.float16: 3, torch.float32: 5, torch.float64: 5}
# Elements in one stack, which must keep all the threads or the whole GPU busy.
_CPU_STACK, _GPU_STACK = 1 << 22, 1 << 26


class Iteration(NamedTuple):
    """A group's settings for the Newton-Schulz iteration."""

    momentum_weight: float  # of m in the mix of g and m that is orthogonalised
    steps: int
    dtype: torch.dtype


class Matrix(NamedTuple):
    """A matrix to orthogonalise. Its tensors are read as flattened after their first dimension."""

    grad: Tensor
    momentum: Tensor
    iteration: Iteration

    @property
    def shape(self) -> tuple[int, int]:
        return self.momentum.shape[0], math.prod(self.momentum.shape[1:])

    @property
    def cost(self) -> int:
        """The number of multiplications that the matrix's iteration takes."""
        (short, long), (_, steps, dtype) = sorted(self.shape), self.iteration
        grams = math.ceil(steps / _steps_per_gram(short, long, dtype))
        return short**2 * (2 * grams * long + (4 * steps - 3 * grams) * short)

    def view(self, elements: Tensor) -> Tensor:
        """View contiguous elements in the matrix's shape and, for a convolution, its order.

        The order of the columns does not matter, so channels-last weights need no rearranging.
        """
        like = self.momentum
        if like.ndim > 2 and like.stride(0) == self.shape[1]:
            return elements.as_strided(like.shape, like.stride())
        return elements.view(like.shape)


def iteration_dtype(precision: Precision, like: Tensor) -> torch.dtype:
    """The dtype for Newton-Schulz. "auto" takes 16 bits where the device has them natively."""
    if precision != "auto":
        return getattr(torch, precision)
    if like.dtype is torch.float64:
        return torch.float64
    if like.is_cuda:
        return torch.float16  # all values are near 1, so it beats bfloat16 by three bits
    return torch.bfloat16 if like.is_cpu and cpu_multiplies(torch.bfloat16) else torch.float32


def stacks(matrices: Sequence[Matrix]) -> Iterator[list[int]]:
    """The places of the matrices that go through the iteration together."""
    alike: dict[tuple[object, ...], list[int]] = {}
    for place, matrix in enumerate(matrices):
        kind = (matrix.shape, matrix.iteration, matrix.momentum.dtype, matrix.momentum.device)
        alike.setdefault(kind, []).append(place)
    for places in alike.values():
        like = matrices[places[0]].momentum
        most = max((_CPU_STACK if like.is_cpu else _GPU_STACK) // like.numel(), 1)
        # A CPU gives each thread whole matrices of a stack, so an odd one would leave some idle.
        threads = torch.get_num_threads() if like.is_cpu else 1
        while places:
            count = min(len(places), most)
            count -= count % threads if count > threads else 0
            yield places[:count]
            places = places[count:]


def orthogonalised(matrices: Sequence[Matrix]) -> Tensor:
    """Bring the singular values of a stack's matrices close to 1, in the iteration's dtype."""
    first = matrices[0]
    momentum_weight, steps, dtype = first.iteration
    x = first.momentum.new_empty(len(matrices), *first.shape)
    mixes = list(map(Matrix.view, matrices, x))
    torch._foreach_copy_(mixes, [matrix.grad for matrix in matrices])
    torch._foreach_lerp_(mixes, [matrix.momentum for matrix in matrices], momentum_weight)
    _normalise_(x)
    if x.is_cpu and dtype is torch.float32:  # 16-bit products treat denormal numbers as zero
        hardshrink(x, _NEGLIGIBLE, out=x)
    x = x.to(dtype)
    coefficients = (COEFFICIENTS + COEFFICIENTS[-1:] * steps)[:steps]
    together = _steps_per_gram(min(first.shape), max(first.shape), dtype)
    with nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False):
        for done in range(0, steps, together):
            x = _iterate(x, coefficients[done : done + together])
    return x


def _steps_per_gram(short: int, long: int, dtype: torch.dtype) -> int:
    # From this ratio on, products of small matrices save more than they cost.
    return _GRAM_STEPS[dtype] if long > 1.5 * short else 1


def _normalise_(stack: Tensor) -> None:
    """Give each matrix a norm of 1. Summing in float64 would cost a copy of the stack."""
    peaks = torch.maximum(stack.amax((1, 2), keepdim=True), -stack.amin((1, 2), keepdim=True))
    stack.div_(peaks.clamp_(min=1))  # so that no square overflows
    rows = torch.linalg.vector_norm(stack, dim=2, keepdim=True)  # one long sum would drift
    stack.div_(torch.linalg.vector_norm(rows, dim=1, keepdim=True).clamp_(min=_MIN_NORM))


def _iterate(x: Tensor, coefficients: Sequence[tuple[float, float, float]]) -> Tensor:
    """X ← ZX for each of them, with Z = aI + bA + cA² and A = XXᵀ; for a tall X, from the right.

    Since the next A is ZAZ, the Zs can be multiplied up without touching X.
    """
    tall = x.shape[1] > x.shape[2]
    gram = symmetric_product(x.mT, x) if tall else symmetric_product(x, x.mT)
    product = None
    for done, (a, b, c) in enumerate(coefficients, start=1):
        factor = symmetric_product(gram, gram, (b, c))
        factor.diagonal(dim1=1, dim2=2).add_(a)
        product = factor if product is None else symmetric_product(factor, product)
        if done < len(coefficients):
            gram = symmetric_product(symmetric_product(factor, gram), factor)
    assert product is not None
    return multiplied(x, product.mT) if tall else multiplied(product, x)
