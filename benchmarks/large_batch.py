"""Test accuracy against batch size: a small MLP, all of Fashion-MNIST, a fixed number of epochs."""

import argparse
import contextlib
import io
import multiprocessing
import statistics
import time
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from matplotlib.figure import Figure
from torch import Tensor, nn

from benchmarks.common import FIGURES, print_table, quiet_trainer
from recipes.data.fashion_mnist.cut import DEBIAN, read_split
from toolkit import Optimization, OptimizerMixin, WarmupCosine
from toolkit.optim import LAMB, LARS, Adamax, LaProp, Muon

BATCHES = (256, 1024, 4096, 15_000)
EPOCHS, WARMUP_EPOCHS, TRIALS, SEEDS = 10, 2, 6, (1, 2, 3)
HELD_OUT = 10_000
DIVERGED_BELOW = 20  # percent; chance is 10
NETWORKS = {"plain": nn.Identity, "batchnorm": nn.BatchNorm1d}
_LARS = partial(LARS, trust_coefficient=0.1, weight_decay=1e-4)
# The optimizer, the lr that its search starts from, and whether biases and norms are excluded.
CONTENDERS: dict[str, tuple[Any, float, bool]] = {
    "SGD": (partial(torch.optim.SGD, momentum=0.9, weight_decay=1e-4), 0.4, True),
    "LARS": (_LARS, 0.4, True),
    "LAMB": (partial(LAMB, weight_decay=1e-2), 0.05, True),
    "LaProp": (partial(LaProp, weight_decay=1e-2), 0.02, True),
    "Adamax": (partial(Adamax, weight_decay=1e-2), 0.02, True),
    "Muon": (partial(Muon, weight_decay=1e-2), 0.02, True),
    "LARS, no exclusion": (_LARS, 0.4, False),
    "LaProp, cautious": (partial(LaProp, weight_decay=1e-2, caution=True), 0.02, True),
}


class Classifier(OptimizerMixin, LightningModule):
    def __init__(self, optimization: Optimization, network: str) -> None:
        super().__init__()
        norm = NETWORKS[network]
        hidden = [(nn.Linear(n, 128), norm(128), nn.ReLU()) for n in (784, 128, 128)]
        self.net = nn.Sequential(*(part for layer in hidden for part in layer), nn.Linear(128, 10))
        self.optimization = optimization

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])


class Shuffled:
    def __init__(self, images: Tensor, labels: Tensor, batch_size: int) -> None:
        self.images, self.labels, self.batch_size = images, labels, batch_size

    def __len__(self) -> int:
        return -(-len(self.images) // self.batch_size)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for rows in torch.randperm(len(self.images)).split(self.batch_size):
            yield self.images.index_select(0, rows), self.labels[rows]


@cache
def load(folder: Path, split: str) -> tuple[Tensor, Tensor]:
    images, labels = map(torch.from_numpy, read_split(folder, split))
    return (images.flatten(1) / 255 - 0.286) / 0.353, labels.long()


def accuracy(
    folder: Path, network: str, name: str, batch: int, lr: float, seed: int | None
) -> float:
    """With no seed, a tuning run, scored on held-out training images."""
    images, labels = load(folder, "train")
    if seed is None:
        scored = images[-HELD_OUT:], labels[-HELD_OUT:]
        images, labels = images[:-HELD_OUT], labels[:-HELD_OUT]
    else:
        scored = load(folder, "t10k")
    torch.manual_seed(seed or 0)
    optimizer, _, exclude = CONTENDERS[name]
    schedule = WarmupCosine(warmup_epochs=WARMUP_EPOCHS)
    model = Classifier(
        Optimization(partial(optimizer, lr=lr), schedule, exclude_bias_and_norm=exclude), network
    )
    with contextlib.redirect_stdout(io.StringIO()):
        trainer = quiet_trainer(max_epochs=EPOCHS, accelerator="cpu")
        trainer.fit(model, Shuffled(images, labels, batch))
    with torch.no_grad():
        return 100 * (model.net.eval()(scored[0]).argmax(1) == scored[1]).float().mean().item()


def tune_and_test(folder: Path, network: str, name: str, batch: int) -> tuple[float, list[float]]:
    """Try lrs 4 times apart until the best has a neighbour on each side, then 2 times apart."""
    torch.set_num_threads(1)
    start, scores = CONTENDERS[name][1], {}
    best = 0
    for _ in range(TRIALS):
        steps = (0, 2, -2, 1, -1, 3, -3, 4, -4) if best % 2 == 0 else (1, -1, 2, -2, 3, -3, 4, -4)
        power = next(best + step for step in steps if best + step not in scores)
        scores[power] = accuracy(folder, network, name, batch, start * 2**power, seed=None)
        best = max(scores, key=scores.__getitem__)
        if scores[best] < DIVERGED_BELOW:
            best = min(scores)
    lr = start * 2**best
    tested = [accuracy(folder, network, name, batch, lr, seed) for seed in SEEDS]
    tried = {f"{start * 2**power:g}": round(scores[power], 1) for power in sorted(scores)}
    print(
        f"{name}, batch {batch}: held out {tried}, test {statistics.mean(tested):.1f}", flush=True
    )
    return lr, tested


def plot(network: str, results: dict[tuple[str, int], tuple[float, list[float]]]) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name in dict.fromkeys(name for name, _ in results):
        runs = [results[name, batch][1] for batch in BATCHES]
        means, spreads = [list(map(f, runs)) for f in (statistics.mean, statistics.stdev)]
        axes.errorbar(BATCHES, means, spreads, fmt="o--" if "," in name else "o-", label=name)
    axes.set(xscale="log", xlabel="batch size", ylabel="test accuracy, %")
    axes.set_xticks(BATCHES, [f"{batch:,}" for batch in BATCHES])
    axes.minorticks_off()
    axes.legend()
    figure.savefig(FIGURES / f"large_batch_{network}.png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DEBIAN, help="folder of the four .gz files")
    parser.add_argument("--network", choices=NETWORKS, default="plain")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--processes", type=int, default=2)
    args = parser.parse_args()
    start, cells = time.monotonic(), [(n, b) for b in reversed(BATCHES) for n in args.only]
    with multiprocessing.get_context("spawn").Pool(args.processes) as pool:
        outcomes = pool.starmap(partial(tune_and_test, args.data, args.network), cells, chunksize=1)
    results = dict(zip(cells, outcomes, strict=True))

    def cell(lr: float, runs: list[float]) -> str:
        return f"{statistics.mean(runs):.1f} ± {statistics.stdev(runs):.1f} ({lr:.2g})"

    rows = [[name, *(cell(*results[name, batch]) for batch in BATCHES)] for name in args.only]
    print_table(["Test accuracy, % (lr)", *(f"{batch:,}" for batch in BATCHES)], rows)
    if set(args.only) == set(CONTENDERS):
        plot(args.network, results)
    print(f"\n{(time.monotonic() - start) / 60:.1f} minutes")


if __name__ == "__main__":
    main()
