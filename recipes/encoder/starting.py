"""The backbone that a method starts from."""

import os
from typing import Any

from torch import nn

from recipes.encoder import Encoder
from recipes.encoder.backbones import DEFAULT_BACKBONE, Architecture
from toolkit.errors import BadValue


def starting_backbone(
    backbone: str | nn.Module | None,
    pretrained: bool | str,
    image_size: int,
    small_stem: bool,
    patch_size: int | None,
    args: dict[str, Any] | None,
) -> tuple[Architecture, nn.Module]:
    """The arguments are `Method`'s."""
    named = DEFAULT_BACKBONE if backbone is None else backbone
    architecture = Architecture.from_settings(named, image_size, small_stem, patch_size, args)
    path = os.fspath(pretrained) if isinstance(pretrained, str | os.PathLike) else None
    if path is not None and not architecture.is_own:
        source = Encoder.load(path)
        chosen = backbone or small_stem or patch_size or args
        if chosen and architecture != source.architecture:
            raise BadValue(f"{path} holds {source.architecture}, not {architecture}")
        return source.architecture, source.model
    published = path is None and bool(pretrained)
    if published or not isinstance(backbone, nn.Module):
        backbone = architecture.build(published)
    return architecture, backbone if path is None else Encoder.load(path, backbone).model
