"""A seeded sample of a set's pixels, and the ranges that it shows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from recipes.data.formats.picture import Picture
from recipes.data.formats.reading import UnreadableImage
from recipes.data.images import Images
from recipes.support.inputs import Range

# So many images tell that a set is ordinary. Of another, more are read, up to so many values.
_FEW, _MANY, _MAX_VALUES = 16, 256, 1 << 28
_PIXELS = 4096  # of each image
_TAIL = 0.01
_MANY_LEVELS = 16
_HIGH_MARKERS = (9999, 32767, 65535, 99999)  # and any past a billion


@dataclass(frozen=True)
class Sample:
    pictures: list[Picture]  # each as one column of its pixels, with its `peaks`
    shapes: list[tuple[int, int]]  # as they were decoded

    @classmethod
    def of(cls, images: Images, min_side: int) -> Self:
        """Draw a sample, which is the same in every run and in every process."""
        random = np.random.default_rng(0)
        sample, values = cls([], []), 0
        for index in random.choice(len(images), min(len(images), _MANY), replace=False):
            try:
                picture = images.picture(index, min_side)
            except UnreadableImage:  # which whoever needs the image will report
                continue
            height, width, _ = picture.values.shape
            places = random.choice(height * width, min(height * width, _PIXELS), replace=False)
            column = picture.values[places // width, places % width][:, None]
            sample.pictures.append(replace(picture, values=column, peaks=_peaks(picture)))
            sample.shapes.append((height, width))
            values += picture.values.size
            if len(sample.shapes) >= _FEW and (values > _MAX_VALUES or _are_8_bit(sample.pictures)):
                break
        return sample

    @property
    def channels(self) -> int:
        """The commonest channel count. Grey counts as RGB if it has 8 bits or is among colour."""
        counts = Counter(3 if picture.bands == 1 else picture.bands for picture in self.pictures)
        commonest = max(counts, key=lambda bands: (counts[bands], bands), default=3)
        has_colour = any(picture.bands == 3 for picture in self.pictures)
        return (
            1 if commonest == 3 and not (has_colour or is_ordinary(self.fitting(3))) else commonest
        )

    def suits(self, channels: int) -> bool:
        return not self.pictures or bool(self.fitting(channels))

    def fitting(self, channels: int) -> list[Picture]:
        return [picture for picture in self.pictures if picture.fits(channels)]


def _peaks(picture: Picture) -> NDArray | None:
    """The lowest and highest value in each band: that 2 x 2 pixels reach, and that any does.

    A small object has such pixels, and a hot pixel does not.
    """
    height, width, bands = picture.values.shape
    if _are_8_bit([picture]) or min(height, width) < 2:
        return None
    values = picture.numbers(bands)
    if picture.has_alpha:
        values[picture.values[..., -1] == 0] = np.nan
    values = np.ascontiguousarray(np.moveaxis(values, 2, 0))
    spots, extremes = [], []
    for inner, outer in ((np.maximum, np.fmin), (np.minimum, np.fmax)):
        pairs = inner(values[:, 1:], values[:, :-1])
        spots.append(outer.reduce(inner(pairs[..., 1:], pairs[..., :-1]), axis=(1, 2)))
        extremes.append(outer.reduce(values, axis=(1, 2)))
    return np.stack(spots + extremes)[:, None]


def _are_8_bit(pictures: Sequence[Picture]) -> bool:
    return all(picture.bands in (1, 3) and not picture.has_high_depth for picture in pictures)


def is_ordinary(pictures: Sequence[Picture]) -> bool:
    """Whether they are 8-bit pictures, or so nearly all that the rest can be read as such."""
    high_depth = [picture for picture in pictures if picture.has_high_depth]
    if not high_depth or all(picture.holds_8_bits for picture in high_depth):
        return True
    return len(high_depth) < len(pictures) / 2 and declared_if_filled(high_depth) is not None


def declared_if_filled(pictures: Sequence[Picture]) -> Range | None:
    """The range that they all declare, if their values span at least half of it."""
    declared = {picture.declared_range() for picture in pictures}
    if len(declared) != 1 or (whole := declared.pop()) is None:
        return None
    values = np.concatenate([picture.numbers(picture.bands).ravel() for picture in pictures])
    values = values[~np.isnan(values)]
    return whole if values.size and np.ptp(values) >= (whole[1] - whole[0]) / 2 else None


class Measurement:
    """The values of each channel in each image, without those that stand for "no data"."""

    def __init__(self, pictures: Sequence[Picture], channels: int) -> None:
        images = [np.broadcast_to(v, (len(v), channels)) for v in _visible(pictures, channels)]
        peaks = [
            np.broadcast_to(replace(p, values=p.peaks).numbers(channels)[:, 0], (4, channels))
            for p in pictures
            if p.peaks is not None
        ]
        self._peaks = np.array(peaks, float).reshape(-1, 4, channels)
        self._channels = []
        for channel in range(channels):
            values = [image[~np.isnan(image[:, channel]), channel] for image in images]
            own = self._peaks[..., channel]
            markers = _markers(np.concatenate([*values, own[~np.isnan(own)]]))
            own[np.isin(own, markers)] = np.nan
            values = [image[~np.isin(image, markers)] for image in values]
            self._channels.append([image for image in values if image.size])

    def ranges(self) -> tuple[Range, ...]:
        return tuple(map(_range_without_outliers, self._channels, np.moveaxis(self._peaks, 2, 0)))

    def scaled(self, ranges: Sequence[Range]) -> list[NDArray]:
        """The values of each channel as fractions of its range, not clipped."""
        return [
            (np.concatenate([[], *images]) - low) / (high - low)
            for images, (low, high) in zip(self._channels, ranges, strict=True)
        ]

    def mean_and_std(self, ranges: Sequence[Range]) -> tuple[list[float], list[float]]:
        channels = [values.clip(0, 1) if values.size else [0.0] for values in self.scaled(ranges)]
        means, stds = ([float(f"{of(c):.4g}") for c in channels] for of in (np.mean, np.std))
        return means, [std if std > 1e-6 else 1.0 for std in stds]


def _visible(pictures: Sequence[Picture], channels: int) -> list[NDArray]:
    return [
        picture.numbers(channels)[:, 0][picture.values[:, 0, -1] != 0]
        if picture.has_alpha and channels != picture.values.shape[2]
        else picture.numbers(channels)[:, 0]
        for picture in pictures
    ]


def _markers(pooled: NDArray) -> list[float]:
    """Find markers for missing data, such as -9999: extreme values far from all the others."""
    lowest, highest = (pooled.min(), pooled.max()) if pooled.size else (0, 0)
    between = pooled[(pooled > lowest) & (pooled < highest)]
    if len(np.unique(between[:: len(between) // 50_000 + 1])) < _MANY_LEVELS:
        return []
    low, high = np.quantile(between, [_TAIL, 1 - _TAIL])
    gaps = {lowest: between.min() - lowest}
    if highest in _HIGH_MARKERS or highest > 1e9:  # any other may be a bright object
        gaps[highest] = highest - between.max()
    return [value for value, gap in gaps.items() if gap > high - low]


def _range_without_outliers(images: list[NDArray], peaks: NDArray) -> Range:
    """The extremes among the values that are no further from the bulk than the bulk is wide.

    The bulk is all but a hundredth at each end of each image, and its small objects. A few whole
    images are left out of it.
    """
    if not images:
        return 0.0, 1.0
    odd = max(len(images) // 32, 1) if len(images) >= 8 else 0
    lows = [float(np.quantile(image, _TAIL, method="higher")) for image in images]
    highs = [float(np.quantile(image, 1 - _TAIL, method="lower")) for image in images]
    darkest, brightest = (sorted(spots[~np.isnan(spots)]) for spots in peaks.T[:2])
    low = min([sorted(lows)[odd], *darkest[odd:][:1]])
    high = max([sorted(highs)[-1 - odd], *brightest[::-1][odd:][:1]])
    pooled = np.concatenate([*images, peaks[~np.isnan(peaks)]]).astype(float)
    if low < high:
        pooled = pooled[(pooled >= 2 * low - high) & (pooled <= 2 * high - low)]
    low, high = float(pooled.min()), float(pooled.max())
    return (low, high) if low < high else (low, low + max(abs(low), 1))
