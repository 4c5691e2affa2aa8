"""Does every method learn? A short run of each on CIFAR-10, on a small ResNet and a small ViT."""

import argparse
import json
import multiprocessing
import time
from functools import partial
from typing import Any

import torch

from benchmarks.common import against, print_table
from benchmarks.recipe_runs import run_recipe

HEADS = {"hidden_dim": 256, "output_dim": 64}
# Teachers must follow fast in a run of a few hundred steps.
TEACHER = HEADS | {"momentum": [0.9, 1.0]}
METHODS: dict[str, dict[str, Any]] = {
    "SimCLR": HEADS,
    "BYOL": TEACHER,
    "MoCoV3": TEACHER,
    "BarlowTwins": HEADS | {"output_dim": 128, "off_diagonal_weight": 0.02},
    "VICReg": HEADS | {"output_dim": 128},
    "LeJEPA": HEADS | {"output_dim": 32},
    # A running centre lags behind so fast a teacher, and the features collapse.
    "DINO": HEADS
    | {"momentum": [0.97, 1.0], "centre_momentum": 0.0, "teacher_temperature": [0.04, 0.04]}
    | {"prototypes": 256, "batch_norm": True, "frozen_prototype_epochs": 0},
    "MAE": {"decoder_dim": 64, "decoder_depth": 1, "decoder_heads": 2, "mask_ratio": 0.6},
    "Supervised": {},
}
LARS = {"lr": 0.8, "weight_decay": 1e-4, "trust_coefficient": 0.02}
# The backbone's settings, its optimizer and the number of steps.
BACKBONES: dict[str, tuple[dict[str, Any], dict[str, Any], int]] = {
    "resnet_mini": ({"channels_last": True}, {"class_path": "LARS", "init_args": LARS}, 300),
    "vit_mini": (
        {"patch_size": 4, "backbone_args": {"global_pool": "avg", "fc_norm": False}},
        {"class_path": "LaProp", "init_args": {"lr": 4e-3, "weight_decay": 0.05}},
        500,
    ),
}
EXCEPTIONS = {
    ("BYOL", "vit_mini"): ["--trainer.max_steps=1000"],  # the slowest to learn
    ("DINO", "vit_mini"): ["--model.optimization.optimizer.lr=2e-3"],
}
IMAGE_SIZE = 16


def arguments(root: str, method: str, backbone: str) -> list[str]:
    settings, optimizer, steps = BACKBONES[backbone]
    view: dict[str, Any] = {"crop_scale": [0.3, 1.0], "copies": 2}
    if method in ("MAE", "Supervised"):
        view |= {"copies": 1, "jitter_probability": 0, "grey": 0}
    if method == "MAE":
        steps *= 3  # a step sees under half of one view
    schedule = {"class_path": "WarmupCosine", "init_args": {"warmup_steps": steps // 10}}
    optimization = {"optimizer": optimizer, "schedule": schedule, "lr_scaling": "linear"}
    init_args = {"backbone": backbone, "optimization": optimization} | settings | METHODS[method]
    return [
        f"--model={json.dumps({'class_path': method, 'init_args': init_args})}",
        *(f"--data.root={root}", f"--data.image_size={IMAGE_SIZE}", "--data.batch_size=128"),
        *(f"--data.views={json.dumps([view])}", "--data.bank_size=20000"),
        *(f"--trainer.max_steps={steps}", "--trainer.check_val_every_n_epoch=1000"),
        *("--trainer.devices=1", "--trainer.default_root_dir=runs/methods"),
        *EXCEPTIONS.get((method, backbone), ()),
    ]


def row(root: str, threads: int, method: str, backbone: str) -> list[str]:
    torch.set_num_threads(threads)
    start = time.monotonic()
    metrics = run_recipe(arguments(root, method, backbone))
    untrained, *_, trained = (100 * value for value in metrics["val/knn_top1"])
    classifier = 100 * metrics["val/top1" if method == "Supervised" else "val/probe_top1"][-1]
    cells = [method, backbone, *(f"{value:.1f}" for value in (untrained, trained, classifier))]
    cells += [against(trained - untrained, at_least=5), f"{time.monotonic() - start:.0f}"]
    print(*cells, flush=True)
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", default="cifar10", help="a folder, or the name of a data set")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--backbones", nargs="+", choices=BACKBONES, default=list(BACKBONES))
    parser.add_argument("--processes", type=int, default=2)
    args = parser.parse_args()
    runs = [
        (m, b) for m in args.methods for b in args.backbones if (m, b) != ("MAE", "resnet_mini")
    ]
    threads = max(torch.get_num_threads() // args.processes, 1)
    with multiprocessing.get_context("spawn").Pool(args.processes) as pool:
        rows = pool.starmap(partial(row, args.root, threads), runs, chunksize=1)
    headings = ["Untrained kNN, %", "Trained kNN, %", "Classifier, %", "kNN gain", "Seconds"]
    print_table(["Method", "Backbone", *headings], rows)


if __name__ == "__main__":
    main()
