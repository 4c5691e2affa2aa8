"""A run's split as its checkpoint keeps it, so that a resume need not read the images again.

It holds each labelled image's digest and side. Their order in a folder would give the classes
away, so they are shuffled by a key that only the data set itself yields.
"""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from recipes.data.cache import key_of
from recipes.data.formats.reading import UnreadableImage
from recipes.data.images import Images, Indices, Mask, evenly, some_of
from recipes.data.splits.fingerprint import SplitByName, fingerprint
from recipes.data.splits.groups import keys_of
from recipes.data.splits.sides import Splits
from recipes.support.data_options import NO_COLUMN, option
from toolkit.errors import BadValue

_SAMPLED, _SAMPLED_SIDE = 4, 32  # images of each side, and their least size


def listing_key(listed: Splits) -> bytes:
    """A digest of all names, classes and given splits, and of a few images' pixels."""
    digest = hashlib.blake2b(fingerprint(listed).tobytes())
    for images in listed.sides:
        for row in evenly(np.arange(len(images)), _SAMPLED):
            with suppress(UnreadableImage):
                digest.update(images.picture(row, _SAMPLED_SIDE).values.tobytes())
    return digest.digest()


@dataclass(frozen=True)
class StoredSplit:
    holdout: float | None  # 0 for a run that may hold nothing out
    listing: int  # a checksum of the `listing_key`
    seal: int  # a checksum of the key that shuffled the rows
    training_images: int  # 0 if none had a label
    images: int
    digests: Tensor
    validates: Tensor
    copies: Tensor  # shuffled apart, so that no digest is tied to another. Empty without a search

    @classmethod
    def of(
        cls,
        splits: Splits,
        holdout: float | None,
        digests: Indices,
        copies: Indices | None,
        validates: Mask,
        listing: bytes,
        key: bytes,
    ) -> Self:
        """A split's stored form, from a row for each labelled image in the source's order."""
        copies = digests[:0] if copies is None else copies
        order = _order(key, len(digests))
        rows = digests[order], validates[order], copies[_order(key + b"copies", len(copies))]
        sizes = len(splits.train) if splits.classes else 0, sum(map(len, splits.sides))
        return cls(holdout, key_of([listing]), key_of([key]), *sizes, *map(torch.from_numpy, rows))

    def recall(self, key: bytes) -> tuple[Indices, Indices | None] | None:
        """The labelled images' digests and copies, unless the images have changed."""
        if key_of([key]) != self.seal:
            return None
        copies = _unshuffled(self.copies, key + b"copies")
        return _unshuffled(self.digests, key), copies if len(copies) else None

    def sides(self, images: Images, classes: Sequence[str], key: bytes) -> tuple[Mask, Mask]:
        """Masks of the images that trained with a label and that validated. None did both."""
        has_label, digests = images.has_label, keys_of("digests", [images])
        if key_of([key]) == self.seal:
            validated = has_label.copy()
            validated[has_label] = _unshuffled(self.validates, key)
            return has_label & ~validated, validated
        trained, validated = (
            np.isin(digests, self.digests[side & (self.digests != 0)])
            for side in (~self.validates, self.validates)
        )
        return trained, validated & ~trained

    def sizes(self, classes: Sequence[str]) -> tuple[int, int]:
        return self.training_images, self.images

    def lists(self, listed: Splits) -> bool:
        """Whether a source lists the images that this run had."""
        return key_of([listing_key(listed)]) == self.listing

    def changes(self, splits: Splits, now: Self) -> str | None:
        new = [
            images.name(int(row))
            for images in splits.sides
            if images.digests is not None
            for row in np.flatnonzero(images.has_label & ~np.isin(images.digests, self.digests))
        ]
        gone = np.isin(self.digests, now.digests, invert=True).sum()
        if new or gone:
            return f"{len(new):,} new{f' ({some_of(new)})' if new else ''} and {gone:,} gone"
        is_same = (self.listing, self.training_images) == (now.listing, now.training_images)
        return None if is_same else f"{self.images:,} -> {now.images:,}, with other names or labels"


EarlierSplit = StoredSplit | SplitByName


def read_split(stored: Mapping[str, Any]) -> EarlierSplit:
    try:
        if "by_name" in stored:
            return SplitByName(stored["holdout"], stored["by_name"].cpu().numpy().reshape(-1, 2))
        tensors = {name: stored[name].cpu() for name in ("digests", "validates", "copies")}
        return StoredSplit(**{**stored, **tensors})
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise BadValue(
            "the checkpoint is damaged: its list of images has the wrong form"
        ) from error


def changes_since(earlier: EarlierSplit, splits: Splits, now: StoredSplit) -> str | None:
    """Describe how the images have changed. To validate on trained ones is an error."""
    training, images = earlier.sizes(splits.classes)
    if images == now.images and (moved := training - len(splits.train)) > 0:
        raise BadValue(
            f"{moved:,} images that this run has trained on would now validate it. Keep its split, "
            f"as with {option('split_column')} set to {NO_COLUMN}"
        )
    what = earlier.changes(splits, now)
    return what and f"Changed images: {what}. The batches differ from those of an unbroken run"


def _order(key: bytes, count: int) -> Indices:
    """A permutation that no library's version changes."""
    return np.frombuffer(hashlib.shake_128(key).digest(8 * count), "<u8").argsort(kind="stable")


def _unshuffled(values: Tensor, key: bytes) -> Any:
    return values.numpy()[_order(key, len(values)).argsort()]
