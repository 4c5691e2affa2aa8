"""A backbone's channels and feature width, and its first layer adapted to other channels."""

import math
from contextlib import ExitStack, suppress
from itertools import accumulate
from typing import Any

import torch
from timm.models import adapt_input_conv
from torch import Tensor, nn

from recipes.support.limits import MAX_CHANNELS
from toolkit.checkpoint.allowlist import is_own
from toolkit.errors import BadValue
from toolkit.support.modes import evaluating

_WRONG_INPUT = (AssertionError, RuntimeError, ValueError)


@torch.no_grad()
def _try_on_an_image(
    backbone: nn.Module, channels: int, size: int, layout: torch.memory_format
) -> Any:
    """Run the backbone on a blank image, and leave each layer's mode as it was."""
    like = next((p for p in backbone.parameters() if p.is_floating_point()), torch.zeros(()))
    image = torch.zeros(1, channels, size, size, dtype=like.dtype, device=like.device)
    with evaluating(backbone):
        return backbone(image.contiguous(memory_format=layout))


def feature_width(
    backbone: nn.Module,
    size: int,
    layout: torch.memory_format = torch.contiguous_format,
    channels: int = 3,
) -> int:
    try:
        features = _try_on_an_image(backbone, channels, size, layout)
    except _WRONG_INPUT as error:
        if is_own(type(backbone)):  # it may be a bug, which needs its traceback
            shape = f"1 x {channels} x {size} x {size}"
            error.add_note(f"The backbone was given a {shape} image, in {layout}")
            raise
        kind = "RGB" if channels == 3 else f"{channels}-channel"
        raise BadValue(f"the backbone cannot take {size}-pixel {kind} images: {error}") from error
    if not isinstance(features, Tensor) or features.ndim != 2:
        gave = list(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise BadValue(
            f"the backbone must give one row of features for each image, but for one it gave "
            f"{gave}: end it with pooling and nn.Flatten()"
        )
    return features.shape[1]


def channels_of(backbone: nn.Module, size: int) -> int:
    """The channels of a user's backbone: 3 if it takes them, or else the first count it takes."""
    for channels in (3, *range(1, MAX_CHANNELS + 1)):
        with suppress(*_WRONG_INPUT):
            _try_on_an_image(backbone, channels, size, torch.contiguous_format)
            return channels
    return 3  # whose error is then shown


def stored_channels(backbone: nn.Module, built: int, weights: dict[str, Tensor]) -> int:
    """The input channels of these weights, for a backbone that was built for `built`."""
    for name, layer in backbone.named_modules():
        if isinstance(layer, nn.Conv2d) and layer.in_channels == built and layer.groups == 1:
            stem = weights.get(f"{name}.weight")
            return stem.shape[1] if stem is not None and stem.ndim == 4 else built
    return built


def _find_stem(backbone: nn.Module, size: int, channels: int) -> str | None:
    """The name of the first layer with weights that an image meets, if that is a convolution."""
    met: list[str] = []
    with ExitStack() as hooks:
        for name, layer in backbone.named_modules():
            if isinstance(getattr(layer, "weight", None), Tensor):
                hook = layer.register_forward_pre_hook(lambda *_, name=name: met.append(name))
                hooks.callback(hook.remove)
        _try_on_an_image(backbone, channels, size, torch.contiguous_format)
    first = backbone.get_submodule(met[0]) if met else None
    is_plain = isinstance(first, nn.Conv2d) and isinstance(first.weight, nn.Parameter)
    return met[0] if is_plain and first.weight.shape[1] == channels else None  # type: ignore[union-attr, index]


@torch.no_grad()
def change_channels(backbone: nn.Module, size: int, old: int, new: int, is_trained: bool) -> None:
    """Change the stem in place. Trained RGB filters are summed for one channel, or repeated."""
    with suppress(*_WRONG_INPUT):
        _try_on_an_image(backbone, new, size, torch.contiguous_format)
        return
    if (name := _find_stem(backbone, size, old)) is None:
        raise BadValue(
            f"the backbone takes {old} channels and the data has {new}, and it does not begin with "
            "a plain convolution that could be adapted: build it for that many (for timm, "
            "backbone_args {in_chans: N})"
        )
    stem: Any = backbone.get_submodule(name)
    weight = stem.weight
    if is_trained and old in (1, 3):
        values = adapt_input_conv(new, weight.expand(-1, 3, -1, -1) * (old / 3))
    elif is_trained:
        raise BadValue(
            f"the encoder was trained on {old} channels and the data has {new}: only one for RGB "
            "or grey can be adapted"
        )
    else:
        # Drawn from the old ones, so whatever rule made those holds, at the same size of output.
        shape = (len(weight), new, *weight.shape[2:])
        values = weight.flatten()[torch.randint(weight.numel(), shape)] * math.sqrt(old / new)
    stem.weight, stem.in_channels = nn.Parameter(values.contiguous(), weight.requires_grad), new
    for owner in accumulate(name.split(".")[:-1], "{}.{}".format):
        if getattr(layer := backbone.get_submodule(owner), "num_channels", None) == old:
            layer.num_channels = new  # type: ignore[assignment]  # Hugging Face's check it
