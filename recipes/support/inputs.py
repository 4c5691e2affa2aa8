"""The settings that turn a file's values into a network's input."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from recipes.support.limits import MAX_CHANNELS
from recipes.support.summary import counted
from toolkit.errors import BadValue

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's
USUAL_SIDE = 224
CROP_MODES = ("center", "squash", "border")  # timm's names
INTERPOLATIONS = ("bicubic", "bilinear")

Range = tuple[float, float]
Numbers = float | Sequence[float]
Ranges = Sequence[float] | Sequence[Sequence[float]]


class Resizing(NamedTuple):
    """Pretrained weights' resizing: first of the whole image, whose centre is then cut out."""

    interpolation: str
    squash: bool = False  # to a square, in place of keeping its shape
    rounds_down: bool = False  # half of an odd margin, as transformers does; else to an even number


@dataclass(frozen=True)
class Inputs:
    """An encoder's input settings, which are stored with it.

    Args:
        channels: The number of input channels.
        intensity: For each channel, the values that become 0 and 1. Those beyond are clipped.
            Without it, files are read at the depth that they declare and rounded to 8 bits.
        mean: The mean to subtract from each channel. It is empty, as is `std`, for an encoder
            that trained on your own loader and was not told its normalisation.
        std: The standard deviation that then divides each channel.
        deep: Whether `intensity` is for files of more than 8 bits. Files of the other kind are
            read at the depth that they declare, so that the two kinds can be mixed.
        declared_depth: Never measure a range for this encoder: it has only seen files scaled by
            the depth that they declare, and of a TIFF's unnamed pages the first.
        resizing: How pretrained weights expect an image to be resized, outside training. Without
            it, the central square is cut out first, and resized bilinearly.
        crop_mode: How an image becomes square, if that was chosen. "squash" and "border" keep all
            of it, and training then cuts its views from that square.
    """

    channels: int = 3
    intensity: tuple[Range, ...] | None = None
    mean: tuple[float, ...] = MEAN
    std: tuple[float, ...] = STD
    deep: bool = False
    declared_depth: bool = False
    resizing: Resizing | None = None
    crop_mode: str | None = None

    @classmethod
    def for_channels(cls, channels: int) -> Self:
        """Inputs with ImageNet's mean and std, which are averaged for other counts than 3."""
        if channels == 3:
            return cls()
        return cls(channels, None, (0.449,) * channels, (0.226,) * channels)

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any], name: str) -> Self:
        """Read the inputs from a checkpoint's record of its encoder, or from an export's config."""
        prefix = f"{name} is damaged: its "
        channels = checked_channels(stored["channels"], prefix)
        is_unknown = stored["mean"] == stored["std"] == []
        return cls(
            channels,
            checked_intensity(stored["intensity"], channels, prefix),
            () if is_unknown else checked_mean(stored["mean"], channels, prefix),
            () if is_unknown else checked_std(stored["std"], channels, prefix),
            deep=bool(stored.get("deep")),
            declared_depth=bool(stored.get("declared_depth")),
            resizing=_checked_resizing(stored.get("resizing"), prefix),
        ).with_crop_mode(stored.get("crop_mode"), prefix)

    def with_channels(self, channels: int) -> Self:
        """These inputs, or for another number of channels the usual ones with this resizing."""
        if channels == self.channels:
            return self
        return replace(self.for_channels(channels), resizing=self.resizing)

    def with_normalisation(self, mean: Numbers | None, std: Numbers | None, prefix: str) -> Self:
        """A copy with the mean and std that are given. It is an error if either stays unknown."""
        mean, std = self.mean if mean is None else mean, self.std if std is None else std
        if not (np.size(mean) and np.size(std)):
            raise BadValue(
                "this model trained on batches from another data pipeline, whose preprocessing it "
                f"could not see. Give that pipeline's normalisation as {prefix}mean and "
                f"{prefix}std (0 and 1 for none), and any central crop as {prefix}eval_crop"
            )
        mean, std = (
            checked_mean(mean, self.channels, prefix),
            checked_std(std, self.channels, prefix),
        )
        return replace(self, mean=mean, std=std)

    def with_crop_mode(self, mode: str | None, prefix: str = "") -> Self:
        """A copy with this crop mode, or the same inputs for None."""
        if checked_crop_mode(mode, prefix) is None:
            return self
        if mode == "center" and self.resizing is None:
            return replace(self, crop_mode=mode)
        resizing = self.eval_resizing._replace(squash=mode == "squash")
        return replace(self, crop_mode=mode, resizing=resizing)

    @property
    def eval_resizing(self) -> Resizing:
        """The resizing of the pretrained weights, or else the closest to our own."""
        return self.resizing or Resizing("bilinear")

    @property
    def keeps_whole_image(self) -> bool:
        return self.crop_mode in ("squash", "border")

    @property
    def eval_crop_mode(self) -> str:
        """The crop mode that was chosen, or else that of the pretrained weights."""
        return self.crop_mode or ("squash" if self.resizing and self.resizing.squash else "center")

    def as_stored(self) -> dict[str, Any]:
        stored = {"channels": self.channels, "mean": list(self.mean), "std": list(self.std)}
        stored |= {"resizing": self.resizing._asdict()} if self.resizing else {}
        stored |= {"crop_mode": self.crop_mode} if self.crop_mode else {}
        stored |= {"declared_depth": True} if self.declared_depth else {}
        return stored | {"intensity": self.ranges, "deep": self.deep}

    @property
    def ranges(self) -> list[Any] | None:
        """The `intensity` as a config spells it: one pair if all channels share it."""
        pairs = [list(pair) for pair in self.intensity or ()]
        return pairs[0] if len(set(self.intensity or ())) == 1 else pairs or None

    def __str__(self) -> str:
        parts = [counted(self.channels, "channel")]
        if self.ranges:
            parts.append(f"intensity {spelt(self.ranges)}")
        if not self.mean:
            return ", ".join([*parts, "mean and std not given"])
        if (self.mean, self.std) == (MEAN, STD):
            return ", ".join([*parts, "ImageNet's mean and std"])
        return ", ".join([*parts, f"mean {spelt(self.mean)}", f"std {spelt(self.std)}"])


