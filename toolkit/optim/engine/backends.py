"""Choose between the foreach update and a fused kernel."""

import os
import warnings
from functools import cache
from importlib.util import find_spec
from typing import Literal, NamedTuple, get_args

import torch

from toolkit.errors import BadValue, Unsupported
from toolkit.optim.engine import self_check
from toolkit.optim.engine.batch import Batch, is_half
from toolkit.optim.engine.consensus import true_on_all_ranks
from toolkit.optim.engine.sharding import PLAIN

Backend = Literal["auto", "foreach", "fused"]

# Device type: the package under kernels/, and the dtypes that it reads.
KERNELS = {
    "cpu": ("cpu", (torch.float32, torch.bfloat16)),
    "cuda": ("cuda", (torch.float32, torch.bfloat16, torch.float16)),
}

_IMPORTING_PROCESS = os.getpid()


class Kernel(NamedTuple):
    """A fused update, as it is compiled for one kind of tensors."""

    package: str
    rule: str  # a module in that package
    device: torch.device
    dtype: torch.dtype
    grad_dtype: torch.dtype
    compensated: bool

    def __str__(self) -> str:
        gradients = "" if self.grad_dtype is self.dtype else f" with {self.grad_dtype} gradients"
        kahan = " and Kahan summation" if self.compensated else ""
        return f"the kernel {self.rule!r} for {self.dtype}{gradients}{kahan}"


def is_forked() -> bool:
    return os.getpid() != _IMPORTING_PROCESS


def check_backend(backend: str) -> None:
    if backend not in get_args(Backend):
        raise BadValue(f"backend must be one of {get_args(Backend)}, got {backend!r}")


def backend_for(backend: Backend, foreach: bool | None) -> Backend:
    """The backend that our own argument and torch's `foreach` ask for together."""
    check_backend(backend)
    if backend == ("fused" if foreach else "foreach") and foreach is not None:
        raise BadValue(f"foreach={foreach} contradicts backend={backend!r}")
    return "foreach" if foreach else backend


def choose_kernel(batch: Batch, backend: Backend, rule: str | None) -> Kernel | None:
    """Choose the fused kernel for a batch, or None for the foreach update."""
    if backend == "foreach":
        return None
    obstacle = _obstacle(batch)
    if rule is None or obstacle:
        if backend == "fused":
            raise _cannot_fuse(obstacle or "this update has no kernel")
        return None

    package, _ = KERNELS[batch.device.type]
    kernel = Kernel(package, rule, batch.device, batch.dtype, batch.grads[0].dtype, batch.kahan)
    if package == "cpu":
        return kernel
    # Triton's code depends on the GPU, its driver and the C compiler, so it must prove itself here.
    problem = kernel_problem(kernel)
    if backend == "fused":
        if problem:
            raise _cannot_fuse(problem)
        return kernel
    # The backends round differently, so DDP's copies of the weights would drift apart.
    if true_on_all_ranks(str(kernel), problem is None):
        return kernel
    _warn_once(problem or f"{kernel} has not passed its check on every rank")
    return None


def kernels_of(rule: str, device: torch.device) -> list[Kernel]:
    """A rule's kernels for each dtype of weights, with the optimizers' default settings."""
    package, dtypes = KERNELS[device.type]
    kahan = rule != "wrapper"  # which writes no weights
    return [Kernel(package, rule, device, each, each, kahan and is_half(each)) for each in dtypes]


@cache
def kernel_problem(kernel: Kernel) -> str | None:
    """Why a kernel must not be used, if it does not build or does not agree with foreach."""
    try:
        difference = self_check.compare_with_foreach(kernel)
    except Exception as error:  # a compiler may raise anything
        cause = " ".join(str(error).split())[-300:]
        return f"{kernel} cannot be built or run ({type(error).__name__}: {cause})"
    return difference and f"{kernel} disagrees with foreach: {difference}"


def _obstacle(batch: Batch) -> str | None:
    if batch.device.type not in KERNELS:
        return f"there is no kernel for device {batch.device}"
    package, dtypes = KERNELS[batch.device.type]
    for dtype in (batch.dtype, batch.grads[0].dtype):
        if dtype not in dtypes:
            return f"there is no kernel for {dtype} on {batch.device.type}"
    for kind in {type(batch.weights[0]), *map(type, batch.grads)}.difference(PLAIN):
        return f"a {kind.__name__} may not keep its elements at its own address"
    if package == "cpu" and not _has_numba():
        return "numba is not installed"
    return None


@cache
def _has_numba() -> bool:
    return find_spec("numba") is not None


def _cannot_fuse(reason: str) -> Unsupported:
    return Unsupported(f"backend='fused' cannot be used: {reason}. Use 'auto' or 'foreach'")


_has_warned = False


def _warn_once(problem: str) -> None:
    global _has_warned
    if not _has_warned:
        _has_warned = True
        warnings.warn(
            f"{problem}. The optimizer takes the slower foreach step instead. `layerwise doctor` "
            "checks every kernel, and backend='foreach' skips the check",
            stacklevel=1,
        )
