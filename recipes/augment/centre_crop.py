"""The square that a model sees outside training."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2.functional import center_crop, pil_to_tensor, resize, to_pil_image

from recipes.support.inputs import Inputs

_MAX_ASPECT = 8


def centre_square(images: Tensor, size: int, fraction: float, inputs: Inputs) -> Tensor:
    """Make images square by the crop mode, and resize the central `fraction` to `size`."""
    shape, mode = images.shape[-2:], inputs.eval_crop_mode
    if inputs.resizing is None:
        side = max(round(min(shape) * fraction), 1)
        return resize(center_crop(images, [side, side]), [size, size], antialias=True)
    if images.ndim == 4 and images.dtype == torch.uint8 and images.is_cpu:  # for Pillow, below
        return torch.stack([centre_square(image, size, fraction, inputs) for image in images])
    side = resized_side(size, fraction)
    if mode == "border":
        sides = [max(round(own / (max(shape) / side)), 1) for own in shape]
    elif mode == "squash":
        sides = [side, side]
    else:  # a thin strip would be enlarged without bound
        images = center_crop(images, [min(own, _MAX_ASPECT * min(shape)) for own in shape])
        sides = [side]
    resized = _resized(images, sides, InterpolationMode(inputs.resizing.interpolation))
    resized = _bordered(resized, size, inputs.mean)
    if inputs.resizing.rounds_down:
        top, left = ((own - size) // 2 for own in resized.shape[-2:])
        return resized[..., top : top + size, left : left + size]
    return center_crop(resized, [size, size])


def resized_side(size: int, fraction: float) -> int:
    return math.floor(size / fraction + 1e-9)


def _resized(images: Tensor, sides: list[int], mode: InterpolationMode) -> Tensor:
    if images.dtype == torch.uint8 and images.shape[:-2] in ((1,), (3,)):
        # Through Pillow, as timm and torchvision do it: torch rounds some pixels the other way.
        return pil_to_tensor(resize(to_pil_image(images), sides, mode))
    resized = resize(images, sides, mode, antialias=True)
    return resized.clamp(0, 1) if resized.is_floating_point() else resized  # bicubic overshoots


def _bordered(images: Tensor, size: int, mean: Sequence[float]) -> Tensor:
    """Pad images with the mean, so that no side is below `size`."""
    height, width = images.shape[-2:]
    if min(height, width) >= size:
        return images
    canvas = images.new_empty(*images.shape[:-2], max(height, size), max(width, size))
    for channel, value in zip(canvas.unbind(-3), mean, strict=True):
        channel.fill_(value if images.is_floating_point() else round(255 * value))
    top, left = max(size - height, 0) // 2, max(size - width, 0) // 2
    canvas[..., top : top + height, left : left + width] = images
    return canvas


def for_views(image: Tensor, min_side: int, inputs: Inputs) -> Tensor:
    """The image to cut views from, which is made square if the crop mode keeps all of it."""
    shorter, longer = sorted(image.shape[1:])
    if shorter == longer or not inputs.keeps_whole_image:
        return image
    return centre_square(image, min(longer, min_side), 1.0, inputs)


def centre_boxes(shapes: Tensor, fraction: float, inputs: Inputs) -> Tensor:
    """Rows of top, left, height and width: what `centre_square` shows of images of these shapes."""
    shorter, longer = shapes.aminmax(dim=1, keepdim=True)
    whole = {"center": shorter, "squash": shapes, "border": longer}[inputs.eval_crop_mode]
    sizes = torch.minimum(fraction * whole, shapes)
    return torch.cat([(shapes - sizes) / 2, sizes], dim=1)
