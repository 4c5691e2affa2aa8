"""Decode images into central squares: once for a small set, or batch by batch."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch

from recipes.data.formats.reading import UnreadableImage
from recipes.data.images import STREAM_THEM, Images
from recipes.data.loaders.unreadable import UnreadableFiles
from recipes.data.loaders.workers import BatchReader, Decoded
from recipes.data.preprocess.crop import centre_square
from recipes.support.out_of_memory import oom_hint

MAX_IMAGE_SIZE = 96
MAX_BYTES = 4 << 30


def blank(images: Images, count: int, side: int) -> torch.Tensor:
    return torch.zeros(count, images.inputs.channels, side, side, dtype=images.dtype)


@dataclass
class CentreCropReader(BatchReader):
    """Bad files are left out."""

    images: Images
    size: int
    fraction: float = 1.0

    def read(self, task: range | list[int]) -> Decoded:
        squares = blank(self.images, len(task), self.size)
        indices: list[int] = []
        errors = []
        for index in task:
            try:
                image = self.images.read(index, min_side=math.ceil(2 * self.size / self.fraction))
            except UnreadableImage as error:
                errors.append(str(error))
                continue
            fits = self.fraction == 1 and image.shape == squares.shape[1:]
            squares[len(indices)] = image if fits else self.square(image)
            indices.append(index)
        return Decoded([squares[: len(indices)]], torch.tensor(indices, dtype=torch.long), errors)

    def square(self, pixels: torch.Tensor) -> torch.Tensor:
        return centre_square(pixels, self.size, self.fraction, self.images.inputs.resizing)


def stored_side(images: Images, image_size: int) -> int:
    """The images' own typical side, but at most twice the views': crops gain little beyond."""
    sides = []
    for index in np.linspace(0, len(images) - 1, min(len(images), 15), dtype=int):
        with suppress(UnreadableImage):
            sides.append(min(images.read(index, min_side=2 * image_size).shape[1:]))
    return min(max(sides, default=image_size), 2 * image_size)


def decode_all(
    images: Images, side: int, workers: int, unreadable: UnreadableFiles, progress: bool
) -> Images:
    with oom_hint("keeping the images in memory", STREAM_THEM):
        pixels = blank(images, len(images), side)
    kept: list[int] = []
    for batch in CentreCropReader(images, side).batches(
        range(len(images)), 256, workers, unreadable, "Decoding" if progress else None
    ):
        pixels[len(kept) : len(kept) + len(batch.indices)] = batch.pixels[0]
        kept += batch.indices.tolist()
    return replace(images.take(np.array(kept, np.int64)), pixels=pixels[: len(kept)])
