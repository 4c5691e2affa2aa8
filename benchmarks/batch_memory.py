"""Memory and time of SimCLR at large batches. Each figure comes from a process of its own."""

import argparse
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from lightning.pytorch import Callback

from benchmarks.common import against, print_machine, print_table
from benchmarks.recipe_runs import run_recipe
from recipes.methods.simclr import nt_xent_loss


def peak_gigabytes(device: str) -> float:
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def now(device: str) -> float:
    torch.get_device_module(device).synchronize()
    return time.perf_counter()


class Clock(Callback):
    def __init__(self, device: str) -> None:
        self.device, self.times = device, [0.0]

    def on_train_start(self, *_: Any, **__: Any) -> None:
        self.times = [now(self.device)]

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self.times.append(now(self.device))


def training(root: str, device: str, batch: int, micro_batch: int | None) -> tuple[float, float]:
    """A whole `layerwise fit`: its peak memory, and the ms for each image of its fastest step."""
    steps = max(1024 // batch, 1) * (4 if device == "cuda" else 1)
    with tempfile.TemporaryDirectory() as folder:
        run_recipe([
            *("--config=cifar10/simclr_resnet18", f"--data.root={root}"),
            f"--data.global_batch_size={batch}",
            f"--model.micro_batch_size={micro_batch or 'null'}",
            *(f"--trainer.accelerator={device}", "--trainer.devices=1"),
            *(f"--trainer.max_steps={steps}", "--trainer.limit_val_batches=0"),
            f"--trainer.default_root_dir={folder}",
        ], clock := Clock(device))  # fmt: skip
    seconds = min(end - start for start, end in pairwise(clock.times))
    return peak_gigabytes(device), 1e3 * seconds / batch


def loss(device: str, batch: int) -> tuple[float, float]:
    """The memory that it and its gradient add, and their seconds."""
    first, second = (torch.randn(batch, 256, device=device, requires_grad=True) for _ in range(2))
    nt_xent_loss(first[:8], second[:8], temperature=0.2)
    before, start = peak_gigabytes(device), now(device)
    nt_xent_loss(first, second, temperature=0.2).backward()
    return peak_gigabytes(device) - before, now(device) - start


def apart(job: Callable[..., tuple[float, float]], *arguments: Any) -> tuple[float, float]:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(job, arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", default="cifar10", help="a folder, or the name of a data set")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--micro-batch", type=int, default=64)
    args = parser.parse_args()
    print_machine(args.device)
    memory, seconds = apart(loss, args.device, 32_768)
    row = ["32,768", against(memory, at_most=1.5), f"{seconds:.2f}"]
    print_table(["The loss and its gradient, batch", "GB added", "Seconds"], [row])

    plain_memory, plain_ms = apart(training, args.root, args.device, 256, None)
    memory, ms = apart(training, args.root, args.device, 4096, args.micro_batch)
    slowdown = against(ms / plain_ms, at_most=1.5)
    rows = [
        ["256", f"{plain_memory:.2f}", f"{plain_ms:.3g}", ""],
        [
            f"4,096 in micro-batches of {args.micro_batch}",
            against(memory, at_most=3),
            f"{ms:.3g}",
            slowdown,
        ],
    ]
    print_table(["ResNet-18, batch", "Peak, GB", "ms for each image", "Against 256"], rows)


if __name__ == "__main__":
    main()
