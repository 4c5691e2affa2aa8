"""Tell a resumed run how its images differ from those that it had."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from recipes.data.images import Images, checksums, some_of
from recipes.data.splits import Splits
from recipes.support.data_options import NO_COLUMN, option
from toolkit.errors import BadValue


def fingerprint(splits: Splits) -> Tensor:
    """For each image, a checksum of its name and one of its class and split."""
    parts = []
    for side, images in _sides(splits):
        classes = checksums(f"{side} {name}" for name in (*splits.classes, ""))
        parts.append(
            np.stack([checksums(images.every_key()), classes[images.labels.numpy()]], axis=1)
        )
    return torch.from_numpy(np.concatenate(parts).view(np.int32))


def changes_since(stored: object, now: Tensor, splits: Splits) -> str | None:
    if not isinstance(stored, Tensor) or (stored.dtype, stored.shape[1:]) != (now.dtype, (2,)):
        raise BadValue("the checkpoint is damaged: its list of images is not one")
    old, new = stored.cpu().numpy(), now.numpy()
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
    """As with a larger hold-out, or a split that an older release did not know."""
    labelled = checksums(f"train {name}" for name in splits.classes).view(np.int32)
    training = [*labelled, *checksums(["train "]).view(np.int32)]
    moved = np.isin(old[:, 1], training).sum() - len(splits.train)
    if len(old) == len(new) and moved > 0 and np.isin(old[:, 1], labelled).any():
        raise BadValue(
            f"{moved:,} images that this run has trained on would now validate it. Keep its split, "
            f"with its {option('holdout')} or with {option('split_column')} set to {NO_COLUMN}"
        )


def _sides(splits: Splits) -> list[tuple[str, Images]]:
    return [("train", splits.train), *([("val", splits.val)] if splits.val else [])]


def _name(splits: Splits, row: int) -> str:
    past = row - len(splits.train)
    return splits.val.name(past) if splits.val and past >= 0 else splits.train.name(row)
