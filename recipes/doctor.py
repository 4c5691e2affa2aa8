"""`layerwise doctor`: what is installed, which devices work, and which backend is faster there.

It must run where the rest does not, so it imports late and reports what fails.
"""

import platform
import statistics
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module, metadata
from typing import Any, NamedTuple

_PACKAGES = (
    *("layerwise", "torch", "torchvision", "lightning", "timm", "numba", "triton"),
    *("numpy", "pillow", "jsonargparse"),
)
# Whole and partial blocks, a vector and a scalar.
_CHECKED_SHAPES = [(300, 257), (64, 3, 3, 3), (129,), ()]
_TOLERANCE = 1e-4  # of the update's norm


class _Result(NamedTuple):
    failure: str | None
    fused_seconds: float = 0.0
    foreach_seconds: float = 0.0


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
    """The device, its description and its problem. Cards of one kind are listed once."""
    import torch

    from recipes.run.hardware import cuda_problem

    cpu = f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    found: list[tuple[str, str, str | None]] = [("cpu", cpu, None)]
    cards: dict[tuple[str, str | None], list[int]] = {}
    for index in range(torch.cuda.device_count()):
        problem = cuda_problem(index) or _failure_of(partial(_add_on, f"cuda:{index}"))
        name = torch.cuda.get_device_name(index) if torch.cuda.is_available() else "GPU"
        cards.setdefault((name, problem), []).append(index)
    for (name, problem), indices in cards.items():
        build = f"CUDA {torch.version.cuda}" if torch.version.cuda else f"ROCm {torch.version.hip}"
        found.append((f"cuda:{indices[0]}", f"{len(indices)} x {name}, {build}", problem))
    if torch.backends.mps.is_available():
        found.append(("mps", "Apple GPU", _failure_of(partial(_add_on, "mps"))))
    if not cards:
        print(
            "torch finds no CUDA card"
            + ("" if torch.version.cuda else ": it is built without CUDA")
        )
    return found


def _add_on(device: str) -> None:
    import torch

    torch.ones(1, device=device).add_(1).item()


def _kernels() -> dict[str, Callable[..., Any]]:
    """An optimizer for each fused kernel."""
    import torch

    from toolkit.optim import LAMB, LARS, Adamax, LaProp, LARSWrapper

    def wrapper(params: Any, backend: Any, **settings: Any) -> LARSWrapper:
        return LARSWrapper(torch.optim.SGD(params, **settings), eta=1, backend=backend)

    lars = partial(LARS, trust_coefficient=1)
    return {
        "LARS": lars,
        "LARS, simclr_popular": partial(lars, variant="simclr_popular"),
        "LARSWrapper": wrapper,
        "LAMB": LAMB,
        "LaProp": LaProp,
        "LaProp, cautious": partial(LaProp, caution=True),
        "Adamax": Adamax,
    }


def _examine(device: str, name: str) -> tuple[str, list[str]]:
    """Check and time each kernel. Returns a line for the summary, and the failures."""
    kind = device.partition(":")[0]
    compiler = {"cpu": "numba", "cuda": "triton"}.get(kind)
    if compiler is None or (kind == "cuda" and _version(compiler) == "none"):
        return f"{device} ({name}): works, with the foreach backend only", []
    print(f"\n{device} ({name}): a step on the tensors of a small ViT, in ms")
    print(f"  {'':<22}{'fused':>8}{'foreach':>9}")
    results = {}
    for title, optimizer in _kernels().items():
        result = results[title] = _race(optimizer, device)
        times = f"{1e3 * result.fused_seconds:8.2f}{1e3 * result.foreach_seconds:9.2f}  agree"
        print(f"  {title:<22}{f'FAILS: {result.failure}' if result.failure else times}", flush=True)

    failed = [title for title, result in results.items() if result.failure]
    if failed:
        failure = (
            f"on {device}, {'; '.join(failed)} failed, first with {results[failed[0]].failure}"
        )
        return f"{device} ({name}): use {_setting('foreach')}", [failure]
    gain = statistics.geometric_mean(r.foreach_seconds / r.fused_seconds for r in results.values())
    faster = "fused" if gain > 1 else "foreach"
    default = " (the default here)" if faster == _default_backend(kind) else ""
    verdict = f"all {len(results)} kernels agree with foreach, at {gain:.1f} x its speed"
    return f"{device} ({name}): {verdict}. Use {_setting(faster)}{default}", []


def _setting(backend: str) -> str:
    return f'backend="{backend}", or --model.optimization.optimizer.backend {backend}'


def _default_backend(kind: str) -> str:
    from toolkit.optim import default_backend

    return default_backend(kind)


def _race(optimizer: Callable[..., Any], device: str) -> _Result:
    results: list[_Result] = []

    def compare() -> None:
        error = _disagreement(optimizer, device)
        if not error < _TOLERANCE:
            results.append(_Result(f"its update differs from foreach's by {error:.1e} of its norm"))
        else:
            seconds = (_seconds(optimizer, device, backend) for backend in ("fused", "foreach"))
            results.append(_Result(None, *seconds))

    failure = _failure_of(compare)
    return _Result(failure) if failure else results[0]


def _stepper(optimizer: Callable[..., Any], shapes: Any, device: str, backend: str) -> Any:
    import torch

    generator = torch.Generator().manual_seed(0)
    params = [torch.rand(shape, generator=generator).to(device) for shape in shapes]
    for param in params:
        param.grad = (torch.rand(param.shape, generator=generator) - 0.5).to(device)
    return params, optimizer(params, lr=0.05, weight_decay=0.01, backend=backend).step


def _disagreement(optimizer: Callable[..., Any], device: str) -> float:
    import torch

    updates = []
    for backend in ("fused", "foreach"):
        params, step = _stepper(optimizer, _CHECKED_SHAPES, device, backend)
        before = [param.clone() for param in params]
        for _ in range(3):
            step()
        updates.append([param - old for param, old in zip(params, before, strict=True)])
    errors = [(ours - plain).norm() / plain.norm() for ours, plain in zip(*updates, strict=True)]
    return torch.stack(errors).max().item()


def _seconds(optimizer: Callable[..., Any], device: str, backend: str) -> float:
    import torch

    width = 192 if device == "cpu" else 384
    block = [(rows * width, width) for rows in (3, 1, 4, 4)] + [(width,)] * 8
    _, step = _stepper(optimizer, block * 12, device, backend)
    times = []
    for _ in range(7):
        start = time.perf_counter()
        step()
        torch.get_device_module(torch.device(device)).synchronize(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])
