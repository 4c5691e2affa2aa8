"""A last checkpoint that is always whole, and that SIGTERM brings up to date."""

import os
import shutil
import signal
import threading
import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.exceptions import SIGTERMException


class SafeCheckpoint(Checkpoint):
    """Keeps `last.ckpt`: after each epoch, at intervals, when the run ends, and on SIGTERM.

    It is written beside the old one and then renamed over it. SIGTERM to any rank lets the present
    optimizer step finish, saves, and ends the run.

    Args:
        folder: By default the Trainer's `log_dir`. It may not hold another run's `last.ckpt`.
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
                raise ValueError(f"{name} must be positive or None, got {value}")
        self.folder = folder
        self.every_n_steps, self.every_n_minutes = every_n_steps, every_n_minutes
        self._terminated = self._written = False
        self._lightning_handler: Any = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        folder = trainer.strategy.broadcast(self.folder) or trainer.log_dir
        self.path = Path(folder or trainer.default_root_dir) / "last.ckpt"
        resumed = trainer.ckpt_path and Path(trainer.ckpt_path).resolve() == self.path.resolve()
        if trainer.strategy.broadcast(self.path.exists() and not resumed and not self._written):
            raise FileExistsError(
                f"{self.path} is another run's: resume from it with ckpt_path, or save elsewhere"
            )
        self._step = self._saved_step = trainer.global_step
        self._saved_time = time.monotonic()
        self._terminated = trainer.received_sigterm
        if threading.current_thread() is threading.main_thread():
            # Lightning's handler would stop in mid-accumulation, and starts its own collective.
            self._lightning_handler = signal.signal(signal.SIGTERM, self._note_sigterm)

    def _note_sigterm(self, *_: Any) -> None:
        self._terminated = True

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.global_step == self._step:  # accumulated gradients cannot be saved
            return
        self._step = trainer.global_step
        minutes = (time.monotonic() - self._saved_time) / 60
        terminated, stale, stopping = _on_any_rank(
            trainer,
            self._terminated,
            self.every_n_minutes is not None and minutes >= self.every_n_minutes,
            trainer.should_stop or self._step == trainer.max_steps,
        )
        counted = self.every_n_steps is not None and self._step % self.every_n_steps == 0
        if terminated or stale or stopping or counted:
            self._save(trainer)
        # Resumed from after its last batch, a stateful loader would yield an empty epoch.
        if terminated and not trainer.is_last_batch:
            self._exit(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # An epoch that was cut short would count as done in a checkpoint written here.
        if trainer.is_last_batch or self._saved_step != trainer.global_step:
            self._save(trainer)
        if _on_any_rank(trainer, self._terminated)[0]:
            self._exit(trainer)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Under max_steps, Lightning would resume an ended epoch as a further one with no batches.
        loop = checkpoint["loops"]["fit_loop"]
        epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
        if batches["is_last_batch"] and epochs["total"]["processed"] == epochs["total"]["started"]:
            for counts in epochs.values():
                counts["completed"] = counts["processed"]
            batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)
            loop["state_dict"].pop("combined_loader", None)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self._lightning_handler is not None:
            signal.signal(signal.SIGTERM, self._lightning_handler)
            self._lightning_handler = None

    on_exception = on_train_end

    def _save(self, trainer: Trainer) -> None:
        unfinished = self.path.with_name(".last.ckpt.partial")
        try:
            trainer.save_checkpoint(unfinished, weights_only=False)
            if trainer.is_global_zero:
                _replace(unfinished, self.path)
        finally:
            if trainer.is_global_zero and unfinished.is_file():
                unfinished.unlink()
        trainer.strategy.barrier()
        self._written = True
        self._saved_step, self._saved_time = trainer.global_step, time.monotonic()

    def _exit(self, trainer: Trainer) -> None:
        rank_zero_info(f"SIGTERM: saved step {trainer.global_step} to {self.path}")
        # Launchers kill rank 0 when another rank fails, and it may still have files to write.
        raise SIGTERMException(128 + signal.SIGTERM if trainer.is_global_zero else 0)


def _on_any_rank(trainer: Trainer, *flags: bool) -> list[bool]:
    if trainer.world_size == 1:
        return list(flags)
    counts = torch.tensor(flags, dtype=torch.int32, device=trainer.strategy.root_device)
    return trainer.strategy.reduce(counts, reduce_op="sum").bool().tolist()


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
