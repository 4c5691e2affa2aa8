"""Apply a schedule to an optimizer's groups."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from toolkit.errors import BadValue
from toolkit.schedules import Schedule

TorchScheduler = Callable[[Optimizer], LRScheduler]


class GroupScheduler(LRScheduler):
    """Sets each group's lr to its peak times one shared factor, so their ratios always hold.

    Its state is a position, not an lr: after a resume, the present settings decide the values.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        schedule: Schedule | TorchScheduler | None,
        weight_decay_schedule: Schedule | None,
    ) -> None:
        # LRScheduler.__init__ would take a step, and the run's length is not known yet.
        self.optimizer = optimizer
        if schedule is not None and not isinstance(schedule, Schedule):
            schedule = TorchSchedule(schedule, optimizer)
        self.schedule = schedule
        self.weight_decay_schedule = weight_decay_schedule
        self.last_epoch = 0  # torch's name for the position
        self.total_steps: int | None = None
        self.steps_per_epoch: int | None = None
        self.run: dict[str, Any] = {}  # what the run was planned with, to compare on resume

    def value(self, schedule: Schedule) -> float:
        return schedule(self.last_epoch, self.total_steps, self.steps_per_epoch)

    def apply(self) -> None:
        for key, schedule in (("lr", self.schedule), ("weight_decay", self.weight_decay_schedule)):
            if schedule is not None:
                factor = self.value(schedule)
                for group in self.optimizer.param_groups:
                    group[key] = group.setdefault(f"initial_{key}", group[key]) * factor
        if isinstance(self.schedule, TorchSchedule):
            for group in self.optimizer.param_groups:
                group.update(self.schedule.momentum())

    def step(self, epoch: int | None = None) -> None:
        self.last_epoch += 1
        self.apply()

    def get_last_lr(self) -> list[Any]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch, "run": self.run}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch, self.run = state_dict["last_epoch"], state_dict["run"]


class TorchSchedule(Schedule):
    """A torch scheduler as a function of the step.

    It drives a stand-in optimizer with one group, since a floor such as `eta_min` would bend the
    ratios between several. To resume is to run it again from step 0.
    """

    def __init__(self, factory: TorchScheduler, optimizer: Optimizer) -> None:
        self._factory = factory
        self._defaults = dict(optimizer.defaults)
        if not self._defaults.get("lr"):
            raise BadValue("a torch scheduler needs an optimizer with an lr above 0")
        self._restart()
        if isinstance(self._scheduler, ReduceLROnPlateau):
            raise BadValue("ReduceLROnPlateau is no function of the step, and cannot be used")

    def _restart(self) -> None:
        self._stand_in = Optimizer([torch.zeros(1)], self._defaults)
        self._scheduler = self._factory(self._stand_in)
        self._position = 0
        settings = vars(self._scheduler).items()
        plain = [f"{k}={v}" for k, v in settings if k[0] != "_" and isinstance(v, int | float)]
        self._description = f"{type(self._scheduler).__name__}({', '.join(plain)})"

    def __call__(
        self, step: int, total_steps: int | None = None, steps_per_epoch: int | None = None
    ) -> float:
        if step < self._position:
            self._restart()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of")  # the stand-in never steps
            while self._position < step:
                self._scheduler.step()
                self._position += 1
        return float(self._stand_in.param_groups[0]["lr"] / self._defaults["lr"])

    def momentum(self) -> dict[str, Any]:
        """OneCycleLR and CyclicLR move the momentum too."""
        group = self._stand_in.param_groups[0]
        moved = ("momentum", "betas") if "max_momentum" in group else ()
        return {key: group[key] for key in moved if key in group}

    def __repr__(self) -> str:
        return self._description
