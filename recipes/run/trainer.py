"""The callbacks, loggers and plugins that a recipe adds to its Trainer."""

import inspect
import signal
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LearningRateMonitor, ProgressBar
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.plugins import Precision
from lightning.pytorch.plugins.environments import SLURMEnvironment

from recipes.config.keys import as_list
from recipes.config.stored_run import StoredRun
from recipes.process.failures import as_bad_setting
from recipes.run.callbacks.best import BestCheckpoint
from recipes.run.callbacks.metrics_file import MetricsFile
from recipes.run.callbacks.monitors import (
    FinalValidation,
    RecipeCollapseMonitor,
    RecipeKNN,
    RecipeNoiseScale,
    ShortProgressBar,
    Throughput,
)
from recipes.run.callbacks.precision import DefaultPrecision
from recipes.run.callbacks.record import RunRecord
from recipes.run.callbacks.rescue import Rescue
from recipes.run.sync_norms import SyncNorms
from toolkit.callbacks import NoiseScaleMonitor, SafeCheckpoint, SpikeGuard
from toolkit.errors import BadValue


def trainer_settings(
    parts: Namespace, stored: StoredRun | None, record: RunRecord | None
) -> dict[str, Any]:
    """The settings that a recipe adds to `parts.trainer`. Only a fit has a `record`."""
    settings, plugins = parts.trainer, as_list(parts.trainer.plugins)
    callbacks, precision = _callbacks(parts, record), settings.precision
    if precision is None and not any(isinstance(plugin, Precision) for plugin in plugins):
        if stored:
            precision = stored.state.precision
        else:
            callbacks.insert(0, DefaultPrecision())
    if settings.sync_batchnorm:
        plugins.append(SyncNorms())
    # A run has only a few input sizes, so cuDNN's search for each pays.
    search = not settings.deterministic if settings.benchmark is None else settings.benchmark
    ours = {"callbacks": callbacks, "precision": precision, "plugins": plugins, "benchmark": search}
    if record is None:
        return ours | {"logger": settings.logger or False}
    # Under SLURM, Lightning would load any hpc_ckpt_*.ckpt that it found in a shared folder.
    return ours | {"default_root_dir": record.folder, "logger": _loggers(parts, record) or False}


def saves_checkpoints(settings: Namespace) -> bool:
    return settings.enable_checkpointing is not False and not settings.fast_dev_run


def requeue_signal(settings: Namespace) -> signal.Signals | None:
    if not SLURMEnvironment.detect():
        return None
    for plugin in as_list(settings.plugins):
        if isinstance(plugin, SLURMEnvironment):
            return plugin.requeue_signal if plugin.auto_requeue else None
    return signal.SIGUSR1


def _callbacks(parts: Namespace, record: RunRecord | None) -> list[Callback]:
    settings = parts.trainer
    callbacks: list[Callback] = as_list(settings.callbacks)
    has_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    bars = [] if has_bar or settings.enable_progress_bar is False else [ShortProgressBar()]
    monitors = [RecipeKNN(**vars(parts.knn)), RecipeCollapseMonitor()]
    if record is None:
        return [*callbacks, *bars, *monitors]
    if parts.spike_guard is not False:
        callbacks.append(_spike_guard({} if parts.spike_guard is True else parts.spike_guard))
    callbacks.append(parts.guard)
    if parts.noise_scale and not any(isinstance(c, NoiseScaleMonitor) for c in callbacks):
        callbacks.append(RecipeNoiseScale(settings.log_every_n_steps or 0))
    callbacks += bars
    if settings.limit_val_batches != 0:
        callbacks += [*monitors, FinalValidation()]
    if saves_checkpoints(settings):
        checkpoint = SafeCheckpoint(record.folder, **vars(parts.checkpoint))
        checkpoint.run_id = record.state.id
        callbacks += [Rescue(checkpoint), checkpoint]
        callbacks.append(BestCheckpoint(record.folder, record.state.id, record.stored))
    callbacks.append(record)
    if settings.logger is not False:
        callbacks += [LearningRateMonitor("step"), parts.trust_ratios, Throughput()]
    return callbacks


def _spike_guard(arguments: dict[str, Any]) -> SpikeGuard:
    known = inspect.signature(SpikeGuard).parameters
    if unknown := ", ".join(name for name in arguments if name not in known):
        raise BadValue(f"spike_guard has no setting {unknown}. It has {', '.join(known)}")
    return SpikeGuard(**arguments)


def _loggers(parts: Namespace, record: RunRecord) -> list[Logger]:
    if parts.trainer.logger is False:
        if parts.tensorboard:
            raise BadValue("tensorboard is true, but trainer.logger is false")
        return []
    folder = record.folder
    first_step = record.stored.step if record.stored and record.is_in_place else 0
    loggers = [MetricsFile(folder, first_step), *as_list(parts.trainer.logger)]
    if parts.tensorboard:
        with as_bad_setting(TensorBoardLogger):
            loggers.append(TensorBoardLogger(folder.parent, name="", version=folder.name))
    return loggers
