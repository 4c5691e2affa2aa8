"""A recipe's start, steps, validation and checkpoint, in a run of one epoch."""

import json
import tempfile
import time
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from benchmarks.speed import OURS, Contest, Contests, Cost, Costs, Material
from benchmarks.speed.material import images
from benchmarks.speed.peers.stopwatch import LAUNCHED, MARK, Stopwatch
from benchmarks.speed.timing import run_python
from toolkit.support.devices import cpu_multiplies

_PHASES = ("start", "steps", "validation", "checkpoint", "whole run")
_PROGRAMS = {
    "command": ("-m", "recipes.cli", "fit"),
    "Python": ("-c", "import sys; from recipes.fit import fit; fit(sys.argv[1:])"),
}
_STOPWATCH = f"--trainer.callbacks={Stopwatch.__module__}.Stopwatch"


class _Run(NamedTuple):
    interface: str
    file_size: tuple[int, int]
    side: int
    batch_size: int
    storage: str


def training_contests(material: Material) -> Contests:
    runs = {
        _Run("command", (32, 32), 32, 128, "auto"): (material.small_images, "images of 32 px"),
        _Run("Python", material.photo_size, 96, 16, "stream"): (2 * material.photos, "photos"),
    }
    for run, size in runs.items():
        for phase in _PHASES:
            time_it = partial(_phase, material, run, phase)
            yield Contest(f"fit: {phase}", run.interface, material.small_encoder, *size, time_it)
    if cpu_multiplies(torch.bfloat16):
        for config in ("cifar10/simclr_resnet18", "cifar10/mocov3_vit"):
            time_it = partial(_by_default, material, config)
            yield Contest("fit: bf16 steps", "command", config, 40, "images of 32 px", time_it)


def _phase(material: Material, run: _Run, phase: str, size: int) -> Costs:
    return {name: phases[phase] for name, phases in _side_by_side(material, run, size).items()}


@cache
def _side_by_side(material: Material, run: _Run, size: int) -> dict[str, dict[str, Cost]]:
    folder, backbone = images(material.scratch, size, run.file_size), material.small_encoder
    ours = [*_PROGRAMS[run.interface], "--config=photos", f"--model.backbone=timm/{backbone}"]
    ours += [f"--data.root={folder}", f"--data.image_size={run.side}", "--model.hidden_dim=512"]
    ours += [f"--data.batch_size={run.batch_size}", f"--data.storage={run.storage}"]
    precision = "bf16-mixed" if cpu_multiplies(torch.bfloat16) else "32-true"
    theirs = ["-m", "benchmarks.speed.peers.simclr", backbone, folder, run.side, run.batch_size]
    return {
        OURS: _phases([*ours, *_for_one_epoch(material)]),
        "lightly": _phases([*theirs, precision, tempfile.mkdtemp(dir=material.scratch)]),
    }


def _by_default(material: Material, config: str, size: int) -> Costs:
    words = [*_PROGRAMS["command"], f"--config={config}", "--data.batch_size=32"]
    words += [f"--data.root={images(material.scratch, size, (32, 32))}"]
    words += ["--trainer.limit_val_batches=0"]
    return {
        name: _phases([*words, *_for_one_epoch(material), *more])["steps"]
        for name, more in ((OURS, []), ("float32", ["--trainer.precision=32-true"]))
    }


def _for_one_epoch(material: Material) -> list[str]:
    words = ["--trainer.max_epochs=1", "--trainer.check_val_every_n_epoch=1", _STOPWATCH]
    words += ["--trainer.accelerator=cpu", "--model.optimization.schedule.warmup_epochs=0"]
    return [*words, f"--trainer.default_root_dir={tempfile.mkdtemp(dir=material.scratch)}"]


def _phases(arguments: list[Any]) -> dict[str, Cost]:
    whole, output = run_python(arguments, **{LAUNCHED: str(time.time())})
    seconds = json.loads(output.partition(MARK)[2].splitlines()[0])
    return {phase: Cost(value) for phase, value in seconds.items()} | {"whole run": whole}
