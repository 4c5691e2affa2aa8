"""The backbone that a method starts from."""

import os
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from torch import nn

from recipes.encoder import Encoder
from recipes.encoder.backbones import DEFAULT_BACKBONE, Architecture
from recipes.encoder.lookup import read_model
from recipes.encoder.options import ModelOptions
from recipes.encoder.pretrained.transforms import checked_preprocessing, usual_preprocessing
from recipes.encoder.stem import channels_of
from recipes.encoder.stored import Network, check_network
from recipes.support.inputs import USUAL_SIDE, Inputs, checked_channels
from toolkit.errors import BadValue


class Start(NamedTuple):
    encoder: Encoder
    knows_inputs: bool  # whether its weights were trained with its input settings


def starting_backbone(
    backbone: str | nn.Module | None,
    pretrained: bool | str,
    image_size: int | None,
    small_stem: bool,
    patch_size: int | None,
    args: dict[str, Any] | None,
    network: Network | None,
) -> Start:
    """Build or load the backbone that `Method`'s arguments describe."""
    named, size = DEFAULT_BACKBONE if backbone is None else backbone, image_size or USUAL_SIDE
    architecture = Architecture.from_settings(named, size, small_stem, patch_size, args)
    check_network(network, "model.network")
    if isinstance(pretrained, str | os.PathLike):
        is_chosen = bool(backbone is not None or small_stem or patch_size or args)
        source = _from_a_model(pretrained, network, architecture, backbone, image_size, is_chosen)
        return Start(source, knows_inputs=True)
    if network:
        raise BadValue("model.network chooses within a checkpoint: give one as model.pretrained")
    if pretrained or not isinstance(backbone, nn.Module):
        backbone = architecture.build(bool(pretrained))
    channels = channels_of(backbone, size) if architecture.is_own else architecture.channels
    inputs, crop = Inputs.for_channels(checked_channels(channels, "the backbone's ")), 1.0
    knows = channels == 3 and (pretrained or architecture.is_own)
    if knows and pretrained:
        own_size, crop, inputs = checked_preprocessing(architecture, backbone, str(architecture))
        size = image_size or architecture.side or own_size
    elif knows:  # it may be timm's, and say its mean, but may never have been trained
        inputs = replace(
            usual_preprocessing(architecture, backbone).inputs, resizing=None, crop_mode=None
        )
    return Start(Encoder(architecture, size, crop, backbone, inputs), knows)


def _from_a_model(
    model: Any,
    network: Network | None,
    wanted: Architecture,
    backbone: str | nn.Module | None,
    size: int | None,
    is_chosen: bool,
) -> Encoder:
    @cache
    def built() -> tuple[Architecture, nn.Module]:
        return wanted, backbone if isinstance(backbone, nn.Module) else wanted.build()

    stored = read_model(os.fspath(model), built if is_chosen else None, network)
    if wanted.is_own:
        own = Encoder.from_stored(stored, ModelOptions(built()[1]), size)
        return replace(own, architecture=wanted)
    source = Encoder.from_stored(stored, ModelOptions(), size and (wanted.side or size))
    found, wanted = source.architecture, wanted.with_channels(source.inputs.channels)
    wanted = wanted if size else wanted.at_size(source.image_size)
    if is_chosen and not stored.is_bare and not _is_the_same(found, wanted, backbone):
        raise BadValue(
            f"{model} holds {found!r}, not {wanted!r}. To take the backbone that it holds, set "
            "model.backbone and its other settings to null"
        )
    return replace(source, image_size=size or source.image_size)


def _is_the_same(found: Architecture, wanted: Architecture, spelling: object) -> bool:
    """Whether two backbones are the same, ignoring tags. A plain `resnet18` is timm's too."""
    library = found.library if spelling == wanted.name else wanted.library
    found, wanted = (replace(one, name=one.name.partition(".")[0]) for one in (found, wanted))
    return found == replace(wanted, library=library)
