"""The square that a model sees outside training."""

import math

import torch
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2.functional import center_crop, pil_to_tensor, resize, to_pil_image

from recipes.support.inputs import Resizing

_MAX_ASPECT = 8


def centre_square(
    images: Tensor, size: int, fraction: float = 1.0, resizing: Resizing | None = None
) -> Tensor:
    """The central square whose side is `fraction` of the shorter one, resized to `size`."""
    shape = images.shape[-2:]
    if resizing is None:
        side = max(round(min(shape) * fraction), 1)
        return resize(center_crop(images, [side, side]), [size, size], antialias=True)
    if images.ndim == 4 and images.dtype == torch.uint8 and images.is_cpu:  # for Pillow, below
        return torch.stack([centre_square(image, size, fraction, resizing) for image in images])
    if not resizing.squash:  # or a thin strip would be enlarged without bound
        images = center_crop(images, [min(side, _MAX_ASPECT * min(shape)) for side in shape])
    sides = [math.floor(size / fraction + 1e-9)] * (2 if resizing.squash else 1)
    mode = InterpolationMode(resizing.interpolation)
    if images.dtype == torch.uint8 and images.shape[:-2] in ((1,), (3,)):
        # Through Pillow, as timm and torchvision do it: torch rounds some pixels the other way.
        return pil_to_tensor(center_crop(resize(to_pil_image(images), sides, mode), [size, size]))
    square = center_crop(resize(images, sides, mode, antialias=True), [size, size])
    return square.clamp(0, 1) if square.is_floating_point() else square  # bicubic overshoots


def centre_boxes(shapes: Tensor, fraction: float, resizing: Resizing | None) -> Tensor:
    """Rows of top, left, height and width: what `centre_square` shows of images of these shapes."""
    squashes = resizing is not None and resizing.squash
    sizes = fraction * (shapes if squashes else shapes.amin(dim=1, keepdim=True).expand(-1, 2))
    return torch.cat([(shapes - sizes) / 2, sizes], dim=1)
