"""Decode a small set once, into one tensor. An image of another shape is stretched to fit it."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2.functional import resize

from recipes.augment.centre_crop import for_views
from recipes.data.formats.reading import UnreadableImage
from recipes.data.images import STREAM_THEM, Images, evenly
from recipes.data.loaders.centre_crops import blank
from recipes.data.loaders.unreadable import UnreadableFiles
from recipes.data.loaders.workers import BatchReader, Decoded
from recipes.support.out_of_memory import oom_hint

MAX_IMAGE_SIZE = 96
MAX_BYTES = 4 << 30
_MAX_ASPECT = 4

Shape = tuple[int, int]


def stored_shape(images: Images, image_size: int) -> Shape:
    """The shape in memory: the images' own, but at most twice the views', as more gains little."""
    shapes, most = [], 2 * image_size
    for index in evenly(np.arange(len(images)), 15):
        with suppress(UnreadableImage):
            image = for_views(images.read(index, min_side=most), most, images.inputs)
            shape = np.array(image.shape[1:])
            shapes.append(shape * min(most / shape.min(), 1))
    largest = np.max(shapes or [[image_size] * 2], axis=0).clip(max=_MAX_ASPECT * most)
    height, width = np.rint(largest).astype(int).tolist()
    return height, width


@dataclass
class _Stretcher(BatchReader):
    images: Images
    shape: Shape
    min_side: int

    def read(self, task: range) -> Decoded:
        """Read images into two tensors: the pixels, and each image's own height and width."""
        pixels = blank(self.images, len(task), *self.shape)
        shapes: list[tuple[int, ...]] = []

        def stretched(index: int) -> Tensor:
            image, row = self.images.read(index, self.min_side), pixels[len(shapes)]
            image = for_views(image, self.shape[0], self.images.inputs)
            shapes.append(image.shape[1:])
            return row.copy_(image if shapes[-1] == self.shape else resize(image, self.shape))

        _, indices, errors = Decoded.of_each(task, stretched)
        return Decoded([pixels[: len(shapes)], torch.tensor(shapes).view(-1, 2)], indices, errors)


def decode_all(
    images: Images, shape: Shape, workers: int, unreadable: UnreadableFiles, progress: bool
) -> Images:
    with oom_hint("keeping the images in memory", STREAM_THEM):
        pixels = blank(images, len(images), *shape)
    shapes = torch.zeros(len(images), 2)
    kept: list[int] = []
    for batch in _Stretcher(images, shape, 2 * min(shape)).batches(
        range(len(images)), 256, workers, unreadable, "Decoding" if progress else None
    ):
        rows = slice(len(kept), len(kept) + len(batch.indices))
        pixels[rows], shapes[rows] = batch.pixels
        kept += batch.indices.tolist()
    shapes = shapes[: len(kept)]
    is_stretched = (shapes[:, 0] * shape[1] != shapes[:, 1] * shape[0]).any()
    readable = images.take(np.array(kept, np.int64))
    return replace(readable, pixels=pixels[: len(kept)], shapes=shapes if is_stretched else None)
