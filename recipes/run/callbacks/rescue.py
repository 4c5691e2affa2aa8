"""Save what a run has learnt when one of its processes dies."""

import signal
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor

from recipes.process.failures import lost_process
from recipes.process.signals import exit_unless_training
from toolkit.callbacks import SafeCheckpoint
from toolkit.support import lightning_internals as internals


class Rescue(Callback):
    """Keeps the means to go back to the last whole step, and saves that step with no collective.

    Until the next update, only the loop's position and the buffers move. That is all there is to
    put back, since a batch follows from its position.
    """

    def __init__(self, checkpoint: SafeCheckpoint) -> None:
        self.checkpoint = checkpoint
        self._position: internals.LoopPosition | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step = trainer.global_step
        by_dtype: dict[torch.dtype, list[Tensor]] = {}
        for buffer in pl_module.buffers():
            by_dtype.setdefault(buffer.dtype, []).append(buffer)
        self._buffers = [(live, [buffer.clone() for buffer in live]) for live in by_dtype.values()]

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Outside a fit there is nothing to save, and Lightning's handler could deadlock.
        if trainer.state.fn != "fit" and internals.handles_sigterm():
            signal.signal(signal.SIGTERM, exit_unless_training)

    def on_before_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._position = None

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.global_step != self._step and trainer.is_global_zero:
            for live, copies in self._buffers:
                torch._foreach_copy_(copies, live)
            self._step, self._position = trainer.global_step, internals.loop_position(trainer)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if self._position is None or not lost_process(exception):
            return
        sharded = hasattr(trainer.optimizers[0], "consolidate_state_dict")
        if sharded or self._step == self.checkpoint.saved_step:
            return
        try:
            for live, copies in self._buffers:
                torch._foreach_copy_(live, copies)
            state = internals.checkpoint_without_barrier(trainer)
            internals.set_loop_position(state, self._position)
            trainer.strategy.checkpoint_io.save_checkpoint(state, self.checkpoint.path)
            rank_zero_info(f"Saved step {self._step} to {self.checkpoint.path}")
        except Exception as error:  # must not hide the first one
            rank_zero_warn(f"could not save step {self._step}: {error}")
