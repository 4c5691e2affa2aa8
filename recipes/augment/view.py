"""One augmented view."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from recipes.augment import colour, spatial

BLUR_SIGMAS = (0.1, 2.0)
HUE = 3  # its place among brightness, contrast, saturation and hue
# On a CPU, work through a batch in pieces of about this many values, which stay in the cache.
_CPU_PIECE = 1 << 20


class Draws(NamedTuple):
    """The random choices for a batch, on the CPU: acting on them never waits for the device."""

    flip: Tensor
    jitter: Tensor
    factors: Tensor  # N x 4
    order: Tensor  # N x 4, a permutation in each row
    grey: Tensor
    blur: Tensor
    sigma: Tensor
    solarize: Tensor


@dataclass(frozen=True)
class Augment:
    """Maps a uint8 N x 3 x H x W batch to one normalised float view.

    In order: random resized crop, flip, colour jitter, greyscale, blur, solarise. Draws come from
    torch's global CPU generator.

    Args:
        size: The side of the view. In a config, null means `data.image_size`.
        crop_scale: The range of the crop's share of the image's area.
        flip: The probability of a horizontal flip.
        jitter: The strengths of brightness, contrast, saturation and hue, as in ColorJitter.
        jitter_probability: The probability of any jitter.
        grey: The probability of greyscale.
        blur: The probability of a Gaussian blur, with sigma between 0.1 and 2 pixels.
        solarize: The probability of inverting the values above one half.
        copies: How many such views a data module makes of each image, as for multi-crop.
    """

    size: int | None = None
    _: KW_ONLY
    crop_scale: tuple[float, float] = (0.08, 1.0)
    flip: float = 0.5
    jitter: tuple[float, float, float, float] = (0.4, 0.4, 0.2, 0.1)
    jitter_probability: float = 0.8
    grey: float = 0.2
    blur: float = 0.0
    solarize: float = 0.0
    copies: int = 1

    def __post_init__(self) -> None:
        for name in ("flip", "jitter_probability", "grey", "blur", "solarize"):
            if not 0 <= getattr(self, name) <= 1:
                raise ValueError(f"{name} is a probability, got {getattr(self, name)}")
        if not 0 < self.crop_scale[0] <= self.crop_scale[1] <= 1:
            raise ValueError(f"crop_scale must be a range within (0, 1], got {self.crop_scale}")
        if len(self.jitter) != 4 or min(self.jitter) < 0 or self.jitter[HUE] > 0.5:
            raise ValueError(f"jitter is four strengths from 0, hue at most 0.5: got {self.jitter}")
        if self.copies < 1 or (self.size is not None and self.size < 1):
            raise ValueError(f"size and copies must be positive: got {self.size}, {self.copies}")

    def __call__(self, images: Tensor, *, cropped: bool = False) -> Tensor:
        """With `cropped`, a loader's workers have done the random resized crop already."""
        if images.dtype != torch.uint8 or images.ndim != 4 or images.shape[1] != 3:
            raise ValueError(
                f"expected uint8 N x 3 x H x W, got {images.dtype} {list(images.shape)}"
            )
        count, _, height, width = images.shape
        size = self.size or min(height, width)
        draws = self.draw(count)
        boxes = None if cropped else spatial.draw_boxes(count, height, width, self.crop_scale)
        values = 3 * max(height * width, size * size)
        step = max(_CPU_PIECE // values if images.is_cpu else count, 1)

        view = torch.empty(count, 3, size, size, device=images.device)
        with torch.autocast(images.device.type, enabled=False):
            for start in range(0, count, step):
                rows = slice(start, start + step)
                piece = Draws(*(choice[rows] for choice in draws))
                pixels = images[rows].contiguous().float().div_(255)
                if boxes is None:
                    _on_rows(pixels, piece.flip, lambda some: some.flip(-1))
                else:
                    pixels = spatial.resized_crop(pixels, boxes[rows], piece.flip, size)
                view[rows] = colour.normalise(recolour_(pixels, piece))
        return view

    def draw(self, count: int) -> Draws:
        strengths = torch.tensor(self.jitter, dtype=torch.float32)
        centres = torch.tensor([1.0, 1.0, 1.0, 0.0])
        low = (centres - strengths).clamp(min=torch.tensor([0, 0, 0, -0.5]))
        return Draws(
            flip=torch.rand(count) < self.flip,
            jitter=torch.rand(count) < self.jitter_probability * any(self.jitter),
            factors=torch.lerp(low, centres + strengths, torch.rand(count, 4)),
            order=torch.rand(count, 4).argsort(dim=1),
            grey=torch.rand(count) < self.grey,
            blur=torch.rand(count) < self.blur,
            sigma=torch.empty(count).uniform_(*BLUR_SIGMAS),
            solarize=torch.rand(count) < self.solarize,
        )


def recolour_(pixels: Tensor, draws: Draws) -> Tensor:
    """Everything after the crop and the flip."""
    _jitter_(pixels, draws)
    _on_rows(pixels, draws.grey, colour.greyscale_)
    _on_rows(pixels, draws.blur, spatial.gaussian_blur, draws.sigma)
    _on_rows(pixels, draws.solarize, colour.solarize_)
    return pixels


def _jitter_(pixels: Tensor, draws: Draws) -> None:
    """Each image takes the four steps in its own order.

    Sorted by when their hue is due, the images that need a step form slices, which are views.
    """
    rows = draws.jitter.nonzero()[:, 0]
    if not len(rows):
        return
    hue_turn, by_turn = (draws.order[rows] == HUE).max(dim=1).indices.sort(stable=True)
    rows = rows[by_turn]
    order, factors = draws.order[rows], draws.factors[rows]
    blends = order[order != HUE].view(-1, 3, 1) == torch.arange(3)
    blend_factors = factors[:, None, :HUE].where(blends, 1)  # image, turn, kind
    counts = hue_turn.bincount(minlength=4).tolist()

    rows = rows.to(pixels.device, non_blocking=True)
    chosen = pixels.index_select(0, rows)
    slices = zip(chosen.split(counts), factors[:, HUE].split(counts), strict=True)
    for turn, (images, hue) in enumerate(slices):
        if hue.any():
            colour.rotate_hue_(images, hue)
        if turn < 3 and (blend_factors[:, turn] != 1).any():
            colour.blend_(chosen, *blend_factors[:, turn].T)
    pixels.index_copy_(0, rows, chosen)


def _on_rows(pixels: Tensor, mask: Tensor, change: Callable[..., Tensor], *draws: Tensor) -> None:
    if mask.any():
        rows = mask.nonzero()[:, 0].to(pixels.device, non_blocking=True)
        changed = change(pixels.index_select(0, rows), *(values[mask] for values in draws))
        pixels.index_copy_(0, rows, changed)
