"""The language model of examples/ with AdamW, with Muon, and with Muon on Polar Express.

One seed chooses each one's lr, and three other seeds are then scored.
"""

import argparse
import io
import runpy
import statistics
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from benchmarks.common import print_machine, print_table, silence_lightning
from toolkit.optim.engine import orthogonal

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples/language_model.py"))
SAFETY = 1.01
# Amsel et al. 2025, arXiv:2505.16932
POLAR_EXPRESS = [
    (a / SAFETY, b / SAFETY**3, c / SAFETY**5)
    for a, b, c in [
        (8.28721, -23.59589, 17.30039),
        (4.10706, -2.94785, 0.54484),
        (3.94869, -2.90890, 0.55182),
        (3.31842, -2.48849, 0.51005),
        (2.30065, -1.66890, 0.41881),
    ]
]
CONTENDERS = {
    "AdamW": ("adamw", orthogonal.COEFFICIENTS),
    "Muon": ("muon", orthogonal.COEFFICIENTS),
    "Muon, Polar Express": ("muon", POLAR_EXPRESS),
}


def loss(contender: str, lr: float, seed: int) -> float:
    name, coefficients = CONTENDERS[contender]
    with (
        mock.patch.object(orthogonal, "COEFFICIENTS", coefficients),
        redirect_stdout(io.StringIO()),
    ):
        return EXAMPLE["train"](partial(EXAMPLE["OPTIMIZERS"][name], lr=lr), seed=seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--lrs", type=float, nargs="+", default=[1e-3, 2e-3, 4e-3, 8e-3, 16e-3, 32e-3]
    )
    args = parser.parse_args()
    torch.set_num_threads(1)
    silence_lightning()
    print_machine()
    rows = []
    for contender in CONTENDERS:
        tried = {lr: loss(contender, lr, seed=0) for lr in args.lrs}
        print(contender, {lr: round(value, 3) for lr, value in tried.items()}, flush=True)
        lr = min(tried, key=tried.__getitem__)
        losses = [loss(contender, lr, seed) for seed in (1, 2, 3)]
        figures = (f"{value:.3f}" for value in (*losses, statistics.mean(losses)))
        rows.append([contender, lr, *figures])
    print_table(["Validation loss", "lr", "Seed 1", "Seed 2", "Seed 3", "Mean"], rows)


if __name__ == "__main__":
    main()
