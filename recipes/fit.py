"""Train a recipe, from Python or as `layerwise fit`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recipes.run import supervision
from recipes.run.assembly import RecipeCLI
from recipes.run.failures import as_refusal
from recipes.run.process_state import left_as_found
from toolkit.errors import BadType

__all__ = ["RecipeCLI", "Run", "fit"]


@dataclass(frozen=True)
class Run:
    """What a run has left.

    Args:
        folder: Holds its config, metrics, checkpoint and report.
        checkpoint: Its `last.ckpt`, or None if the Trainer's settings turn checkpoints off.
        metrics: The last value of each, such as "train/loss" and "val/knn_top1".
    """

    folder: Path
    checkpoint: Path | None
    metrics: dict[str, float]


def fit(
    config: str | os.PathLike[str] | Mapping[str, Any] | Sequence[str] | None = None,
    **sections: Any,
) -> Run:
    """Train as `layerwise fit` does, bit for bit.

    Args:
        config: A packaged config's name, a YAML file, its content as a dict, or a list of the
            command's words. A run that is resumed needs none.
        sections: Settings on top of it, such as `data={"root": folder}` or `run_dir="runs/mine"`.
            The data's `root` may be a Dataset and the model's `backbone` a module. The trainer's
            callbacks, logger, plugins, profiler, strategy and accelerator may be objects.
    """
    if config is None:
        config = sections.pop("arguments", [])  # its name in 0.1.0
    if isinstance(config, str | os.PathLike):
        config = ["--config", os.fspath(config)]
    if not isinstance(config, Mapping | Sequence):
        raise BadType(f"config must be a name, a path, a dict or a list of words, got {config!r}")
    words, layers = ([], [config]) if isinstance(config, Mapping) else (list(map(str, config)), [])
    try:
        with left_as_found(), supervision.supervised():
            cli = RecipeCLI(words, *layers, sections)
            cli.run()
            return Run(*cli.outcome())
    except Exception as error:
        if refusal := as_refusal(error, "lightning"):
            raise refusal from error
        raise
