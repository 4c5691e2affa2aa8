"""cifar10/fast beside cifar10/simclr_small: whole runs, as `layerwise fit` makes them."""

import argparse
import multiprocessing
import tempfile
import time
from functools import partial

import torch

from benchmarks.common import against, print_machine, print_table
from benchmarks.recipe_runs import run_recipe

CONFIGS = ("cifar10/simclr_small", "cifar10/fast")


def minutes_and_accuracy(overrides: list[str], threads: int, config: str) -> tuple[float, float]:
    torch.set_num_threads(threads)
    with tempfile.TemporaryDirectory() as folder:
        start = time.monotonic()
        metrics = run_recipe(
            [f"--config={config}", f"--trainer.default_root_dir={folder}", *overrides]
        )
        return (time.monotonic() - start) / 60, 100 * metrics["val/knn_top1"][-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", default="cifar10", help="a folder, or the name of a data set")
    args, overrides = parser.parse_known_args()
    print_machine()
    # At the same time, on half of the cores each, so that a slow spell of the machine hits both.
    threads = max(torch.get_num_threads() // 2, 1)
    job = partial(minutes_and_accuracy, [f"--data.root={args.root}", *overrides], threads)
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        (limit, small), (minutes, fast) = pool.map(job, CONFIGS, 1)
    rows = [
        [CONFIGS[0], f"{limit:.2f}", f"{small:.2f}"],
        [CONFIGS[1], against(minutes, at_most=round(limit, 2)), against(fast, at_least=68)],
    ]
    print_table(["Config", "Minutes", "kNN, %"], rows)


if __name__ == "__main__":
    main()
