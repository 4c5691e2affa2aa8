"""Views that a torchvision transform makes, image by image, in the loader's workers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor, to_dtype, to_pil_image

from recipes.augment import Augment
from recipes.augment.centre_crop import centre_square
from recipes.data.random_draws import seeded
from recipes.support.data_options import DataOptions, option
from recipes.support.inputs import Inputs
from toolkit.errors import BadType, BadValue

_TRIAL_SIDE = 641  # of a blank image: larger than the usual crops, and equal to none


@dataclass(frozen=True, kw_only=True)
class TransformView(Augment):
    """A view whose pixels come from `transform`. As an Augment, it only normalises them."""

    transform: Callable[[Any], Any]
    keeps_size: bool = False  # so the image is first brought to the view's size

    @classmethod
    def of(cls, transform: Any, channels: int | None) -> "TransformView":
        """Wrap a transform, and learn the size of its output from a blank image."""
        if isinstance(transform, Augment) or not callable(transform):
            raise BadType(
                f"a view must be an Augment itself or a transform, got a {type(transform).__name__}"
            )
        view = cls(transform=transform, flip=0, jitter_probability=0, grey=0)
        channels = channels or (len(view.normalisation[0]) if view.normalisation else 3)
        with seeded(0, 0):
            side = view.apply(torch.zeros(channels, _TRIAL_SIDE, _TRIAL_SIDE).byte()).shape[-1]
        return replace(view, keeps_size=True) if side == _TRIAL_SIDE else replace(view, size=side)

    @property
    def normalisation(self) -> tuple[list[float], list[float]] | None:
        """The mean and std of the transform's Normalize, if it has one."""
        for step in _steps(self.transform):
            if type(step).__name__ == "Normalize":
                return np.ravel(step.mean).tolist(), np.ravel(step.std).tolist()
        return None

    def apply(self, image: Tensor, inputs: Inputs | None = None) -> Tensor:
        """Transform one image, and return floats from 0 to 1."""
        if self.keeps_size and self.size and inputs:
            image = centre_square(image, self.size, 1.0, inputs)
        names = {type(step).__name__ for step in _steps(self.transform)}
        takes_pillow = names & {"ToTensor", "PILToTensor"}
        result = self.transform(to_pil_image(image) if takes_pillow else image.clone())
        result = pil_to_tensor(result) if isinstance(result, Image.Image) else result
        side = self.size or getattr(result, "shape", [0])[-1]
        if not isinstance(result, Tensor) or result.shape != (len(image), side, side):
            found = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise BadValue(
                f"a transform among {option('views')} gave {found}: each must make one square "
                "image of a fixed size, with the channels that it is given"
            )
        pixels = to_dtype(result.as_subclass(Tensor), scale=True)
        if self.normalisation:
            mean, std = torch.tensor(self.normalisation)[..., None, None]
            return pixels * std + mean
        if not -0.5 < pixels.min() <= pixels.max() < 1.5:  # bicubic resizing overshoots a little
            raise BadValue(
                f"a transform among {option('views')} gave values far outside 0 to 1. To normalise "
                f"them, use torchvision's Normalize, or {option('mean')} and {option('std')}"
            )
        return pixels


def with_their_normalisation(options: DataOptions, views: Sequence[Augment]) -> DataOptions:
    """The options with the transforms' mean and std, which evaluation must use as well."""
    for view in views:
        if isinstance(view, TransformView) and view.normalisation:
            mean, std = view.normalisation
            for given, own in ((options.mean, mean), (options.std, std)):
                if given is not None and not np.allclose(given, own):
                    raise BadValue(f"a view's Normalize has {own}, and another setting has {given}")
            options = replace(options, mean=mean, std=std)
    return options


def _steps(transform: Any) -> Iterator[Any]:
    yield transform
    is_sequential = isinstance(transform, torch.nn.Sequential)
    for step in transform if is_sequential else getattr(transform, "transforms", ()):
        yield from _steps(step)
