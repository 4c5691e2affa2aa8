"""Find near-copies: images whose thumbnails are far closer than those of look-alikes.

No fixed distance serves both photos and, say, product shots on white. So a pair's cosine distance
is set against the distance from each of the two to a further neighbour.
"""

import hashlib
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

from recipes.data.images import NO_GROUP, Indices
from recipes.data.splits.groups import Pairs, connected_components, with_equal_keys
from recipes.support.progress import Progress, silent
from recipes.support.trained_on import SKETCH, Sketches

SIDE = 16
# The shape is the grey thumbnail, centred and of unit length. An unreadable image is all zeros.
THUMBNAIL = np.dtype([("checksum", "<u8"), ("colour", "<f2", 3), ("shape", "<f2", SIDE**2)])
Thumbnails = NDArray[np.void]

_CANDIDATES, _FURTHEST = 8, 50  # ranks among an image's neighbours
_BEFORE_ALIGNING, _AFTER_ALIGNING, _FOR_SKETCHES = 0.6, 1 / 15, 1 / 10  # of the further distance
_LARGE_SET = 8000  # in a smaller one, a further neighbour is less alike
_SAME_COLOUR = 0.98  # a cosine
_MAX_SHIFT = 0.8  # pixels of a thumbnail
_CELL, _CELLS_SEARCHED, _AT_ONCE = 1024, 12, 512


def copy_keys(thumbnails: Thumbnails, labels: Indices, near: bool, progress: Progress) -> Indices:
    """A key that equal images share, and with `near` their near-copies. NO_GROUP for the rest."""
    pairs = [with_equal_keys(thumbnails["checksum"])]
    if near and len(rows := _distinct(thumbnails)) > 1:
        # A neighbour from another class would make a class of look-alikes one set of copies.
        _, classes, sizes = np.unique(labels[rows], return_inverse=True, return_counts=True)
        ranks = (sizes[classes] - 1).clip(_CANDIDATES, _FURTHEST)
        one, other = _near_copies(thumbnails[rows], ranks, progress)
        pairs.append((rows[one], rows[other]))
    roots = connected_components(len(thumbnails), *pairs)
    return np.where(np.bincount(roots)[roots] > 1, roots + 1, NO_GROUP)


def sketches_of(thumbnails: Thumbnails) -> Sketches:
    """Sums of each thumbnail's pixels with fixed random signs, which roughly keep distances."""
    width = SKETCH["shape"].shape[0]
    bits = np.frombuffer(hashlib.shake_128(b"layerwise").digest(SIDE**2 * width), np.uint8) & 1
    signs = (2 * bits.astype(np.float32) - 1).reshape(SIDE**2, width)
    sketches = np.zeros(len(thumbnails), SKETCH)
    sketches[["checksum", "colour"]] = thumbnails[["checksum", "colour"]]
    for start in range(0, len(sketches), _CELL):
        rows = slice(start, start + _CELL)
        sketches["shape"][rows] = thumbnails["shape"][rows].astype(np.float32) @ signs
    return sketches


def are_among(sketches: Sketches, known: Sketches, near: bool) -> NDArray[np.bool_]:
    """Whether each is one of the `known`, or with `near` a resized or re-encoded copy of one."""
    checksums = sketches["checksum"]
    found = known["checksum"]
    # One that is here itself needs no search: its near-copies are in its group.
    absent, rows = known[~np.isin(found, checksums)], _distinct(sketches)
    if near and len(absent) and len(rows):
        both = np.concatenate([sketches[rows], absent])
        one, other, distances, further = _neighbours(both, np.full(len(rows), _CANDIDATES))
        are_copies = (distances < _FOR_SKETCHES * further) & (other >= len(rows))
        found = np.concatenate([found, checksums[rows[one[are_copies]]]])
    return np.isin(checksums, found) & (checksums != 0)


def _distinct(images: Thumbnails | Sketches) -> Indices:
    """The first row of each image that has a shape, as a blank one has not."""
    rows = np.sort(np.unique(images["checksum"], return_index=True)[1])
    return rows[np.count_nonzero(images["shape"], axis=1)[rows] > 0]


def _near_copies(thumbnails: Thumbnails, ranks: Indices, progress: Progress) -> Pairs:
    one, other, _, further = _neighbours(thumbnails, ranks, progress)
    ratio = _AFTER_ALIGNING * min(len(thumbnails) / _LARGE_SET, 1) ** 0.15
    shapes, are_copies = thumbnails["shape"], np.zeros(len(one), bool)
    for start in range(0, len(one), _CELL):
        some = slice(start, start + _CELL)
        sides = (torch.from_numpy(shapes[rows[some]]).float() for rows in (one, other))
        are_copies[some] = _aligned_distance(*sides).numpy() < ratio * further[some]
    return one[are_copies], other[are_copies]


def _neighbours(
    images: Thumbnails | Sketches, ranks: Indices, progress: Progress = silent
) -> tuple[NDArray, ...]:
    """Pairs that may be copies, their distance, and the lesser of their further distances.

    The first of a pair is one of the leading rows, which have a rank for their further neighbour.
    """
    shapes = torch.from_numpy(np.ascontiguousarray(images["shape"]))
    further, found = torch.full([len(images)], torch.inf), []
    for queries, candidates in _cells(shapes, len(ranks)):
        progress(f"{int(further.isfinite().sum()):,} of {len(ranks):,} images")
        others = normalize(shapes[candidates].float())
        for rows in queries.split(_AT_ONCE):
            similarities = normalize(shapes[rows].float()) @ others.T
            nearest = similarities.topk(min(_FURTHEST + 1, len(others)))  # each finds itself too
            distances = (1 - nearest.values).clamp(min=1e-6)  # below which it is rounding
            own = torch.from_numpy(ranks)[rows].clamp(max=len(others) - 1)
            further[rows] = distances.gather(1, own[:, None])[:, 0]
            is_close = distances[:, : _CANDIDATES + 1] < _BEFORE_ALIGNING * further[rows, None]
            places = is_close.nonzero(as_tuple=True)
            found.append((rows[places[0]], candidates[nearest.indices[places]], distances[places]))
    one, other, distances = map(torch.cat, zip(*found, strict=True))
    colours = torch.from_numpy(images["colour"].astype(np.float32))
    kept = (one != other) & ((colours[one] * colours[other]).sum(dim=1) > _SAME_COLOUR)
    lesser = torch.minimum(further[one], further[other])
    return tuple(values[kept].numpy() for values in (one, other, distances, lesser))


def _cells(shapes: Tensor, queries: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Some of the leading rows, and the rows among which to look for their neighbours.

    This is an inverted file (Sivic and Zisserman 2003), so the time grows as the images do. Each is
    a query at its nearest centre, and a candidate at several. A small set is searched in full.
    """
    centres = normalize(shapes[::_CELL].float())
    count = min(_CELLS_SEARCHED, len(centres))
    nearest = torch.cat([(s.float() @ centres.T).topk(count).indices for s in shapes.split(_CELL)])
    sizes = nearest.flatten().bincount(minlength=len(centres)).tolist()
    for cell, places in enumerate(nearest.flatten().argsort(stable=True).split(sizes)):
        rows = places // count
        if len(own := rows[(nearest[rows, 0] == cell) & (rows < queries)]):
            yield own, rows


def _aligned_distance(one: Tensor, other: Tensor) -> Tensor:
    """The cosine distance after the best small shift: tangent distance (Simard et al. 1993).

    The outermost pixels do not count, since a shift brings new ones in there.
    """
    images = torch.stack([one, other]).unflatten(2, (SIDE, SIDE))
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
