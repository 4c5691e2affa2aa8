"""A run's position in steps, epochs and samples, at which schedules are read."""

import math
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import pairwise
from typing import Any, NamedTuple, Self

from toolkit.errors import BadValue

# An amount of each unit that is known: steps, epochs, samples and seconds. Epochs are Fractions, so
# that comparisons are exact. Samples may be a tensor, which is read only if a length needs it.
Point = dict[str, Any]

# Settings that give one length in different units, of which a schedule takes one.
WARMUP = ("warmup_steps", "warmup_epochs", "warmup_samples", "warmup_fraction")
DECAY = ("decay_steps", "decay_epochs", "decay_samples", "decay_share")
MILESTONES = ("milestone_steps", "milestone_epochs", "milestone_samples", "milestone_fractions")
DELAY = ("steps", "epochs", "samples", "fraction")

START: Point = {"steps": 0, "epochs": Fraction(0), "samples": 0, "seconds": 0}
VERY_LONG = 10**9  # stands for a length that is not known yet
_FROM_THE_END = "the last "
_UNKNOWN = {
    "epochs": "the length of an epoch, which the loader does not tell: use {steps}, or set "
    "Trainer(limit_train_batches=...)",
    "samples": "a count of samples. An Optimization has one if training_step calls self.weighted, "
    "if a batch holds a tensor, or with Optimization(batch_size=...). A plain loop has none",
}


class Length(NamedTuple):
    """A schedule's setting, such as `warmup_steps=100`. A "fraction" is one of the whole run."""

    amount: float
    unit: str
    name: str


