"""Choose the images that validate, where no split is given."""

import numpy as np
from numpy.typing import NDArray

from recipes.data.images import NO_GROUP, Images, Mask
from recipes.data.splits.groups import group_numbers


def held_out(
    images: Images, names: NDArray[np.uint32], fraction: float, trains: Mask, validates: Mask
) -> Mask:
    """Hash each group to [0, 1), so that no seed has a say and other images may come and go.

    `names` are checksums of the labelled images. The two masks hold those whose side is settled.
    """
    groups, rows = group_numbers(images), np.flatnonzero(images.has_label)
    labels, own = images.labels.numpy()[rows], groups[rows]
    if images.groups is not None:
        stated = images.groups[rows]
        names = np.where(stated == NO_GROUP, names, stated.astype(np.uint32))
    # These arrays have a place for each group's number.
    hashes = np.full(len(images), np.iinfo(np.uint32).max, np.uint32)
    np.minimum.at(hashes, own, names)
    hashes, sizes = _scattered(hashes), np.bincount(own, minlength=len(images))
    is_free = (sizes > 0) & (sizes <= len(rows) / 2)
    is_free[groups[trains]] = False
    chosen = hashes / 2**32 < fraction
    chosen[groups[validates]] = True
    chosen &= is_free

    order = np.lexsort((own, hashes[own], labels))
    classes = np.split(own[order], np.flatnonzero(np.diff(labels[order])) + 1)
    for members in classes:  # so that a small class is on both sides too
        if members[0] != members[-1] and not chosen[members].any():
            chosen[members[is_free[members]][:1]] = True
    for members in classes:
        chosen[members[-1]] &= not chosen[members].all()
    return chosen[groups] | validates


def _scattered(sums: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """Scatter the like checksums of like names, by MurmurHash3's last step (Appleby 2011)."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        sums = (sums ^ sums >> shift) * np.uint32(factor)
    return sums
