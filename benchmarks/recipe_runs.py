"""Run recipes inside a benchmark, decoding their images only once."""

import contextlib
import io
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback

from benchmarks.common import silence_lightning
from recipes.data.images import Splits
from recipes.fit import RecipeCLI
from recipes.run.report import read_metrics

_decoded: dict[tuple[str, int], Splits] = {}


def run_recipe(arguments: Sequence[str], *callbacks: Callback) -> dict[str, list[float]]:
    """Train as `layerwise fit` does, and return every logged metric's values."""
    silence_lightning()
    cli = RecipeCLI(["--trainer.enable_progress_bar=false", *arguments])
    trainer: Any = cli.trainer
    trainer.callbacks += callbacks
    key = (str(cli.datamodule.root), cli.datamodule.image_size)
    if key in _decoded:
        cli.datamodule.splits = _decoded[key]
    with contextlib.redirect_stdout(io.StringIO()):
        cli.run()
    _decoded[key] = cli.datamodule.splits
    metrics = read_metrics([(trainer.log_dir, None)])
    return {name: values for name, (_, values) in metrics.items()}
