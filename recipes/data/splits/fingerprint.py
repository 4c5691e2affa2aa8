"""Checksums of each image's name, class and side, which tell whether a data set has changed.

Names and labels can be found from them by trying candidates, so no file gets them. Checkpoints of
formats 2 and 3 hold them, and `SplitByName` continues those runs.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from recipes.data.images import Images, Mask, checksums
from recipes.data.splits.sides import Splits


def fingerprint(splits: Splits) -> NDArray[np.int32]:
    """Two checksums for each image: of its name, and of its class and side."""
    parts = []
    for side, images in zip(("train", "val"), splits.sides, strict=False):
        names = checksums(images.every_key()).view(np.int32)
        marks = _marks(side, [*splits.classes, ""])[images.labels.numpy()]
        parts.append(np.stack([names, marks], axis=1))
    return np.concatenate(parts)


def _marks(side: str, classes: Sequence[str]) -> NDArray[np.int32]:
    return checksums(f"{side} {name}" for name in classes).view(np.int32)


@dataclass(frozen=True)
class SplitByName:
    """A stored run's `fingerprint`, with the methods of a `StoredSplit`."""

    holdout: float | None  # if it is known
    rows: NDArray[np.int32]  # none in format 1

    def recall(self, key: bytes) -> None:
        """Recall nothing: these formats hold no digests, so the images must be read."""

    def sides(self, images: Images, classes: Sequence[str], key: bytes) -> tuple[Mask, Mask]:
        names = checksums(images.every_key()).view(np.int32)
        trained, validated = (
            np.isin(names, self.rows[np.isin(self.rows[:, 1], _marks(side, own)), 0])
            for side, own in (("train", classes), ("val", [*classes, ""]))
        )
        return trained & ~validated, validated & ~trained

    def sizes(self, classes: Sequence[str]) -> tuple[int, int]:
        if not np.isin(self.rows[:, 1], _marks("train", classes)).any():
            return 0, len(self.rows)
        return int(np.isin(self.rows[:, 1], _marks("train", [*classes, ""])).sum()), len(self.rows)

    def lists(self, listed: Splits) -> bool:
        then, now = (np.sort(rows[:, 0]) for rows in (self.rows, fingerprint(listed)))
        return not len(then) or np.array_equal(then, now)

    def changes(self, splits: Splits, now: object) -> str | None:
        is_same = not len(self.rows) or np.array_equal(self.rows, fingerprint(splits))
        return None if is_same else "other names, classes or splits"
