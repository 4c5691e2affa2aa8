"""Products of stacks of matrices, in the forms in which a CPU is fastest."""

import torch
from torch import Tensor

_MIN_BANDED = 10**8  # multiplications for each thread
_MIN_SIDE = 256
# To mirror an element takes as long as some hundred multiplications in 16 bits.
_MIN_TERMS_IN_16_BITS = 1024


def multiplied(left: Tensor, right: Tensor) -> Tensor:
    """LR for each pair. On a CPU, `bmm` takes nearly twice as long as `mm` for one 16-bit pair."""
    return (left[0] @ right[0])[None] if len(left) == 1 else left @ right


def symmetric_product(
    left: Tensor, right: Tensor, weights: tuple[float, float] | None = None
) -> Tensor:
    """LR, or with `weights` bL + cLR. A CPU computes one triangle of it, in bands of rows."""
    count, side, _ = left.shape
    if not (height := _band_height(left)):
        if weights is None:
            return multiplied(left, right)
        return _added(left, left, right, *weights)
    b, c = weights or (0, 1)
    result = left.new_empty(count, side, side)
    for start in range(0, side, height):
        end = start + height
        rows, band = left[:, start:end], result[:, start:end, start:]
        added = rows[:, :, start:] if weights else band  # which is not read if b is 0
        # Through a contiguous result, the only one for which each thread takes whole matrices.
        band.copy_(product := _added(added, rows, right[:, :, start:], b, c))
        result[:, end:, start:end] = product[:, :, height:].mT
    return result


def _added(added: Tensor, left: Tensor, right: Tensor, b: float, c: float) -> Tensor:
    if len(left) == 1:
        return torch.addmm(added[0], left[0], right[0], beta=b, alpha=c)[None]
    return torch.baddbmm(added, left, right, beta=b, alpha=c)


def _band_height(left: Tensor) -> int | None:
    """The rows in a band, or None where thin products would lose more than the triangle saves."""
    count, side, terms = left.shape
    is_large = side >= _MIN_SIDE and left.numel() * side >= _MIN_BANDED * torch.get_num_threads()
    if not (left.is_cpu and is_large):
        return None
    if left.itemsize < 4:
        if terms < _MIN_TERMS_IN_16_BITS:
            return None
        return 128 if side <= 512 else 256
    if count == 1:  # whose band the threads divide among them
        return 128 if side <= 512 else 192
    return 64 if side <= 384 else 96
