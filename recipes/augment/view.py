"""One augmented view."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple, get_args

import torch
from torch import Tensor

from recipes.augment.rendering import HUE, Draws, images_per_chunk, render
from recipes.augment.spatial import Interpolation, draw_boxes, stretched_boxes
from recipes.support.inputs import Inputs
from recipes.support.limits import MAX_SIDE, MAX_VIEWS, check_sizes
from toolkit.errors import BadValue

BLUR_SIGMAS = (0.1, 2.0)
_PROBABILITIES = ["flip", "vertical_flip", "quarter_turns", "jitter_probability"]
_PROBABILITIES += ["grey", "blur", "solarize"]


class PendingView(NamedTuple):
    """A view whose random choices are made, and whose pixels are not computed yet."""

    images: Tensor
    draws: Draws
    boxes: Tensor | None
    size: int
    interpolation: Interpolation
    inputs: Inputs


@dataclass(frozen=True)
class Augment:
    """Maps an N x C x H x W batch, of uint8 or of floats in [0, 1], to one normalised view.

    In order: random resized crop, flips, quarter turns, rotation, colour jitter, greyscale, blur,
    solarise. Draws come from torch's global CPU generator.

    Args:
        size: The side of the view. In a config, null means `data.image_size`.
        crop_scale: The range of the crop's fraction of the image's area.
        flip: The probability of a horizontal flip.
        jitter: The strengths of brightness, contrast, saturation and hue, as in ColorJitter.
        jitter_probability: The probability of any jitter.
        grey: The probability of greyscale.
        blur: The probability of a Gaussian blur, with sigma between 0.1 and 2 pixels.
        solarize: The probability of inverting the values above one half.
        copies: How many such views a data module makes of each image, as for multi-crop.
        interpolation: How the crop is resized and rotated. Resizing is antialiased, unless it is
            "nearest".
        vertical_flip: The probability of a vertical flip.
        quarter_turns: The probability of a turn by 0, 90, 180 or 270 degrees, each as likely.
        rotation: Rotate by up to this many degrees either way; 180 for any angle.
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
    interpolation: Interpolation = "bilinear"
    vertical_flip: float = 0.0
    quarter_turns: float = 0.0
    rotation: float = 0.0

    def __post_init__(self) -> None:
        for name in _PROBABILITIES:
            if not 0 <= getattr(self, name) <= 1:
                raise BadValue(f"{name} is a probability, got {getattr(self, name)}")
        if not 0 < self.crop_scale[0] <= self.crop_scale[1] <= 1:
            raise BadValue(f"crop_scale must be a range within (0, 1], got {self.crop_scale}")
        if len(self.jitter) != 4 or min(self.jitter) < 0 or self.jitter[HUE] > 0.5:
            raise BadValue(f"jitter is four strengths from 0, hue at most 0.5: got {self.jitter}")
        check_sizes(MAX_VIEWS, copies=self.copies)
        if self.size is not None:
            check_sizes(MAX_SIDE, **{"a view's size": self.size})
        if self.interpolation not in get_args(Interpolation):
            raise BadValue(
                f"interpolation is bilinear, bicubic or nearest, got {self.interpolation!r}"
            )
        if not 0 <= self.rotation <= 180:
            raise BadValue(f"rotation is 0 to 180 degrees either way, got {self.rotation}")

    def __call__(
        self, images: Tensor, *, cropped: bool = False, inputs: Inputs | None = None
    ) -> Tensor:
        """Make a view. `cropped` says that the random resized crop has been done already.

        `inputs` gives the mean and std. By default they are ImageNet's, which are for RGB.
        """
        is_float = images.is_floating_point()
        channels = (inputs or Inputs()).channels
        if not (is_float or images.dtype == torch.uint8) or images.shape[1:-2] != (channels,):
            raise BadValue(
                f"expected uint8 or float N x {channels} x H x W, got {images.dtype} "
                f"{list(images.shape)}. For other channels, give inputs"
            )
        if is_float and images.is_cpu and ((images < 0) | (images > 1)).any():  # a GPU would sync
            raise BadValue("float images must lie within 0 to 1")
        return render(*self.prepare(images, cropped, inputs or Inputs()))

    def prepare(
        self, images: Tensor, cropped: bool, inputs: Inputs, shapes: Tensor | None = None
    ) -> PendingView:
        """Draw a view's choices. `shapes` has each image's own size, if it has been stretched."""
        count, _, height, width = images.shape
        draws, boxes = self.draw(count), None
        if shapes is not None:
            boxes = stretched_boxes(draw_boxes(shapes, self.crop_scale), shapes, (height, width))
        elif not cropped:
            shape = torch.tensor([height, width], dtype=torch.float32)
            boxes = draw_boxes(shape.expand(count, 2), self.crop_scale)
        return PendingView(
            images, draws, boxes, self.size or min(height, width), self.interpolation, inputs
        )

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
            vertical_flip=_lots(count, self.vertical_flip) < self.vertical_flip,
            quarters=(_lots(count, self.quarter_turns) * 4).long()
            * (_lots(count, self.quarter_turns) < self.quarter_turns),
            degrees=(_lots(count, self.rotation) * 2 - 1) * self.rotation,
        )


def _lots(count: int, setting: float) -> Tensor:
    """Draw numbers only if the setting is on, so that runs without it keep their draws."""
    return torch.rand(count) if setting else torch.zeros(count)


def render_together(pending: Sequence[PendingView]) -> list[Tensor]:
    """Render views. On a GPU, small ones of one kind share launches and uploads."""
    kinds: dict[object, list[int]] = {}
    for place, view in enumerate(pending):
        kind = (view.images.shape[1:], view.boxes is None, view.size, view.interpolation)
        kinds.setdefault(place if view.images.is_cpu else kind, []).append(place)
    views: dict[int, Tensor] = {}
    for of_a_kind in kinds.values():
        first = pending[of_a_kind[0]]
        together = max(images_per_chunk(first.images, first.size) // len(first.images), 1)
        for start in range(0, len(of_a_kind), together):
            places = of_a_kind[start : start + together]
            alike = [pending[place] for place in places]
            rendered = render(*_joined(alike)).split([len(view.images) for view in alike])
            views.update(zip(places, rendered, strict=True))
    return [views[place] for place in range(len(pending))]


def _joined(alike: list[PendingView]) -> PendingView:
    if len(alike) == 1:
        return alike[0]
    boxes = [view.boxes for view in alike if view.boxes is not None]
    return alike[0]._replace(
        images=torch.cat([view.images for view in alike]),
        draws=Draws(*map(torch.cat, zip(*(view.draws for view in alike), strict=True))),
        boxes=torch.cat(boxes) if boxes else None,
    )
