"""Unaugmented images, for validation and the monitors."""

import warnings
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.data import Dataset

from recipes.augment import normalise
from recipes.data.images import UNLABELLED, Images, Indices
from recipes.data.reading import centre_square
from recipes.data.resident import CentreCropReader

PADDING = -1


@dataclass
class PlainImages(Dataset):
    """Batches of (input, label) for the given rows. Padding and bad files come without a label."""

    images: Images
    rows: Indices
    size: int
    fraction: float
    blank_with_nan: bool = False  # where no label shows which images could not be read

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, position: int) -> tuple[Tensor, Tensor]:
        inputs, labels = self.__getitems__([position])
        return inputs[0], labels[0]

    def __getitems__(self, positions: list[int]) -> tuple[Tensor, Tensor]:
        rows = torch.from_numpy(self.rows[positions])
        usable = rows != PADDING
        if self.images.pixels is not None:
            pixels = centre_square(self.images.pixels[rows], self.size, self.fraction)
        else:
            decoded = CentreCropReader(self.images, self.size, self.fraction).read(
                rows[usable].tolist()
            )
            for error in decoded.errors:
                warnings.warn(f"skipped an image: {error}", stacklevel=1)
            usable = torch.isin(rows, decoded.indices)
            pixels = torch.zeros(len(rows), 3, self.size, self.size, dtype=torch.uint8)
            pixels[usable] = decoded.pixels[0]
        inputs = normalise(pixels)
        if self.blank_with_nan:
            inputs[~usable] = torch.nan
        return inputs, self.images.labels[rows].where(usable, UNLABELLED)
