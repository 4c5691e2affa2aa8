"""Where an optimizer is in its run, and how long that run is."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from toolkit.optimization.build.inspection import hook_steps
from toolkit.schedules import Schedule
from toolkit.support import lightning_internals as internals

State = dict[str, Any]
_FAR = 10**9  # stands for a length that is not known yet


def value_at(schedule: Schedule, state: State) -> float:
    """A schedule's value at a stored position, or before the first step if `state` is empty."""
    total, epoch = state.get("total_steps") or _FAR, state.get("steps_per_epoch") or _FAR
    return schedule(state.get("last_epoch", 0), total, epoch)


def position_of(trainer: Trainer) -> State:
    """The position of a run whose optimizer has no scheduler of ours, as the Trainer counts it."""
    total, batches = trainer.estimated_stepping_batches, trainer.num_training_batches
    epoch = math.ceil(batches / trainer.accumulate_grad_batches) if batches < math.inf else None
    lengths = {"total_steps": total if 0 < total < math.inf else None, "steps_per_epoch": epoch}
    return {"last_epoch": trainer.global_step, **lengths}


class Clock:
    """A run's position under automatic optimization, where Lightning counts the steps."""

    def __init__(self, trainer: Trainer, total_steps: int | None) -> None:
        self.trainer, self.given_total = trainer, total_steps
        self.total_steps: int | None = None
        self.steps_per_epoch: int | None = None
        self.by_time = False
        # A Trainer that has trained something else does not start at 0.
        self._shift, self._first_epoch = -trainer.global_step, trainer.current_epoch
        self._follow_epochs = False
        self.real_batches: int | None = None  # of the last epoch, if its data ran out early

    @property
    def batches(self) -> float:
        """The batches in an epoch. A stream may end before `limit_train_batches` or its `len`."""
        return min(self.real_batches or math.inf, self.trainer.num_training_batches)

    @property
    def step(self) -> int:
        return self.trainer.global_step + self._shift

    @property
    def epoch(self) -> int:
        return max(self.trainer.current_epoch - self._first_epoch, 0)

    @property
    def is_exact(self) -> bool:
        """Whether `total_steps` is a count, and no running estimate."""
        return not self.by_time

    def value(self, schedule: Schedule) -> float:
        return schedule(self.step, self.total_steps, self.steps_per_epoch)

    def state_dict(self) -> State:
        lengths = {"total_steps": self.total_steps, "steps_per_epoch": self.steps_per_epoch}
        lengths["real_batches"] = self.real_batches
        return {"last_epoch": self.step, "first_epoch": self._first_epoch, **lengths}

    def load_state_dict(self, state: State) -> None:
        self._set_step(state["last_epoch"])
        self._first_epoch, self.real_batches = state["first_epoch"], state.get("real_batches")
        self.total_steps, self.steps_per_epoch = state["total_steps"], state["steps_per_epoch"]
        self._follow_epochs = False

    def start_at(self, step: int) -> None:
        """Go on from a run that kept no record of its lengths."""
        unknown = {"total_steps": None, "steps_per_epoch": None}
        self.load_state_dict({"last_epoch": step, "first_epoch": 0} | unknown)
        self._follow_epochs = True

    def follow_epochs(self) -> None:
        """Take the position from the next batch's place in its epoch, if epochs end the run."""
        self._follow_epochs = True
        self.measure()

    def measure(self) -> None:
        """Call this when training starts, and whenever the loader or the accumulation changes."""
        old, per_epoch = self.steps_per_epoch, self._trainers_epoch()
        epochs, limits = self._epochs(per_epoch), []
        if epochs and per_epoch:
            if old and old != per_epoch:
                # Epochs done stay done, however many steps they would take now.
                self._set_step(round(self.step * per_epoch / old))
                self._follow_epochs = True
            limits.append(epochs * per_epoch)
        self._follow_epochs &= bool(limits) and self.given_total is None
        if self.trainer.max_steps >= 0:
            limits.append(self.step + self.trainer.max_steps - self.trainer.global_step)
        self.steps_per_epoch = per_epoch
        self._set_total(limits)

    def start_batch(self, index: int) -> bool:
        """Returns whether the position or a length may have changed."""
        moved = self._follow_epochs and self.steps_per_epoch is not None
        if moved:
            # Only now is it certain where in which epoch Lightning goes on.
            done = index // self.trainer.accumulate_grad_batches
            self._set_step(self.epoch * (self.steps_per_epoch or 0) + done)
        self._follow_epochs = False
        if moved or self.by_time:
            self.measure()
        return moved or self.by_time

    def end_batch(self) -> None:
        pass

    def _set_step(self, step: int) -> None:
        self._shift = step - self.trainer.global_step

    def _trainers_epoch(self) -> int | None:
        batches, accumulation = self.batches, self.trainer.accumulate_grad_batches
        return None if math.isinf(batches) else math.ceil(batches / accumulation)

    def _epochs(self, per_epoch: int | None) -> int | None:
        epochs = internals.training_epochs(self.trainer)
        return epochs - self._first_epoch if per_epoch is not None and epochs > 0 else None

    def _set_total(self, limits: list[int]) -> None:
        self.total_steps, self.by_time = self.given_total or min(limits, default=None), False
        if self.total_steps is None and self.trainer.max_epochs == -1:
            for timer in internals.lightnings_callbacks(self.trainer, "Timer"):
                if (left := timer.time_remaining()) is not None:
                    spent = timer.time_elapsed()
                    fraction = self.trainer.strategy.broadcast(spent / max(spent + left, 1e-9))
                    known = self.step > 0 and fraction > 0
                    self.total_steps = math.ceil(self.step / fraction) if known else _FAR
                    self.by_time = True