@dataclass
class Position:
    """A run's progress, and its end.

    Each length is measured in its own unit. When one is reached, that point is noted in all units,
    so the next phase can start there in another, and what is over stays over.
    """

    now: Point = field(default_factory=START.copy)
    ends: Point = field(default_factory=dict)  # the run is over at the first of these limits
    steps_per_epoch: float | None = None
    epoch_grid: float | None = None  # the first steps_per_epoch, to which epochs are rounded
    next_epochs: Fraction | None = None  # what the next step adds, if not 1 / steps_per_epoch
    global_batch: int | None = None
    previous: Point = field(default_factory=START.copy)
    pace_since: Point = field(default_factory=START.copy)  # the last change of the batch
    passed: dict[str, Point] = field(default_factory=dict)
    origin: Point = field(default_factory=START.copy)  # from which lengths count

    @classmethod
    def at_step(cls, step: float, total_steps: float | None, steps_per_epoch: float | None) -> Self:
        """The position in a run whose epochs are all alike, and whose samples are not counted."""
        now: Point = {"steps": step}
        if steps_per_epoch:
            now["epochs"] = Fraction(float(step)) / Fraction(steps_per_epoch)
        ends = {} if total_steps is None else {"steps": total_steps}
        return cls(now, ends, steps_per_epoch, steps_per_epoch)

    def since(self, origin: Point) -> Self:
        """The same position, for a schedule that starts at `origin`."""
        return replace(self, origin=origin)

    # Moving

    @property
    def coming_epochs(self) -> Any:
        """The part of an epoch that the next step takes."""
        if self.next_epochs is not None:
            return self.next_epochs
        return self._pace("epochs") or 0

    def move(self, **amounts: Any) -> None:
        self.previous, self.now = self.now, self.now | amounts

    def change_pace(self) -> None:
        self.pace_since = self.passed[f"step {self.now['steps']}"] = self.now.copy()

    def forget_the_end(self) -> None:
        """Forget the phases that were counted back from the run's end, which has moved."""
        self.passed = {k: v for k, v in self.passed.items() if not k.startswith(_FROM_THE_END)}

    def points(self) -> list[Point]:
        known = [START.copy(), *self.passed.values(), self.pace_since, self.previous, self.now]
        return sorted(known, key=lambda point: point["steps"])

    # Phases

    def reached(self, length: Length) -> Point | None:
        """The point at which a length from the origin was over, or None if it is not."""
        if not length.amount:
            return self.origin
        key = f"{length.amount:.12g} {length.unit} from step {float(self.origin['steps'])}"
        return self.passed.get(key) or self._note_if_passed(key, self._targets(length))

    def reached_last(self, length: Length) -> Point | None:
        """The point from which only this length of the run was left, or None if more is left."""
        key = f"{_FROM_THE_END}{length.amount:.12g} {length.unit} from {self.origin['steps']}"
        if key in self.passed:
            return self.passed[key]
        self.check_unit(length)
        targets = {}
        for unit, end in self.known_ends(length.name).items():
            if length.unit == "fraction":
                targets[unit] = end - self._rounded(unit, length.amount, self._span(unit))
            elif length.unit == unit:
                targets[unit] = end - self._amount_of(length)
            elif (pace := self._pace(unit)) and (own_pace := self._pace(length.unit)):
                # An estimate by the present pace, which says nothing of the run before it began.
                estimate = end - self._amount_of(length) / own_pace * pace
                targets[unit] = max(estimate, amount(self.pace_since, unit))
        return self._note_if_passed(key, targets)

    def share_with_this_step(self, length: Length) -> float:
        """The share of a length that is done with the coming step, or with its first sample."""
        coming = {"steps": 1, "epochs": self.coming_epochs, "samples": 1}
        shares = (
            (self._done(unit) + coming.get(unit, 0)) / (target - amount(self.origin, unit))
            for unit, target in self._targets(length).items()
        )
        return float(min(max(shares), 1))

    def progress(self, begin: Point) -> float:
        """The share of the way from `begin` to the run's end that is done."""
        shares = []
        for unit, end in self.ends.items():
            first, now = amount(begin, unit), amount(self.now, unit)
            shares.append((now - first) / (end - first) if end > first else now >= end)
        return float(min(max(*shares, 0), 1))

    def known_ends(self, needed_by: str) -> Point:
        if not self.ends:
            raise no_length(needed_by)
        return self.ends

    # Estimates

    def steps_until(self, length: Length | None = None) -> int | None:
        """The steps to the end of a length, or of the run, at the present pace if it is known."""
        targets = self.ends if length is None else self._targets(length)
        steps = []
        for unit, target in targets.items():
            if not (pace := self._pace(unit)):
                return None
            steps.append(math.ceil((target - amount(self.now, unit)) / pace))
        return min(steps, default=None)

    def in_steps(self) -> tuple[int, Any, Any]:
        """The step, total steps and steps per epoch, for a schedule that knows only those.

        Both lengths are at the run's mean pace. So when the batch changes, `step / total_steps`
        stays the share of the run that is done, and `step / steps_per_epoch` the epochs.
        """
        step = math.floor(self._done("steps"))

        def steps_in(span: Any, unit: str) -> Any:
            if step and (done := self._done(unit)):
                return _count(Fraction(span) * step / Fraction(done))
            pace = self._pace(unit) or (self.global_batch if unit == "samples" else None)
            return math.ceil(span / pace) if pace else VERY_LONG

        spans = {unit: self._span(unit) for unit in self.ends}
        if "samples" in spans:  # which the last step may exceed
            spans["samples"] = max(spans["samples"], self._done("samples"))
        totals = [steps_in(span, unit) for unit, span in spans.items()]
        total = max(min(totals), 1) if totals else None
        return step, total, self.steps_per_epoch and steps_in(1, "epochs")

    # Storing

    def state_dict(self) -> dict[str, Any]:
        own = {name: plain_point(getattr(self, name)) for name in _STORED_POINTS}
        own["passed"] = {key: plain_point(point) for key, point in self.passed.items()}
        return own | {"steps_per_epoch": self.steps_per_epoch, "epoch_grid": self.epoch_grid}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        points: dict[str, Any] = {name: point_from(state[name]) for name in _STORED_POINTS}
        passed = {key: point_from(point) for key, point in state["passed"].items()}
        lengths = {name: state[name] for name in ("steps_per_epoch", "epoch_grid")}
        return cls(**points, **lengths, passed=passed)

    def _done(self, unit: str) -> Any:
        return amount(self.now, unit) - amount(self.origin, unit)

    def _span(self, unit: str) -> Any:
        return self.ends[unit] - amount(self.origin, unit)

    def _pace(self, unit: str) -> Any:
        """The amount that a step adds with the present batch, or None if that is not known yet."""
        if unit == "steps":
            return 1
        if unit == "epochs":
            return self.steps_per_epoch and 1 / Fraction(self.steps_per_epoch)
        steps = self.now["steps"] - self.pace_since["steps"]
        return (amount(self.now, unit) - amount(self.pace_since, unit)) / steps if steps else None

    def check_unit(self, length: Length) -> None:
        is_known = self.steps_per_epoch if length.unit == "epochs" else length.unit in self.now
        if length.unit in _UNKNOWN and not is_known:
            in_steps = length.name.replace(length.unit, "steps")
            raise BadValue(f"{length.name} needs {_UNKNOWN[length.unit].format(steps=in_steps)}")

    def _targets(self, length: Length) -> Point:
        """The end of a length from the origin. A fraction has one for each limit of the run."""
        self.check_unit(length)
        if length.unit != "fraction":
            return {length.unit: amount(self.origin, length.unit) + self._amount_of(length)}
        return {
            unit: amount(self.origin, unit) + self._rounded(unit, length.amount, self._span(unit))
            for unit in self.known_ends(length.name)
        }

    def _amount_of(self, length: Length) -> Any:
        return self._rounded("epochs", length.amount) if length.unit == "epochs" else length.amount

    def _rounded(self, unit: str, factor: float, span: Any = 1) -> Any:
        """`factor` times `span`, where steps and epochs are rounded to whole steps."""
        if unit == "epochs":
            grid = Fraction(self.epoch_grid or 1)
            return round(factor * (span * grid)) / grid
        return round(factor * span) if unit == "steps" else factor * span

    def _note_if_passed(self, key: str, targets: Point) -> Point | None:
        points = [self._locate(u, x) for u, x in targets.items() if amount(self.now, u) >= x]
        if not points:
            return None
        return self.passed.setdefault(key, min(points, key=lambda point: point["steps"]))

    def _locate(self, unit: str, target: Any) -> Point:
        """The point at which a unit had this amount, between the nearest points that are known."""
        if target <= 0:
            return START.copy()
        pairs = pairwise(point for point in self.points() if unit in point)
        before, after = next(pair for pair in pairs if amount(pair[1], unit) >= target)
        first, last = (Fraction(amount(point, unit)) for point in (before, after))
        share = (Fraction(target) - first) / (last - first)
        point = {}
        for other in before.keys() & after.keys():
            part = share if other in ("steps", "epochs") else float(share)
            point[other] = before[other] + part * (after[other] - before[other])
        return point | {unit: target}


