"""A model's preprocessing, compared on test pictures with what its own library does."""

from collections.abc import Callable
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2.functional import to_pil_image

from recipes.augment import normalise
from recipes.augment.centre_crop import centre_square, resized_side
from recipes.support.inputs import INTERPOLATIONS, Inputs, Resizing, checked_mean, checked_std
from recipes.support.limits import MAX_SIDE, check_sizes
from toolkit.errors import BadValue

Transform = Callable[[Tensor], Tensor]  # from uint8, channels first, to a network's input

_TOLERANCE = 2.5 / 255  # Pillow and torch each round after both passes of a resize


class Difference(NamedTuple):
    """A difference between two preprocessings. The larger of two is the closer to agreement."""

    pictures_alike: int
    text: str  # what the other does, as the end of a sentence


class Preprocessing(NamedTuple):
    size: int
    crop: float
    inputs: Inputs

    def __call__(self, pixels: Tensor) -> Tensor:
        return normalise(centre_square(pixels, *self)[None], self.inputs)[0]

    def difference(self, theirs: Transform) -> Difference | None:
        check_sizes(MAX_SIDE, **{"the model's image size": self.size})
        std = torch.tensor(self.inputs.std)[:, None, None]
        for number, (picture, meaning) in enumerate(self._test_pictures()):
            own, other = self(picture), theirs(picture)
            if own.shape != other.shape:
                given, made = (" x ".join(map(str, one.shape)) for one in (picture, other))
                text = f"gives {made} values for a picture of {given}, and not one size of square"
                return Difference(number, text)
            if not (error := ((own - other) * std).abs().max()) <= _TOLERANCE:
                text = f"{meaning} (a test picture differs by {255 * error:.0f} of 255 levels)"
                return Difference(number, text)
        return None

    def check(self, theirs: Transform, name: str) -> None:
        if difference := self.difference(theirs):
            raise _cannot_follow(name, difference.text)

    def _test_pictures(self) -> list[tuple[Tensor, str]]:
        """Test pictures, each with what it means if that is the first to differ."""
        channels, side = self.inputs.channels, resized_side(self.size, self.crop)
        colour = torch.linspace(40, 200, channels).byte()[:, None, None].repeat(1, side, side)
        pictures = [(colour, "reorders channels, changes colours or adds a border")]
        wide = 3 * side // 2 + 1
        for ramp in (_ramp(channels, side, wide), _ramp(channels, side, wide).mT.contiguous()):
            pictures.append((ramp, "shows another part of the image"))
        # Reduced, enlarged, and with the odd margin that libraries split in different ways.
        odd = side + (3 - side + self.size) % 4
        generator = torch.Generator().manual_seed(0)
        for shape in ((2 * side, wide), (side // 2 + 1, 2 * side // 3 + 1), (side, odd)):
            grain = torch.randint(64, 192, (channels, *shape), generator=generator).byte()
            pictures.append((grain, "resizes with another filter, or crops a pixel away"))
        return pictures


def measure(processor: Transform, channels: int, name: str) -> Preprocessing:
    """Measure a Hugging Face processor, since some do more than their settings say."""
    ramp = _ramp(channels, 256, 256)
    black, white, seen = map(processor, (torch.zeros_like(ramp), torch.full_like(ramp, 255), ramp))
    size = seen.shape[-1]
    if seen.shape != (channels, size, size):
        made = " x ".join(map(str, seen.shape))
        raise _cannot_follow(name, f"gives {made} values, and not a square of {channels} channels")
    black, white = (one[:, size // 2, size // 2].double() for one in (black, white))
    std, prefix = 1 / (white - black), f"in the image processor of {name}, the "
    inputs = Inputs(
        channels,
        mean=checked_mean(_rounded(-black * std), channels, prefix),
        std=checked_std(_rounded(std), channels, prefix),
    )
    # The ramp rises by one level a pixel, so its slope says how far it was resized.
    slope = np.polyfit(range(size), 255 * std[0] * seen[0, size // 2], deg=1)[0]
    side = round(256 / max(slope, 256 / (4 * size)))
    differences = []
    for offset, squash, interpolation in product((0, -1, 1), (False, True), INTERPOLATIONS):
        resizing = Resizing(interpolation, squash, rounds_down=True)
        crop = size / max(side + offset, size)
        ours = Preprocessing(size, crop, replace(inputs, resizing=resizing))
        if not (difference := ours.difference(processor)):
            return ours
        differences.append(difference)
    raise _cannot_follow(name, max(differences).text)


def noise(size: int, inputs: Inputs, count: int = 1) -> Tensor:
    """A batch to try a network on, which is always the same."""
    shape = (count, inputs.channels, size, size)
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def as_read(pixels: Tensor) -> Any:
    """The pixels as a library gets a file: a Pillow image, or floats for several bands."""
    return to_pil_image(pixels) if len(pixels) in (1, 3) else pixels / 255


def _ramp(channels: int, height: int, width: int) -> Tensor:
    return torch.linspace(0, 255, width).round().byte().repeat(channels, height, 1)


def _rounded(values: Tensor) -> list[float]:
    """Round values to the digits that float32 has kept."""
    return [float(f"{value:.6g}") + 0.0 for value in values.tolist()]


def _cannot_follow(name: str, difference: str) -> BadValue:
    return BadValue(
        f"the image processor of {name} {difference}, which we cannot follow. To use the model "
        "with other preprocessing, save it to a folder and change the settings there"
    )
