"""Colour operations on float N x 3 x H x W batches in [0, 1], with one factor for each image.

They work in place, and follow torchvision's definitions.
"""

import torch
from torch import Tensor

from toolkit.support.devices import constant

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def _per_channel(values: tuple[float, ...], device: torch.device) -> Tensor:
    return constant(values, torch.float32, device).view(3, 1, 1)


def luma(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    return (red * 0.2989).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def blend_weights(brightness: Tensor, contrast: Tensor, saturation: Tensor) -> Tensor:
    """Those of an image, its mean grey and its greys. At most one factor may differ from 1."""
    return torch.stack([brightness * contrast * saturation, 1 - contrast, 1 - saturation], dim=-1)


def blend_(images: Tensor, weights: Tensor) -> Tensor:
    """Brightness, contrast or saturation, by `blend_weights`.

    All three blend an image with something (black, its mean grey, its greys), so one pass serves
    a batch in which each image is due for another of them.
    """
    of_image, of_mean, of_greys = weights.T[..., None, None, None]
    grey = luma(images)
    mean = grey.mean(dim=(2, 3), keepdim=True).mul_(of_mean)
    other = grey.mul_(of_greys).add_(mean)
    return torch.addcmul(other, images, of_image, out=images).clamp_(0, 1)


def rotate_hue_(images: Tensor, turns: Tensor) -> Tensor:
    """Rotate the HSV hue, which leaves each pixel's highest and lowest channel values alone."""
    red, green, blue = images.split(1, dim=1)
    low = torch.minimum(red, green).clamp_(max=blue)
    chroma = torch.maximum(red, green).clamp_(min=blue).sub_(low)
    # In sixths of a turn from red; green against blue tells the direction.
    sixths = (green + blue).sub_(red).sub_(low).div_(chroma.clamp(min=1e-12)).add_(1)
    hue = sixths.copysign_(green - blue).div_(6)
    # A channel is full within one sixth of its own hue, and gone beyond two.
    shifts = turns.view(-1, 1, 1, 1) - _per_channel((0, 1 / 3, 2 / 3), images.device)
    away = torch.add(hue, shifts, out=images)
    level = away.sub_(away.round()).abs_().mul_(-6).add_(2).clamp_(0, 1)
    return torch.addcmul(low, level, chroma, out=images)


def greyscale_(images: Tensor) -> Tensor:
    return images.copy_(luma(images))


def solarize_(images: Tensor) -> Tensor:
    """Invert the values above one half."""
    return images.clamp_(max=1 - images)


def normalise(images: Tensor) -> Tensor:
    """uint8, or floats in [0, 1], to the network's input."""
    top = 255 if images.dtype == torch.uint8 else 1
    scale = _per_channel(tuple(1 / (top * std) for std in STD), images.device)
    shift = _per_channel(tuple(-m / std for m, std in zip(MEAN, STD, strict=True)), images.device)
    return torch.addcmul(shift, images.float(), scale)


def to_pixels(inputs: Tensor) -> Tensor:
    """The network's input back to [0, 1]."""
    pixels = inputs * _per_channel(STD, inputs.device) + _per_channel(MEAN, inputs.device)
    return pixels.clamp(0, 1)
