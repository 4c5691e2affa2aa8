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
from benchmarks.lightly_simclr import LightlySimCLR, lightly_loader, recipe
from benchmarks.training_speed import ours, peer, peer_layouts
from recipes.allocator import keep_freed_memory
from recipes.fit import RecipeCLI
from toolkit.callbacks import KNNMonitor

SNAPSHOTS = 6
SHORT_SHARE = 0.36  # of lightly's time, for a run of ours with a schedule of that length
Curve = list[tuple[float, float]]


class Snapshots(Callback):
    def __init__(self) -> None:
        self.taken: list[tuple[float, Any]] = []

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.start = time.monotonic()

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any, **__: Any) -> None:
        if trainer.global_step * SNAPSHOTS >= (len(self.taken) + 1) * trainer.max_steps:
            minutes = (time.monotonic() - self.start) / 60
            self.taken.append((minutes, copy.deepcopy(module.backbone.state_dict())))


def curve(cli: RecipeCLI, model: Any, steps: int, threads: int, **data: Any) -> Curve:
    cores = torch.get_num_threads()
    torch.set_num_threads(threads)
    trainer = quiet_trainer(
        accelerator="cpu", max_steps=steps, limit_val_batches=0, callbacks=[copies := Snapshots()]
    )
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.fit(model, **data)
    torch.set_num_threads(cores)
    knn = KNNMonitor(cli.datamodule.bank_dataloader, cli.datamodule.val_dataloader)
    points = []
    for minutes, weights in copies.taken:
        model.backbone.load_state_dict(weights)
        points.append((minutes, 100 * knn.measure(trainer, model)["val/knn_top1"]))
    print(f"{steps} steps:", *(f"{m:.1f} min {value:.1f}%," for m, value in points), flush=True)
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

    def steps_in(minutes: float, rate: float) -> int:
        return round(60 * minutes * rate / data.batch_size)

    rates = {layout: peer(cli, 30, *layout) for layout in peer_layouts(cores)}
    threads, workers = best = max(rates, key=rates.__getitem__)
    print(f"lightly is fastest with {threads} threads and {workers} workers")
    lengths = {
        "layerwise": cli.config.trainer.max_epochs * (len(data.splits.train) // data.batch_size),
        "layerwise, short": steps_in(SHORT_SHARE * args.minutes, ours(cli, 60, cores, True)),
    }
    curves = {}
    for name, steps in lengths.items():
        cli.model.load_state_dict(untrained)
        curves[name] = curve(cli, cli.model, steps, cores, datamodule=data)
    cli.model.load_state_dict(untrained)
    steps = steps_in(args.minutes, rates[best])
    loader = lightly_loader(cli, workers)
    theirs = curve(cli, LightlySimCLR(cli, steps), steps, threads, train_dataloaders=loader)

    # The steps were planned from a brief trial, so the run may not end on time.
    their_minutes = min(args.minutes, theirs[-1][0])
    goal = float(np.interp(their_minutes, *np.array(theirs).T))
    share = min(minutes_to(goal, points) for points in curves.values()) / their_minutes
    curves["lightly's parts"] = theirs
    rows = [[name, *(f"{x:.1f}" for x in points[-1])] for name, points in curves.items()]
    print_table(["Run", "Minutes", "kNN, %"], rows)
    print(f"\nlightly after {their_minutes:.1f} minutes: {goal:.1f}%")
    print(f"Share of that time to reach it: {against(share, at_most=0.4)}")
    plot(curves, goal)


if __name__ == "__main__":
    main()
