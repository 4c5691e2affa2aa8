"""One image file to upright RGB."""

import os

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.transforms.v2.functional import center_crop, resize

from toolkit.errors import BadValue, FileProblem

MAX_PIXELS = 80_000_000


class UnreadableImage(FileProblem):
    """A damaged file. Training skips it."""


class ImageTooLarge(BadValue):
    """An image above MAX_PIXELS. It is refused before it is decoded."""


def read_image(path: str | os.PathLike[str], *, min_side: int | None = None) -> Tensor:
    """uint8 3 x H x W: upright, 16 bits scaled to 8, and transparency on white.

    With `min_side`, a JPEG may be decoded at a fraction of its size, but no smaller than that.
    """
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if min_side:
                image.draft(None, (min_side, min_side))
            ImageOps.exif_transpose(image, in_place=True)
            pixels = np.array(_as_rgb(image))
    except Image.DecompressionBombError:
        raise ImageTooLarge(
            f"{os.fspath(path)} has more than the limit of {MAX_PIXELS:,} pixels: shrink or move it"
        ) from None
    except Exception as error:  # Pillow's decoders raise many kinds on damaged input
        raise UnreadableImage(f"cannot read {os.fspath(path)}: {error}") from error
    return torch.from_numpy(pixels).permute(2, 0, 1)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion of deep grey clips, and does not scale."""
    values, top = np.asarray(image), 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= top:
        raise BadValue(f"its values are outside 0 to {top}, so their scale is unknown")
    grey = np.rint(values * np.float32(255 / top)).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def centre_square(images: Tensor, size: int, fraction: float = 1.0) -> Tensor:
    """The central square whose side is `fraction` of the shorter one, resized to `size`."""
    side = max(round(min(images.shape[-2:]) * fraction), 1)
    return resize(center_crop(images, [side, side]), [size, size], antialias=True)
