"""The images whose labels a model was trained on, which must never score it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Enough to know an image again, and too little to show it. This is part of the stored format.
SKETCH = np.dtype([("checksum", "<u8"), ("colour", "<f2", 3), ("shape", "<f2", 25)])
Sketches = NDArray[np.void]


class Unlisted(NamedTuple):
    """Images of these classes, of which no sketches are at hand."""

    classes: list[str]
    split: Tensor | None = None  # their run's fingerprint, which names those that only validated


@dataclass(frozen=True, eq=False)
class TrainedOn:
    sketches: Sketches = field(default_factory=lambda: np.zeros(0, SKETCH))
    unlisted: Sequence[Unlisted] = ()

    def __bool__(self) -> bool:
        return bool(len(self.sketches) or self.unlisted)

    def __repr__(self) -> str:
        return f"TrainedOn({len(self.sketches):,} sketches)" if self else "TrainedOn()"

    def __or__(self, other: "TrainedOn") -> "TrainedOn":
        if not (self and other):
            return self or other
        both = np.concatenate([self.sketches, other.sketches])
        once = both[np.unique(both["checksum"], return_index=True)[1]]
        return TrainedOn(once, [*self.unlisted, *other.unlisted])

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        content = stored["sketches"]
        sketches = np.frombuffer(b"" if content is None else content.cpu().numpy(), SKETCH)
        unlisted = [Unlisted(list(map(str, names)), split) for names, split in stored["unlisted"]]
        return cls(sketches, unlisted)

    @cached_property
    def stored(self) -> dict[str, Any]:
        sketches = torch.from_numpy(self.sketches.view(np.uint8).copy())
        return {"sketches": sketches, "unlisted": list(map(list, self.unlisted))}


NOTHING = TrainedOn()
