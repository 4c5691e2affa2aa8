"""A ModelCheckpoint whose last file is always whole, and which a stop brings up to date."""

import math
import secrets
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from weakref import proxy

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from toolkit.callbacks.polling import SharedFlags, poll
from toolkit.callbacks.signals import StopSignals, ending
from toolkit.checkpoint.last_file import RUN_ID, LastFile
from toolkit.checkpoint.staging import PREVIOUS
from toolkit.errors import BadValue, ExistingFile
from toolkit.loop.order import Place, Placed
from toolkit.loop.step_end import StepEnd
from toolkit.support import lightning_internals as internals
from toolkit.support.devices import upload
from toolkit.support.lightning_names import LAST_FILE


class SafeCheckpoint(SharedFlags, Placed, ModelCheckpoint):
    """A ModelCheckpoint that keeps `last.ckpt`: after each epoch, at intervals, and at any stop.

    A kill leaves that file whole. SIGTERM or Ctrl-C to any rank lets the present optimizer step or
    validation batch finish, saves, and ends the run. A guard's stop saves the last whole step.

    Args:
        folder: A folder or an address, by default the Trainer's `log_dir`. It may not hold another
            run's `last.ckpt`.
        every_n_steps: Also save at this interval of optimizer steps.
        every_n_minutes: Also save when the last checkpoint is this old.
        handle_signals: False leaves SIGTERM and Ctrl-C to Lightning.
        options: Any arguments of ModelCheckpoint. With a `monitor`, a `filename` or `save_top_k`,
            it keeps those files too.
    """

    def __init__(
        self,
        folder: str | Path | None = None,
        every_n_steps: int | None = None,
        every_n_minutes: float | None = 30,
        *,
        handle_signals: bool = True,
        **options: Any,
    ) -> None:
        for name, value in (("every_n_steps", every_n_steps), ("every_n_minutes", every_n_minutes)):
            if value is not None and not value > 0:
                raise BadValue(f"{name} must be positive or None, got {value}")
        internals.also_for_pytorch_lightning(SafeCheckpoint, "ModelCheckpoint")
        super().__init__(**_arguments_of_base(folder, options))
        self.every_n_steps, self.every_n_minutes = every_n_steps, every_n_minutes
        self.handle_signals = handle_signals
        self.place = Place.AS_LISTED if self.save_top_k else Place.LAST_FILE
        self.run_id = secrets.token_hex(16)
        self._default_folder: str | None = None
        self._fit = ExitStack()
        self._reset()

    def _reset(self) -> None:
        self._signals, self._polled = StopSignals(), None
        self._step = self.saved_step = -1  # until training starts
        self._saved_time = time.monotonic()
        self._save_is_due = self._is_stepping = self._polls_each_batch = False
        self._before_validation: internals.LoopPosition | None = None
        self._position: internals.LoopPosition | None = None  # to store in place of the present one
        self._file: LastFile | None = None  # in a fit that saves

    @property
    def path(self) -> str:
        return self.format_checkpoint_name({}, self.CHECKPOINT_NAME_LAST)

    # ModelCheckpoint's state and files

    @property
    def state_key(self) -> str:
        return super().state_key if self.save_top_k else f"SafeCheckpoint[{self.dirpath}]"

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() if self.save_top_k else {}

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint.setdefault(RUN_ID, self.run_id)
        if self._position is not None:
            internals.set_loop_position(checkpoint, self._position)
            self._position = None
        internals.close_ended_epoch(checkpoint)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._file is not None:
            self.run_id = str(checkpoint.get(RUN_ID) or self.run_id)
            if self._file.is_at(trainer.ckpt_path):
                self._note_path()

    def _find_last_checkpoints(self, trainer: Trainer) -> set[str]:
        self._choose_folder(trainer)
        files, path = fsspec.core.url_to_fs(self.path)
        return {self.path if files.exists(path) else f"{self.dirpath}/{PREVIOUS}"}

    def _save_last_checkpoint(self, trainer: Trainer, monitor_candidates: Any) -> None:
        self._save_is_due |= self.saved_step != trainer.global_step or trainer.validating

    def _choose_folder(self, trainer: Trainer) -> None:
        if self.dirpath in (None, self._default_folder):
            folder = trainer.log_dir or trainer.default_root_dir
            self.dirpath = self._default_folder = _resolved(folder)

    # The hooks of a fit

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        LAST_FILE.check(ModelCheckpoint)
        self._choose_folder(trainer)
        ModelCheckpoint.setup(self, trainer, pl_module, stage)
        Placed.setup(self, trainer, pl_module, stage)
        self._reset()
        if stage != "fit" or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        self.run_id = trainer.strategy.broadcast(_all_of(trainer)[0].run_id)
        self._file, self._step_end = LastFile(trainer, self.path), StepEnd.of(trainer)
        self._step_end.keeps_buffers = self._step_end.watches_weights = True
        if self.handle_signals:
            self._fit.enter_context(self._signals.sigterm_handled(trainer))

    def teardown(self, *_: Any, **__: Any) -> None:
        self._fit.close()
        self._file = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        if (file := self._file) is None:
            return
        is_known = self.last_model_path == self.path or not trainer.is_global_zero
        if trainer.strategy.broadcast(
            not is_known and file.exists() and not file.belongs_to(self.run_id)
        ):
            raise ExistingFile(
                f"{self.path} is another run's: resume from it with ckpt_path, or save elsewhere"
            )
        self._step = self.saved_step = trainer.global_step
        self._saved_time, self._polled = time.monotonic(), None
        if self.handle_signals:
            self._fit.enter_context(self._signals.ctrl_c_handled())

    def on_before_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._is_stepping = True

    def on_train_batch_end(self, trainer: Trainer, *given: Any, **named: Any) -> None:
        super().on_train_batch_end(trainer, *given, **named)
        self._is_stepping = False
        if self._file is None or self._step_end.is_in_step:  # gradients cannot be saved
            return
        # With several optimizers, a batch takes more than one step.
        before, step, interval = self._step, trainer.global_step, self.every_n_steps
        self._step = step
        terminated, interrupted, stale = self.agreed_flags(trainer)
        stopping = trainer.should_stop or 0 <= trainer.max_steps <= step
        counted = interval is not None and step // interval > before // interval
        self._save_is_due |= terminated or interrupted or stale or stopping or counted
        # Lightning would resume a stateful loader right after its last batch as an empty epoch.
        # The next hook saves instead.
        if self._save_is_due and not trainer.is_last_batch:
            self._save(trainer)
            if terminated or interrupted:
                self._stop(trainer, terminated)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._file is None:
            return
        self._before_validation = internals.loop_position(trainer)
        batches, device = torch.zeros(trainer.world_size), trainer.strategy.root_device
        batches[trainer.global_rank] = sum(internals.evaluation_batches(trainer))
        counts = set(poll(trainer, upload(batches, device)))
        # A poll after each batch needs all ranks to have as many.
        self._polls_each_batch = trainer.world_size == 1 or (
            len(counts) == 1 and math.inf not in counts
        )
        self.stop_if_terminated(trainer)
        self._save_if_due(trainer)

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._polls_each_batch:
            self.stop_if_terminated(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._before_validation = None
        super().on_validation_end(trainer, pl_module)
        self._save_if_due(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_epoch_end(trainer, pl_module)
        if self._file is None:
            return
        # An epoch that was cut short would count as done in a checkpoint written here.
        if trainer.is_last_batch or self.saved_step != trainer.global_step:
            self._save(trainer)
        self.stop_if_terminated(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Save nothing: the last epoch's end has, and an average may be in the model by now."""
        self._signals.stop_waiting()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        try:
            super().on_exception(trainer, pl_module, exception)
            # Ctrl-C also ends a loader's workers, which the step may have needed.
            is_ctrl_c = isinstance(exception, KeyboardInterrupt) or self._signals.interrupted
            if is_ctrl_c or self.save_on_exception:
                self.save_last_whole_step(trainer)
        finally:
            self.teardown()

    # Saving and stopping

    def flags(self) -> list[bool]:
        minutes = (time.monotonic() - self._saved_time) / 60
        is_stale = minutes >= (self.every_n_minutes or math.inf)
        return [self._signals.terminated, self._signals.interrupted, is_stale]

    def stop_if_terminated(self, trainer: Trainer) -> None:
        """Save and exit if a signal came during long work. All ranks must call it together."""
        if self._file is None:
            return
        terminated, interrupted, _ = self.agreed_flags(trainer)
        can_stop = (terminated or interrupted) and not self._step_end.is_in_step
        if can_stop and (self.saved_step in (-1, trainer.global_step) or self._has_own(trainer)):
            self._stop(trainer, terminated)

    def save_last_whole_step(self, trainer: Trainer, together: bool = False) -> None:
        """Save a fit that is about to fail, unless the weights were being changed or swapped.

        Args:
            trainer: The Trainer of that fit.
            together: All ranks are known to call this. Otherwise rank 0 saves alone, if it has the
                whole state.
        """
        if (file := self._file) is None or self.saved_step in (-1, trainer.global_step):
            return
        is_alone, step_end = trainer.world_size > 1 and not together, self._step_end
        if self._is_stepping and step_end.is_in_step:
            return
        if is_alone and (not trainer.is_global_zero or internals.shards_state(trainer)):
            return
        try:
            with step_end.finished() as has_own_weights:
                if not has_own_weights:
                    return
                if step_end.is_in_step:
                    step_end.buffers.restore()
                self._position = self._before_validation
                if is_alone:
                    file.save_alone(internals.checkpoint_without_barrier(trainer))
                else:
                    self._save(trainer)
            file.wait()
            rank_zero_info(f"Saved step {trainer.global_step} to {self.path}")
        except Exception as error:  # must not hide the first one
            rank_zero_warn(f"could not save step {trainer.global_step}: {error}")

    def _has_own(self, trainer: Trainer) -> bool:
        """Whether the model's own weights can be saved now, on all ranks."""
        with self._step_end.finished() as has_own_weights:
            return trainer.strategy.reduce_boolean_decision(has_own_weights)

    def _save_if_due(self, trainer: Trainer) -> None:
        if self._file is not None and self._save_is_due and self._has_own(trainer):
            self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        assert self._file is not None
        self._note_path()  # which is part of the state
        self._file.save(self.save_weights_only)
        self._save_is_due = False
        self.saved_step, self._saved_time = trainer.global_step, time.monotonic()
        if trainer.is_global_zero:
            for logger in trainer.loggers:
                logger.after_save_checkpoint(proxy(self))

    def _note_path(self) -> None:
        self.last_model_path = self.path
        if not self.save_top_k:
            self.best_model_path = self.path

    def _stop(self, trainer: Trainer, terminated: bool) -> None:
        for saver in _all_of(trainer):
            if saver.saved_step not in (-1, trainer.global_step):
                # Lightning would resume a validation that is cut short with part of its batches.
                saver._position = saver._before_validation
                saver._save(trainer)
            if saver._file is not None:
                saver._file.wait()
        trainer.strategy.barrier()
        saved = f"saved step {trainer.global_step} to {self.path}"
        outcome = saved if self.last_model_path else "stopped with nothing new to save"
        rank_zero_info(f"{'SIGTERM' if terminated else 'Ctrl-C'}: {outcome}")
        raise ending(trainer, terminated)


def stop_if_terminated(trainer: Trainer) -> None:
    """Let the Trainer's SafeCheckpoint, if it has one, save and end a fit that got a signal."""
    for callback in _all_of(trainer):
        callback.stop_if_terminated(trainer)


def save_before_stopping(trainer: Trainer) -> None:
    """Let the Trainer's SafeCheckpoint save the last whole step. All ranks call it together."""
    for callback in _all_of(trainer):
        callback.save_last_whole_step(trainer, together=True)


def replace_last_checkpoints(trainer: Trainer) -> None:
    """Make the present state the latest file of each ModelCheckpoint, on all ranks together."""
    if trainer.fast_dev_run:  # type: ignore[attr-defined]
        return
    for callback in internals.lightnings_callbacks(trainer, "ModelCheckpoint"):
        internals.save_latest(trainer, callback)
    for saver in _all_of(trainer):
        if saver._file is not None:
            saver._save(trainer)
            saver._file.wait()


def _all_of(trainer: Trainer) -> list[SafeCheckpoint]:
    return [one for one in trainer.checkpoint_callbacks if isinstance(one, SafeCheckpoint)]


def _arguments_of_base(folder: str | Path | None, options: dict[str, Any]) -> dict[str, Any]:
    if folder is not None and options.get("dirpath") is not None:
        raise BadValue("give SafeCheckpoint a folder or a dirpath, not both")
    if options.get("save_last") not in (None, True):
        raise BadValue("SafeCheckpoint always writes last.ckpt, so save_last must be True")
    folder = options.get("dirpath") if folder is None else folder
    keeps_others = any(options.get(name) for name in ("monitor", "filename"))
    own = {"dirpath": None if folder is None else _resolved(folder), "save_last": True}
    return {"save_top_k": int(keeps_others)} | options | own


def _resolved(folder: str | Path) -> str:
    files, path = fsspec.core.url_to_fs(str(folder))
    return (
        str(Path(path).resolve()) if isinstance(files, LocalFileSystem) else str(folder).rstrip("/")
    )
