"""SimCLR with SGD, LARS and Muon at two batch sizes. Each gets the same epochs and three lrs."""

import argparse
import json
import multiprocessing
import tempfile
import time
from functools import partial
from typing import Any

import torch

from benchmarks.common import print_machine, print_table
from benchmarks.recipe_runs import run_recipe

BATCHES, LR_RATIO = (128, 2048), 3
# The settings, and the first lr at each batch size.
CONTENDERS: dict[str, tuple[dict[str, Any], tuple[float, float]]] = {
    "SGD": ({"momentum": 0.9, "weight_decay": 1e-4}, (0.2, 0.6)),
    "LARS": ({"trust_coefficient": 0.003, "weight_decay": 1e-4}, (2.0, 8.0)),
    "Muon": ({"weight_decay": 0.1}, (0.01, 0.04)),
}


def accuracy(args: argparse.Namespace, name: str, batch: int, lr: float) -> float:
    optimization = {
        "optimizer": {"class_path": name, "init_args": CONTENDERS[name][0] | {"lr": lr}},
        "schedule": {
            "class_path": "WarmupCosine",
            "init_args": {"warmup_epochs": args.epochs / 10},
        },
    }
    settings = {"backbone": "resnet_mini", "backbone_args": {"zero_init_last": False}}
    model = {"class_path": "SimCLR", "init_args": settings | {
        "hidden_dim": 512, "output_dim": 128, "channels_last": True, "probe": False,
        "optimization": optimization,
    }}  # fmt: skip
    view = {"copies": 2, "crop_scale": [0.25, 1], "jitter": [0.4, 0.4, 0.2, 0.05], "grey": 0.1}
    with tempfile.TemporaryDirectory() as folder:
        metrics = run_recipe([
            *(f"--model={json.dumps(model)}", f"--data.views={json.dumps([view])}"),
            *(f"--data.root={args.root}", f"--data.image_size={args.size}"),
            *(f"--data.batch_size={batch}", "--data.bank_size=20000", "--trainer.devices=1"),
            *(f"--trainer.max_epochs={args.epochs}", "--trainer.check_val_every_n_epoch=1000"),
            f"--trainer.default_root_dir={folder}",
        ])  # fmt: skip
    return 100 * metrics["val/knn_top1"][-1]


def cell(args: argparse.Namespace, name: str, batch: int) -> str:
    """The third lr goes on in the direction that the second has shown to be better."""
    torch.set_num_threads(1)
    first = CONTENDERS[name][1][BATCHES.index(batch)]
    scores = {lr: accuracy(args, name, batch, lr) for lr in (first, first * LR_RATIO)}
    third = first / LR_RATIO if scores[first] >= max(scores.values()) else first * LR_RATIO**2
    scores[third] = accuracy(args, name, batch, third)
    print(name, batch, {f"{lr:.2g}": round(scores[lr], 1) for lr in sorted(scores)}, flush=True)
    best = max(scores, key=scores.__getitem__)
    return f"{scores[best]:.1f} ({best:.2g})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", required=True, help="CIFAR-10's training folder")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--size", type=int, default=16)
    parser.add_argument("--processes", type=int, default=2)
    args, start = parser.parse_args(), time.monotonic()
    print_machine("cuda" if torch.cuda.is_available() else "cpu")
    cells = [(name, batch) for batch in BATCHES for name in CONTENDERS]
    with multiprocessing.get_context("spawn").Pool(args.processes) as pool:
        results = dict(zip(cells, pool.starmap(partial(cell, args), cells, 1), strict=True))
    rows = [[name, *(results[name, batch] for batch in BATCHES)] for name in CONTENDERS]
    print_table(["Held-out kNN, % (lr)", *(f"{batch:,}" for batch in BATCHES)], rows)
    print(f"\n{(time.monotonic() - start) / 60:.1f} minutes")


if __name__ == "__main__":
    main()
