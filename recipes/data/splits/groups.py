"""Images that must stay on one side of a split: a stated group, equal images and near-copies."""

from collections.abc import Sequence

import numpy as np

from recipes.data.images import NO_GROUP, Images, Indices, Mask

Pairs = tuple[Indices, Indices]


def group_numbers(*sets: Images, near_copies: bool = True) -> Indices:
    """The first row of each image's group, for these sets' images one set after another."""
    kinds = ("groups", "digests", "copies") if near_copies else ("groups", "digests")
    pairs = (with_equal_keys(keys_of(kind, sets)) for kind in kinds)
    return connected_components(sum(map(len, sets)), *pairs)


def keys_of(kind: str, sets: Sequence[Images]) -> Indices:
    """The `groups`, `digests` or `copies` of these sets' images, or NO_GROUP where one has none."""
    keys = ((len(one), getattr(one, kind)) for one in sets)
    return np.concatenate([np.full(count, NO_GROUP) if own is None else own for count, own in keys])


def have_digests(digests: Indices, *sets: Images) -> Mask:
    """A mask of these sets' images that have one of the `digests`."""
    return np.isin(keys_of("digests", sets), digests)


def with_equal_keys(keys: np.ndarray) -> Pairs:
    """The rows that have a key, and for each the first row with the same key."""
    rows = np.flatnonzero(keys != NO_GROUP)
    _, first, kinds = np.unique(keys[rows], return_index=True, return_inverse=True)
    return rows, rows[first[kinds]]


def connected_components(count: int, *pairs: Pairs) -> Indices:
    """The lowest row that a chain of pairs leads to, for each row."""
    one, other = np.concatenate(pairs, axis=1)
    roots = np.arange(count)
    while (roots[one] != roots[other]).any():
        low, high = np.sort([roots[one], roots[other]], axis=0)
        np.minimum.at(roots, high, low)
        while (roots != roots[roots]).any():
            roots = roots[roots]
    return roots


def keys_of_sets(count: int, *pairs: Pairs) -> Indices:
    """A key for each set of rows that pairs join, and NO_GROUP for a row that is alone."""
    roots = connected_components(count, *pairs)
    return np.where(np.bincount(roots)[roots] > 1, roots + 1, NO_GROUP)


def with_their_groups(marked: Mask, groups: Indices) -> Mask:
    """A mask of every image that shares its group with a marked one."""
    return np.isin(groups, groups[marked])
