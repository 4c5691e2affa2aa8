"""Fit the lr and the schedule to the run: its batch, its length, and its place after a resume."""

import math
from typing import Any, Protocol

import rich
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from rich.table import Table

from toolkit.errors import BadValue
from toolkit.optim import LARSWrapper
from toolkit.optimization.inspection import algorithm, layers, layerwise_part
from toolkit.optimization.resume import CONFIGURED, log_change
from toolkit.optimization.scheduler import GroupScheduler
from toolkit.schedules import WarmupConstant


class RunSettings(Protocol):
    """What planning reads of an Optimization."""

    batch_size: int | None
    total_steps: int | None

    @property
    def lr_scaling(self) -> str | None: ...

    def lr_factor(self, global_batch: int) -> float: ...


class Planner(Callback):
    """Plans when training starts.

    `configure_optimizers` is too early: asking for the loader there would set it up before the
    checkpoint is read, and a stateful one would lose its place.
    """

    def __init__(self, optimization: RunSettings, scheduler: GroupScheduler) -> None:
        self.optimization, self.scheduler = optimization, scheduler
        self._epoch_changed = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._plan(trainer)
        schedule, total = self.scheduler.schedule, self.scheduler.total_steps
        if isinstance(schedule, WarmupConstant) and total is not None:
            warmup = schedule.warmup_length(self.scheduler.steps_per_epoch)
            if warmup > total:
                rank_zero_warn(
                    f"the warm-up ({warmup} steps) is longer than the run ({total} steps): "
                    "the lr will rise throughout and never reach its peak"
                )
        if trainer.is_global_zero:
            rich.print(self._table())

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        # Reloaded loaders and accumulation schedules change the run as it goes.
        if self._shape != (trainer.num_training_batches, trainer.accumulate_grad_batches):
            self._plan(trainer)
        if self._epoch_changed:
            # Only now is it certain where in which epoch Lightning goes on.
            self._epoch_changed = False
            before = trainer.current_epoch * self.scheduler.run["steps per epoch"]
            self.scheduler.last_epoch = before + batch_idx // trainer.accumulate_grad_batches
            self._plan(trainer)

    def _plan(self, trainer: Trainer) -> None:
        scheduler, before = self.scheduler, self.scheduler.run
        self._shape = (trainer.num_training_batches, trainer.accumulate_grad_batches)
        batches, accumulation = self._shape
        per_epoch = None if math.isinf(batches) else math.ceil(batches / accumulation)
        by_epochs = per_epoch is not None and (trainer.max_epochs or -1) > 0
        if by_epochs and per_epoch and (old := before.get("steps per epoch")) and old != per_epoch:
            # Epochs done stay done, however many steps they would take now.
            scheduler.last_epoch = round(scheduler.last_epoch * per_epoch / old)
            self._epoch_changed = self.optimization.total_steps is None

        limits = [trainer.max_epochs * per_epoch] if by_epochs else []  # type: ignore[operator]
        if trainer.max_steps >= 0:
            limits.append(scheduler.last_epoch + trainer.max_steps - trainer.global_step)
        scheduler.total_steps = self.optimization.total_steps or min(limits, default=None)
        scheduler.steps_per_epoch = per_epoch

        batch_size, replicas = self._batch_size(trainer), _replicas(trainer)
        global_batch = batch_size and batch_size * replicas * accumulation
        scale = self._lr_scale(global_batch)
        scheduler.run = {
            "batch size": batch_size,
            "processes": replicas,
            "accumulation": accumulation,
            "global batch": global_batch,
            "lr scaling factor": scale,
            "steps per epoch": per_epoch,
            "total steps": scheduler.total_steps,
            "schedule": repr(scheduler.schedule),
            "weight decay schedule": repr(scheduler.weight_decay_schedule),
        }
        for layer in layers(scheduler.optimizer):
            if isinstance(layer, LARSWrapper):
                scheduler.run |= {"eta": layer.eta, "clip": layer.clip, "eps": layer.eps}
        changed = [key for key in before if before[key] != scheduler.run.get(key)]
        for key in changed:
            log_change(key, before[key], scheduler.run.get(key))

        for group in scheduler.optimizer.param_groups:
            if CONFIGURED in group:
                peak = group[CONFIGURED]["lr"] * scale
                if group.get("initial_lr") != peak or "schedule" in changed:
                    group["lr"] = group["initial_lr"] = peak
        scheduler.apply()

    def _batch_size(self, trainer: Trainer) -> int | None:
        loader = trainer.train_dataloader
        return (
            self.optimization.batch_size
            or getattr(loader, "batch_size", None)
            or getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
        )

    def _lr_scale(self, global_batch: int | None) -> float:
        if self.optimization.lr_scaling is None:
            return 1.0
        if global_batch is None:
            raise BadValue(
                "lr_scaling needs the batch size, which cannot be read from the training loader: "
                "set Optimization(batch_size=...) to the size of one process's batch"
            )
        return self.optimization.lr_factor(global_batch)

    def _table(self) -> Table:
        optimizer, run = self.scheduler.optimizer, self.scheduler.run
        batch = "unknown"
        if run["global batch"]:
            factors = f"{run['batch size']} x {run['processes']} processes x {run['accumulation']}"
            batch = f"{run['global batch']} ({factors} accumulated)"
        table = Table(
            title=algorithm(optimizer),
            caption=f"global batch {batch}, total steps {run['total steps'] or 'unknown'}",
            title_justify="left",
            caption_justify="left",
            min_width=76,
        )
        table.add_column("group", overflow="fold")
        for heading in ("tensors", "trainable", "peak lr", "decay", "adapt"):
            table.add_column(heading, justify="right")
        schedule = self.scheduler.schedule
        peak = schedule.peak if isinstance(schedule, WarmupConstant) else 1.0
        for group in optimizer.param_groups:
            table.add_row(
                group.get("name"),
                str(len(group["params"])),
                f"{sum(param.numel() for param in group['params'] if param.requires_grad):,}",
                f"{group.get('initial_lr', group['lr']) * peak:.4g}",
                f"{group.get('initial_weight_decay', group.get('weight_decay', 0)):.4g}",
                "yes" if layerwise_part(optimizer) and group.get("adapt") else "no",
            )
        return table


def _replicas(trainer: Trainer) -> int:
    """Processes with different data: tensor-parallel ones share theirs."""
    sampling = trainer.distributed_sampler_kwargs or {}
    return sampling.get("num_replicas", trainer.world_size)
