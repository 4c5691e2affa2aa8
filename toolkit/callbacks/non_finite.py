"""Keep NaN and infinity out of the weights."""

from collections import defaultdict
from typing import Literal

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch.optim import Optimizer

from toolkit.callbacks.checkpoint import save_before_stopping
from toolkit.callbacks.gradients.history import History
from toolkit.callbacks.gradients.reading import in_words
from toolkit.callbacks.gradients.watch import GradientWatch
from toolkit.errors import BadValue, NonFiniteStep
from toolkit.loop.step_end import StepEnd
from toolkit.support.lightning_internals import also_for_pytorch_lightning


class NonFiniteGuard(Callback):
    """Checks the loss and gradients before each step, and acts on all ranks together.

    Buffers that the bad forward pass has moved, such as BatchNorm's, are put back. Under a
    GradScaler, bad gradients from a finite loss are its ordinary overflow, and are left to it as
    long as the scale is above 1. Beside a SpikeGuard, it checks the steps which that lets through.

    Args:
        action: "stop" raises FloatingPointError; "skip" warns and drops the step.
        max_skips: Stop after all when more steps than this are bad in a row.
    """

    def __init__(self, action: Literal["stop", "skip"] = "stop", max_skips: int = 10) -> None:
        if action not in ("stop", "skip"):
            raise BadValue(f"action must be 'stop' or 'skip', got {action!r}")
        also_for_pytorch_lightning(NonFiniteGuard)
        self.action, self.max_skips = action, max_skips

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._skips: dict[int, int] = {}  # in a row, for each optimizer
        self._histories: dict[int, History] = defaultdict(History)
        if stage == "fit":
            GradientWatch.of(trainer, guards=True)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        watch, history = GradientWatch.of(trainer), self._histories[id(optimizer)]
        reading = watch.read(optimizer)
        if reading.is_finite:
            history.add_norms(reading)
        if reading.is_finite or reading.is_scalers_overflow or watch.is_dropped:
            self._skips[id(optimizer)] = 0
            return

        skips = self._skips[id(optimizer)] = self._skips.get(id(optimizer), 0) + 1
        message = f"step {trainer.global_step}: {reading.non_finite_parts()} ({watch.source()})"
        if risen := history.risen_lately():
            message += f". The gradients had just risen in {in_words(risen)}"
        if self.action == "stop" or skips > self.max_skips:
            StepEnd.of(trainer).buffers.restore()
            save_before_stopping(trainer)
            raise NonFiniteStep(f"{message}. Stopped before the weights changed")
        rank_zero_warn(f"{message}. The step is skipped")
        watch.drop(optimizer)
