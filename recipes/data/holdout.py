"""Which labelled images validate, where the data has no such split."""

import os
import unicodedata
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from recipes.data.images import UNLABELLED, Images, Indices


def hold_out(
    images: Images, classes: Sequence[str], share: float, legacy: bool = False
) -> tuple[Images, Images | None, str]:
    """The training images, the held ones, and a note. No run's seed has a say."""
    held = _by_shuffling(images, share) if legacy else _by_name(images, classes, share)
    if not held.any():
        return images, None, "; too few to hold any out"
    kept, val = (images.take(np.flatnonzero(side)) for side in (~held, held))
    return kept, val, f"; validation is a {'seeded hold-out' if legacy else 'hold-out by name'}"


def checksums(texts: Iterable[str]) -> NDArray[np.uint32]:
    """The same on every system. macOS spells accents as two characters, and others as one."""
    sums, texts = [np.zeros(0, np.uint32)], iter(texts)
    while some := list(islice(texts, 50_000)):
        text = unicodedata.normalize("NFC", "\0".join(some)).replace(os.sep, "/")
        pieces = text.encode(errors="surrogatepass").split(b"\0")
        sums.append(np.fromiter(map(zlib.crc32, pieces), np.uint32))
    return np.concatenate(sums)


def _by_name(images: Images, classes: Sequence[str], share: float) -> NDArray[np.bool_]:
    """Each image draws a lot with its name, so that other images may come and go."""
    rows = np.flatnonzero(images.labels.numpy() != UNLABELLED)
    lots = _lots(labelled := images.take(rows), classes)
    drawn = lots < share
    for members in _by_class(labelled.labels.numpy(), lots.argsort(kind="stable")):
        drawn[members[0]] = True  # so that a small class is on both sides too
        drawn[members[-1]] &= not drawn[members].all()
    held = np.zeros(len(images), bool)
    held[rows] = drawn
    return held


def _lots(images: Images, classes: Sequence[str]) -> NDArray[np.float64]:
    """From 0 to 1, by the name below the class's folder: so a table or a shard draws the same."""
    labels = images.labels.numpy()
    folders = np.array([f"{os.sep}{name}{os.sep}" for name in classes], object)[labels]
    sums = checksums(map(_below_its_folder, images.every_key(), folders))
    # Namesakes within a class, such as one scan.png for each patient, draw with their folders.
    _, groups, sizes = np.unique(labels << 32 | sums, return_inverse=True, return_counts=True)
    namesakes = np.flatnonzero(sizes[groups] > 1)
    sums[namesakes] = checksums(images.take(namesakes).every_key())
    # Like names have like checksums. MurmurHash3's last step (Appleby 2011) scatters them.
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        sums = (sums ^ sums >> shift) * np.uint32(factor)
    return sums / 2**32


def _below_its_folder(key: str, folder: str) -> str:
    """Without its extension. If no folder has the class's name, the first one stands for it."""
    below = (os.sep + key).partition(folder)[2] or key.partition(os.sep)[2] or key
    stem, _, extension = below.rpartition(".")
    return stem if stem and len(extension) <= 4 else below


def _by_shuffling(images: Images, share: float) -> NDArray[np.bool_]:
    """Release 0.1.0's rule, which a run that began with it keeps."""
    labels = images.labels.numpy()
    held = np.zeros(len(labels), bool)
    for members in _by_class(labels, np.random.default_rng(0).permutation(len(labels))):
        if labels[members[0]] != UNLABELLED:
            held[members[: min(max(round(share * len(members)), 1), len(members) - 1)]] = True
    return held


def _by_class(labels: Indices, order: Indices) -> Iterator[Indices]:
    order = order[labels[order].argsort(kind="stable")]
    yield from filter(len, np.split(order, np.flatnonzero(np.diff(labels[order])) + 1))
