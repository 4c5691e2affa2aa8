"""The precisions in which features are computed."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from recipes.support.data_options import option
from toolkit.errors import BadValue
from toolkit.support.devices import cpu_multiplies, device_name

DTYPES = {
    "fp32": torch.float32,
    "tf32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}


def check_precision(precision: str, device: torch.device) -> None:
    """Refuse a precision that the device cannot apply, and warn of one that it only emulates."""
    if precision == "fp32":
        return
    has_ampere = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    if precision == "tf32" and not has_ampere:
        raise BadValue(
            f"tf32 needs an NVIDIA GPU of compute capability 8.0 or more, and this is a "
            f"{device_name(device)}: set {option('precision')} to fp32, bf16 or fp16"
        )
    if device.type == "cpu":
        is_native = cpu_multiplies(DTYPES[precision])
    else:
        is_native = has_ampere or precision == "fp16"
    if not is_native:
        warnings.warn(
            f"this {device_name(device)} has no {precision} instructions, so fp32 is likely faster",
            stacklevel=1,
        )


@contextmanager
def float32_products(tf32: bool = False) -> Iterator[None]:
    """Compute float32 products in full, or in TF32. cuDNN takes TF32 unless it is told not to.

    torch has an older and a newer set of switches. They must agree, or `cudnn.flags` raises.
    """
    backends: Any = torch.backends
    on_a_gpu = backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul
    on_a_cpu = backends.mkldnn.conv, backends.mkldnn.matmul
    with ExitStack() as restoring:
        for switch in (*on_a_gpu, *on_a_cpu):
            restoring.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
        # An older switch cannot be read if the program has made the two sets disagree.
        with suppress(RuntimeError):
            restoring.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = tf32
        with suppress(RuntimeError):
            before = torch.get_float32_matmul_precision()
            restoring.callback(torch.set_float32_matmul_precision, before)
            torch.set_float32_matmul_precision("high" if tf32 else "highest")
        for switch in on_a_gpu:
            switch.fp32_precision = "tf32" if tf32 else "ieee"
        for switch in on_a_cpu:
            switch.fp32_precision = "ieee"
        yield
