"""One step of Muon on two ranks that share its products, and on two that each do all of them."""

import argparse
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timm
import torch
import torch.distributed as dist

from benchmarks.common import against, median_seconds, print_machine, print_table
from recipes.process.allocator import keep_freed_memory
from toolkit.optim import Muon

RANKS, TARGET = 2, 1.6
MODELS = {"ResNet-50": "resnet50", "ViT-S": "vit_small_patch16_224"}


def stepper(model: str, process_group: Any) -> tuple[Callable[[], None], list[torch.nn.Parameter]]:
    torch.manual_seed(0)
    params = list(timm.create_model(model).parameters())
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer = Muon(params, weight_decay=0.1, process_group=process_group)

    def step() -> None:
        optimizer.step()
        dist.barrier()  # so that the slower rank is timed

    return step, params


def race(rank: int, store: Path, rounds: int) -> None:
    keep_freed_memory()
    torch.set_num_threads(max((os.cpu_count() or 1) // RANKS, 1))
    dist.init_process_group("gloo", store.as_uri(), rank=rank, world_size=RANKS)
    rows = []
    for title, model in MODELS.items():
        alone, alones = stepper(model, None)
        shared, shareds = stepper(model, dist.group.WORLD)
        seconds = median_seconds({"alone": alone, "shared": shared}, rounds)
        distance = max((a - b).abs().max().item() for a, b in zip(alones, shareds, strict=True))
        speed_up = against(seconds["alone"] / seconds["shared"], at_least=TARGET)
        times = (f"{1e3 * value:,.0f}" for value in seconds.values())
        rows.append([title, *times, speed_up, f"{distance:.1g}"])
    if rank == 0:
        print_machine()
        print_table(["A step, ms", "Each does all", "Shared", "Speed-up", "Distance"], rows)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(race, (Path(folder, "store"), rounds), RANKS)


if __name__ == "__main__":
    main()
