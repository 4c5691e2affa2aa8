"""Read each image's digest, by which a model knows it again, or its whole thumbnail record."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from recipes.data.cache import Cache, Entries, key_of
from recipes.data.formats import DECODERS
from recipes.data.formats.picture import Picture
from recipes.data.images import Images, Indices
from recipes.data.loaders.unreadable import UnreadableFiles
from recipes.data.loaders.workers import BatchReader, Decoded
from recipes.data.splits.near_copies import SIDE, THUMBNAIL, Thumbnails
from recipes.support.inputs import Inputs

DIGEST = np.dtype([("digest", "<i8")])
_IMAGES_IN_A_TASK = 128


def read_records(
    images: Images, kind: np.dtype, workers: int, progress: bool, cache: Cache | None
) -> Thumbnails:
    """A DIGEST or a THUMBNAIL for each image. That of an unreadable one is all zeros."""
    records = np.zeros((len(images), kind.itemsize), np.uint8)
    rows, entries = np.arange(len(images)), None
    if cache:
        entries = Entries(cache, [str(kind), DECODERS], images.cache_keys())
        for row, kept in enumerate(entries.read(rows)):
            records[row] = 0 if kept is None else kept
        rows = rows[~records.any(axis=1)]
    title = "Looking for copies" if progress and len(rows) > _IMAGES_IN_A_TASK else None
    any_number = UnreadableFiles(len(images), 1)
    for (batch,), done, _ in _Reader(images, kind).batches(
        rows, _IMAGES_IN_A_TASK, workers, any_number, title
    ):
        records[done.numpy()] = batch.numpy()
        if entries:
            entries.add(done.numpy(), batch.numpy())
    return records.view(kind)[:, 0]


@dataclass
class _Reader(BatchReader):
    images: Images
    kind: np.dtype

    def read(self, task: Indices) -> Decoded:
        records, rows, _ = Decoded.of_each(task, self._record)
        batch = torch.stack(records) if records else torch.zeros(0, self.kind.itemsize)
        return Decoded([batch], rows, [])  # whoever needs an unreadable image will report it

    def _record(self, index: int) -> Tensor:
        picture, record = self.images.picture(index, 2 * SIDE), np.zeros(1, self.kind)
        # Stored models hold these digests, so neither this line nor that size may change.
        digest = key_of([np.ascontiguousarray(picture.values), str(picture.values.shape)])
        record["digest"] = np.uint64(digest).view(np.int64)
        if self.kind == THUMBNAIL:
            record["colour"], record["shape"] = thumbnail(picture)
        return torch.from_numpy(record.view(np.uint8))


def thumbnail(picture: Picture) -> tuple[np.ndarray, np.ndarray]:
    """An image's mean colour and its shape, which depend on no setting and no scale of values."""
    if picture.bands in (1, 3) and not picture.has_high_depth:
        values = picture.pixels(Inputs()).permute(1, 2, 0).numpy()
    else:
        values = picture.numbers(picture.bands)
        known = values[~np.isnan(values)]
        values = np.nan_to_num(values, nan=known.min() if known.size else 0)
        values = (values / (np.abs(values).max() or 1)).astype(np.float32)
    bands = values.shape[2]
    grey = Image.fromarray(values @ np.ones(bands, np.float32))
    shape = np.asarray(grey.resize((SIDE, SIDE), Image.Resampling.BILINEAR), float).ravel()
    is_blank = np.ptp(shape) <= 1e-5 * np.abs(shape).max()
    shape -= shape.mean()
    some = values[:: len(values) // SIDE + 1].reshape(-1, bands)
    colour = np.abs(some.mean(axis=0))[[0, bands // 2, -1]] + 1e-9
    return colour / np.linalg.norm(colour), 0 * shape if is_blank else shape / np.linalg.norm(shape)