_STORED_POINTS = ("now", "ends", "previous", "pace_since")


def no_length(needed_by: str) -> BadValue:
    return BadValue(
        f"{needed_by} needs the length of the run, which is endless or has a loader of unknown "
        "length: set Trainer(max_steps=...), Optimization(total_steps=...) or total_samples"
    )


def amount(point: Point, unit: str) -> Any:
    """A point's amount of a unit. Reading a tensor syncs with its device, and is done only once."""
    if hasattr(value := point[unit], "item"):
        value = point[unit] = value.item()
    return value


def plain_point(point: Point) -> dict[str, Any]:
    """A point as data that `weights_only=True` loads, with each Fraction as text."""
    amounts = {unit: amount(point, unit) for unit in sorted(point)}
    return {unit: str(x) if isinstance(x, Fraction) else x for unit, x in amounts.items()}


def point_from(plain: dict[str, Any]) -> Point:
    return {unit: Fraction(x) if isinstance(x, str) else x for unit, x in plain.items()}


class _MeanCount(float):
    """A number of steps that is not whole. It still serves where users' code needs an integer."""

    def __index__(self) -> int:
        return math.ceil(self)

    def __rfloordiv__(self, other: float) -> int:  # type: ignore[misc]
        return math.floor(other / self)


def _count(steps: Fraction) -> float:
    return int(steps) if steps.denominator == 1 else _MeanCount(steps)