class ManualOptimizationClock(Clock):
    """A run's position under manual optimization: it counts one optimizer's steps.

    Nothing says how often the user will step it, so the lengths follow its pace so far.
    """

    def __init__(self, trainer: Trainer, total_steps: int | None) -> None:
        super().__init__(trainer, total_steps)
        self._steps = self._steps_before_batch = self._depth = 0
        self._batches = 0  # that have ended since its first step
        self._index = 0
        self._progress = (0, 0)  # the Trainer's batches and steps, as the present batch began

    @property
    def step(self) -> int:
        return self._steps

    @property
    def is_exact(self) -> bool:
        return self.given_total is not None

    def watch(
        self, optimizer: Optimizer, is_real: Callable[[], bool], then: Callable[[], None]
    ) -> None:
        """Count each step for which `is_real()`, and call `then()`."""

        def before(*_: Any) -> None:
            self._depth += 1

        def after(*_: Any) -> None:
            self._depth -= 1
            if self._depth == 0 and is_real():
                self._steps += 1
                if not self._batches:
                    self.measure()
                then()

        hook_steps(optimizer, before, after)

    def state_dict(self) -> State:
        return super().state_dict() | {"batches": self._batches}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._batches = state.get("batches", internals.batches_done(self.trainer))

    def measure(self) -> None:
        trainer, before, batches = self.trainer, self._steps_before_batch, self._trainers_epoch()
        # In the batch of its first step, that pace is at least what it has come to.
        pace = Fraction(before, self._batches) if self._batches and before else self.step + 1
        ahead = []  # batches, this one included
        if batches and (epochs := self._epochs(batches)):
            ahead.append((epochs - self.epoch) * batches - self._index)
        if trainer.max_steps >= 0:  # which counts the steps of all optimizers
            done, taken = self._progress
            others = len(trainer.optimizers) - 1  # at first, taken to step once each
            per_batch = Fraction(taken, done) if taken and done else pace + others
            ahead.append(math.ceil((trainer.max_steps - taken) / per_batch))
        self.steps_per_epoch = batches and max(round(batches * pace), 1)
        self._set_total([before + math.ceil(count * pace) for count in ahead])

    def start_batch(self, index: int) -> bool:
        self._index, self._steps_before_batch, self._depth = index, self._steps, 0
        self._progress = internals.batches_done(self.trainer), self.trainer.global_step
        self.measure()
        return True

    def end_batch(self) -> None:
        self._batches += self._steps > 0

    def _set_step(self, step: int) -> None:
        self._steps = self._steps_before_batch = step
