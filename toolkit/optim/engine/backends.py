"""Choose between the foreach update and a fused kernel."""

import os
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Literal, get_args

import torch
from torch import Tensor

from toolkit.errors import BadValue, Unsupported
from toolkit.optim.engine.batch import Batch
from toolkit.optim.engine.sharding import PLAIN

Backend = Literal["auto", "foreach", "fused"]
Launcher = Callable[[Batch], Iterator[Tensor]]

# Device type: the package under kernels/, its compiler and the dtypes that it reads.
KERNELS = {
    "cpu": ("cpu", "numba", (torch.float32, torch.bfloat16)),
    "cuda": ("cuda", "triton", (torch.float32, torch.bfloat16, torch.float16)),
}
# "cuda" joins once `make gpu-check` has passed on a real card.
AUTOMATIC = ("cpu",)

_IMPORTING_PROCESS = os.getpid()


def is_forked() -> bool:
    return os.getpid() != _IMPORTING_PROCESS


def check_backend(backend: str) -> None:
    if backend not in get_args(Backend):
        raise BadValue(f"backend must be one of {get_args(Backend)}, got {backend!r}")


def default_backend(device_type: str) -> Backend:
    """What "auto" takes for float32 weights on "cpu", "cuda" or another kind of device."""
    return "fused" if device_type in AUTOMATIC else "foreach"


def choose_launcher(batch: Batch, backend: Backend, kernel: str | None) -> Launcher | None:
    """The function that runs a batch's kernels, or None for the foreach update."""
    if backend == "foreach" or (backend == "auto" and batch.device.type not in AUTOMATIC):
        return None
    obstacle = _obstacle(batch) if kernel else "this update has no kernel"
    if obstacle is None:
        module = import_module(f"toolkit.optim.kernels.{KERNELS[batch.device.type][0]}.launch")
        return partial(module.launch, kernel=kernel)
    if backend == "fused":
        raise Unsupported(f"backend='fused' cannot be used: {obstacle}. Use 'auto' or 'foreach'")
    return None


def _obstacle(batch: Batch) -> str | None:
    if batch.device.type not in KERNELS:
        return f"there is no kernel for device {batch.device}"
    _, compiler, dtypes = KERNELS[batch.device.type]
    for dtype in (batch.dtype, batch.grads[0].dtype):
        if dtype not in dtypes:
            return f"there is no kernel for {dtype} on {batch.device.type}"
    for kind in {type(batch.weights[0]), *map(type, batch.grads)}.difference(PLAIN):
        return f"a {kind.__name__} may not keep its elements at its own address"
    if not _is_installed(compiler):
        return f"{compiler} is not installed"
    return None


@cache
def _is_installed(package: str) -> bool:
    return find_spec(package) is not None
