"""The preprocessing that timm and torchvision publish with their weights."""

from dataclasses import replace
from typing import Any

import timm
import torchvision
from torch import nn

from recipes.encoder.backbones import Architecture
from recipes.encoder.preprocessing import Preprocessing, Transform, as_read
from recipes.support.inputs import USUAL_SIDE, Inputs, Resizing


def usual_preprocessing(architecture: Architecture, model: nn.Module) -> Preprocessing:
    """The preprocessing that goes with a model's pretrained weights."""
    plain = Inputs.for_channels(architecture.channels)
    if architecture.library == "torchvision":
        preset = torchvisions_weights(architecture.name).transforms()
        size, resizing = preset.crop_size[0], Resizing(preset.interpolation.value)
        return Preprocessing(size, size / preset.resize_size[0], replace(plain, resizing=resizing))
    config = getattr(model, "pretrained_cfg", None)
    if not config:
        return Preprocessing(USUAL_SIDE, 0.875, plain)
    if len(config["mean"]) == plain.channels:
        plain = replace(plain, mean=tuple(config["mean"]), std=tuple(config["std"]))
    interpolation = "bilinear" if config.get("interpolation") == "bilinear" else "bicubic"
    mode = config.get("crop_mode")
    inputs = replace(plain, resizing=Resizing(interpolation, squash=mode == "squash"))
    inputs = inputs.with_crop_mode(mode if mode == "border" else None)
    return Preprocessing(
        config["input_size"][-1], min(config.get("crop_pct") or 0.875, 1.0), inputs
    )


def checked_preprocessing(architecture: Architecture, model: Any, name: str) -> Preprocessing:
    """The usual preprocessing, checked against timm's or torchvision's own transform."""
    ours = usual_preprocessing(architecture, model)
    if architecture.library == "torchvision":
        preset = torchvisions_weights(architecture.name).transforms()
        ours.check(lambda pixels: preset(as_read(pixels)), name)
    elif len(model.pretrained_cfg["mean"]) in (1, architecture.channels):  # or timm has none
        ours.check(timms_transform(model), name)
    return ours


def timms_transform(model: nn.Module) -> Transform:
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return lambda pixels: transform(as_read(pixels))


def torchvisions_weights(model_name: str) -> Any:
    return torchvision.models.get_model_weights(model_name)["DEFAULT"]
