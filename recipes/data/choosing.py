"""Settle the input settings: the user's, or else the model's, or else those of the data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from recipes.data.formats.picture import Picture
from recipes.data.sample import Measurement, Sample, declared_if_filled, is_ordinary
from recipes.inputs import (
    Hold,
    Inputs,
    Numbers,
    Range,
    Ranges,
    checked_channels,
    checked_intensity,
    checked_mean,
    checked_std,
    spelt,
)
from toolkit.errors import BadValue

_DIM = 1 / 16  # of a range


class Chosen(NamedTuple):
    inputs: Inputs
    note: str  # for the start-up line; empty for ordinary pictures
    doubt: str | None  # if the images do not suit the range
    range_is_measured: bool


@dataclass(frozen=True)
class Given:
    """The user's settings, each of which wins where it is not None."""

    channels: int | None = None
    intensity: Ranges | None = None
    mean: Numbers | None = None
    std: Numbers | None = None
    prefix: str = "data."

    def __post_init__(self) -> None:
        if self.channels is not None:
            checked_channels(self.channels, self.prefix)
        checked_intensity(self.intensity, self.channels, self.prefix)
        for value, check in ((self.mean, checked_mean), (self.std, checked_std)):
            if value is not None:
                check(value, self.channels, self.prefix)

    @property
    def is_empty(self) -> bool:
        return all(value is None for value in (self.channels, self.intensity, self.mean, self.std))


def choose_inputs(given: Given, sample: Sample, model: Inputs, hold: Hold) -> Chosen:
    channels = given.channels or _channels(sample, model, hold)
    pictures = sample.fitting(channels)
    if sample.pictures and not pictures and not (model.legacy and hold is Hold.RESUMED):
        whose = "data.channels is" if given.channels else "the encoder takes"
        found = sample.channels
        raise BadValue(
            f"the images have {found} channel{'s' * (found > 1)}, and {whose} {channels}"
        )
    deep = [picture for picture in pictures if picture.is_deep]
    measurement = Measurement(deep or pictures, channels)
    is_plain = channels in (1, 3) and is_ordinary(pictures)
    inherits = hold is not Hold.UNTRAINED and channels == model.channels
    measured = []

    intensity, is_deep = checked_intensity(given.intensity, channels, given.prefix), bool(deep)
    if intensity and _outermost(intensity)[1] <= 255 and len(deep) < len(pictures) / 2:
        is_deep = False  # it is meant for the many 8-bit pictures, and not for the stray deep one
    if intensity is None and inherits and _keeps_its_range(model, hold, is_deep):
        intensity, is_deep = model.intensity, model.deep
    elif intensity is None and not is_plain and pictures:
        # To weights that know whole pictures, a 16-bit copy of one must look the same.
        whole = declared_if_filled(deep) if inherits else None
        intensity = (whole,) * channels if whole else measurement.ranges()
        measured += [] if whole else ["intensity"]

    mean: Sequence[float]
    std: Sequence[float]
    if inherits or (is_plain and channels == 3) or not pictures:
        usual = model if inherits else Inputs.for_channels(channels)
        mean, std = usual.mean, usual.std
    else:
        mean, std = measurement.mean_and_std(intensity or _declared(deep or pictures, channels))
        measured += [name for name in ("mean", "std") if getattr(given, name) is None]
    inputs = Inputs(
        channels,
        intensity,
        checked_mean(mean if given.mean is None else given.mean, channels, given.prefix),
        checked_std(std if given.std is None else given.std, channels, given.prefix),
        deep=is_deep and intensity is not None,
        legacy=model.legacy and hold in (Hold.IN_USE, Hold.RESUMED) and given.is_empty,
        resizing=model.resizing,
    )
    note = "" if replace(inputs, legacy=False, resizing=None) == Inputs() else str(inputs)
    if measured:
        note += f" ({', '.join(measured)} measured on {len(deep or pictures)} images)"
    if any(picture.from_pages for picture in pictures):
        note = f"{note or inputs}; a file's pages count as its channels"
    doubt = None if "intensity" in measured else _doubt(measurement, inputs, deep, given.prefix)
    return Chosen(inputs, note, doubt, "intensity" in measured)


def _channels(sample: Sample, model: Inputs, hold: Hold) -> int:
    if hold in (Hold.IN_USE, Hold.RESUMED) or not sample.pictures:
        return model.channels
    found, matters = sample.channels, hold is Hold.PRETRAINED or model.channels != 3
    converts = found in (1, 3) and sample.fitting(model.channels)  # no band is ever dropped
    return model.channels if matters and converts else found


def _keeps_its_range(model: Inputs, hold: Hold, data_is_deep: bool) -> bool:
    if hold is Hold.RESUMED or (hold is Hold.IN_USE and model.legacy):
        return True
    return model.intensity is not None and (model.deep or not data_is_deep)


def _declared(pictures: Sequence[Picture], channels: int) -> tuple[Range, ...]:
    return (pictures[0].declared_range() or (0, 1),) * channels


def _doubt(
    measurement: Measurement, inputs: Inputs, deep: list[Picture], prefix: str
) -> str | None:
    applies = inputs.intensity and inputs.deep == bool(deep)
    ranges = inputs.intensity if applies else _declared(deep, inputs.channels) if deep else None
    channels = [values for values in measurement.scaled(ranges) if values.size] if ranges else []
    if not channels:
        return None
    if np.mean([np.mean((values < 0) | (values > 1)) for values in channels]) > 0.5:
        how = "mostly lie outside"
    elif 0 < max(np.ptp(np.quantile(values, [0.001, 0.999])) for values in channels) <= _DIM:
        how = "fill only a small part of"
    else:
        return None
    used, own = (spelt(_outermost(pairs or ())) for pairs in (ranges, measurement.ranges()))
    return (
        f"the images' values {how} the intensity range {used}, so they come out flat. "
        f"Their own is about {own}: give it as --{prefix}intensity"
    )


def _outermost(ranges: Sequence[Range]) -> Range:
    return min(low for low, _ in ranges), max(high for _, high in ranges)
