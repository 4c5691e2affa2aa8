"""examples/patch_network.py beside cifar10/fast: whole runs, each in a process of its own."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

from benchmarks.common import against, print_machine, print_table
from recipes.run.metrics import read_metrics

EXAMPLE = Path(__file__).parents[1] / "examples/patch_network.py"


def minutes_and_accuracy(threads: int, words: list[str]) -> tuple[float, float]:
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    with tempfile.TemporaryDirectory() as folder:
        start = time.monotonic()
        subprocess.run([sys.executable, *words], cwd=folder, env=environment, check=True)
        minutes = (time.monotonic() - start) / 60
        (run,) = Path(folder, "runs").iterdir()
        _, accuracies = read_metrics([(str(run), None)])["val/knn_top1"]
    return minutes, 100 * accuracies[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, required=True, help="CIFAR-10's train/ and test/")
    root = str(parser.parse_args().root.resolve())
    print_machine()
    fast = ["-m", "recipes.cli", "fit", "--config=cifar10/fast", f"--data.root={root}"]
    # At the same time, on half of the cores each, so that a slow spell of the machine hits both.
    job = partial(minutes_and_accuracy, max(torch.get_num_threads() // 2, 1))
    with ThreadPoolExecutor(2) as pool:
        (limit, accuracy), ours = pool.map(job, [fast, [str(EXAMPLE), root]])
    rows = [
        ["cifar10/fast", f"{limit:.2f}", f"{accuracy:.2f}"],
        [
            EXAMPLE.name,
            against(ours[0], at_most=round(limit / 2, 2)),
            against(ours[1], at_least=70),
        ],
    ]
    print_table(["Run", "Minutes", "kNN, %"], rows)


if __name__ == "__main__":
    main()
