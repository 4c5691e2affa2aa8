"""JPEG, PNG, HEIC and whatever else Pillow opens."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from recipes.data.formats.picture import Picture, check_pixels, upright
from recipes.support.limits import MAX_PHOTO_PIXELS, MAX_PIXELS
from toolkit.errors import BadValue

_FROM_PHONES = ("JPEG", "MPO", "AVIF")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")


def decode_photo(stream: BinaryIO, min_side: int | None) -> Picture:
    header = stream.read(32)
    stream.seek(0)
    if header[4:8] == b"ftyp" and header[8:12] in _HEIF_BRANDS and b"avif" not in header:
        return _decode_heif(stream)
    with opened_image(stream, min_side) as image:
        # Pillow would reduce these two to 8 bits.
        if image.format == "PNG" and header[24] == 16:
            return _decode_16_bit_png(stream, image)
        if header[:2] in (b"P5", b"P6") and _top_of_ppm(image) > 255:
            return _decode_16_bit_ppm(stream, image)
        ImageOps.exif_transpose(image, in_place=True)
        return from_pillow(image)


@contextmanager
def opened_image(stream: BinaryIO, min_side: int | None) -> Iterator[Any]:
    """Open an image under our limit of pixels, as phone cameras have passed Pillow's."""
    pillows, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        image = Image.open(stream)
    except UnidentifiedImageError:
        raise BadValue("it is damaged, or is in no image format that we read") from None
    finally:
        Image.MAX_IMAGE_PIXELS = pillows
    with image:
        limit = MAX_PHOTO_PIXELS if image.format in _FROM_PHONES else MAX_PIXELS
        check_pixels(image.width * image.height, limit)
        if min_side:
            image.draft(None, (min_side, min_side))
        yield image


def from_pillow(image: Image.Image) -> Picture:
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        return Picture(values.astype(values.dtype.newbyteorder("="))[..., None])
    has_alpha = image.has_transparency_data
    mode = ("L" if image.mode in ("1", "L", "LA") else "RGB") + ("A" if has_alpha else "")
    values = np.array(image if image.mode == mode else image.convert(mode))
    return Picture(np.atleast_3d(values), has_alpha=has_alpha)


def _decode_heif(stream: BinaryIO) -> Picture:
    import pi_heif

    image = pi_heif.open_heif(stream, convert_hdr_to_8bit=False, hdr_to_16bit=False)
    width, height = image.size
    check_pixels(width * height, MAX_PHOTO_PIXELS)
    # A copy, since the pixels are libheif's. It has turned them upright, and may pad the rows.
    values = np.atleast_3d(np.array(image))[:, : image.size[0]]
    return Picture(values, (0, 2 ** image.info["bit_depth"] - 1), has_alpha=image.has_alpha)


def _decode_16_bit_png(stream: BinaryIO, image: Image.Image) -> Picture:
    import imagecodecs

    # Without the tag in its header, Pillow would decode the file in search of it.
    orientation = image.getexif().get(ExifTags.Base.Orientation) if "exif" in image.info else None
    stream.seek(0)
    values = upright(np.atleast_3d(imagecodecs.png_decode(stream.read())), orientation)
    return Picture(values, has_alpha=values.shape[2] in (2, 4))


def _top_of_ppm(image: Any) -> int:
    tile = image.tile[0]
    return tile.args[-1] if tile.codec_name == "ppm" else 65535 if image.mode == "I" else 255


def _decode_16_bit_ppm(stream: BinaryIO, image: Any) -> Picture:
    shape = (image.height, image.width, len(image.getbands()))
    stream.seek(image.tile[0].offset)
    values = np.frombuffer(stream.read(), ">u2", np.prod(shape)).reshape(shape)
    return Picture(values.astype(np.uint16), (0, _top_of_ppm(image)))
