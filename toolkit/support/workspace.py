"""Temporaries that can each be scaled by a factor which stays on the device."""

from functools import lru_cache
from itertools import accumulate

import torch
from torch import Tensor

from toolkit.support.devices import upload

ROW = 512


class Workspace:
    """Copies of dense tensors, in their own layouts, for the length of one step.

    `_foreach_mul_` with a tensor for each factor takes a launch for each. So off the CPU the
    copies fill whole rows of one matrix, which a column of factors scales in a single launch.

    Args:
        sources: The tensors to copy.
        dtype: The dtype of the copies.
        times: A number to multiply each by, if the sources have that dtype already.
    """

    def __init__(
        self, sources: list[Tensor], dtype: torch.dtype, times: list[float] | None = None
    ) -> None:
        self._matrix: Tensor | None = None
        if sources[0].is_cpu:  # no launches, and small blocks of memory are cheaper to get
            copies = (source.to(dtype, copy=True) for source in sources)
            self.tensors = list(copies if times is None else torch._foreach_mul(sources, times))
            return
        self._rows = tuple(-(-source.numel() // ROW) for source in sources)
        self._matrix = torch.empty(sum(self._rows), ROW, dtype=dtype, device=sources[0].device)
        self.tensors = [
            self._matrix.as_strided(source.shape, source.stride(), first_row * ROW)
            for source, first_row in zip(sources, accumulate(self._rows, initial=0), strict=False)
        ]
        torch._foreach_copy_(self.tensors, sources)
        if times is not None:
            torch._foreach_mul_(self.tensors, times)

    def scale_(self, factors: Tensor) -> None:
        factors = factors.to(self.tensors[0].dtype)
        if self._matrix is None:
            torch._foreach_mul_(self.tensors, factors.unbind())
        else:
            owners = _owner_of_each_row(self._rows, factors.device)
            self._matrix.mul_(factors.index_select(0, owners)[:, None])


@lru_cache(maxsize=256)
def _owner_of_each_row(rows: tuple[int, ...], device: torch.device) -> Tensor:
    return upload(torch.repeat_interleave(torch.tensor(rows, dtype=torch.int32)), device)
