"""Turn SIGTERM and Ctrl-C into flags, so that a fit can stop at the end of a step."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from toolkit.support.lightning_internals import sigterm_taken_over

_FINISHING = b"\nCtrl-C: finishing the step, to save it. Press it again to stop at once.\n"


class StopSignals:
    """The signals that this process has received during a fit."""

    def __init__(self) -> None:
        self.terminated = self.interrupted = False
        self.is_training = False  # before that, Ctrl-C has nothing to wait for
        self._process = os.getpid()

    @contextmanager
    def handled(self, trainer: Trainer) -> Iterator[None]:
        is_free = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        takes_ctrl_c = is_free and threading.current_thread() is threading.main_thread()
        # Lightning's handler starts a collective wherever it interrupts a rank, which deadlocks.
        with sigterm_taken_over(trainer, self._on_sigterm):
            if takes_ctrl_c:
                signal.signal(signal.SIGINT, self._on_ctrl_c)
            try:
                yield
            finally:
                if takes_ctrl_c:
                    signal.signal(signal.SIGINT, signal.default_int_handler)

    def _on_sigterm(self, *_: Any) -> None:
        self.terminated = True

    def _on_ctrl_c(self, *_: Any) -> None:
        if os.getpid() != self._process:
            return  # a loader's worker, which must deliver the rest of the step
        if self.interrupted or not self.is_training:
            raise KeyboardInterrupt
        self.interrupted = True
        os.write(2, _FINISHING)  # `print` may be what the signal has interrupted


def ending(trainer: Trainer, terminated: bool) -> BaseException:
    """The exception that ends a fit after a signal."""
    if trainer.is_global_zero and not terminated:
        return KeyboardInterrupt()
    # Launchers kill rank 0 when another rank fails, and it may still have files to write.
    status = 128 + signal.SIGTERM if trainer.is_global_zero else 0
    error = SIGTERMException()  # whose arguments differ between Lightning's versions
    error.code, error.args = status, (status,)
    return error
