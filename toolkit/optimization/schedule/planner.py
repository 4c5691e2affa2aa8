"""Fit the lr and the schedule to the run: its batch, its length, and its place after a resume."""

import math
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from toolkit.errors import BadValue
from toolkit.optimization.build.inspection import traits
from toolkit.optimization.helper import Helper, active_helpers
from toolkit.optimization.schedule.clocks import State
from toolkit.optimization.schedule.scheduler import GroupScheduler
from toolkit.optimization.schedule.table import summary
from toolkit.schedules import WarmupConstant
from toolkit.support.lightning_internals import (
    attached_trainer,
    loaded_checkpoint,
    next_batch_index,
)
from toolkit.support.lightning_loop import was_cut_short
from toolkit.support.loaders import batch_size_of
from toolkit.support.trial import is_trial

POSITIONS = "layerwise_positions"  # on a module and in a checkpoint: where training has got to


def saved_positions(module: Any) -> dict[int, State]:
    """The saved position of each Optimization, as plain data since modules get copied."""
    return vars(module).setdefault(POSITIONS, {})


def active_schedulers(module: Any) -> list[GroupScheduler]:
    """The module's schedulers, from the start of its training to the end of the fit."""
    trainer = attached_trainer(module)
    planners = active_helpers(trainer, Planner) if trainer else []
    return [planner.scheduler for planner in planners if planner.scheduler.is_planned]


class Planner(Helper):
    """Sets the schedule's length and the lr's scale when training starts.

    `configure_optimizers` is too early: asking for the loader there would set it up before the
    checkpoint is read, and a stateful one would lose its place.
    """

    def __init__(self, scheduler: GroupScheduler, index: int) -> None:
        self.scheduler, self.clock, self.index = scheduler, scheduler.clock, index
        self.optimization, self.module = scheduler.assembly.optimization, scheduler.assembly.module
        self._epoch: int | None = None
        trainer, positions = self.clock.trainer, saved_positions(self.module)
        if loaded_checkpoint(trainer):
            return
        if not trainer.global_step:
            positions.pop(index, None)
        elif index in positions:
            scheduler.load_state_dict(positions[index])  # a second fit goes on from the first

    def teardown(self, *_: Any, **__: Any) -> None:
        if self.scheduler.is_planned and not self.finished:
            saved_positions(self.module)[self.index] = self.scheduler.state_dict()
        super().teardown()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.scheduler.is_planned = True
        self.clock.measure()
        self._plan(trainer)
        self._check_warmups(trainer)
        if trainer.is_global_zero:
            print(summary(self.scheduler), flush=True)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._epoch != trainer.current_epoch:
            self._epoch, plateaus = trainer.current_epoch, self.scheduler.plateaus
            plateaus.step_after_epoch()
            if plateaus.members or self.optimization.interval == "epoch":
                self.scheduler.apply()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.scheduler.plateaus.note_ending()
        if not was_cut_short(trainer) and math.isfinite(trainer.num_training_batches):
            self.clock.real_batches = None if trainer.is_last_batch else next_batch_index(trainer)

    def on_validation_end(self, *_: Any, **__: Any) -> None:
        self.scheduler.plateaus.note_ending()

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if not self.scheduler.is_planned:  # the optimizers were set up anew during the run
            self.on_train_start(trainer, pl_module)
        self.on_train_epoch_start(trainer, pl_module)  # which Lightning may skip after a resume
        self.scheduler.plateaus.note_training()
        # Reloaded loaders, accumulation schedules and a requested lr change the run as it goes.
        if reshaped := self._shape != self._present_shape(trainer):
            self.clock.measure()
        moved = self.clock.start_batch(batch_idx)
        if reshaped:
            self._plan(trainer)
        elif moved:
            self.scheduler.apply()

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self.clock.end_batch()

    def _present_shape(self, trainer: Trainer) -> tuple[Any, ...]:
        accumulation = trainer.accumulate_grad_batches
        return self.clock.batches, accumulation, self.scheduler.requested_lr

    def _plan(self, trainer: Trainer) -> None:
        scheduler, clock, before = self.scheduler, self.clock, self.scheduler.run
        self._shape = batches, accumulation, _ = self._present_shape(trainer)
        batch_size, processes = self._batch_size(trainer), replicas(trainer)
        global_batch = batch_size and batch_size * processes * accumulation
        scale = self._lr_scale(global_batch)
        scheduler.run = {
            "batch size": batch_size,
            "processes": processes,
            "accumulation": accumulation,
            "global batch": global_batch,
            "lr scaling factor": scale,
            "steps per epoch": None if math.isinf(batches) else math.ceil(batches / accumulation),
            "total steps": clock.total_steps if clock.is_exact else None,
            **scheduler.describe_schedules(),
            "weight decay schedule": repr(scheduler.weight_decay_schedule),
        }
        for part in scheduler.assembly.parts:
            scheduler.run |= traits(part).settings
        changed = [key for key in before if before[key] != scheduler.run.get(key)]
        changed += [key for key in scheduler.run if before and key not in before]
        if scheduler.drives_the_lr:
            for key in changed:
                rank_zero_info(f"Changed {key}: {before.get(key)} -> {scheduler.run.get(key)}")

        scheduler.set_lr_scale(scale)
        scheduler.set_peaks(reset=any(key.startswith("schedule") for key in changed))
        scheduler.apply()

    def _batch_size(self, trainer: Trainer) -> int | None:
        return self.optimization.batch_size or batch_size_of(trainer.train_dataloader)

    def _lr_scale(self, global_batch: int | None) -> float:
        if self.optimization.lr_scaling is None:
            return 1.0
        if global_batch is None:
            raise BadValue(
                "lr_scaling needs the batch size, which cannot be read from the training loader: "
                "set Optimization(batch_size=...) to the size of one process's batch"
            )
        return self.optimization.lr_factor(global_batch)

    def _check_warmups(self, trainer: Trainer) -> None:
        total, groups = self.clock.total_steps, self.scheduler.optimizer.param_groups
        if total is None or not self.clock.is_exact:
            return
        schedules = map(self.scheduler.schedule_of, groups)
        warming = [schedule for schedule in schedules if isinstance(schedule, WarmupConstant)]
        warmup = max((one.warmup_length(self.clock.steps_per_epoch) for one in warming), default=0)
        if warmup <= total:
            return
        problem = f"the warm-up ({warmup} steps) is longer than the run ({total} steps)"
        if not self.clock.step and not is_trial(trainer):
            raise BadValue(
                f"{problem}, so the lr would never reach its peak. Shorten the warm-up, or raise "
                "max_epochs. For a trial, stop the run with max_steps"
            )
        rank_zero_warn(f"{problem}: the lr will rise throughout and never reach its peak")


def replicas(trainer: Trainer) -> int:
    """The number of processes with different data. Tensor-parallel ones share theirs."""
    sampling = trainer.distributed_sampler_kwargs or {}
    return sampling.get("num_replicas", trainer.world_size)
