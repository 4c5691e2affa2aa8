"""What a recipe adds to its Trainer: callbacks, loggers and plugins."""

import signal
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LearningRateMonitor, ProgressBar
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.plugins import Precision
from lightning.pytorch.plugins.environments import SLURMEnvironment

from recipes.distributed import SyncNorms
from recipes.limits import MAX_PROCESSES
from recipes.run.best import BestCheckpoint
from recipes.run.metrics_file import MetricsFile
from recipes.run.monitors import (
    FinalValidation,
    RecipeCollapseMonitor,
    RecipeNoiseScale,
    ShortProgressBar,
    Throughput,
)
from recipes.run.precision import MixedPrecisionOnGPUs
from recipes.run.record import RunRecord
from recipes.run.rescue import Rescue
from toolkit.callbacks import NoiseScaleMonitor
from toolkit.errors import BadValue

DEFAULTS = {
    "default_root_dir": "runs",
    "sync_batchnorm": True,
    "num_sanity_val_steps": 0,
    "log_every_n_steps": 10,
    "enable_model_summary": False,
}


def trainer_arguments(parts: Namespace, record: RunRecord, first_step: int) -> dict[str, Any]:
    """On top of `parts.trainer`. The folder's metrics from `first_step` on are replaced."""
    settings = parts.trainer
    if _count(settings.devices) > MAX_PROCESSES:
        raise BadValue(f"trainer.devices is at most {MAX_PROCESSES}, got {settings.devices}")
    # A run has only a few input sizes, so cuDNN's search for each pays.
    search = not settings.deterministic if settings.benchmark is None else settings.benchmark
    callbacks, precision = _callbacks(parts, record), settings.precision
    if precision is None and not any(isinstance(p, Precision) for p in _listed(settings.plugins)):
        if record.stored:
            precision = record.stored.precision
        else:
            callbacks.insert(0, MixedPrecisionOnGPUs())
    return {
        "callbacks": callbacks,
        "precision": precision,
        "logger": _loggers(parts, record, first_step) or False,
        "plugins": _listed(settings.plugins) + [SyncNorms()] * settings.sync_batchnorm,
        # Under SLURM, Lightning would load any hpc_ckpt_*.ckpt that it found in a shared one.
        "default_root_dir": record.folder,
        "benchmark": search,
    }


def saves_checkpoints(settings: Namespace) -> bool:
    return settings.enable_checkpointing is not False and not settings.fast_dev_run


def requeue_signal(settings: Namespace) -> signal.Signals | None:
    if not SLURMEnvironment.detect():
        return None
    for plugin in _listed(settings.plugins):
        if isinstance(plugin, SLURMEnvironment):
            return plugin.requeue_signal if plugin.auto_requeue else None
    return signal.SIGUSR1


def _callbacks(parts: Namespace, record: RunRecord) -> list[Callback]:
    settings = parts.trainer
    callbacks: list[Callback] = [*_listed(settings.callbacks), parts.guard]
    if parts.noise_scale and not any(isinstance(c, NoiseScaleMonitor) for c in callbacks):
        callbacks.append(RecipeNoiseScale(settings.log_every_n_steps or 0))
    has_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    if settings.enable_progress_bar is not False and not has_bar:
        callbacks.append(ShortProgressBar())
    if settings.limit_val_batches != 0:
        callbacks += [parts.knn, RecipeCollapseMonitor(), FinalValidation()]
    if saves_checkpoints(settings):
        parts.checkpoint.folder = record.folder
        callbacks += [Rescue(parts.checkpoint), parts.checkpoint]
        callbacks.append(BestCheckpoint(record.folder, record.stored))
    callbacks.append(record)
    if settings.logger is not False:
        callbacks += [LearningRateMonitor("step"), parts.trust_ratios, Throughput()]
    return callbacks


def _loggers(parts: Namespace, record: RunRecord, first_step: int) -> list[Logger]:
    if parts.trainer.logger is False:
        if parts.tensorboard:
            raise BadValue("tensorboard is true, but trainer.logger is false")
        return []
    folder = record.folder
    loggers = [MetricsFile(folder, first_step), *_listed(parts.trainer.logger)]
    if parts.tensorboard:
        loggers.append(TensorBoardLogger(folder.parent, name="", version=folder.name))
    return loggers


def _count(devices: Any) -> int:
    """The parser leaves a number on the command line as text, which Lightning converts."""
    try:
        return int(devices)
    except (TypeError, ValueError):  # "auto", or the cards' indices
        return 1


def _listed(value: Any) -> list[Any]:
    if value is None or isinstance(value, bool):
        return []
    return value if isinstance(value, list) else [value]
