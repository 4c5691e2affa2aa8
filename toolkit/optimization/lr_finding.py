"""Follow Lightning's lr finder, whose result goes to an attribute of the module."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer

from toolkit.optimization.building import CONFIGURED
from toolkit.optimization.helper import Helper
from toolkit.optimization.inspection import hook_steps
from toolkit.optimization.scheduler import GroupScheduler, set_lr
from toolkit.support import lightning_internals as internals

WATCHED = "layerwise_watched_lr"  # on a module: the attribute's name, and its value before


def found_lr(module: LightningModule) -> float | None:
    """What the finder has put in that attribute, or what the user has after it."""
    if watched := vars(module).get(WATCHED):
        name, before = watched
        if (now := internals.tuned_value(module, name)) != before:
            return float(now)
    return None


def multiplier(scheduler: GroupScheduler, found: float | None, scale: float) -> float:
    """From a configured lr to its peak. A found lr suits the batch that it was found at."""
    given = scheduler.assembly.lr
    if found is not None and found != scheduler.found.get("lr"):
        scheduler.found = {"lr": found, "scale": scale, "replaces": given or 0.0}
    record = scheduler.found
    if not (record and given and given in (record["lr"], record["replaces"])):
        scheduler.found = {}  # a resume with another lr
        return scale
    return record["lr"] / given * scale / record["scale"]


class LrFinding(Helper):
    def __init__(self, scheduler: GroupScheduler) -> None:
        self.scheduler = scheduler

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for finder in internals.lightnings_callbacks(trainer, "LearningRateFinder")[:1]:
            if name := internals.lr_attribute(finder, pl_module):
                vars(pl_module).setdefault(WATCHED, (name, internals.tuned_value(pl_module, name)))
            hook_steps(self.scheduler.optimizer, self._keep_ratios, lambda *_: None)

    def _keep_ratios(self, *_: Any) -> None:
        """The sweep gives all groups one lr, which is not the run that follows it."""
        lr, sweep = self.scheduler.assembly.lr, internals.swept_lr(self.scheduler.clock.trainer)
        for group in self.scheduler.optimizer.param_groups if lr and sweep else ():
            set_lr(group, sweep * (group[CONFIGURED].get("lr", lr) / lr))
