"""The optimizers' kernels: whether they are right, and how fast."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor

from benchmarks.common import median_seconds
from benchmarks.gpu_check import Checks, require
from benchmarks.gpu_check.step_overhead import LAYOUTS, python_seconds
from toolkit.optim import LAMB, LARS, Adamax, LaProp
from toolkit.optim.engine.backends import kernel_problem, kernels_of
from toolkit.optim.engine.self_check import OPTIMIZERS

_SGD = partial(torch.optim.SGD, momentum=0.9)
# Ours, the nearest of torch's fused steps, and the float32 words that ours moves for each weight.
_CONTESTS: dict[str, tuple[Any, Any, int]] = {
    "LARS": (LARS, _SGD, 7),
    "LAMB": (LAMB, torch.optim.AdamW, 10),
    "LaProp": (LaProp, torch.optim.AdamW, 7),
    "Adamax": (Adamax, torch.optim.AdamW, 7),
}
_MODELS = {"cuda": "vit_base_patch16_224", "cpu": "vit_tiny_patch16_224"}
_REPEATS = 10  # queued back to back, as in training, where the host runs ahead of the device


def check_kernels(device: str, folder: Path) -> Checks:
    for rule in OPTIMIZERS:
        yield rule, partial(_against_foreach, rule, device)


def check_step_times(device: str, folder: Path) -> Checks:
    for name in _CONTESTS:
        yield f"{name} on {_MODELS[device]}", partial(_step_time, name, device)
    for name, layout in LAYOUTS.items():
        yield f"Python's time, {name}", partial(_python_time, layout, device)


def _weights(model: str, device: str) -> list[Tensor]:
    """With gradients, and the same at every call."""
    with torch.device("meta"):
        shapes = [param.shape for param in timm.create_model(model).parameters()]
    torch.manual_seed(0)
    weights = [torch.randn(shape, device=device) for shape in shapes]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    return weights


def _against_foreach(rule: str, device: str) -> str:
    """The kernels' own check in each dtype, then some steps on a ResNet that may not wait."""
    where = torch.empty(0, device=device).device
    kernels = kernels_of(rule, where)
    for problem in map(kernel_problem, kernels):
        require(problem is None, str(problem))
    ends = []
    for backend in ("fused", "foreach"):
        weights = _weights("resnet18", device)
        optimizer = OPTIMIZERS[rule][0](weights, lr=0.01, weight_decay=0.01, backend=backend)
        optimizer.step()
        _without_waiting(optimizer.step, device)
        ends.append(torch.cat([weight.flatten() for weight in weights]))
    error = (ends[0] - ends[1]).abs().max().item()
    return require(
        error <= 1e-4, f"{len(kernels)} dtypes agree; on a ResNet-18, within {error:.0e}"
    )


def _without_waiting(step: Callable[[], Any], device: str) -> None:
    set_mode = torch.cuda.set_sync_debug_mode if device == "cuda" else str
    set_mode("error")
    try:
        for _ in range(4):
            step()
    finally:
        set_mode("default")


def _step_time(name: str, device: str) -> str:
    def repeated(step: Callable[[], Any]) -> None:
        for _ in range(_REPEATS):
            step()
        torch.get_device_module(device).synchronize()

    ours, torchs, words = _CONTESTS[name]
    weights, settings = _weights(_MODELS[device], device), {"lr": 1e-4, "weight_decay": 1e-4}
    source, target = torch.zeros(2, sum(weight.numel() for weight in weights), device=device)
    peer = torchs(weights, fused=True, **settings)
    steps = {
        "fused": ours(weights, backend="fused", **settings).step,
        "foreach": ours(weights, backend="foreach", **settings).step,
        f"torch's fused {type(peer).__name__}": peer.step,
        "copy": partial(target.copy_, source),
    }
    seconds = median_seconds({key: partial(repeated, step) for key, step in steps.items()}, 3)
    copying = 2 * source.nbytes * _REPEATS / seconds.pop("copy")
    share = words * source.nbytes * _REPEATS / seconds["fused"] / copying
    times = ", ".join(f"{key} {1e3 * value / _REPEATS:.2f} ms" for key, value in seconds.items())
    return f"{times}; {share:.0%} of a copy's {copying / 1e9:,.0f} GB/s"


def _python_time(layout: tuple[str, float | None], device: str) -> str:
    seconds = python_seconds(layout, device, rounds=50)
    peer = seconds.pop("AdamW")
    shares = ", ".join(f"{name} {value / peer:.2f}" for name, value in seconds.items())
    return f"{shares} of torch's fused AdamW ({1e6 * peer:.0f} µs)"
