"""One optimizer step beside the fastest peers, in float32."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pytorch_optimizer
import timm.optim
import torch
from lightly.utils.lars import LARS as LightlyLARS

from benchmarks.common import against, median_seconds, print_machine, print_table
from benchmarks.step_overhead import LAYOUTS, python_seconds
from toolkit.optim import LAMB, LARS, Adamax, LaProp, LARSWrapper

Shapes = Sequence[Sequence[int]]
Factory = Callable[..., torch.optim.Optimizer]
SETTINGS = {"lr": 1e-3, "weight_decay": 1e-4}

FUSED_SGD = partial(torch.optim.SGD, momentum=0.9, fused=True)
FUSED_ADAMW = partial(torch.optim.AdamW, fused=True)
TIMM_LARS = partial(timm.optim.Lars, momentum=0.9)
TIMM_LAMB = partial(timm.optim.Lamb, max_grad_norm=None)
# Ours, its peers, the speed-up to reach, torch's fused step, and the slow-down to stay within.
CONTESTS: dict[str, tuple[Factory, dict[str, Factory], float, Factory, float]] = {
    "LARS": (
        partial(LARS, exclude_bias_n_norm=False),
        {
            "timm": TIMM_LARS,
            "lightly": partial(LightlyLARS, momentum=0.9),
            "pytorch_optimizer": partial(pytorch_optimizer.LARS, momentum=0.9),
        },
        3,
        FUSED_SGD,
        1.4,
    ),
    "LaProp": (
        LaProp,
        {"timm": timm.optim.LaProp, "pytorch_optimizer": pytorch_optimizer.LaProp},
        3.5,
        FUSED_ADAMW,
        1.0,
    ),
    "Adamax": (
        Adamax,
        {"torch": torch.optim.Adamax, "torch foreach": partial(torch.optim.Adamax, foreach=True)},
        3.5,
        FUSED_ADAMW,
        1.0,
    ),
    "cautious LaProp": (
        partial(LaProp, caution=True),
        {"timm": partial(timm.optim.LaProp, caution=True)},
        4,
        FUSED_ADAMW,
        1.6,
    ),
    "LAMB": (
        partial(LAMB, exclude_bias_n_norm=False),
        {"timm": TIMM_LAMB, "pytorch_optimizer": pytorch_optimizer.Lamb},
        4,
        FUSED_ADAMW,
        1.6,
    ),
}
FIRST_STEP = """
import time, torch, torchvision
from toolkit.optim import LARS
params = list(torchvision.models.resnet50().parameters())
for param in params: param.grad = torch.ones_like(param)
optimizer = LARS(params, lr=0.1)
start = time.perf_counter(); optimizer.step(); print(time.perf_counter() - start)
"""


def shapes_of(model: str) -> Shapes:
    with torch.device("meta"):
        return [param.shape for param in timm.create_model(model).parameters()]


def stepper(factory: Factory, shapes: Shapes, device: str = "cpu") -> Callable[[], Any]:
    params = [torch.nn.Parameter(torch.rand(shape, device=device) - 0.5) for shape in shapes]
    for param in params:
        param.grad = torch.rand_like(param) - 0.5
    if factory is TIMM_LARS:
        return _with_gradients_restored(factory(params, **SETTINGS), params)
    return factory(params, **SETTINGS).step


def _with_gradients_restored(optimizer: torch.optim.Optimizer, params: list[Any]) -> Any:
    """timm's LARS scales gradients in place; left so, they would fade to slow denormals."""
    originals = [param.grad.clone() for param in params]
    step = partial(optimizer.step)
    step.prepare = lambda: torch._foreach_copy_([p.grad for p in params], originals)  # type: ignore[attr-defined]
    return step


def race(name: str, shapes: Shapes, rounds: int, fused: bool = True) -> dict[str, float]:
    ours, peers, _, torch_fused, _ = CONTESTS[name]
    factories = {"ours": ours, **peers} | ({"fused": torch_fused} if fused else {})
    return median_seconds({k: stepper(f, shapes) for k, f in factories.items()}, rounds)


def best_peer(name: str, seconds: dict[str, float]) -> str:
    return min(CONTESTS[name][1], key=seconds.__getitem__)


