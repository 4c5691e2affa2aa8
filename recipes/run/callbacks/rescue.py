"""Save what a run has learnt when one of its processes dies."""

import signal

from lightning.pytorch import Callback, LightningModule, Trainer

from recipes.process.failures import lost_process
from recipes.process.signals import exit_unless_training
from toolkit.callbacks import SafeCheckpoint
from toolkit.support import lightning_internals as internals


class Rescue(Callback):
    """Has the checkpoint save the last whole step, when a worker or another rank is lost."""

    def __init__(self, checkpoint: SafeCheckpoint) -> None:
        self.checkpoint = checkpoint

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Outside a fit there is nothing to save, and Lightning's handler could deadlock.
        if trainer.state.fn != "fit" and internals.handles_sigterm():
            signal.signal(signal.SIGTERM, exit_unless_training)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if lost_process(exception):
            self.checkpoint.save_last_whole_step(trainer)
