"""Each image's features, computed once and kept in a cache."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from recipes.data.cache import NO_KEY, Cache, Entries, key_of
from recipes.data.cache.records import HEADER_BYTES
from recipes.data.images import Images, Indices
from recipes.features.extractor import Extractor, bytes_of
from recipes.features.streams import Batches


class CachedFeatures:
    """Images' cached features, or `row_of` them, which uses the weights `depends_on`."""

    def __init__(
        self,
        extractor: Extractor,
        images: Images,
        cache: Cache,
        row_of: Callable[[Tensor], Tensor] | None = None,
        depends_on: tuple[Tensor, ...] = (),
    ) -> None:
        self.extractor, self.images, self.row_of = extractor, images, row_of
        self.width = row_of(torch.zeros(1, extractor.width)).shape[1] if row_of else extractor.width
        settings = ["features", str(extractor.fingerprint), *map(bytes_of, depends_on)]
        self.entries = Entries(cache, settings, images.cache_keys())
        self.rows = np.arange(len(images))
        self.is_readable = np.ones(len(images), bool)  # as far as is known

    @property
    def lacking_bytes(self) -> int:
        return len(self.entries.lacking(self.rows)) * (4 * self.width + HEADER_BYTES)

    def fill(self, progress: str | None, rows: Indices | None = None, shard: int = 0) -> None:
        """Compute features until the cache has these rows, by default all, or takes no more.

        Each process that fills the cache at the same time must give its own `shard`.
        """
        with self.entries.filling(shard):
            lacking = self.entries.lacking(self.rows if rows is None else rows)
            for _ in self._compute(lacking, progress, skips_known=True):
                if self.entries.cache.problem:
                    break

    def read(self, rows: Indices) -> NDArray[np.float32]:
        """Read rows, computing what the cache lacks. An unreadable image's row is NaN."""
        values = np.full((len(rows), self.width), np.nan, np.float32)
        for position, kept in enumerate(self.entries.read(rows)):
            if kept is not None:
                values[position] = kept
        lacking = np.flatnonzero(np.isnan(values[:, 0]))
        computed: dict[int, NDArray[np.float32]] = {}
        for done, batch in self._compute(np.unique(rows[lacking]), None, skips_known=False):
            computed.update(zip(done.tolist(), batch, strict=True))
        for position in lacking.tolist():
            values[position] = computed.get(rows[position], np.nan)
        return values

    def _compute(
        self, rows: Indices, progress: str | None, skips_known: bool
    ) -> Iterator[tuple[Indices, NDArray[np.float32]]]:
        """Compute and cache rows."""
        if len(rows := rows[self.is_readable[rows]]):
            batches = self._with_keys(rows, progress, skips_known)
            for batch, values in self.extractor.computed(batches, self.row_of):
                self.entries.add(batch, values.numpy())
                yield batch, values.numpy()

    def _with_keys(self, rows: Indices, progress: str | None, skips_known: bool) -> Batches:
        """Read the rows' pixels. An image without a key gets one from them."""
        entries, was_read = self.entries, np.zeros(len(self.images), bool)
        for batch, pixels in self.extractor.batches(self.images, rows, progress):
            was_read[batch] = True
            if (has_no_key := entries.keys[batch] == NO_KEY).any():
                keys = [key_of([bytes_of(image)]) for image in pixels[torch.tensor(has_no_key)]]
                entries.set_keys(batch[has_no_key], np.array(keys, np.uint64))
            if skips_known and has_no_key.any():
                is_new = np.isin(batch, entries.lacking(batch))
                batch, pixels = batch[is_new], pixels[torch.tensor(is_new)]
            if len(batch):
                yield batch, pixels
        self.is_readable[rows] = was_read[rows]
