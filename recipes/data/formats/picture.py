"""An image's values as they are stored, and their way to the range from 0 to 1."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from recipes.support.inputs import Inputs, Range
from recipes.support.limits import MAX_CHANNELS
from recipes.support.summary import counted
from toolkit.errors import BadValue

_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)
# By EXIF's orientation tag: whether to swap the axes, and which of them to reverse after that.
_TURNS = {2: (0, [1]), 3: (0, [0, 1]), 4: (0, [0]), 5: (1, [])}
_TURNS |= {6: (1, [1]), 7: (1, [0, 1]), 8: (1, [0])}


class TooLarge(BadValue):
    """The error for an image that its header shows to be too large to decode."""


def check_pixels(count: int, limit: int) -> None:
    if count > limit:
        raise TooLarge(f"it has more than the limit of {limit:,} pixels")


def upright(values: NDArray, orientation: int | None) -> NDArray:
    if orientation not in _TURNS:
        return values
    swaps, axes = _TURNS[orientation]
    return np.flip(values.swapaxes(0, 1) if swaps else values, tuple(axes)).copy()


@dataclass(frozen=True)
class Picture:
    values: NDArray  # height x width x bands
    declared: Range | None = None  # if it is not that of the values' type
    has_alpha: bool = False  # as the last band
    is_rgb: bool = False  # in the first three bands, though there are more
    no_data: float | None = None
    from_pages: bool = False  # whose meaning the file does not say
    peaks: NDArray | None = None  # if `values` are only a sample, pixels with the whole's extremes

    def __post_init__(self) -> None:
        if self.values.dtype.kind not in "uif":
            raise BadValue(f"its values are {self.values.dtype}, not real numbers")
        if not self.values.size:
            raise BadValue("it has no pixels")
        if self.bands > MAX_CHANNELS:
            raise BadValue(f"it has {self.bands:,} channels, past the limit of {MAX_CHANNELS}")

    @property
    def bands(self) -> int:
        return self.values.shape[2] - self.has_alpha

    @property
    def has_high_depth(self) -> bool:
        return self.values.dtype != np.uint8

    def fits(self, channels: int) -> bool:
        is_picture = self.bands in (1, 3) or self.is_rgb
        return channels in (self.bands, self.values.shape[2]) or (is_picture and channels in (1, 3))

    def declared_range(self) -> Range | None:
        """The range of the values' type. Floats have 0 to 1, or none if they exceed that."""
        kind = self.values.dtype
        if self.declared:
            return self.declared
        if kind.kind == "f":
            values = self._with_gaps(self.values)
            return None if ((values < 0) | (values > 1)).any() else (0, 1)
        # Pillow saves 16-bit data in 32-bit integers.
        if kind.itemsize > 2 and 0 <= self.values.min() <= self.values.max() <= 65535:
            return 0, 65535
        return np.iinfo(kind).min, np.iinfo(kind).max

    def top(self) -> float:
        """The value of white, and of full opacity."""
        return (self.declared_range() or (0, 1))[1]

    @property
    def holds_8_bits(self) -> bool:
        """Whether the values are 8-bit levels as floats, as torchvision's ToTensor gives them."""
        if self.values.dtype.kind != "f" or self.declared_range() is None:
            return False
        levels = self.values * np.float32(255)
        return bool(np.abs(levels - np.rint(levels)).max() < 1e-4)

    def at_own_depth(self, inputs: Inputs) -> Inputs:
        """The inputs with the file's declared range, where they would round it to 8 bits."""
        if inputs.intensity or not self.has_high_depth or self.holds_8_bits:
            return inputs
        whole = self.declared_range()
        return replace(inputs, intensity=whole and (whole,) * inputs.channels, deep=True)

    def pixels(self, inputs: Inputs) -> Tensor:
        """Channels x height x width: floats from 0 to 1 with an intensity range, or else uint8."""
        if not self.fits(inputs.channels):
            if self.from_pages and inputs.declared_depth:
                return replace(self, values=self.values[..., :1], from_pages=False).pixels(inputs)
            found = counted(self.bands, "channel")
            raise BadValue(f"it has {found}, where {inputs.channels} are needed")
        picture = self._opaque_if_it_can_be(inputs.channels)
        as_stored = picture.bands in (1, inputs.channels) and not picture.has_alpha
        if inputs.intensity:
            applies = self.has_high_depth == inputs.deep
            values = picture._scaled(inputs.channels, inputs.intensity if applies else None)
        elif as_stored and not self.has_high_depth:
            values = picture.values
        elif as_stored and picture._is_16_bit_colour:
            values = (picture.values >> 8).astype(np.uint8)  # as Pillow reads such a file
        else:
            values = np.rint(picture._scaled(inputs.channels, None, top=255)).astype(np.uint8)
        pixels = torch.from_numpy(np.require(values, requirements=["C", "W"]))
        return pixels.expand(-1, -1, inputs.channels).contiguous().permute(2, 0, 1)

    def numbers(self, channels: int) -> NDArray:
        """Floats in the file's own unit, with NaN where it has no data. Grey stays one band."""
        bands = channels if channels == self.values.shape[2] else min(self.bands, 3)
        bands = self.bands if channels == self.bands else bands
        values = self._with_gaps(self.values[..., :bands])
        return values @ _LUMA if (bands, channels) == (3, 1) else values

    @property
    def _is_16_bit_colour(self) -> bool:
        plain = self.values.dtype == np.uint16 and self.bands == 3 and self.no_data is None
        return plain and self.declared_range() == (0, 65535)

    def _opaque_if_it_can_be(self, channels: int) -> Self:
        if not self.has_alpha:
            return self
        if channels == self.values.shape[2]:  # then it is wanted as a band
            return replace(self, has_alpha=False)
        if self.values[..., -1].min() == self.top():
            return replace(self, values=self.values[..., :-1], has_alpha=False)
        return self

    def _with_gaps(self, values: NDArray) -> NDArray:
        floats = values.astype(np.result_type(values.dtype, np.float32))
        if self.no_data is not None:
            with np.errstate(over="ignore"):
                floats[floats == floats.dtype.type(self.no_data)] = np.nan
        if values.dtype.kind == "f":
            floats[np.isinf(floats)] = np.nan
        return floats

    def _scaled(self, channels: int, ranges: tuple[Range, ...] | None, top: int = 1) -> NDArray:
        """Scale the values to 0 to `top`. Missing data is black, and transparency is white."""
        declared = self.declared_range() if ranges is None or self.has_alpha else None
        if not (ranges or declared):
            raise BadValue(
                "its values are floats outside 0 to 1, so their scale is unknown without an "
                "intensity range"
            )
        values = self.numbers(channels)
        low, high = np.array(ranges or [declared], float).T
        with np.errstate(over="ignore"):
            values = (values - low.astype(values.dtype)) * (top / (high - low)).astype(values.dtype)
        values = np.fmin(np.fmax(values, 0, out=values), top, out=values)  # fmax drops NaN
        if self.has_alpha:
            opacity = self.values[..., -1:] / np.float32((declared or (0, 1))[1])
            values = top - (top - values) * opacity.clip(0, 1)
        return values.astype(np.float32, copy=False)
