"""A last checkpoint that is always whole, and that SIGTERM brings up to date."""

import math
import os
import shutil
import signal
import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.exceptions import SIGTERMException

from toolkit.callbacks.polling import SharedFlags, poll
from toolkit.checkpoint.io import DirectCheckpointIO
from toolkit.errors import BadValue, ExistingFile
from toolkit.support import lightning_internals as internals
from toolkit.support.devices import upload
from toolkit.support.files import errors_naming, partial_path


class SafeCheckpoint(SharedFlags, Checkpoint):
    """Keeps `last.ckpt`: after each epoch, at intervals, when the run ends, and on SIGTERM.

    It is written beside the old one and then renamed over it. SIGTERM to any rank lets the present
    optimizer step or validation batch finish, saves, and ends the run.

    Args:
        folder: The folder, by default the Trainer's `log_dir`. It may not hold another run's file.
        every_n_steps: Also save at this interval of optimizer steps.
        every_n_minutes: Also save when the last checkpoint is this old.
    """

    def __init__(
        self,
        folder: str | Path | None = None,
        every_n_steps: int | None = None,
        every_n_minutes: float | None = 30,
    ) -> None:
        for name, value in (("every_n_steps", every_n_steps), ("every_n_minutes", every_n_minutes)):
            if value is not None and not value > 0:
                raise BadValue(f"{name} must be positive or None, got {value}")
        internals.also_for_pytorch_lightning(SafeCheckpoint, "Checkpoint")
        self.folder = folder
        self.every_n_steps, self.every_n_minutes = every_n_steps, every_n_minutes
        self._written = False
        self._reset()

    def _reset(self) -> None:
        self._terminated = self._save_is_due = self._accumulating = False
        self._step: int | None = None  # None until training starts
        self._saved_time = time.monotonic()
        self._before_validation: internals.LoopPosition | None = None
        self._position: internals.LoopPosition | None = None  # to store in place of the present one
        self._polled = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._reset()
        if stage != "fit":
            return
        if internals.is_lightnings_class(type(trainer.strategy.checkpoint_io), "TorchCheckpointIO"):
            trainer.strategy.checkpoint_io = DirectCheckpointIO()
        # Lightning's handler starts a collective wherever it interrupts a rank, which deadlocks.
        internals.take_over_sigterm(trainer, self._note_sigterm)

    def teardown(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        internals.give_back_sigterm(trainer)

    on_exception = teardown

    def _note_sigterm(self, *_: Any) -> None:
        self._terminated = True

    def flags(self) -> list[bool]:
        minutes = (time.monotonic() - self._saved_time) / 60
        return [self._terminated, minutes >= (self.every_n_minutes or math.inf)]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        folder = trainer.strategy.broadcast(self.folder) or trainer.log_dir
        self.path = Path(folder or trainer.default_root_dir).expanduser() / "last.ckpt"
        source = trainer.ckpt_path and Path(trainer.ckpt_path).expanduser().resolve()
        ours = self._written or source == self.path.resolve()
        if trainer.strategy.broadcast(self.path.exists() and not ours):
            raise ExistingFile(
                f"{self.path} is another run's: resume from it with ckpt_path, or save elsewhere"
            )
        self._step = self.saved_step = trainer.global_step
        self._saved_time = time.monotonic()
        self._polled = None

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._accumulating = trainer.global_step == self._step
        if self._accumulating:  # accumulated gradients cannot be saved
            return
        # With several optimizers, a batch takes more than one step.
        before, step, interval = self._step or 0, trainer.global_step, self.every_n_steps
        self._step = step
        terminated, stale = self.agreed_flags(trainer)
        stopping = trainer.should_stop or 0 <= trainer.max_steps <= step
        counted = interval is not None and step // interval > before // interval
        self._save_is_due = terminated or stale or stopping or counted
        # Resumed from right after its last batch, a stateful loader would yield an empty epoch.
        # The next hook saves instead.
        if self._save_is_due and not trainer.is_last_batch:
            self._save(trainer)
            if terminated:
                self._exit(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != TrainerFn.FITTING:
            return
        self._before_validation = internals.loop_position(trainer)
        counts = (
            trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        )
        batches = torch.tensor([sum(counts), -sum(counts)], dtype=torch.float32)
        most, minus_fewest = poll(trainer, upload(batches, trainer.strategy.root_device))
        # A poll after each batch needs all ranks to have as many.
        self._in_step = trainer.world_size == 1 or most + minus_fewest == 0
        self.stop_if_terminated(trainer)
        if self._save_is_due:
            self._save(trainer)

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.state.fn == TrainerFn.FITTING and self._in_step:
            self.stop_if_terminated(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._before_validation = None

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # An epoch that was cut short would count as done in a checkpoint written here.
        if trainer.is_last_batch or self.saved_step != trainer.global_step:
            self._save(trainer)
        if self.agreed_flags(trainer)[0]:
            self._exit(trainer)

    def stop_if_terminated(self, trainer: Trainer) -> None:
        """Save and exit if SIGTERM came during long work. All ranks must call it together."""
        terminated, _ = self.agreed_flags(trainer)
        if terminated and not self._accumulating:
            if self._step is not None and self._step != self.saved_step:
                # A validation that is cut short is left out, not resumed with part of its batches.
                self._position = self._before_validation
                self._save(trainer)
            self._exit(trainer)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._position is not None:
            internals.set_loop_position(checkpoint, self._position)
            self._position = None
        internals.close_ended_epoch(checkpoint)

    def _save(self, trainer: Trainer) -> None:
        unfinished = partial_path(self.path)
        if trainer.is_global_zero and unfinished.is_symlink():
            unfinished.unlink()
        try:
            with errors_naming(self.path):
                trainer.save_checkpoint(unfinished, weights_only=False)
                if trainer.is_global_zero:
                    _replace(unfinished, self.path)
        finally:
            if trainer.is_global_zero and unfinished.is_file():
                unfinished.unlink()
        trainer.strategy.barrier()
        self._written, self._save_is_due = True, False
        self.saved_step, self._saved_time = trainer.global_step, time.monotonic()

    def _exit(self, trainer: Trainer) -> None:
        saved = f"saved step {trainer.global_step} to {self.path}" if self._written else None
        rank_zero_info(f"SIGTERM: {saved or 'stopped with nothing new to save'}")
        # Launchers kill rank 0 when another rank fails, and it may still have files to write.
        raise SIGTERMException(128 + signal.SIGTERM if trainer.is_global_zero else 0)


def stop_if_terminated(trainer: Trainer) -> None:
    """Let the Trainer's SafeCheckpoint, if it has one, save and end a fit that got SIGTERM."""
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, SafeCheckpoint) and trainer.state.fn == TrainerFn.FITTING:
            callback.stop_if_terminated(trainer)


def _replace(new: Path, path: Path) -> None:
    if new.is_dir():  # a distributed checkpoint; folders cannot be swapped in one step
        previous = path.with_name("previous.ckpt")
        if path.exists():
            shutil.rmtree(previous, ignore_errors=True)
            path.rename(previous)
    else:
        with new.open("r+b") as file:
            os.fsync(file.fileno())
    new.replace(path)
