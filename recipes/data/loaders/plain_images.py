"""Unaugmented images, for validation and the monitors."""

import warnings
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.utils.data import Dataset

from recipes.augment import normalise
from recipes.data.images import UNLABELLED, Images, Indices
from recipes.data.loaders.centre_crops import CentreCropReader, blank
from recipes.data.loaders.unreadable import UnreadableFiles

PADDING = -1


@dataclass
class PlainImages(Dataset):
    """Batches of (input, label) for the given rows. Padding and bad files come without a label."""

    images: Images
    rows: Indices
    size: int
    fraction: float
    blank_with_nan: bool = False  # where no label shows which images could not be read
    unreadable: UnreadableFiles | None = None  # without it, any number may be
    readers: int = 1  # processes that share the rows, each with a copy of this
    _errors: set[str] = field(default_factory=set)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, position: int) -> tuple[Tensor, Tensor]:
        inputs, labels = self.__getitems__([position])
        return inputs[0], labels[0]

    def __getitems__(self, positions: list[int]) -> tuple[Tensor, Tensor]:
        rows = torch.from_numpy(self.rows[positions])
        usable = rows != PADDING
        if self.images.pixels is not None:
            pixels = self._reader.from_memory(rows)
        else:
            decoded = self._reader.read(rows[usable].tolist())
            self._report(decoded.errors)
            usable = torch.isin(rows, decoded.indices)
            pixels = blank(self.images, len(rows), self.size, self.size)
            pixels[usable] = decoded.pixels[0]
        inputs = normalise(pixels, self.images.inputs)
        if self.blank_with_nan:
            inputs[~usable] = torch.nan
        return inputs, self.images.labels[rows].where(usable, UNLABELLED)

    @property
    def _reader(self) -> CentreCropReader:
        return CentreCropReader(self.images, self.size, self.fraction)

    def _report(self, errors: list[str]) -> None:
        for error in errors:
            warnings.warn(f"skipped an image: {error}", stacklevel=1)
        self._errors.update(errors)
        # If too many are bad, some reader meets more than its share. That one then counts them
        # all, so the verdict is the same with any number of workers and ranks.
        limit = self.unreadable
        if limit and len(self._errors) * self.readers > limit.max_fraction * limit.total:
            self.unreadable = None
            for row in self.rows[self.rows != PADDING].tolist():
                limit.record(1, self._reader.read([row]).errors)
