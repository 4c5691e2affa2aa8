"""TIFF, through tifffile."""

import logging
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from recipes.data.formats.arrays import channels_last
from recipes.data.formats.photos import decode_photo
from recipes.data.formats.picture import Picture, TooLarge, check_pixels, upright
from recipes.support.limits import MAX_FILE_VALUES, MAX_PIXELS
from toolkit.errors import BadValue

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# Values of the tag PhotometricInterpretation, and of ExtraSamples.
_WHITE_IS_ZERO, _RGB, _PALETTE, _CMYK, _YCBCR, _LAB = 0, 2, 3, 5, 6, 8
_PREMULTIPLIED, _ALPHA = 1, 2
_JPEG = (6, 7)  # of Compression; its decoder gives RGB
_STACKS = {"Z": "in depth", "T": "in time"}
_UNNAMED = "IQ"  # tifffile's letters for axes of unknown meaning
_LOST_PAGES = re.compile(r"invalid (page )?offset|corrupted|missing (page|frame)", re.IGNORECASE)


def decode_tiff(stream: BinaryIO) -> Picture:
    with _watching_for_lost_pages(), np.errstate(invalid="ignore"), _opened(stream) as tiff:
        parts = _full_size_series(tiff)
        page = parts[0].keyframe
        check_pixels(page.imagelength * page.imagewidth, MAX_PIXELS)
        if sum(part.size for part in parts) > MAX_FILE_VALUES:
            raise TooLarge(f"it has more than the limit of {MAX_FILE_VALUES:,} values")
        axes = _axes(parts, is_ome=tiff.is_ome)
        is_ycbcr = page.photometric == _YCBCR and page.compression not in _JPEG
        if is_ycbcr or page.photometric == _LAB:
            stream.seek(0)
            return decode_photo(stream, None)
        arrays = [_whole(part, tiff.filehandle.size) for part in parts]
        values = _bands_last(arrays[0] if len(arrays) == 1 else np.stack(arrays), axes)
        picture = _interpreted(upright(values, page.tags.valueof("Orientation")), page)
    return replace(picture, from_pages=axes[0][0] in _UNNAMED and axes[0][1] == picture.bands)


@contextmanager
def _watching_for_lost_pages() -> Iterator[None]:
    """Raise an error for lost pages, which tifffile only logs and fills with zeros."""
    said: list[str] = []

    def keep(record: logging.LogRecord) -> bool:
        said.append(record.getMessage())
        return False

    (logger := logging.getLogger("tifffile")).addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)
    if any(map(_LOST_PAGES.search, said)):
        raise BadValue("it is truncated or damaged: some of its pages are missing")


@contextmanager
def _opened(stream: BinaryIO) -> Iterator[Any]:
    """Open one TIFF, ignoring the metadata for which tifffile would open a whole set of files."""
    from tifffile import TiffFile

    alone: dict[str, Any] = {"is_mmstack": False, "is_ndtiff": False}
    with TiffFile(stream, **alone) as tiff:
        if not tiff.pages:
            raise BadValue("it is truncated or damaged: it has no pages")
        ome = tiff.ome_metadata or ""
        own = re.search(r'<(?:\w+:)?OME\b[^>]*\bUUID="([^"]*)"', ome)
        named = set(re.findall(r"<(?:\w+:)?UUID\b[^>]*>([^<]*)", ome))
        if len(named) < 2 and (not own or named <= {own[1]}):
            yield tiff
            return
    stream.seek(0)
    with TiffFile(stream, is_ome=False, **alone) as tiff:
        yield tiff


def _full_size_series(tiff: Any) -> list[Any]:
    """The series but for masks and previews, which are marked or have a quarter of the pixels."""

    def area(series: Any) -> int:
        return series.keyframe.imagelength * series.keyframe.imagewidth

    largest = max(tiff.series, key=area)
    return [
        series
        for series in tiff.series
        if series is largest
        or (
            not (series.keyframe.is_reduced or series.keyframe.is_mask)
            and area(series)
            > (largest.keyframe.imagelength + 1) * (largest.keyframe.imagewidth + 1) / 4
        )
    ]


