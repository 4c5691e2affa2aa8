"""The images whose labels a model was trained on, which must never score it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class TrainedOn:
    """A set of images, each known only by a one-way digest of its pixels."""

    digests: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))
    is_complete: bool = True  # or else the model may have learnt other images too

    def __post_init__(self) -> None:
        # Sorted, since a folder's order would give the classes away. 0 is an image not read.
        object.__setattr__(self, "digests", np.unique(self.digests[self.digests != 0]))

    def __repr__(self) -> str:
        return f"TrainedOn({len(self.digests):,} images{'' if self.is_complete else ' or more'})"

    def __or__(self, other: "TrainedOn") -> "TrainedOn":
        both = np.concatenate([self.digests, other.digests])
        return TrainedOn(both, self.is_complete and other.is_complete)

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        return cls(stored["digests"].cpu().numpy(), bool(stored["is_complete"]))

    def as_stored(self) -> dict[str, Any]:
        return {"digests": torch.from_numpy(self.digests), "is_complete": self.is_complete}


NOTHING, UNKNOWN = TrainedOn(), TrainedOn(is_complete=False)
