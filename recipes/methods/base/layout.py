"""The memory format in which a backbone trains."""

import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn

_SAFE_CHANNELS = 16  # the floats in an AVX-512 register


def lay_out(backbone: nn.Module, wanted: torch.memory_format) -> torch.memory_format:
    """Give it that format if it is safe, and return the one that it has.

    On a CPU in channels-last, a narrow 1 x 1 convolution with a stride gets wrong gradients or
    crashes: https://github.com/uxlfoundation/oneDNN/issues/6035.
    """
    if wanted == torch.channels_last and any(map(_is_narrow_shortcut, backbone.modules())):
        rank_zero_warn(
            "channels_last is off, as torch's gradients can be wrong in it for a strided 1 x 1 "
            f"convolution of under {_SAFE_CHANNELS} channels"
        )
        wanted = torch.contiguous_format
    backbone.to(memory_format=wanted)
    return wanted


def _is_narrow_shortcut(layer: nn.Module) -> bool:
    return (
        isinstance(layer, nn.Conv2d)
        and layer.kernel_size == (1, 1)
        and layer.stride != (1, 1)
        and layer.in_channels < _SAFE_CHANNELS
    )
