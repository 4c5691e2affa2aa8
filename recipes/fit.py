"""Train a recipe, from Python or as `layerwise fit`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities.exceptions import MisconfigurationException

from recipes.config.arguments import Arguments, Layer
from recipes.config.python_values import separate
from recipes.encoder import Encoder
from recipes.process.state import left_as_found
from recipes.run.recipe_cli import RecipeCLI
from toolkit.errors import BadType, BadValue

__all__ = ["Run", "fit"]


@dataclass(frozen=True)
class Run:
    """The files and the metrics that a run has left.

    Args:
        folder: The folder with its config, metrics, checkpoint and report.
        checkpoint: The run's `last.ckpt`, or None if the Trainer's settings turn checkpoints off.
        metrics: The last value of each metric, such as "train/loss" and "val/knn_top1".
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
            `data` may be a LightningDataModule, a loader, or a training and a validation loader.
            Its `root` may be a Dataset and the model's `backbone` a module. The trainer's
            callbacks, logger, plugins, profiler, strategy and accelerator may be objects.
    """
    arguments = as_arguments(config, sections)
    fitting = launch(arguments).fitting
    run = Run(*fitting.outcome())
    if run.checkpoint and not fitting.has_trained and "model.backbone" in arguments.objects:
        # Its owner expects it trained, though the run had finished before.
        Encoder.load(run.checkpoint, arguments.objects["model.backbone"]).model.train()
    return run


def launch(arguments: Arguments) -> RecipeCLI:
    """Run a subcommand, and leave this process's seeds, signals and backends as they were."""
    try:
        with left_as_found():
            return RecipeCLI(args=arguments)
    except MisconfigurationException as error:
        raise BadValue(str(error)) from error


def as_arguments(config: Any, sections: Mapping[str, Any]) -> Arguments:
    arguments = Arguments("fit")
    if isinstance(config, str | os.PathLike):
        arguments.add_config(os.fspath(config))
    elif isinstance(config, Mapping):
        settings, arguments.objects = separate(config)
        arguments.add_config(settings)
    elif isinstance(config, Sequence):
        arguments = Arguments.from_words(["fit", *map(str, config)])
    elif config is not None:
        raise BadType(f"config must be a name, a path, a dict or a list of words, got {config!r}")
    settings, objects = separate(sections)
    arguments.options.append(Layer(settings))
    arguments.objects |= objects
    return arguments
