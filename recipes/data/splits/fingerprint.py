"""A run's list of its images: it keeps their sides, and tells a resumed run what has changed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from recipes.data.images import Images, checksums, some_of
from recipes.data.splits.sides import Splits
from recipes.support.data_options import NO_COLUMN, option
from toolkit.errors import BadValue


class StoredSplit(NamedTuple):
    fingerprint: Tensor
    holdout: float | None  # if it is known


def fingerprint(splits: Splits) -> Tensor:
    """For each image, a checksum of its name and one of its class and split."""
    parts = []
    for side, images in _sides(splits):
        names = checksums(images.every_key()).view(np.int32)
        marks = _marks(side, [*splits.classes, ""])[images.labels.numpy()]
        parts.append(np.stack([names, marks], axis=1))
    return torch.from_numpy(np.concatenate(parts))


def stored_sides(
    stored: object, images: Images, classes: Sequence[str]
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """By name: those that trained with a label, and those that validated. None is both."""
    old, names = _checked(stored), checksums(images.every_key()).view(np.int32)
    trained, validated = (
        np.isin(names, old[np.isin(old[:, 1], _marks(side, own)), 0])
        for side, own in (("train", classes), ("val", [*classes, ""]))
    )
    return trained & ~validated, validated & ~trained


def _marks(side: str, classes: Sequence[str]) -> NDArray[np.int32]:
    return checksums(f"{side} {name}" for name in classes).view(np.int32)


def _checked(stored: object) -> NDArray[np.int32]:
    if not isinstance(stored, Tensor) or (stored.dtype, stored.shape[1:]) != (torch.int32, (2,)):
        raise BadValue("the checkpoint is damaged: its list of images is not one")
    return stored.cpu().numpy()


def changes_since(stored: object, splits: Splits) -> str | None:
    old, new = _checked(stored), fingerprint(splits).numpy()
    if np.array_equal(old, new):
        return None
    _check_none_left_training(old, new, splits)
    is_new, is_gone = ~np.isin(new[:, 0], old[:, 0]), ~np.isin(old[:, 0], new[:, 0])
    both_now, both_then = (np.ascontiguousarray(side).view(np.int64)[:, 0] for side in (new, old))
    differs = ~np.isin(both_now, both_then)
    found = [
        f"{len(rows):,} {how} ({some_of([_name(splits, row) for row in rows[:5]], len(rows))})"
        for how, marked in (
            ("new or renamed", is_new),
            ("in another class or split", differs & ~is_new),
        )
        if len(rows := np.flatnonzero(marked))
    ]
    if is_gone.any():
        found.append(f"{is_gone.sum():,} gone or renamed")
    what = ", ".join(found) or (
        "another order" if len(old) == len(new) else f"{len(old):,} -> {len(new):,}"
    )
    return f"Changed images: {what}. The batches differ from those of an unbroken run"


def _check_none_left_training(old: NDArray, new: NDArray, splits: Splits) -> None:
    """As with a split that an older release did not know."""
    labelled, training = (_marks("train", own) for own in (splits.classes, [*splits.classes, ""]))
    moved = np.isin(old[:, 1], training).sum() - len(splits.train)
    if len(old) == len(new) and moved > 0 and np.isin(old[:, 1], labelled).any():
        raise BadValue(
            f"{moved:,} images that this run has trained on would now validate it. Keep its split, "
            f"as with {option('split_column')} set to {NO_COLUMN}"
        )


def _sides(splits: Splits) -> list[tuple[str, Images]]:
    val = splits.whole_val or splits.val
    return [("train", splits.train), *([("val", val)] if val else [])]


def _name(splits: Splits, row: int) -> str:
    past = row - len(splits.train)
    return splits.val.name(past) if splits.val and past >= 0 else splits.train.name(row)
