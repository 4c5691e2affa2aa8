"""Layers whose gradients torch gets wrong in the channels-last memory format."""

import torch
from torch import nn

_SAFE_CHANNELS = 16  # the floats in an AVX-512 register


def obstacle_to_channels_last(backbone: nn.Module, device: torch.device) -> str | None:
    """The layers of the backbone that would get wrong gradients on this device, if any.

    See https://github.com/uxlfoundation/oneDNN/issues/6035 for a CPU, and
    https://github.com/pytorch/pytorch/issues/175189 for Apple's GPUs.
    """
    layers = list(backbone.modules())
    if device.type == "cpu" and any(map(_is_narrow_shortcut, layers)):
        return f"a strided 1 x 1 convolution of under {_SAFE_CHANNELS} channels on a CPU"
    has_norms = any(isinstance(layer, nn.BatchNorm2d) for layer in layers)
    if device.type == "mps" and torch.__version__ < "2.14" and has_norms:
        return "BatchNorm on an Apple GPU before torch 2.14"
    return None


def _is_narrow_shortcut(layer: nn.Module) -> bool:
    return (
        isinstance(layer, nn.Conv2d)
        and layer.kernel_size == (1, 1)
        and layer.stride != (1, 1)
        and layer.in_channels < _SAFE_CHANNELS
    )
