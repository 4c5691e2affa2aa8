"""Tell a transformer from a convolutional network, for the configs that treat them differently."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from recipes.encoder.backbones import DEFAULT_BACKBONE, Architecture
from recipes.encoder.lookup import read_model
from recipes.encoder.stock import find_stock
from recipes.support.inputs import USUAL_SIDE


def is_transformer(weights: Mapping[str, Any]) -> bool:
    """Whether most of a backbone's weights are in matrices. That holds for ConvNeXt too."""
    tensors = [w for w in weights.values() if isinstance(w, Tensor) and not nn.parameter.is_lazy(w)]
    return sum(w.numel() if w.ndim == 2 else -w.numel() for w in tensors) > 0


def starts_as_transformer(arguments: Mapping[str, Any]) -> bool:
    """Whether a method's arguments give a transformer. A stock name needs no download."""
    backbone, pretrained = arguments.get("backbone"), arguments.get("pretrained")
    if backbone is None and isinstance(pretrained, str):
        if Path(pretrained).expanduser().exists() or not find_stock(pretrained):
            return is_transformer(read_model(pretrained).weights)
        backbone = pretrained.partition(".")[0]  # a tag only chooses weights
    if not isinstance(backbone, nn.Module):
        named, args = backbone or DEFAULT_BACKBONE, arguments.get("backbone_args")
        with torch.random.fork_rng(devices=[]):
            backbone = Architecture.from_settings(named, USUAL_SIDE, False, None, args).build()
    return is_transformer(backbone.state_dict())
