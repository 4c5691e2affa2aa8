"""Large originals, decoded once and kept in the cache at the size that the views need."""

from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2.functional import resize

from recipes.data.cache import NO_KEY, Cache, Entries
from recipes.data.formats import DECODERS
from recipes.data.images import Images
from recipes.data.loaders.unreadable import UnreadableFiles
from recipes.data.loaders.workers import BatchReader, Decoded
from recipes.support.data_options import option
from toolkit.errors import BadValue

_IMAGES_IN_A_TASK = 4


class ReducedImages:
    """Cached small copies. An uncached image is reduced alike, so the cache changes no run."""

    def __init__(self, cache: Cache, images: Images, side: int) -> None:
        self.side = side  # the shorter one, at most
        keys = np.full(images.numbers.max() + 1, NO_KEY, np.uint64)  # a row for each number
        keys[images.numbers] = images.cache_keys()
        if not keys.any():
            raise BadValue(
                f"{option('cache_dir')} needs files or shards, since nobody can tell when another "
                "Dataset's items change: unset it, or let the Dataset give paths"
            )
        inputs = images.inputs
        reading = inputs.channels, inputs.intensity, inputs.deep, inputs.declared_depth
        self.entries = Entries(cache, ["images", DECODERS, repr((side, *reading))], keys)

    def read(self, images: Images, index: int) -> Tensor:
        (kept,) = self.entries.read([images.numbers[index]])
        if kept is None:
            return _reduced(images, index, self.side)
        return torch.from_numpy(kept).permute(2, 0, 1)

    def fill(
        self, images: Images, workers: int, unreadable: UnreadableFiles, progress: bool
    ) -> None:
        with self.entries.filling():
            lacking = np.flatnonzero(np.isin(images.numbers, self.entries.lacking(images.numbers)))
            batches = _Reducer(images, self.side).batches(
                lacking, _IMAGES_IN_A_TASK, workers, unreadable, "Caching" if progress else None
            )
            with closing(batches):
                for pixels, indices, _ in batches:
                    values = (image.permute(1, 2, 0).numpy() for image in pixels)
                    if not self.entries.add(images.numbers[indices.numpy()], values):
                        break
        self.entries.warn_if_full("images", images.numbers)


def _reduced(images: Images, index: int, side: int) -> Tensor:
    pixels = images.decode(index, side)
    return pixels if min(pixels.shape[1:]) <= side else resize(pixels, [side])


@dataclass
class _Reducer(BatchReader):
    images: Images
    side: int

    def read(self, task: list[int]) -> Decoded:
        return Decoded.of_each(task, lambda index: _reduced(self.images, index, self.side))
