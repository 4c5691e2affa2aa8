"""Crop, resize, flip, rotate and blur, with other parameters for each image of a batch."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, conv2d, grid_sample, pad

Interpolation = Literal["bilinear", "bicubic", "nearest"]

ASPECT_RATIOS = (3 / 4, 4 / 3)
BLUR_RADIUS = 6  # three times the largest sigma
_ATTEMPTS = 10
_MATRIX_BLUR_SIDE = 64  # on a CPU, two matrix products beat a convolution up to here


def draw_boxes(shapes: Tensor, scale: tuple[float, float]) -> Tensor:
    """Rows of top, left, height and width, distributed as in torchvision's RandomResizedCrop.

    `shapes` has each image's height and width, as floats.
    """
    count = len(shapes)
    area = torch.empty(count, _ATTEMPTS).uniform_(*scale) * shapes.prod(dim=1, keepdim=True)
    aspect = torch.empty(count, _ATTEMPTS).uniform_(*map(math.log, ASPECT_RATIOS)).exp()
    sizes = torch.stack([area / aspect, area * aspect], dim=2).sqrt().round()
    fits = ((sizes > 0) & (sizes <= shapes[:, None])).all(dim=2)
    found, first = fits.max(dim=1, keepdim=True)
    # When no attempt fits: the largest centred box of an allowed shape.
    largest = shapes.minimum((shapes.flip(1) * ASPECT_RATIOS[1]).round())
    size = sizes[torch.arange(count), first[:, 0]].where(found, largest)
    slack = shapes - size
    corner = (torch.rand(count, 2) * (slack + 1)).floor().minimum(slack).where(found, slack // 2)
    return torch.cat([corner, size], dim=1)


def stretched_boxes(boxes: Tensor, shapes: Tensor, stored: Sequence[int]) -> Tensor:
    """The same boxes in whole pixels, once images of these `shapes` have the `stored` one."""
    frame = torch.tensor(stored)
    corner = (boxes[:, :2] * frame / shapes).round().minimum(frame - 1)
    size = (boxes[:, 2:] * frame / shapes).round().clamp(min=1).minimum(frame - corner)
    return torch.cat([corner, size], dim=1)


def resized_crop(
    images: Tensor, boxes: Tensor, flips: Tensor, size: int, interpolation: Interpolation
) -> Tensor:
    """Antialiased resampling, as one matrix on each side of an image. A flip is 0 or 1."""
    height, width = images.shape[2:]
    top, left, box_height, box_width = boxes.T[..., None, None]
    centres = torch.arange(0.5, size, device=images.device).view(1, -1, 1)
    across = (centres - size * flips.view(-1, 1, 1)).abs_()
    rows = _resampling(top, box_height, centres / size, height, interpolation)
    columns = _resampling(left, box_width, across / size, width, interpolation)
    resized = _on_both_sides(images, rows, columns)
    return resized.clamp_(0, 1) if interpolation == "bicubic" else resized  # it overshoots


def _on_both_sides(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    narrowed = images.flatten(1, 2) @ columns.mT
    return rows[:, None] @ narrowed.unflatten(1, images.shape[1:3])


def _resampling(
    start: Tensor, extent: Tensor, places: Tensor, length: int, interpolation: Interpolation
) -> Tensor:
    """N x size x length weights: a filter at each place, widened to the step between them."""
    pixels = torch.arange(0.5, length, device=start.device) - start
    if interpolation == "nearest":
        return (pixels.floor() == (places * extent).floor()).float()
    steepness = (places.shape[1] / extent).clamp(max=1)
    distances = (pixels - places * extent).abs_()
    if interpolation == "bilinear":
        weights = distances.mul_(-steepness).add_(1).clamp_(min=0)
    else:
        weights = _cubic(distances.mul_(steepness))
    weights *= ((pixels > 0) & (pixels < extent)).to(weights.dtype)
    return weights.div_(weights.sum(dim=2, keepdim=True))


def _cubic(distances: Tensor) -> Tensor:
    """Keys's kernel with a = -1/2, as in Pillow. With x₊ = max(x, 0), twice the kernel is

    (2 − d)₊² (1 − d) + 4 (1 − d)₊² (d − 1/2), and the weights are normalised afterwards.
    """
    inner = 1 - distances
    outer = (inner + 1).clamp_(min=0).square_().mul_(inner)
    return outer.addcmul_(inner.clamp_(min=0).square_(), distances.sub_(0.5), value=4)


def rotations(degrees: Tensor) -> Tensor:
    """An affine map for each angle, anticlockwise."""
    cos, sin = degrees.deg2rad().cos(), degrees.deg2rad().sin()
    zero = torch.zeros_like(cos)
    return torch.stack([cos, -sin, zero, sin, cos, zero], dim=1).view(-1, 2, 3)


def rotate(images: Tensor, maps: Tensor, interpolation: Interpolation) -> Tensor:
    """Rotate images, with mirrored corners: blank ones would give the angle away."""
    grid = affine_grid(maps, list(images.shape), align_corners=False)
    turned = grid_sample(images, grid, interpolation, "reflection", align_corners=False)
    return turned.clamp_(0, 1) if interpolation == "bicubic" else turned


def blur_kernels(sigmas: Tensor, side: int) -> Tensor:
    """A row of Gaussian taps for each sigma, for images whose shorter side is `side`."""
    radius = min(BLUR_RADIUS, side - 1)
    offsets = torch.arange(-radius, radius + 1) / sigmas[:, None]
    # The floor keeps the tails from becoming denormal numbers, which CPUs are slow at.
    return (-offsets.square() / 2).clamp(min=-20).softmax(dim=1)


def gaussian_blur(images: Tensor, kernels: Tensor) -> Tensor:
    """Blur images with a separable Gaussian and reflected edges."""
    count, channels, height, width = images.shape
    radius = kernels.shape[1] // 2
    # The number of images changes from step to step, and cuDNN would search anew for each.
    if height == width <= _MATRIX_BLUR_SIDE or not images.is_cpu:
        rows = _filtering(kernels, height)
        return _on_both_sides(images, rows, rows if height == width else _filtering(kernels, width))
    kernels = kernels.repeat_interleave(channels, dim=0)
    planes = pad(images.reshape(1, -1, height, width), [radius] * 4, mode="reflect")
    planes = conv2d(planes, kernels[:, None, :, None], groups=count * channels)
    return conv2d(planes, kernels[:, None, None, :], groups=count * channels).view_as(images)


def _filtering(kernels: Tensor, length: int) -> Tensor:
    """N x length x length weights that apply each kernel along a line with reflected ends."""
    identity = torch.eye(length, device=kernels.device)
    taps = pad(identity, [kernels.shape[1] // 2] * 2, mode="reflect").unfold(1, length, 1)
    return torch.einsum("nt,sto->nos", kernels, taps)
