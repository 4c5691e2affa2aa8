"""Getting tensors and models onto a device."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

# The instruction sets to which oneDNN can be limited, and in which it emulates 16-bit products.
_BEFORE_16_BITS = ("SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX512_CORE", "AVX512_CORE_VNNI")


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()


def cpu_multiplies(dtype: torch.dtype) -> bool:
    """Whether this CPU has instructions for products in `dtype`, and oneDNN to use them."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    if (
        dtype is torch.float32
        or os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() in _BEFORE_16_BITS
    ):
        return dtype is torch.float32
    if dtype is torch.bfloat16:
        return torch.cpu._is_avx512_bf16_supported()
    return dtype is torch.float16 and torch.cpu._is_amx_fp16_supported()


def sum_dtype(device: torch.device) -> torch.dtype:
    """The dtype for sums: float64 but on MPS, as float32 drifts and squares of 1e-21 underflow."""
    return torch.float32 if device.type == "mps" else torch.float64


def local_shard(tensor: Tensor) -> Tensor:
    """The local part of a DTensor. Any other tensor is returned as it is."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def as_vector(values: Iterable[float | Tensor], like: Tensor) -> Tensor:
    """Stack numbers and tensors of one value, with the dtype and device of `like`."""
    return torch.stack(
        [v.to(like) if isinstance(v, Tensor) else like.new_full((), v) for v in values]
    )


@torch.no_grad()
def multiply_all(tensors: Iterable[Tensor], factor: float | Tensor) -> None:
    """Multiply tensors of any dtypes and devices, in place."""
    by_kind = defaultdict(list)
    for tensor in tensors:
        by_kind[tensor.device, tensor.dtype].append(tensor)
    for (device, dtype), alike in by_kind.items():
        if isinstance(factor, Tensor):
            own = factor.to(device, torch.promote_types(dtype, torch.float32))
            torch._foreach_mul_(alike, own)
        else:
            torch._foreach_mul_(alike, factor)


@contextmanager
def moved_to(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Move a model to a device for a while, and then back."""
    home = next(chain(model.parameters(), model.buffers()), torch.empty(0)).device
    try:
        model.to(device)
        yield
    finally:
        model.to(home)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a CPU tensor to `device`. The caller may drop the tensor at once.

    Only CUDA is asynchronous: it keeps pinned memory until the copy is done, whereas MPS may read
    memory that has been freed (pytorch issue 139550).
    """
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def upload_together(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Move tensors to a device, with one copy for each dtype however many there are."""
    uploaded = list(tensors)
    if device.type == "cpu":
        return uploaded
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        places = [place for place, tensor in enumerate(tensors) if tensor.dtype is dtype]
        joined = upload(torch.cat([tensors[place].flatten() for place in places]), device)
        parts = joined.split([tensors[place].numel() for place in places])
        for place, part in zip(places, parts, strict=True):
            uploaded[place] = part.view(tensors[place].shape)
    return uploaded


@lru_cache(maxsize=512)
def constant(values: tuple[Any, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A vector that is uploaded once and then shared, so it must not be written to."""
    with torch.inference_mode(False):
        return upload(torch.tensor(values, dtype=dtype), device)
