"""The backbone that a method starts from."""

import os
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from torch import nn

from recipes.encoder import Encoder
from recipes.encoder.backbones import DEFAULT_BACKBONE, USUAL_SIDE, Architecture
from recipes.encoder.naming import read_model
from recipes.encoder.published import usual_preprocessing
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
    if isinstance(pretrained, str | os.PathLike):
        is_chosen = backbone is not None or small_stem or patch_size or args
        source = _from_a_model(pretrained, architecture, backbone, image_size, bool(is_chosen))
        return Start(source.architecture, source.model, source.inputs, Hold.PRETRAINED)
    if pretrained or not isinstance(backbone, nn.Module):
        backbone = architecture.build(bool(pretrained))
    channels = channels_of(backbone, image_size) if architecture.is_own else architecture.channels
    inputs = Inputs.for_channels(checked_channels(channels, "the backbone's "))
    knows = channels == 3 and (pretrained or architecture.is_own)
    if knows:
        *_, usual = usual_preprocessing(architecture, backbone)
        # One's own backbone may be timm's, and says its mean, but may never have been trained.
        inputs = usual if pretrained else replace(usual, resizing=None)
    return Start(architecture, backbone, inputs, Hold.PRETRAINED if knows else Hold.UNTRAINED)


def _from_a_model(
    model: Any, wanted: Architecture, backbone: str | nn.Module | None, size: int, is_chosen: bool
) -> Encoder:
    @cache
    def built() -> tuple[Architecture, nn.Module]:
        return wanted, backbone if isinstance(backbone, nn.Module) else wanted.build()

    stored = read_model(os.fspath(model), built if is_chosen else None)
    if wanted.is_own:
        return replace(Encoder.from_stored(stored, built()[1]), architecture=wanted)
    # A method that was told no size may yet meet data of the stored one.
    can_wait = (
        size == USUAL_SIDE and not is_chosen and "dynamic_img_size" in stored.architecture.args
    )
    source = Encoder.from_stored(stored, None, None if can_wait else wanted.side or size)
    found, wanted = source.architecture, wanted.with_channels(source.inputs.channels)
    if is_chosen and not _is_the_same(found, wanted, backbone):
        raise BadValue(
            f"{model} holds {found}, not {wanted}. To take the backbone that it holds, set "
            "model.backbone and its other settings to null"
        )
    return source


def _is_the_same(found: Architecture, wanted: Architecture, spelling: object) -> bool:
    """A plain `resnet18` stands for timm's as well, and a tag only chooses weights."""
    library = found.library if spelling == wanted.name else wanted.library
    found, wanted = (replace(one, name=one.name.partition(".")[0]) for one in (found, wanted))
    return found == replace(wanted, library=library)
