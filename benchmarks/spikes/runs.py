"""One model, optimizer and seed under one guard, through each accident and change."""

import contextlib
import io
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from benchmarks.common import quiet_trainer
from benchmarks.spikes.peers import AdaGC, SkipOutliers
from benchmarks.spikes.tasks import TASKS, Task
from toolkit.callbacks import SpikeGuard

OURS, NONE = "SpikeGuard", "No guard"
GUARDS: dict[str, Callable[[], dict[str, Any]]] = {
    NONE: dict,
    "Clipping at 1": lambda: {"gradient_clip_val": 1.0},
    "OLMo-core's rule": lambda: {"callbacks": [SkipOutliers()]},
    "AdaGC": lambda: {"callbacks": [AdaGC()]},
    OURS: lambda: {"callbacks": [SpikeGuard()]},
}


class Result(NamedTuple):
    task: str
    optimizer: str
    seed: int
    guard: str
    event: str
    score: float
    skipped: int
    rollbacks: int
    losses: list[float]  # of each step, on one process


def run_all(
    task: str, optimizer: str, seed: int, guard: str, events: Sequence[str]
) -> list[Result]:
    """The runs share their first half, which they resume from a checkpoint."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    kind, results = TASKS[task], []
    with tempfile.TemporaryDirectory() as folder:
        start, halfway = kind(optimizer, seed, "clean"), Path(folder, "halfway.ckpt")
        _fit(start, guard, kind.steps // 2, None).save_checkpoint(halfway)
        for event in events:
            model, has_own_start = kind(optimizer, seed, event), event == "unfrozen layer"
            metrics = _fit(
                model, guard, kind.steps, None if has_own_start else halfway
            ).callback_metrics
            with torch.no_grad():
                score = model.eval().score(event == "new data")
            counts = (int(metrics.get(f"spikes/{name}", 0)) for name in ("skipped", "rollbacks"))
            losses = list((start.losses | model.losses).values())
            results.append(
                Result(
                    task, optimizer, seed, guard, event, score, next(counts), next(counts), losses
                )
            )
    return results


def _fit(model: Task, guard: str, steps: int, checkpoint: Path | None) -> Any:
    two_ranks = {"devices": 2, "strategy": "ddp_fork"} if model.event == "one rank" else {}
    trainer = quiet_trainer(accelerator="cpu", max_steps=steps, **two_ranks | GUARDS[guard]())
    batches: Any = range(2 * model.steps)  # the model draws its own
    # A run that the guard stops is scored as it stands.
    with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(FloatingPointError):
        trainer.fit(model, DataLoader(batches, None), ckpt_path=checkpoint)
    return trainer
