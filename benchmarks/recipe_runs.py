"""Run recipes inside a benchmark."""

import contextlib
import io
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback

from benchmarks.common import silence_lightning
from recipes.cli import RecipeCLI
from recipes.process.allocator import keep_freed_memory
from recipes.run.report import read_metrics


def runner_for(arguments: Sequence[str]) -> Any:
    return RecipeCLI(args=arguments, run=False)


def run_recipe(arguments: Sequence[str], *callbacks: Callback) -> dict[str, list[float]]:
    """Train as `layerwise fit` does, and return every logged metric's values."""
    silence_lightning()
    keep_freed_memory()
    runner = runner_for(["--trainer.enable_progress_bar=false", *arguments])
    runner.trainer.callbacks += callbacks
    with contextlib.redirect_stdout(io.StringIO()):
        runner.fit()
    metrics = read_metrics([(runner.trainer.log_dir, None)])
    return {name: values for name, (_, values) in metrics.items()}
