"""One image file to upright RGB, and the errors of one that cannot be read."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2.functional import center_crop, pil_to_tensor, resize, to_pil_image

from recipes.data.formats import decode
from recipes.data.formats.picture import TooLarge
from recipes.inputs import Inputs, Resizing
from toolkit.errors import BadValue, FileProblem, Refusal

_MAX_ASPECT = 8


class UnreadableImage(FileProblem):
    """A file that is damaged, or is not an image of the kind that is needed. Training skips it."""


class ImageTooLarge(UnreadableImage, BadValue):
    """An image past the limit of pixels. It is refused before it is decoded."""


def read_image(path: str | os.PathLike[str], *, min_side: int | None = None) -> Tensor:
    """uint8 3 x H x W: upright, scaled from the depth that the file declares, and on white.

    With `min_side`, a JPEG may be decoded at a fraction of its size, but no smaller than that.
    """
    with as_unreadable(os.fsdecode(path)):
        return decode(os.fsdecode(path), min_side).pixels(Inputs())


@contextmanager
def as_unreadable(name: str) -> Iterator[None]:
    try:
        yield
    except TooLarge as error:
        raise ImageTooLarge(f"cannot read {name}: {error}") from None
    except Exception as error:  # decoders raise many kinds on damaged input
        kind = "" if isinstance(error, Refusal | OSError) else f"{type(error).__name__}: "
        raise UnreadableImage(f"cannot read {name}: {kind}{error}") from error


def centre_square(
    images: Tensor, size: int, fraction: float = 1.0, resizing: Resizing | None = None
) -> Tensor:
    """The central square whose side is `fraction` of the shorter one, resized to `size`."""
    shape = images.shape[-2:]
    if resizing is None:
        side = max(round(min(shape) * fraction), 1)
        return resize(center_crop(images, [side, side]), [size, size], antialias=True)
    if not resizing.squash:  # or a thin strip would be enlarged without bound
        images = center_crop(images, [min(side, _MAX_ASPECT * min(shape)) for side in shape])
    sides = [math.floor(size / fraction + 1e-9)] * (2 if resizing.squash else 1)
    mode = InterpolationMode(resizing.interpolation)
    if images.dtype == torch.uint8 and images.shape[:-2] in ((1,), (3,)):
        # Through Pillow, as timm and torchvision do it: torch rounds some pixels the other way.
        return pil_to_tensor(center_crop(resize(to_pil_image(images), sides, mode), [size, size]))
    square = center_crop(resize(images, sides, mode, antialias=True), [size, size])
    return square.clamp(0, 1) if square.is_floating_point() else square  # bicubic overshoots
