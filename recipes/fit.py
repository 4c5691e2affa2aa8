"""Train a recipe, from Python or as `layerwise fit`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities.exceptions import MisconfigurationException

from recipes.config.python_values import separate
from recipes.config.request import Request
from recipes.process.signals import supervised
from recipes.process.state import left_as_found, quiet_lightning
from recipes.run.runner import Runner
from toolkit.errors import BadType, BadValue

__all__ = ["Run", "fit"]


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
    request = as_request(config, sections)
    try:
        with left_as_found(), quiet_lightning():
            with supervised():
                runner = Runner(request)
            runner.run()
            return Run(*runner.outcome())
    except MisconfigurationException as error:
        raise BadValue(str(error)) from error


def as_request(config: Any, sections: Mapping[str, Any]) -> Request:
    request = Request()
    if isinstance(config, str | os.PathLike):
        request.add_config(os.fspath(config))
    elif isinstance(config, Mapping):
        settings, request.objects = separate(config)
        request.configs.append((None, settings))
    elif isinstance(config, Sequence):
        request = Request.from_words(list(map(str, config)))
    elif config is not None:
        raise BadType(f"config must be a name, a path, a dict or a list of words, got {config!r}")
    settings, objects = separate(sections)
    request.overrides.append(settings)
    request.objects |= objects
    return request