def _axes(parts: list[Any], is_ome: bool) -> list[tuple[str, int]]:
    """The letters and lengths of the height, the width and at most one more axis."""
    first = parts[0]
    if len(parts) > 1 and (is_ome or len({(part.shape, part.dtype) for part in parts}) > 1):
        raise BadValue(f"it holds {len(parts)} separate images: save each in a file of its own")
    named = [("I", len(parts)), *zip(first.axes, first.shape, strict=True)]
    axes = [(axis, length) for axis, length in named if length > 1 or axis in "YX"]
    others = [(axis, length) for axis, length in axes if axis not in "YX"]
    stacked = [(axis, length) for axis, length in others if axis not in "CSE"]
    if len(others) > 1 or any(axis not in _UNNAMED for axis, _ in stacked):
        planes = math.prod(length for _, length in stacked or others[:1])
        how = " and ".join(_STACKS[axis] for axis, _ in stacked if axis in _STACKS)
        raise BadValue(
            f"it is a stack of {planes} images {how or 'on pages'}: save each in a file of its "
            "own, or give a Dataset that picks or projects them"
        )
    return axes


def _whole(series: Any, file_size: int) -> NDArray:
    if series.dataoffset is None:  # its pages are scattered
        for page in series.pages:
            if page is None or max(np.add(page.dataoffsets, page.databytecounts)) > file_size:
                raise BadValue("it is truncated")
    return series.asarray(maxworkers=1)


def _bands_last(values: NDArray, axes: list[tuple[str, int]]) -> NDArray:
    values = values.reshape([length for _, length in axes])
    band = next((place for place, (axis, _) in enumerate(axes) if axis not in "YX"), None)
    if band is None:
        return values[..., None]
    # An array that was saved as it is, perhaps with its bands last and a row on each page.
    return channels_last(values, True) if axes[0][0] == "Q" else np.moveaxis(values, band, 2)


def _interpreted(values: NDArray, page: Any) -> Picture:
    bits, kind = page.bitspersample, values.dtype.kind
    if page.photometric == _PALETTE and values.shape[2] == 1 and page.colormap is not None:
        colours = page.colormap.T
        colours = colours >> 8 if colours.max() > 255 else colours
        return Picture(colours.astype(np.uint8)[values[..., 0].astype(np.intp)])
    if kind in "bu" and isinstance(bits, int) and bits < 8:
        values, bits = np.rint(values * (255 / (2**bits - 1))).astype(np.uint8), 8
    declared = (0, 2**bits - 1) if kind == "u" and isinstance(bits, int) and bits % 16 else None
    no_data = page.tags.valueof("GDAL_NODATA")
    is_rgb = page.photometric in (_RGB, _YCBCR)
    picture = Picture(values, declared, is_rgb=is_rgb)
    if no_data and (picture.has_high_depth or picture.bands not in (1, 3)):
        picture = replace(picture, no_data=float(no_data.replace(",", ".")))
    if page.photometric == _CMYK and picture.bands == 4:
        top = picture.top()
        rgb = (top - values[..., :3]) * (1 - values[..., 3:] / top)
        return Picture(np.rint(rgb).astype(values.dtype), declared)
    extras = tuple(page.extrasamples)
    if extras in ((_PREMULTIPLIED,), (_ALPHA,)) and picture.bands == (4 if is_rgb else 2):
        picture = _with_transparency(picture, premultiplied=extras[0] == _PREMULTIPLIED)
    if page.photometric == _WHITE_IS_ZERO and picture.bands == 1 and kind in "bu":
        picture.values[..., 0] = picture.top() - picture.values[..., 0]
    return picture


def _with_transparency(picture: Picture, premultiplied: bool) -> Picture:
    """Take a band as alpha if it is mostly clear or opaque. Aerial infrared is tagged so too."""
    values, top = picture.values, picture.top()
    opaque, clear = (np.mean(values[..., -1] == level) for level in (top, 0))
    if clear < 1 and not (opaque and opaque + clear >= 0.5):
        return picture
    if premultiplied:
        colours = (values[..., :-1] * (top / values[..., -1:].clip(min=top / 65535))).clip(max=top)
        values[..., :-1] = colours if values.dtype.kind == "f" else np.rint(colours)
    return replace(picture, has_alpha=True)
