"""Send a CPU's matrix products to oneDNN.

torch gives linear layers to MKL, and on one thread 1 x 1 convolutions too. On AMD's processors MKL
leaves AVX-512 unused, and is then half as fast.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from toolkit.support.devices import cpu_multiplies

_FEWEST_ROWS = 128  # oneDNN rearranges the weights at each call, which fewer would not repay


def gains_by_onednn(device: torch.device) -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return device.type == "cpu" and is_x86 and cpu_multiplies(torch.float32)


class ProductsByOneDNN(TorchFunctionMode):
    """A mode in which this thread's linear layers and 1 x 1 convolutions run in oneDNN."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        # As nn.Linear and nn.Conv2d call them.
        is_linear = func is functional.linear and len(args) == 3
        if is_linear and _are_plain(*args) and _suits_linear(*args[:2]):
            return _linear(*args)
        is_convolution = func is functional.conv2d and len(args) == 7
        if is_convolution and _are_plain(*args[:3]) and _is_pointwise(*args):
            return _pointwise(*args[:3])
        return func(*args, **kwargs or {})


def _are_plain(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the operands are dense, in a dtype that oneDNN has and autocast would keep."""
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else weight.dtype
    if bias is not None and bias.shape != weight.shape[:1]:
        return False
    return cpu_multiplies(dtype) and all(
        type(one) in (Tensor, nn.Parameter)
        and (one.layout, one.dtype) == (torch.strided, dtype)
        and one.numel() > 0
        for one in (inputs, weight, bias)
        if one is not None
    )


def _suits_linear(rows: Tensor, weight: Tensor) -> bool:
    if weight.dtype != torch.float32 or weight.ndim != 2:  # torch gives oneDNN those in 16 bits
        return False
    return rows.shape[-1] == weight.shape[1] and rows.shape[:-1].numel() >= _FEWEST_ROWS


def _linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A linear layer, as the convolution of one channels-last image with a pixel for each row."""
    image = rows.contiguous().view(1, -1, 1, rows.shape[-1]).permute(0, 3, 1, 2)
    result = _pointwise(image, weight[:, :, None, None], bias)
    return result.permute(0, 2, 3, 1).contiguous().view(*rows.shape[:-1], -1)


def _is_pointwise(
    images: Tensor, weight: Tensor, _: Any, stride: Any, padding: Any, __: Any, groups: int
) -> bool:
    settings = weight.shape[2:], stride, padding, groups
    return images.ndim == 4 and settings == ((1, 1), (1, 1), (0, 0), 1)


def _pointwise(images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.mkldnn_convolution(images, weight, bias, (0, 0), (1, 1), (1, 1), 1)