def spelt(numbers: Any) -> str:
    """Spell numbers as an option takes them."""
    if isinstance(numbers, Sequence):
        return f"[{','.join(map(spelt, numbers))}]"
    return np.format_float_positional(numbers, precision=7, fractional=False, trim="-")


def checked_channels(channels: Any, prefix: str) -> int:
    if type(channels) is not int or not 1 <= channels <= MAX_CHANNELS:
        raise BadValue(f"{prefix}channels must be 1 to {MAX_CHANNELS}, got {channels!r}")
    return channels


def checked_crop_mode(mode: Any, prefix: str) -> str | None:
    if mode is not None and mode not in CROP_MODES:
        raise BadValue(f"{prefix}crop_mode must be center, squash or border, got {mode!r}")
    return mode


def checked_intensity(given: Any, channels: int | None, prefix: str) -> tuple[Range, ...] | None:
    if given is None:
        return None
    pairs = _for_each_channel(given, channels, f"{prefix}intensity", "[low, high]", (2,))
    if not (pairs[:, 0] < pairs[:, 1]).all():
        raise BadValue(f"{prefix}intensity must go from low to high, got {given}")
    return tuple((low, high) for low, high in pairs.tolist())


def checked_mean(given: Any, channels: int | None, prefix: str) -> tuple[float, ...]:
    means = _for_each_channel(given, channels, f"{prefix}mean", "a number", ())
    if not 0 <= means.min() <= means.max() <= 1:
        raise BadValue(f"{prefix}mean is a fraction of the intensity range, 0 to 1: got {given}")
    return tuple(means.tolist())


def checked_std(given: Any, channels: int | None, prefix: str) -> tuple[float, ...]:
    stds = _for_each_channel(given, channels, f"{prefix}std", "a number", ())
    if not 0 < stds.min() <= stds.max() <= 1:
        raise BadValue(f"{prefix}std is a fraction of the intensity range, in (0, 1]: got {given}")
    return tuple(stds.tolist())


def _checked_resizing(stored: Any, prefix: str) -> Resizing | None:
    if stored is None:
        return None
    if stored["interpolation"] not in INTERPOLATIONS:
        raise BadValue(f"{prefix}interpolation is neither bilinear nor bicubic")
    return Resizing(
        stored["interpolation"], bool(stored["squash"]), bool(stored.get("rounds_down"))
    )


def _for_each_channel(
    given: Any, channels: int | None, name: str, kind: str, shape: tuple[int, ...]
) -> np.ndarray:
    """Give a value for each channel. While the channels are unknown, any count passes."""
    try:
        values = np.asarray(given, float)
    except (TypeError, ValueError):
        values = np.array([math.nan])
    values = values[None] if values.shape == shape else values
    if values.shape[1:] != shape or not values.size or not np.isfinite(values).all():
        raise BadValue(f"{name} must be {kind}, or a list of one for each channel: got {given!r}")
    if len(values) == 1:
        return values.repeat(channels or 1, axis=0)
    if channels not in (None, len(values)):
        raise BadValue(f"{name} has {len(values)} entries, and the channels are {channels}")
    return values
