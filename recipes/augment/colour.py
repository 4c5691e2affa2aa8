"""Colour operations on float N x C x H x W batches in [0, 1], with one factor for each image.

They work in place. Three channels are RGB, and follow torchvision's definitions. With another
count, grey is the mean of the bands, each band has its own contrast, and hue moves along the bands.
"""

import torch
from torch import Tensor

from recipes.support.inputs import Inputs
from toolkit.errors import BadValue
from toolkit.support.devices import constant


def _per_channel(values: tuple[float, ...], device: torch.device) -> Tensor:
    return constant(values, torch.float32, device).view(-1, 1, 1)


def luma(images: Tensor) -> Tensor:
    if images.shape[1] != 3:
        return images.mean(dim=1, keepdim=True)
    red, green, blue = images.split(1, dim=1)
    return (red * 0.2989).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def blend_weights(brightness: Tensor, contrast: Tensor, saturation: Tensor) -> Tensor:
    """The weights of an image, its mean grey and its greys. Only one factor may differ from 1."""
    return torch.stack([brightness * contrast * saturation, 1 - contrast, 1 - saturation], dim=-1)


def blend_(images: Tensor, weights: Tensor) -> Tensor:
    """Change the brightness, contrast or saturation, by `blend_weights`.

    All three blend an image with something (black, its mean grey, its greys), so one pass serves
    a batch in which each image is due for another of them.
    """
    of_image, of_mean, of_greys = weights.T[..., None, None, None]
    grey = luma(images)
    is_rgb = images.shape[1] == 3
    mean = (grey if is_rgb else images).mean(dim=(2, 3), keepdim=True).mul_(of_mean)
    other = grey.mul_(of_greys).add_(mean) if is_rgb else torch.addcmul(mean, grey, of_greys)
    return torch.addcmul(other, images, of_image, out=images).clamp_(0, 1)


def rotate_hue_(images: Tensor, turns: Tensor) -> Tensor:
    """Rotate the HSV hue, which leaves each pixel's highest and lowest channel values alone."""
    if images.shape[1] != 3:
        return _shift_bands_(images, turns)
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


def _shift_bands_(images: Tensor, turns: Tensor) -> Tensor:
    """Shift the bands in a circle, by one for each third of a turn, as red becomes green."""
    count = images.shape[1]
    if count == 1:
        return images
    bands = torch.arange(count, device=images.device)
    away = (bands[:, None] - bands - 3 * turns.view(-1, 1, 1)).remainder_(count)
    weights = torch.minimum(away, count - away).neg_().add_(1).clamp_(min=0)
    return images.copy_((weights @ images.flatten(2)).view_as(images))


def greyscale_(images: Tensor) -> Tensor:
    return images.copy_(luma(images))


def solarize_(images: Tensor) -> Tensor:
    """Invert the values above one half."""
    return images.clamp_(max=1 - images)


def normalise(images: Tensor, settings: Inputs | None = None) -> Tensor:
    """Turn uint8, or floats in [0, 1], into the network's input: by default as for ImageNet."""
    settings = settings or Inputs()
    if not settings.mean:
        raise BadValue("this model was not told the mean and std of the data that it trained on")
    top = 255 if images.dtype == torch.uint8 else 1
    pairs = zip(settings.mean, settings.std, strict=True)
    scale = _per_channel(tuple(1 / (top * std) for std in settings.std), images.device)
    shift = _per_channel(tuple(-mean / std for mean, std in pairs), images.device)
    return torch.addcmul(shift, images.float(), scale)


def to_pixels(inputs: Tensor, settings: Inputs | None = None) -> Tensor:
    """Turn the network's input back into pixels in [0, 1]."""
    settings = settings or Inputs()
    mean, std = (_per_channel(values, inputs.device) for values in (settings.mean, settings.std))
    return (inputs * std + mean).clamp(0, 1)
