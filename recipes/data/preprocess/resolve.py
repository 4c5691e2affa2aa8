"""Resolve the input settings: the user's, else the model's, else measured on a sample."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from recipes.augment.centre_crop import centre_boxes
from recipes.data.formats.picture import Picture
from recipes.data.preprocess.sample import Measurement, Sample, declared_if_filled, is_ordinary
from recipes.support.data_options import DataOptions, option
from recipes.support.inputs import Inputs, Range, checked_intensity, spelt
from recipes.support.summary import counted
from toolkit.errors import BadValue

_DIM = 1 / 16  # of a range
_ENOUGH = 4  # images: fewer may just be dark
_MOST = 0.7  # of an image


class Resolved(NamedTuple):
    inputs: Inputs
    description: str  # for the summary
    warning: str | None  # if the images do not suit the range
    range_is_measured: bool = False


def for_new_run(options: DataOptions, sample: Sample, pretrained: Inputs | None) -> Resolved:
    channels = options.channels or sample.channels
    converts = sample.channels in (1, 3) or not sample.pictures  # no band is ever dropped
    if pretrained and not options.channels and converts and sample.suits(pretrained.channels):
        channels = pretrained.channels
    _check_channels(sample, channels, f"{option('channels')} is")
    if pretrained and pretrained.channels == channels:
        return _resolve(options, sample, replace(pretrained, declared_depth=False), is_known=True)
    usual = Inputs.for_channels(channels)
    if pretrained:
        usual = replace(usual, resizing=pretrained.resizing, crop_mode=pretrained.crop_mode)
    return _resolve(options, sample, usual, is_known=False)


def for_trained_model(
    options: DataOptions,
    sample: Sample,
    stored: Inputs,
    resumes: bool = False,
    keeps_measured: bool = False,
) -> Resolved:
    """Resolve a trained model's inputs. Unless its run `resumes`, it gets a range if it lacks one.

    A measured one would make a file's features depend on other files, so that is an error unless
    the caller `keeps_measured` with what it makes of them.
    """
    if options.channels not in (None, stored.channels):
        given = f"{option('channels')} is {options.channels}"
        raise BadValue(f"{given}, and the encoder takes {stored.channels}")
    _check_channels(sample, stored.channels, "the encoder takes")
    keeps_range = resumes or stored.declared_depth
    resolved = _resolve(options, sample, stored, is_known=True, keeps_range=keeps_range)
    if resolved.range_is_measured and not keeps_measured:
        own = spelt(_outermost(resolved.inputs.intensity or ()))
        raise BadValue(
            "the encoder has no intensity range for such images, and they do not fill their "
            f"type's. These span {own}: give that, or your sensor's range, as "
            f"{option('intensity')}, and the same for all images that you will compare"
        )
    return resolved


def describe_crop(sample: Sample, eval_crop: float, inputs: Inputs) -> str:
    """Say how much of an image's area the model sees outside training."""
    shapes = torch.tensor(sample.shapes or [(1, 1)], dtype=torch.float)
    seen = (centre_boxes(shapes, eval_crop, inputs)[:, 2:] / shapes).prod(dim=1).mean().item()
    more = f" ({option('crop_mode')} squash or border shows all)" if seen < _MOST else ""
    return f"the model sees {seen:.0%} of an image{more}"


def _check_channels(sample: Sample, channels: int, whose: str) -> None:
    if not sample.suits(channels):
        found = counted(sample.channels, "channel")
        raise BadValue(f"the images have {found}, and {whose} {channels}")


def _resolve(
    options: DataOptions, sample: Sample, model: Inputs, is_known: bool, keeps_range: bool = False
) -> Resolved:
    """Resolve the inputs. `is_known` says that the model was trained with its settings."""
    channels, pictures = model.channels, sample.fitting(model.channels)
    high_depth = [picture for picture in pictures if picture.has_high_depth]
    typical = high_depth or pictures
    measurement, measured = Measurement(typical, channels), []
    is_plain = channels in (1, 3) and is_ordinary(pictures)

    intensity = checked_intensity(options.intensity, channels, option(""))
    for_high_depth = bool(high_depth)
    if intensity:  # which may be meant for many 8-bit pictures, and not for a stray 16-bit one
        top = _outermost(intensity)[1]
        for_high_depth &= top > 255 or len(high_depth) >= len(pictures) / 2
        for_high_depth |= top >= 1023  # for 10 bits or more, though the sample has no such file
    elif keeps_range or (model.intensity and (model.deep or not high_depth)):
        intensity, for_high_depth = model.intensity, model.deep
    elif pictures and not is_plain:
        # To weights that know 8-bit pictures, a 16-bit copy of one must look the same.
        if is_known and (whole := declared_if_filled(high_depth)):
            intensity = (whole,) * channels
        else:
            intensity, measured = measurement.ranges(), ["intensity"]

    mean: Sequence[float] = model.mean
    std: Sequence[float] = model.std
    if pictures and not is_known and not (is_plain and channels == 3):
        mean, std = measurement.mean_and_std(intensity or _declared(typical, channels))
        measured += [name for name in ("mean", "std") if getattr(options, name) is None]
    deep = for_high_depth and intensity is not None
    inputs = replace(model, intensity=intensity, mean=tuple(mean), std=tuple(std), deep=deep)
    inputs = inputs.with_normalisation(options.mean, options.std, option(""))
    inputs = inputs.with_crop_mode(options.crop_mode)
    description = str(inputs)
    if measured:
        description += f" ({', '.join(measured)} measured on {len(typical)} images)"
    if any(picture.from_pages for picture in pictures):
        description += "; a file's pages count as its channels"
    warning = None if "intensity" in measured else _misfit(measurement, inputs, high_depth)
    if warning and not (options.intensity or keeps_range):  # nobody has chosen this range for them
        raise BadValue(f"{warning}, or give the range that is used if that is right for them")
    return Resolved(inputs, description, warning, "intensity" in measured)


def _declared(pictures: Sequence[Picture], channels: int) -> tuple[Range, ...]:
    return (pictures[0].declared_range() or (0, 1),) * channels


def _misfit(measurement: Measurement, inputs: Inputs, high_depth: list[Picture]) -> str | None:
    ranges = inputs.intensity if inputs.deep == bool(high_depth) else None
    if high_depth and not ranges:
        ranges = _declared(high_depth, inputs.channels)
    channels = [values for values in measurement.scaled(ranges) if values.size] if ranges else []
    if not channels:
        return None
    are_many = len(high_depth) >= _ENOUGH or not (high_depth and inputs.intensity)
    (low, high), own = _outermost(ranges or ()), _outermost(measurement.ranges())
    if np.mean([np.mean((values < 0) | (values > 1)) for values in channels]) > 0.5:
        how = "mostly lie outside"
    elif are_many and max(map(np.ptp, channels)) > 0 and np.ptp(own) <= _DIM * (high - low):
        how = "fill only a small part of"
    else:
        return None
    return (
        f"the images' values {how} the intensity range {spelt((low, high))}, so they come out "
        f"flat. Their own is about {spelt(own)}: give it as {option('intensity')}"
    )


def _outermost(ranges: Sequence[Range]) -> Range:
    return min(low for low, _ in ranges), max(high for _, high in ranges)
