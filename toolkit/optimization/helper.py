"""The callbacks that an Optimization adds to the Trainer."""

from typing import Any, TypeVar

from lightning.pytorch import LightningModule, Trainer

from toolkit.errors import BadValue
from toolkit.loop.order import Place, Placed, in_order
from toolkit.support.lightning_internals import (
    attached_trainer,
    callbacks_of,
    is_lightnings,
    remove_callback,
)


class Helper(Placed):
    """A callback for one fit. It stays afterwards, for a checkpoint that is saved then."""

    place = Place.HELPER
    finished = False
    outlasts_optimizers = False  # if they are configured anew within the fit

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.finished and stage == "fit":  # the next module may have no Optimization
            remove_callback(trainer, self)

    def teardown(self, *_: Any, **__: Any) -> None:
        self.finished = True

    def on_exception(self, *_: Any, **__: Any) -> None:
        self.teardown()


Kind = TypeVar("Kind", bound=Helper)


def trainer_of(module: LightningModule) -> Trainer:
    trainer = attached_trainer(module)
    if trainer is None or not is_lightnings(trainer, "Trainer"):
        raise BadValue(
            "an Optimization needs Lightning's Trainer, which gives the run's length and batch. "
            "Under Fabric or in your own loop, give the optimizer param_groups(model, rules), "
            "and schedule it by LambdaLR(optimizer, lambda step: schedule(step, total_steps))"
        )
    return trainer


def active_helpers(trainer: Trainer, kind: type[Kind]) -> list[Kind]:
    """The helpers of a kind, one for each Optimization of this fit. A tuner's run has none."""
    return [c for c in callbacks_of(trainer) if isinstance(c, kind) and not c.finished]


def finish_helpers(trainer: Trainer) -> None:
    """Retire the helpers, as the optimizers are about to be configured anew."""
    for helper in active_helpers(trainer, Helper):
        if not helper.outlasts_optimizers:
            helper.teardown()


def install(trainer: Trainer, helpers: list[Helper]) -> None:
    """Add helpers to the Trainer's callbacks, in place of finished ones."""
    callbacks = callbacks_of(trainer)
    others = [callback for callback in callbacks if not isinstance(callback, Helper)]
    callbacks[:] = in_order([*active_helpers(trainer, Helper), *helpers, *others])
