"""Images per second of cifar10/simclr_small: beside lightly's parts, and with no data work."""

import argparse
import contextlib
import io
import statistics
import time
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from torch.utils.data import DataLoader

from benchmarks.common import against, print_machine, print_table, quiet_trainer
from benchmarks.lightly_simclr import LightlySimCLR, lightly_loader, recipe
from recipes.cli import RecipeCLI
from recipes.process.allocator import keep_freed_memory

WARMUP_STEPS = 5  # which also empty the workers' queues


class Clock(Callback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self.times.append(time.perf_counter())


def rate(cli: RecipeCLI, steps: int, model: LightningModule, threads: int, **data: Any) -> float:
    torch.set_num_threads(threads)
    trainer = quiet_trainer(
        accelerator="cpu",
        max_steps=WARMUP_STEPS + steps,
        limit_val_batches=0,
        callbacks=[clock := Clock()],
    )
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.fit(model, **data)
    return steps * cli.datamodule.batch_size / (clock.times[-1] - clock.times[WARMUP_STEPS - 1])


def ours(cli: RecipeCLI, steps: int, threads: int, with_data: bool) -> float:
    data = cli.datamodule
    if with_data:
        return rate(cli, steps, cli.model, threads, datamodule=data)
    pixels, labels = data.splits.train.pixels[: data.batch_size], data.splits.train.labels
    batches: Any = [
        ([view(pixels) for view in data.images.plan.views], labels[: data.batch_size])
    ] * 1000
    data.train_dataloader = lambda: DataLoader(batches, batch_size=None)
    cli.model.optimization.batch_size = data.batch_size
    try:
        return rate(cli, steps, cli.model, threads, datamodule=data)
    finally:
        del data.train_dataloader


def peer(cli: RecipeCLI, steps: int, threads: int, workers: int) -> float:
    model = LightlySimCLR(cli, minutes=10)
    return rate(cli, steps, model, threads, train_dataloaders=lightly_loader(cli, workers))


def peer_layouts(cores: int) -> list[tuple[int, int]]:
    """Threads and loader workers."""
    return list(dict.fromkeys([(cores, 0), (cores, 1), (1, 1), (1, cores)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", default="fashion-mnist-10k", help="cifar10, or a folder of it")
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--rounds", type=int, default=3)
    args, overrides = parser.parse_known_args()
    keep_freed_memory()
    print_machine()
    cli, cores = recipe(args.root, "--model.probe=false", *overrides), torch.get_num_threads()
    jobs = {
        "ours": partial(ours, cli, args.steps, cores, with_data=True),
        "ours, no data work": partial(ours, cli, args.steps, cores, with_data=False),
    }
    for threads, workers in peer_layouts(cores):
        name = f"lightly, {threads} threads, {workers} workers"
        jobs[name] = partial(peer, cli, args.steps, threads, workers)
    measured = defaultdict(list)
    for _ in range(args.rounds):
        for name, job in jobs.items():
            measured[name].append(job())
    rates = {name: statistics.median(values) for name, values in measured.items()}
    best = max(value for name, value in rates.items() if name.startswith("lightly"))
    rows = [[name, f"{value:,.0f}"] for name, value in rates.items()]
    rows.append(["ours / lightly at its best", against(rates["ours"] / best, at_least=2.5)])
    ceiling = rates["ours, no data work"]
    rows.append(["ours / no data work", against(rates["ours"] / ceiling, at_least=0.9)])
    print_table([f"SimCLR on {args.root}", "Images per second"], rows)


if __name__ == "__main__":
    main()
