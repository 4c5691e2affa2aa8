"""Schedules: pure functions of the optimizer step, for an lr, a weight decay or a momentum."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from toolkit.errors import BadType, BadValue
from toolkit.support.omegaconf import open_to_omegaconf, unpacked


class Schedule(ABC):
    """A value for every optimizer step. `Optimization` multiplies the lr by it."""

    @abstractmethod
    def __call__(
        self, step: int, total_steps: int | None = None, steps_per_epoch: int | None = None
    ) -> float:
        """The value at `step`, counted from 0. A length is None where it is not known."""


@dataclass(frozen=True, kw_only=True)
class WarmupConstant(Schedule):
    """Rise linearly from `start` to `peak`, and stay there.

    Args:
        warmup_steps: The warm-up's length; its last step is at the peak.
        warmup_epochs: The same in epochs. Give at most one of the two.
        start: The value that the warm-up rises from.
        peak: The value that it rises to.
    """

    warmup_steps: int | None = None
    warmup_epochs: float | None = None
    start: float = 0.0
    peak: float = 1.0

    def __post_init__(self) -> None:
        if self.warmup_steps is not None and self.warmup_epochs is not None:
            raise BadValue("give warmup_steps or warmup_epochs, not both")
        for name, value in vars(self).items():
            for number in value if isinstance(value, Sequence) else [value or 0]:
                if not 0 <= number < math.inf:
                    raise BadValue(f"{name} must be finite and not negative, got {value}")

    def __call__(
        self, step: int, total_steps: int | None = None, steps_per_epoch: int | None = None
    ) -> float:
        warmup = self.warmup_length(steps_per_epoch)
        # Asked during the warm-up too, so that a missing length is reported at the first step.
        after = self._after_warmup(max(step, warmup), warmup, total_steps, steps_per_epoch)
        if step < warmup:
            return self.start + (self.peak - self.start) * (step + 1) / warmup
        return after

    def warmup_length(self, steps_per_epoch: int | None) -> int:
        if self.warmup_epochs:
            return _in_steps(self.warmup_epochs, steps_per_epoch, "warmup_")
        return self.warmup_steps or 0

    def _after_warmup(self, step: int, warmup: int, total: int | None, epoch: int | None) -> float:
        return self.peak


@dataclass(frozen=True, kw_only=True)
class WarmupLinear(WarmupConstant):
    """Warm up, then go from `peak` to `end` in a straight line. Past the run's end, stay at `end`.

    Args:
        end: The value that the run ends on.
    """

    end: float = 0.0

    def _after_warmup(self, step: int, warmup: int, total: int | None, epoch: int | None) -> float:
        total = known_length(total, type(self).__name__)
        first = max(warmup, self._stable_until(total))
        progress = min((step - first) / (total - first), 1) if total > first else step >= total
        return self.end + (self.peak - self.end) * self._remaining(max(progress, 0))

    def _stable_until(self, total: int) -> int:
        return 0

    def _remaining(self, progress: float) -> float:
        return 1 - progress


@dataclass(frozen=True, kw_only=True)
class WarmupCosine(WarmupLinear):
    """Warm up, then go from `peak` to `end` along half a cosine."""

    def _remaining(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


@dataclass(frozen=True, kw_only=True)
class WarmupPolynomial(WarmupLinear):
    """Warm up, then go from `peak` to `end` as (1 − progress)^power.

    Args:
        power: 2 in the LARS paper.
    """

    power: float = 2.0

    def _remaining(self, progress: float) -> float:
        return (1 - progress) ** self.power


@dataclass(frozen=True, kw_only=True)
class WarmupStableDecay(WarmupLinear):
    """Warm up, stay at `peak`, and go to `end` in a straight line over the last part of the run.

    Until that part begins, the run can be made longer with no change to the steps before.

    Args:
        decay_share: The length of the decay, as a fraction of all steps.
    """

    decay_share: float = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.decay_share > 1:
            raise BadValue(f"decay_share must be within [0, 1], got {self.decay_share}")

    def _stable_until(self, total: int) -> int:
        return total - round(self.decay_share * total)


@open_to_omegaconf
@dataclass(frozen=True, kw_only=True)
class WarmupStep(WarmupConstant):
    """Warm up, then multiply by `gamma` at each milestone, counted from the start of the run.

    Args:
        milestone_steps: The milestones.
        milestone_epochs: The same in epochs. Give exactly one of the two.
        gamma: The factor.
    """

    milestone_steps: Sequence[int] | None = None
    milestone_epochs: Sequence[float] | None = None
    gamma: float = 0.1

    def __post_init__(self) -> None:
        for name in ("milestone_steps", "milestone_epochs"):
            object.__setattr__(self, name, unpacked(getattr(self, name)))
        super().__post_init__()
        if (self.milestone_steps is None) == (self.milestone_epochs is None):
            raise BadValue("give exactly one of milestone_steps and milestone_epochs")

    def _after_warmup(self, step: int, warmup: int, total: int | None, epoch: int | None) -> float:
        milestones = self.milestone_steps or [
            _in_steps(epochs, epoch, "milestone_") for epochs in self.milestone_epochs or ()
        ]
        return self.peak * self.gamma ** sum(step >= milestone for milestone in milestones)


@open_to_omegaconf
@dataclass(frozen=True)
class Delayed(Schedule):
    """Stay at 0, and then fit `schedule` into the rest of the run.

    Args:
        schedule: The schedule that follows the delay, from its own step 0.
        steps: The delay.
        epochs: The same in epochs. Give exactly one of the two.
    """

    schedule: Schedule
    steps: int | None = None
    epochs: float | None = None

    def __post_init__(self) -> None:
        given = [delay for delay in (self.steps, self.epochs) if delay is not None]
        if len(given) != 1 or not 0 <= given[0] < math.inf:
            raise BadValue("give exactly one of steps and epochs, finite and not negative")

    def __call__(
        self, step: int, total_steps: int | None = None, steps_per_epoch: int | None = None
    ) -> float:
        # Only on use, so that a checkpoint which could not keep it still loads for inference.
        if not isinstance(self.schedule, Schedule):
            raise BadType(f"Delayed takes a Schedule, not a {type(self.schedule).__name__}")
        delay = _in_steps(self.epochs, steps_per_epoch, "") if self.epochs else self.steps or 0
        rest = total_steps and max(total_steps - delay, 1)
        value = self.schedule(max(step - delay, 0), rest, steps_per_epoch)
        return value if step >= delay else 0.0


def known_length(total_steps: int | None, needed_by: str) -> int:
    if total_steps is None:
        raise BadValue(
            f"{needed_by} needs the length of the run, which is endless or has a loader of unknown "
            "length: set Trainer(max_steps=...) or Optimization(total_steps=...)"
        )
    return total_steps


def _in_steps(epochs: float, steps_per_epoch: int | None, prefix: str) -> int:
    if steps_per_epoch is None:
        raise BadValue(
            f"{prefix}epochs needs the length of an epoch, which the loader does not tell: "
            f"use {prefix}steps, or set Trainer(limit_train_batches=...)"
        )
    return round(epochs * steps_per_epoch)