def models(rounds: int) -> None:
    rows = []
    for title, model in (("ResNet-50", "resnet50"), ("ViT-S", "vit_small_patch16_224")):
        for name, (_, _, speed_up, _, slow_down) in CONTESTS.items():
            seconds = race(name, shapes_of(model), rounds)
            peer, ours = best_peer(name, seconds), seconds["ours"]
            rows.append([
                f"{name}, {title}",
                f"{1e3 * ours:.1f}",
                f"{1e3 * seconds[peer]:.1f} ({peer})",
                against(seconds[peer] / ours, at_least=speed_up),
                against(ours / seconds["fused"], at_most=slow_down),
            ])  # fmt: skip
    print_table(["Step", "ms", "Fastest eager peer, ms", "Speed-up", "Time / torch's fused"], rows)


def overhead(rounds: int) -> None:
    rows = []
    for title, groups in LAYOUTS.items():
        seconds = python_seconds(groups, "cpu", 10 * rounds)
        adamw = seconds.pop("AdamW")
        ratios = [against(ours / adamw, at_most=0.6) for ours in seconds.values()]
        rows.append([title, f"{1e3 * adamw:.2f}", *ratios])
    print_table(["Tiny tensors", "torch's fused AdamW, ms", *seconds], rows)


def extremes(rounds: int) -> None:
    resnet, rows = shapes_of("resnet50"), []
    for name, (ours, *_) in CONTESTS.items():
        row = [name]
        for shapes in ([(4, 4)] * 5000, [(10_000, 10_000)]):
            seconds = race(name, shapes, rounds=1, fused=False)
            row.append(against(seconds[best_peer(name, seconds)] / seconds["ours"], at_least=1))
        jobs = {"one": stepper(ours, resnet), "ten": stepper(ours, [*resnet] * 10)}
        seconds = median_seconds(jobs, rounds=5)
        row.append(f"{seconds['ten'] / seconds['one']:.1f}")
        share = allocated(jobs["one"]) / sum(4 * torch.Size(shape).numel() for shape in resnet)
        rows.append([*row, against(100 * share, at_most=2)])
        del jobs
    headings = ["Speed-up, 5,000 tiny tensors", "Speed-up, one of 100M", "Time at 10 x ResNet-50"]
    print_table(["Step", *headings, "Allocated, % of weights"], rows)


def allocated(step: Callable[[], Any]) -> int:
    """Bytes: all that torch allocates in a step, and the peak of Python and NumPy."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    tracemalloc.start()
    step()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak + sum(max(event.self_cpu_memory_usage, 0) for event in profile.events() or ())


def others(rounds: int) -> None:
    def wrapped(backend: Any, params: Any, **settings: Any) -> LARSWrapper:
        return LARSWrapper(FUSED_SGD(params, **settings), backend=backend)

    shapes = shapes_of("resnet50")
    jobs = {b: stepper(partial(wrapped, b), shapes) for b in ("fused", "foreach")}
    seconds = median_seconds(jobs, rounds)
    rows = [
        [f"LARSWrapper around fused SGD, {b}, ms", f"{1e3 * s:.1f}"] for b, s in seconds.items()
    ]
    with tempfile.TemporaryDirectory() as cache:
        command, variables = [sys.executable, "-c", FIRST_STEP], {"NUMBA_CACHE_DIR": cache}
        for state, limit, runs in (("cold", 5, 1), ("warm", 1, 5)):
            first = statistics.median(
                float(subprocess.check_output(command, env=os.environ | variables))
                for _ in range(runs)
            )
            rows.append([f"First LARS step, {state} cache, s", against(first, at_most=limit)])
    print_table(["ResNet-50", "Figure"], rows)


def compiled(rounds: int) -> None:
    rows = []
    for title, model in (("ResNet-50", "resnet50"), ("ViT-S", "vit_small_patch16_224")):
        shapes, start = shapes_of(model), time.monotonic()
        eager: Any = stepper(TIMM_LARS, shapes)
        eager()
        peer: Any = partial(torch.compile(eager.func))
        peer.prepare = eager.prepare
        peer()
        compiling = time.monotonic() - start
        seconds = median_seconds(
            {"ours": stepper(CONTESTS["LARS"][0], shapes), "peer": peer}, rounds
        )
        times = [f"{1e3 * seconds[side]:.1f}" for side in ("ours", "peer")]
        speed_up = against(seconds["peer"] / seconds["ours"], at_least=1.15)
        rows.append([title, *times, f"{compiling:.0f}", speed_up])
    print_table(["LARS", "ms", "timm compiled, ms", "Compiling, s", "Speed-up"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (models, overhead, extremes, others, compiled)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    print_machine()
    for name in args.only:
        parts[name](args.rounds)


if __name__ == "__main__":
    main()
