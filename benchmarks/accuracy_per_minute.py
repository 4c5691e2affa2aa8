"""kNN accuracy against training time: cifar10/simclr_small beside lightly's parts.

Weights are copied along the way and scored afterwards, so that scoring is in neither's time.
"""

import argparse
import contextlib
import copy
import io
import time
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from matplotlib.figure import Figure

from benchmarks.common import FIGURES, against, print_machine, print_table, quiet_trainer
from benchmarks.lightly_simclr import LightlySimCLR, fastest_layout, lightly_loader, recipe
from recipes.cli import RecipeCLI
from recipes.process.allocator import keep_freed_memory
from toolkit.callbacks import KNNMonitor

SNAPSHOTS = 8
SHORT_SHARE = 0.38  # of lightly's time, for a run of ours with a schedule of that length
Curve = list[tuple[float, float]]


class Snapshots(Callback):
    """Spread evenly over a run of so many minutes, which they end, or else over its steps."""

    def __init__(self, minutes: float | None) -> None:
        self.minutes = minutes
        self.taken: list[tuple[float, Any]] = []

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.start = time.monotonic()

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        minutes = (time.monotonic() - self.start) / 60
        done = minutes / self.minutes if self.minutes else trainer.global_step / trainer.max_steps
        if done * SNAPSHOTS >= len(self.taken) + 1:
            self.taken.append((minutes, copy.deepcopy(pl_module.backbone.state_dict())))
        trainer.should_stop = done >= 1


def curve(
    cli: RecipeCLI,
    model: Any,
    threads: int,
    steps: int = -1,
    limit: float | None = None,
    **data: Any,
) -> Curve:
    """Train for so many steps, or up to a limit in minutes."""
    cores = torch.get_num_threads()
    torch.set_num_threads(threads)
    copies = Snapshots(limit)
    trainer = quiet_trainer(
        accelerator="cpu", max_steps=steps, max_epochs=-1, limit_val_batches=0, callbacks=[copies]
    )
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.fit(model, **data)
    torch.set_num_threads(cores)
    knn = KNNMonitor(cli.datamodule.bank_dataloader, cli.datamodule.val_dataloader)
    points = []
    for minutes, weights in copies.taken:
        model.backbone.load_state_dict(weights)
        points.append((minutes, 100 * knn.measure(trainer, model)["val/knn_top1"]))
    progress = ", ".join(f"{minutes:.1f} min {value:.1f}%" for minutes, value in points)
    print(f"{trainer.global_step} steps: {progress}", flush=True)
    return points


def minutes_to(goal: float, points: Curve) -> float:
    minutes, accuracies = np.array(points).T
    return float(np.interp(goal, np.maximum.accumulate(accuracies), minutes, right=np.inf))


def plot(curves: dict[str, Curve], goal: float) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, points in curves.items():
        axes.plot(*zip(*points, strict=True), "o-", label=name)
    axes.axhline(goal, color="grey", linestyle=":")
    axes.set(xlabel="minutes of training", ylabel="kNN top-1, %", xlim=(0, None))
    axes.legend()
    figure.savefig(FIGURES / "accuracy_per_minute.png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", default="cifar10", help="a folder, or the name of a data set")
    parser.add_argument("--minutes", type=float, default=10, help="lightly's time")
    args, overrides = parser.parse_known_args()
    keep_freed_memory()
    print_machine()
    cli, cores = recipe(args.root, "--model.probe=false", *overrides), torch.get_num_threads()
    data, untrained = cli.datamodule, copy.deepcopy(cli.model.state_dict())

    def our_curve(steps: int) -> Curve:
        cli.model.load_state_dict(untrained)
        return curve(cli, cli.model, cores, steps, datamodule=data)

    threads, workers = fastest_layout(cli, cores)
    print(f"lightly is fastest with {threads} threads and {workers} workers")
    steps = cli.config.trainer.max_epochs * (len(data.splits.train) // data.batch_size)
    curves = {"layerwise": (full := our_curve(steps))}
    curves["layerwise, short"] = our_curve(round(steps * SHORT_SHARE * args.minutes / full[-1][0]))
    cli.model.load_state_dict(untrained)
    model, loader = LightlySimCLR(cli, args.minutes), lightly_loader(cli, workers)
    theirs = curve(cli, model, threads, limit=args.minutes, train_dataloaders=loader)

    goal = theirs[-1][1]
    share = min(minutes_to(goal, points) for points in curves.values()) / args.minutes
    curves["lightly's parts"] = theirs
    rows = [[name, *(f"{x:.1f}" for x in points[-1])] for name, points in curves.items()]
    print_table(["Run", "Minutes", "kNN, %"], rows)
    print(f"\nShare of lightly's time to reach its accuracy: {against(share, at_most=0.4)}")
    plot(curves, goal)


if __name__ == "__main__":
    main()
