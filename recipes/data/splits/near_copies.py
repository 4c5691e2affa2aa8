"""Find near-copies: images whose thumbnails are far closer than is usual in their data set.

No fixed distance serves both photos and, say, product shots on white. So the cosine distance
within a set of near-copies is compared with the distance to images outside it.
"""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

from recipes.data.images import Indices, evenly
from recipes.data.splits.groups import Pairs, connected_components, keys_of_sets, with_equal_keys
from recipes.support.progress import Progress

SIDE = 16
# The shape is the grey thumbnail, centred and of unit length. An unreadable image is all zeros.
THUMBNAIL = np.dtype([("digest", "<i8"), ("colour", "<f2", 3), ("shape", "<f2", SIDE**2)])
Thumbnails = NDArray[np.void]

_CANDIDATES, _FURTHEST = 8, 50  # ranks among an image's neighbours
_BEFORE_ALIGNING, _AFTER_ALIGNING = 0.6, 1 / 15  # of the distance to outside images
_LARGE_SET = 8000  # in a smaller one, a further neighbour is less alike
_SAME_COLOUR = 0.98  # a cosine
_MAX_SHIFT = 0.8  # pixels of a thumbnail
_DENSER = 2  # a neighbour whose own neighbours are this much closer lies in another cloud
_LEAF, _TREES, _ROUNDS = 1024, 8, 3


def copy_keys(thumbnails: Thumbnails, labels: Indices, progress: Progress) -> Indices:
    """A key that equal images and near-copies share. NO_GROUP for the rest."""
    count, pairs = len(thumbnails), [with_equal_keys(thumbnails["digest"])]
    roots = connected_components(count, *pairs)
    # The first of equal images, unless it is blank.
    rows = np.flatnonzero((roots == np.arange(count)) & thumbnails["shape"].any(axis=1))
    for _ in range(_ROUNDS):
        if len(rows) < 2:
            break
        one, other = _near_copies(thumbnails[rows], labels[rows], progress)
        pairs.append((rows[one], rows[other]))
        sizes = np.bincount(connected_components(count, *pairs)[rows], minlength=count)
        if sizes.max() <= _CANDIDATES:
            break
        # A large set has filled its images' lists of neighbours. So one image now stands for each
        # set, and those are searched again beside some single ones, which joins a burst's parts.
        rows = np.union1d(np.flatnonzero(sizes > 1), evenly(np.flatnonzero(sizes), _LARGE_SET))
    return keys_of_sets(count, *pairs)


def _near_copies(thumbnails: Thumbnails, labels: Indices, progress: Progress) -> Pairs:
    """Pairs that are far closer than either image's further neighbour, and those of bursts."""
    shapes = torch.from_numpy(np.ascontiguousarray(thumbnails["shape"]))
    colours, rows = thumbnails["colour"].astype(np.float32), np.arange(len(shapes))
    neighbours, distances = _neighbours(shapes, progress)
    # A neighbour from another class would make a class of look-alikes one set of copies.
    ranks = (np.bincount(labels)[labels] - 1).clip(_CANDIDATES, _FURTHEST)
    further = distances[rows, ranks.clip(max=distances.shape[1]) - 1]
    neighbours, distances = neighbours[:, :_CANDIDATES], distances[:, :_CANDIDATES]
    one, places = np.nonzero((colours[:, None] * colours[neighbours]).sum(axis=2) > _SAME_COLOUR)
    other = neighbours[one, places]

    ratio = _AFTER_ALIGNING * min(len(rows) / _LARGE_SET, 1) ** 0.15
    outside = np.minimum(further[one], further[other])
    are_copies = distances[one, places] < _BEFORE_ALIGNING * outside
    aligned = _aligned_distances(shapes, one[are_copies], other[are_copies])
    are_copies[are_copies] = aligned < ratio * outside[are_copies]

    reach = distances[:, -1]
    in_cloud = reach[one] < _DENSER * reach[other]
    clouds = connected_components(len(rows), (one[in_cloud], other[in_cloud]))
    are_copies |= distances[one, places] < _burst_limits(shapes, labels, clouds, reach)[other]
    return one[are_copies], other[are_copies]


