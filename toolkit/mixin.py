"""The one line that a LightningModule needs."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler

from toolkit.optimization import Optimization
from toolkit.optimization.serialization import from_plain, to_plain
from toolkit.schedules import Schedule


class OptimizerMixin:
    """Configures the optimizer from `self.optimization`. List it before LightningModule."""

    optimization: Optimization

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        order = cls.__mro__
        if LightningModule in order[: order.index(OptimizerMixin)]:
            raise TypeError(
                f"{cls.__name__} lists OptimizerMixin after LightningModule, whose own "
                f"configure_optimizers would win. Write class {cls.__name__}(OptimizerMixin, ...)"
            )
        if issubclass(cls, LightningModule):
            # Not an ordinary override: users' own hooks rarely call super().
            cls.on_save_checkpoint = _with_plain_settings(cls.on_save_checkpoint)  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: Any) -> None:
        # load_from_checkpoint hands the constructor the plain form.
        if name == "optimization" and isinstance(value, dict) and "instance" in value:
            value = from_plain(value)
        super().__setattr__(name, value)

    def configure_optimizers(self: Any) -> OptimizerLRScheduler:
        optimization = getattr(self, "optimization", None)
        if not isinstance(optimization, Optimization):
            raise TypeError(
                f"{type(self).__name__} must set self.optimization = Optimization(...), "
                f"but it is {optimization!r}"
            )
        return optimization.configure(self)

    def scheduled(self: Any, schedule: Schedule) -> float:
        """Any schedule's value at the present optimizer step, such as a teacher's momentum."""
        return self.lr_schedulers().value(schedule)


def _with_plain_settings(hook: Callable[..., None]) -> Callable[..., None]:
    @wraps(hook)
    def on_save_checkpoint(self: LightningModule, checkpoint: dict[str, Any]) -> None:
        hook(self, checkpoint)
        # Lightning drops one that holds a lambda from `hparams`, but not from the initial ones.
        for name, value in {**self.hparams_initial, **self.hparams}.items():
            if isinstance(value, Optimization):
                checkpoint.setdefault(self.CHECKPOINT_HYPER_PARAMS_KEY, {})[name] = to_plain(value)

    return on_save_checkpoint
