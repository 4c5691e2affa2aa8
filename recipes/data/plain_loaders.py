"""The loaders of unaugmented images: for validation, tests, predictions and the monitors."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils.data import DataLoader

from recipes.data.images import Images, Indices, evenly
from recipes.data.loaders.plain_images import PADDING, PlainImages
from recipes.data.loaders.worker_count import worker_count
from recipes.data.loaders.workers import worker_loader
from recipes.data.run_images import RunImages
from toolkit.errors import BadValue

_WITHOUT_VALIDATION = 2048  # training images stand in, for the monitor of collapse


@dataclass
class PlainLoaders:
    images: RunImages
    batch_size: int
    bank_size: int

    def validation(self, padded: bool = True) -> DataLoader:
        """The validation images, or some training images if there are none.

        Monitors divide the images among the ranks themselves, and so take them without padding.
        """
        splits = self.images.splits
        images = splits.val or splits.train
        rows = np.arange(len(images))
        rows = rows if splits.val else evenly(rows, _WITHOUT_VALIDATION)
        # Lightning holds on to its iterator, and only workers that persist can then be stopped.
        return self.of(images, self._padded(rows) if padded else rows, persist=padded)

    def test(self) -> DataLoader:
        images, found = self.images.test, self.images.found
        if not images.labelled() or not (found.test or found.val):
            name = self.images.name
            raise BadValue(f"a test needs labels, and {name} has no labelled test images")
        return self.of(images, self._padded(np.arange(len(images))))

    def predict(self) -> DataLoader:
        images = self.images.test
        return self.of(images, np.arange(len(images)), blank_with_nan=True, strict=False)

    @property
    def bank_rows(self) -> Indices:
        return evenly(np.flatnonzero(self.images.splits.train.has_label), self.bank_size)

    def bank(self) -> DataLoader:
        return self.of(self.images.splits.train, self.bank_rows)

    @property
    def _processes(self) -> int:
        return self.images.trainer.world_size if self.images.trainer else 1

    def _padded(self, rows: Indices) -> Indices:
        """Pad the rows with blanks. Lightning's sampler would add duplicates, which would count."""
        return np.concatenate([rows, np.full(-len(rows) % self._processes, PADDING)])

    def of(
        self,
        images: Images,
        rows: Indices,
        workers: bool = True,
        blank_with_nan: bool = False,
        strict: bool = True,
        persist: bool = False,
    ) -> DataLoader:
        """A loader of these rows. With `strict`, too many bad files are an error."""
        plan, count = self.images.plan, 0
        if workers and images.pixels is None:
            values = self.batch_size * images.inputs.channels * plan.image_size**2
            setting, size = self.images.splitter.options.num_workers, torch.float32.itemsize
            count = worker_count(setting, images, self.images.trainer, values * size)
            count = min(count, math.ceil(len(rows) / self.batch_size))
        plain = PlainImages(images, rows, plan.image_size, plan.eval_crop, blank_with_nan)
        if strict:
            plain.unreadable = self.images.storage.unreadable(images)
            plain.readers = max(count, 1) * self._processes
        return worker_loader(plain, count, persist, batch_size=self.batch_size)