def _burst_limits(shapes: Tensor, labels: Indices, clouds: Indices, reach: NDArray) -> NDArray:
    """The distance within which another image joins each one in a burst, and 0 for the others.

    A burst is a cloud in which each image's neighbours are far closer than other clouds are.
    A cloud is a chain of neighbours of about one density. One that is nearly a whole class is how
    that class looks, and one with several classes and half of all images is their common scene.
    """
    sample = evenly(np.arange(len(shapes)), _LEAF)
    others, class_sizes, limits = shapes[sample].float(), np.bincount(labels), np.zeros(len(shapes))
    order = clouds.argsort(kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(clouds[order])) + 1):
        if len(rows) <= _CANDIDATES:
            continue
        classes = np.unique(labels[rows])
        is_whole_class = class_sizes[classes].sum() - len(rows) < _CANDIDATES
        if is_whole_class or (len(classes) > 1 and 2 * len(rows) >= len(shapes)):
            continue
        outside = (1 - others @ shapes[rows[0]].float())[clouds[sample] != rows[0]].median()
        if reach[rows].max() < _AFTER_ALIGNING * outside:
            limits[rows] = _AFTER_ALIGNING * outside.item()
    return limits


def _neighbours(shapes: Tensor, progress: Progress) -> tuple[Indices, NDArray]:
    """Find each image's nearest neighbours, in order, and their distances.

    A small set is searched in full. In a large one, an image is compared with those in its leaves
    of some random projection trees (Dasgupta and Freund 2008). Each leaf is as large as any other,
    however alike the images are, so the time grows as their number does.
    """
    count, generator = len(shapes), torch.Generator().manual_seed(0)
    trees, leaf_size = (1, count) if count <= _TREES * _LEAF else (_TREES, _LEAF)
    neighbours = torch.zeros(count, min(_FURTHEST, count - 1), dtype=torch.long)
    distances, leaf_of = torch.full(neighbours.shape, torch.inf), torch.full([count], -1)
    leaves = (_leaves(shapes, torch.arange(count), leaf_size, generator) for _ in range(trees))
    for number, leaf in enumerate(leaf for tree in leaves for leaf in tree):
        progress(f"{min(number * leaf_size / trees / count, 1):.0%}")
        leaf_of[leaf], others = number, normalize(shapes[leaf].float())
        for places in torch.arange(len(leaf)).split(_LEAF):
            rows, found = leaf[places], 1 - others[places] @ others.T
            found[torch.arange(len(rows)), places] = torch.inf  # each finds itself too
            known = distances[rows].where(leaf_of[neighbours[rows]] != number, torch.inf)
            best = torch.cat([known, found], dim=1).topk(known.shape[1], largest=False)
            candidates = torch.cat([neighbours[rows], leaf.expand_as(found)], dim=1)
            distances[rows], neighbours[rows] = best.values, candidates.gather(1, best.indices)
    return neighbours.numpy(), distances.clamp_(min=1e-6).numpy()  # below that it is rounding


def _leaves(
    shapes: Tensor, rows: Tensor, size: int, generator: torch.Generator
) -> Iterator[Tensor]:
    """Halve the rows along the line between two random images, until no part is over `size`."""
    if (count := -(-len(rows) // size)) == 1:
        yield rows
        return
    one, other = shapes[rows[torch.randint(len(rows), [2], generator=generator)]].float()
    along = torch.cat([shapes[some].float() @ (one - other) for some in rows.split(_LEAF)])
    for half in rows[along.argsort(stable=True)].tensor_split([len(rows) * (count // 2) // count]):
        yield from _leaves(shapes, half, size, generator)


def _aligned_distances(shapes: Tensor, one: Indices, other: Indices) -> NDArray:
    pairs = torch.from_numpy(np.stack([one, other])).split(_LEAF, dim=1)
    return torch.cat([_tangent_distance(shapes[some].float()) for some in pairs]).numpy()


def _tangent_distance(pairs: Tensor) -> Tensor:
    """The cosine distance of 2 x N shapes after the best small shift (Simard et al. 1993).

    The outermost pixels do not count, since a shift brings new ones in there.
    """
    images = pairs.unflatten(2, (SIDE, SIDE))
    layers = torch.stack([images, *torch.gradient(images, dim=(2, 3))], dim=2)
    layers = layers[..., 1:-1, 1:-1].flatten(3)
    layers = layers - layers.mean(dim=3, keepdim=True)
    lengths = layers[:, :, :1].norm(dim=3, keepdim=True)
    layers = layers / lengths.clamp(min=1e-6)
    difference, slopes = layers[1, :, :1] - layers[0, :, :1], layers[:, :, 1:].mean(dim=0)
    shift = torch.linalg.solve(slopes @ slopes.mT + 1e-3 * torch.eye(2), slopes @ difference.mT)
    rest = difference - shift.clamp(-_MAX_SHIFT, _MAX_SHIFT).mT @ slopes
    has_inside = lengths.flatten(1).amin(dim=0) > 0.1
    return (rest.square().sum(dim=(1, 2)) / 2).where(has_inside, torch.inf)
