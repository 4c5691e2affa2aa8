"""Release 0.1.0's reader. A run that began with it keeps it, so that its pixels do not change."""

import numpy as np
from PIL import Image, ImageOps

from recipes.data.formats import File, opened
from recipes.data.formats.photos import opened_image
from recipes.data.formats.picture import Picture
from toolkit.errors import BadValue


def decode_as_before(file: File, min_side: int | None) -> Picture:
    with opened(file) as stream, opened_image(stream, min_side) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            image = _to_8_bits(image)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return Picture(np.array(image if image.mode == "RGB" else image.convert("RGB")))


def _to_8_bits(image: Image.Image) -> Image.Image:
    values, top = np.asarray(image), 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= top:
        raise BadValue(f"its values are outside 0 to {top}, so their scale is unknown")
    grey = np.rint(values * np.float32(255 / top)).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
