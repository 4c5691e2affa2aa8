"""The workers' job for a large set: decode each image once, and cut every view from it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torchvision.transforms import InterpolationMode, RandomResizedCrop
from torchvision.transforms.v2.functional import resize

from recipes.augment import Augment
from recipes.augment.centre_crop import for_views
from recipes.augment.spatial import ASPECT_RATIOS
from recipes.data.formats.reading import UnreadableImage
from recipes.data.images import Images, Indices
from recipes.data.loaders.workers import BatchReader, Decoded
from toolkit.errors import BadValue

_MAX_STAND_INS = 100


def side_for(views: Sequence[Augment]) -> int:
    """That of the smallest image in which even the smallest crop needs no enlarging."""
    return max(
        math.ceil((view.size or 0) / math.sqrt(view.crop_scale[0] * ASPECT_RATIOS[0]))
        for view in views
    )


@dataclass
class RandomCropReader(BatchReader):
    """Another image stands in for a bad file, so that every rank's batch stays full."""

    images: Images
    views: Sequence[Augment]

    def read(self, task: tuple[Indices, int]) -> Decoded:
        indices, seed = task[0].tolist(), task[1]
        sizes = [view.size or 0 for view in self.views]
        min_side = side_for(self.views)
        channels, dtype = self.images.inputs.channels, self.images.dtype
        # Channels last, as they are decoded and as resizing is fastest.
        crops = [
            torch.empty(len(indices), size, size, channels, dtype=dtype).permute(0, 3, 1, 2)
            for size in sizes
        ]
        errors: list[str] = []
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            for row, index in enumerate(indices):
                image, indices[row] = self._readable(index, min_side, seed, errors)
                for view, batch in zip(self.views, crops, strict=True):
                    top, left, height, width = RandomResizedCrop.get_params(
                        image, view.crop_scale, ASPECT_RATIOS
                    )
                    box = image[:, top : top + height, left : left + width]
                    mode = InterpolationMode(view.interpolation.replace("nearest", "nearest-exact"))
                    batch[row] = resize(box, batch.shape[2:], mode, antialias=True)
        if dtype.is_floating_point:
            crops = [batch.clamp_(0, 1) for batch in crops]  # bicubic overshoots
        return Decoded(crops, torch.tensor(indices), errors)

    def _readable(
        self, index: int, min_side: int, seed: int, errors: list[str]
    ) -> tuple[torch.Tensor, int]:
        for _ in range(_MAX_STAND_INS):
            try:
                image = self.images.read(index, min_side, seed)
                return for_views(image, min_side, self.images.inputs), index
            except UnreadableImage as error:
                errors.append(str(error))
                index = int(torch.randint(len(self.images), ()))
        raise BadValue(f"{_MAX_STAND_INS} images in a row cannot be read: {errors[-1]}")
