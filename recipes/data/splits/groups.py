"""Images that must stay on one side of a split: those of a stated group, and near-copies."""

import numpy as np

from recipes.data.images import NO_GROUP, Images, Indices

Pairs = tuple[Indices, Indices]


def group_numbers(*sets: Images) -> Indices:
    """For these sets' images, one set after another: the first row of each one's group."""
    kinds = [one.groups for one in sets], [one.copies for one in sets]
    pairs = []
    for kind in kinds:
        keys = [
            np.full(len(one), NO_GROUP) if own is None else own
            for one, own in zip(sets, kind, strict=True)
        ]
        pairs.append(with_equal_keys(np.concatenate(keys)))
    return connected_components(sum(map(len, sets)), *pairs)


def with_equal_keys(keys: np.ndarray) -> Pairs:
    """Each row that has a key, and the first row with the same."""
    rows = np.flatnonzero(keys != NO_GROUP)
    _, first, kinds = np.unique(keys[rows], return_index=True, return_inverse=True)
    return rows, rows[first[kinds]]


def connected_components(count: int, *pairs: Pairs) -> Indices:
    """For each row, the lowest that a chain of pairs leads to."""
    one, other = np.concatenate(pairs, axis=1)
    roots = np.arange(count)
    while (roots[one] != roots[other]).any():
        low, high = np.sort([roots[one], roots[other]], axis=0)
        np.minimum.at(roots, high, low)
        while (roots != roots[roots]).any():
            roots = roots[roots]
    return roots


def with_their_groups(marked: np.ndarray, groups: Indices) -> np.ndarray:
    """A mask of every image that shares its group with a marked one."""
    return np.isin(groups, groups[marked])
