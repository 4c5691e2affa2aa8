"""Turn SIGTERM and Ctrl-C into flags, so that a fit can stop at the end of a step."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from toolkit.support.lightning_internals import sigterm_taken_over

_FINISHING = b"\nCtrl-C: finishing the step, to save it. Press it again to stop at once.\n"


class StopSignals:
    """The signals that this process has received during a fit."""

    def __init__(self) -> None:
        self.terminated = self.interrupted = False
        self._waits = False  # for the end of a step, at the next Ctrl-C
        self._process = os.getpid()

    def sigterm_handled(self, trainer: Trainer) -> AbstractContextManager[None]:
        # Lightning's handler starts a collective wherever it interrupts a rank, which deadlocks.
        return sigterm_taken_over(trainer, self._on_sigterm)

    @contextmanager
    def ctrl_c_handled(self) -> Iterator[None]:
        """Enter this as training starts. Lightning puts back any handler that it finds earlier."""
        is_free = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if is_free and threading.current_thread() is threading.main_thread():
            self._waits = True
            signal.signal(signal.SIGINT, self._on_ctrl_c)
        try:
            yield
        finally:
            if signal.getsignal(signal.SIGINT) == self._on_ctrl_c:
                signal.signal(signal.SIGINT, signal.default_int_handler)

    def stop_waiting(self) -> None:
        self._waits = False

    def _on_sigterm(self, *_: Any) -> None:
        self.terminated = True

    def _on_ctrl_c(self, *_: Any) -> None:
        if os.getpid() != self._process:
            return  # a loader's worker, which must deliver the rest of the step
        if not self._waits:
            raise KeyboardInterrupt
        self.interrupted, self._waits = True, False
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
