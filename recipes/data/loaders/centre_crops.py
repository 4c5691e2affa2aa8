"""The central squares that a model sees outside training, batch by batch."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchvision.transforms.v2.functional import to_dtype

from recipes.augment.centre_crop import centre_boxes, centre_square
from recipes.augment.spatial import resized_crop, stretched_boxes
from recipes.data.images import Images, Indices
from recipes.data.loaders.workers import BatchReader, Decoded
from toolkit.support.devices import upload


def blank(images: Images, count: int, height: int, width: int) -> Tensor:
    return torch.zeros(count, images.inputs.channels, height, width, dtype=images.dtype)


@dataclass
class CentreCropReader(BatchReader):
    """Reads batches of central squares, and leaves bad files out."""

    images: Images
    size: int
    fraction: float = 1.0
    may_reduce: bool = True  # decode a large JPEG at a smaller scale

    def read(self, task: Indices | list[int]) -> Decoded:
        if self.images.pixels is not None:
            rows = torch.as_tensor(task, dtype=torch.long)
            return Decoded([self.from_memory(rows)], rows, [])
        squares, indices, errors = Decoded.of_each(task, self._square)
        if len({square.dtype for square in squares}) > 1:
            squares = [to_dtype(square, scale=True) for square in squares]
        batch = torch.stack(squares) if squares else blank(self.images, 0, self.size, self.size)
        return Decoded([batch.contiguous()], indices, errors)

    def _square(self, index: int) -> Tensor:
        min_side = math.ceil(2 * self.size / self.fraction) if self.may_reduce else None
        image = self.images.read(index, min_side)
        if self.fraction == 1 and image.shape[1:] == (self.size, self.size):
            return image
        return centre_square(image, self.size, self.fraction, self.images.inputs)

    def from_memory(self, rows: Tensor) -> Tensor:
        assert self.images.pixels is not None
        pixels, inputs = self.images.pixels[rows], self.images.inputs
        if self.images.shapes is None:
            return centre_square(pixels, self.size, self.fraction, inputs)
        shapes = self.images.shapes[rows]
        boxes = centre_boxes(shapes, self.fraction, inputs)
        boxes = upload(stretched_boxes(boxes, shapes, pixels.shape[2:]), pixels.device)
        mode: Any = inputs.eval_resizing.interpolation
        with torch.autocast(pixels.device.type, enabled=False):
            unflipped = boxes.new_zeros(len(rows))
            return resized_crop(to_dtype(pixels, scale=True), boxes, unflipped, self.size, mode)
