"""The backbone that a method starts from."""

import os
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn

from recipes.encoder import Encoder
from recipes.encoder.backbones import DEFAULT_BACKBONE, Architecture
from recipes.encoder.stem import channels_of
from recipes.inputs import Hold, Inputs, checked_channels
from toolkit.errors import BadValue


class Start(NamedTuple):
    architecture: Architecture
    backbone: nn.Module
    inputs: Inputs
    hold: Hold


def starting_backbone(
    backbone: str | nn.Module | None,
    pretrained: bool | str,
    image_size: int,
    small_stem: bool,
    patch_size: int | None,
    args: dict[str, Any] | None,
) -> Start:
    """The arguments are `Method`'s."""
    named = DEFAULT_BACKBONE if backbone is None else backbone
    architecture = Architecture.from_settings(named, image_size, small_stem, patch_size, args)
    path = os.fspath(pretrained) if isinstance(pretrained, str | os.PathLike) else None
    if path is not None and not architecture.is_own:
        source = Encoder.load(path)
        chosen = backbone or small_stem or patch_size or args
        if chosen and architecture.with_channels(source.inputs.channels) != source.architecture:
            raise BadValue(f"{path} holds {source.architecture}, not {architecture}")
        return Start(source.architecture, source.model, source.inputs, Hold.PRETRAINED)
    published = path is None and bool(pretrained)
    if published or not isinstance(backbone, nn.Module):
        backbone = architecture.build(published)
    if path is not None:
        source = Encoder.load(path, backbone)
        return Start(architecture, source.model, source.inputs, Hold.PRETRAINED)
    channels = channels_of(backbone, image_size) if architecture.is_own else architecture.channels
    inputs = Inputs.for_channels(checked_channels(channels, "the backbone's "))
    knows = channels == 3 and (published or architecture.is_own)
    # timm's models say what they were trained with. torchvision's all have ImageNet's numbers.
    trained_with = getattr(backbone, "pretrained_cfg", None) or {}
    if knows and len(trained_with.get("mean", ())) == 3:
        inputs = replace(inputs, mean=tuple(trained_with["mean"]), std=tuple(trained_with["std"]))
    return Start(architecture, backbone, inputs, Hold.PRETRAINED if knows else Hold.UNTRAINED)
