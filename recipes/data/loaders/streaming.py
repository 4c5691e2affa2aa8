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
from recipes.data.loaders.transform_views import TransformView
from recipes.data.loaders.workers import BatchReader, Decoded
from recipes.data.random_draws import seeded
from toolkit.errors import BadValue

_MAX_STAND_INS = 100


def side_for(views: Sequence[Augment]) -> int:
    """The side of the smallest image in which even the smallest crop needs no enlarging."""
    return max(
        math.ceil((view.size or 0) / math.sqrt(view.crop_scale[0] * ASPECT_RATIOS[0]))
        for view in views
    )


@dataclass
class RandomCropReader(BatchReader):
    """Reads batches of crops. Another image replaces a bad file, so that batches stay full."""

    images: Images
    views: Sequence[Augment]

    def read(self, task: tuple[Indices, int]) -> Decoded:
        indices, seed = task[0].tolist(), task[1]
        channels, errors = self.images.inputs.channels, list[str]()
        crops = []
        for view in self.views:
            size = view.size or 0
            dtype = torch.float32 if isinstance(view, TransformView) else self.images.dtype
            # Channels last, as they are decoded and as resizing is fastest.
            batch = torch.empty(len(indices), size, size, channels, dtype=dtype)
            crops.append(batch.permute(0, 3, 1, 2))
        with seeded(seed, 0):
            torch.default_generator.manual_seed(seed)
            for row, index in enumerate(indices):
                image, indices[row] = self._readable(index, seed, errors)
                for view, batch in zip(self.views, crops, strict=True):
                    batch[row] = self._crop(image, view)
        for batch in crops:
            if batch.is_floating_point():
                batch.clamp_(0, 1)  # bicubic overshoots
        return Decoded(crops, torch.tensor(indices), errors)

    def _crop(self, image: torch.Tensor, view: Augment) -> torch.Tensor:
        if isinstance(view, TransformView):
            return view.apply(image, self.images.inputs)
        top, left, height, width = RandomResizedCrop.get_params(
            image, view.crop_scale, ASPECT_RATIOS
        )
        mode = InterpolationMode(view.interpolation.replace("nearest", "nearest-exact"))
        box = image[:, top : top + height, left : left + width]
        return resize(box, [view.size, view.size], mode, antialias=True)

    def _readable(self, index: int, seed: int, errors: list[str]) -> tuple[torch.Tensor, int]:
        min_side = side_for(self.views)
        # A transform may count in pixels, so it gets the image at its own size.
        may_reduce = not any(isinstance(view, TransformView) for view in self.views)
        for _ in range(_MAX_STAND_INS):
            try:
                image = self.images.read(index, min_side if may_reduce else None, seed)
                return for_views(image, min_side, self.images.inputs), index
            except UnreadableImage as error:
                errors.append(str(error))
                index = int(torch.randint(len(self.images), ()))
        raise BadValue(f"{_MAX_STAND_INS} images in a row cannot be read: {errors[-1]}")
