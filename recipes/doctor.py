"""`layerwise doctor`: what is installed, which devices work, and whether the kernels are right.

It must run where the rest does not, so it imports late and reports what fails.
"""

import platform
import statistics
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module, metadata
from typing import Any

_PACKAGES = (
    *("layerwise", "torch", "torchvision", "lightning", "timm", "numba", "triton"),
    *("numpy", "pillow", "jsonargparse"),
)


def doctor(require: str | None = None) -> bool:
    """Print a report. Returns whether all is well, and the `require`d kind of device works."""
    problems = [
        f"{name} does not import: {error}"
        for name in ("torch", "torchvision", "lightning", "timm", "jsonargparse")
        if (error := _failure_of(partial(import_module, name)))
    ]
    lines, usable = [], []
    if not any(problem.startswith("torch ") for problem in problems):
        for device, name, problem in _devices():
            if problem:
                problems.append(f"{device} ({name}) cannot be used: {problem}")
                continue
            usable.append(device.partition(":")[0])
            line, failures = _examine(device, name)
            lines.append(line)
            problems += failures
    if require and require not in usable:
        problems.append(f"there is no usable {require} device")

    print("\nFor a bug report:")
    print(f"  Python {platform.python_version()} on {platform.platform()}")
    print("  " + ", ".join(f"{name} {_version(name)}" for name in _PACKAGES))
    for line in [*lines, *(f"PROBLEM: {problem}" for problem in problems)]:
        print(f"  {line}")
    return not problems


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "none"


def _failure_of(action: Callable[[], Any]) -> str | None:
    try:
        action()
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return None


def _devices() -> list[tuple[str, str, str | None]]:
    """The device, its description and its problem. GPUs of one kind are listed once."""
    import torch

    from recipes.process.hardware import cuda_problem

    cpu = f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    found: list[tuple[str, str, str | None]] = [("cpu", cpu, None)]
    gpus: dict[tuple[str, str | None], list[int]] = {}
    for index in range(torch.cuda.device_count()):
        problem = cuda_problem(index) or _failure_of(partial(_add_on, f"cuda:{index}"))
        name = torch.cuda.get_device_name(index) if torch.cuda.is_available() else "GPU"
        gpus.setdefault((name, problem), []).append(index)
    for (name, problem), indices in gpus.items():
        build = f"CUDA {torch.version.cuda}" if torch.version.cuda else f"ROCm {torch.version.hip}"
        found.append((f"cuda:{indices[0]}", f"{len(indices)} x {name}, {build}", problem))
    if torch.backends.mps.is_available():
        found.append(("mps", "Apple GPU", _failure_of(partial(_add_on, "mps"))))
    if not gpus:
        print(
            "torch finds no CUDA GPU" + ("" if torch.version.cuda else ": it is built without CUDA")
        )
    return found


def _add_on(device: str) -> None:
    import torch

    torch.ones(1, device=device).add_(1).item()


def _examine(device: str, name: str) -> tuple[str, list[str]]:
    """Check and time each kernel. Returns a line for the summary, and the failures."""
    import torch

    from toolkit.optim.engine.backends import KERNELS, kernel_problem, kernels_of
    from toolkit.optim.engine.self_check import OPTIMIZERS

    where = torch.device(device)
    if where.type not in KERNELS or (where.type == "cpu" and _version("numba") == "none"):
        return f"{device} ({name}): works, with the foreach backend only", []
    _, dtypes = KERNELS[where.type]
    titles = "".join(f"{str(dtype).removeprefix('torch.'):>10}" for dtype in dtypes)
    print(f"\n{device} ({name}): each kernel against foreach, and ms for a step of a small ViT")
    print(f"  {'':<16}{titles}{'fused':>8}{'foreach':>9}")
    failures: list[str] = []
    gains = []
    for rule, (optimizer, _) in OPTIMIZERS.items():
        problems = list(map(kernel_problem, kernels_of(rule, where)))
        failures += filter(None, problems)
        line = f"  {rule:<16}" + "".join(f"{'FAILS' if bad else 'agrees':>10}" for bad in problems)
        if not any(problems):
            fused, foreach = (_seconds(optimizer, device, each) for each in ("fused", "foreach"))
            line += f"{1e3 * fused:8.2f}{1e3 * foreach:9.2f}"
            gains.append(foreach / fused)
        print(line, flush=True)

    count = len(OPTIMIZERS) * len(dtypes)
    if failures:
        advice = 'use backend="foreach", or --model.optimization.optimizer.backend foreach'
        failure = f"on {device}, {len(failures)} of {count} kernels fail. First, {failures[0]}"
        return f"{device} ({name}): {advice}", [failure]
    gain = statistics.geometric_mean(gains)
    return (
        f"{device} ({name}): all {count} kernels agree with foreach, at {gain:.1f} x its speed",
        [],
    )


def _seconds(optimizer: Callable[..., Any], device: str, backend: str) -> float:
    import torch

    width = 192 if device == "cpu" else 384
    block = [(rows * width, width) for rows in (3, 1, 4, 4)] + [(width,)] * 8
    params = [torch.rand(shape, device=device) for shape in block * 12]
    for param in params:
        param.grad = torch.rand_like(param) - 0.5
    step, times = optimizer(params, lr=0.05, weight_decay=0.01, backend=backend).step, []
    for _ in range(7):
        start = time.perf_counter()
        step()
        torch.get_device_module(torch.device(device)).synchronize(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])
