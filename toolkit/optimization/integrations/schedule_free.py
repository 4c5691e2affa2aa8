"""Schedule-free optimizers keep two sets of weights: one to train at, and their average to use."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from toolkit.loop.order import Place
from toolkit.optimization.build.inspection import parts, wrapper_chain
from toolkit.optimization.helper import Helper


def with_modes(optimizer: Optimizer) -> list[Any]:
    def has_modes(inner: Optimizer) -> bool:
        return all(callable(getattr(inner, name, None)) for name in ("train", "eval"))

    outermost = (next(filter(has_modes, wrapper_chain(part)), None) for part in parts(optimizer))
    return [inner for inner in outermost if inner is not None]


class ModeSwitch(Helper):
    """Swaps the averaged weights in for validation, for saving and after the fit."""

    place = Place.FIRST  # these count as the model's own weights, which a checkpoint holds

    def __init__(self, optimizers: list[Any]) -> None:
        self.optimizers = optimizers
        self._in_batch = False
        self._hook: RemovableHandle | None = None
        self._switch("train")  # for a tuner's trial, which runs without callbacks

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._hook is None:
            # No callback hook comes before Lightning reads the weights for a checkpoint. A lambda,
            # so that a copy of the module does not copy the optimizer.
            self._hook = pl_module.register_state_dict_pre_hook(lambda *_: self._evaluate())
        self._in_batch = True
        self._switch("train")

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._in_batch = False

    def _evaluate(self, *_: Any, **__: Any) -> None:
        if not self._in_batch:
            self._switch("eval")

    on_validation_start = on_train_epoch_end = on_train_end = _evaluate

    def teardown(self, *_: Any, **__: Any) -> None:
        super().teardown()
        if self._hook is not None:
            self._hook.remove()
        self._switch("eval")

    def _switch(self, mode: str) -> None:
        for optimizer in self.optimizers:
            getattr(optimizer, mode)()
