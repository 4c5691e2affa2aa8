"""End a run promptly, with the right status, when a signal comes or one of its processes dies.

This imports nothing heavy, so that it is in place before torch has loaded.
"""

import atexit
import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any, Literal, NoReturn

from recipes.run import slurm
from recipes.run.failures import lost_process
from toolkit.errors import LostProcess
from toolkit.support.lightning_internals import (
    Launcher,
    adopt_ranks,
    launched_ranks,
    spawns_all_ranks,
)

TERMINATED, FAILED = 128 + signal.SIGTERM, 2
# What a signal does: end the process at once, unwind it, or leave it to SafeCheckpoint.
Phase = Literal["starting", "nothing to save", "saving"]

_LAUNCHER = "LAYERWISE_LAUNCHER"
# Seconds for a main thread that may be blocked in a collective, and for one that is winding up.
_TO_NOTICE, _TO_WIND_UP = 3, 45
_HOW_TO_GO_ON = "--run_dir or --ckpt_path continues the run from its last checkpoint"


class Supervisor:
    """Python runs handlers only in the main thread, so a watching thread backs them up."""

    def __init__(self) -> None:
        self.phase: Phase = "starting"
        self._signalled = self._unwinding = self._requeue = False
        self._requeue_signal: int | None = None
        self._launcher: Launcher = None
        self._ranks: list[subprocess.Popen] = []
        self._handlers: dict[int, Any] = {}
        self._over = threading.Event()

    def start(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        self._wakeup = signal.set_wakeup_fd(self._writer.fileno())
        self._handlers[signal.SIGTERM] = signal.signal(signal.SIGTERM, self._on_signal)
        self._unraisable_hook, sys.unraisablehook = sys.unraisablehook, self._on_unraisable
        if slurm.is_active():
            self.requeue_on(signal.SIGUSR1)
        parent = os.environ.get(_LAUNCHER) if os.environ.get("LOCAL_RANK", "0") != "0" else None
        self._parent = int(parent) if parent and os.name == "posix" else None
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def requeue_on(self, signum: int | None) -> None:
        """Lightning's own handler, which saves in mid-step, stands back when it finds ours."""
        if signum == self._requeue_signal:
            return
        if self._requeue_signal is not None:
            signal.signal(self._requeue_signal, self._handlers.pop(self._requeue_signal))
        if signum is not None:
            self._handlers[signum] = signal.signal(signum, self._on_signal)
        self._requeue_signal = signum

    def follow(self, launcher: Launcher) -> None:
        """Watch the processes that Lightning's launcher, if there is one, is about to start."""
        self._launcher, self.phase = launcher, "nothing to save"
        if spawns_all_ranks(launcher):
            self.phase = "saving"  # they train, and this process only waits for them
        if "LOCAL_RANK" not in os.environ:
            os.environ[_LAUNCHER] = str(os.getpid())

    def _on_signal(self, signum: int, _: Any) -> None:
        self._note(signum)
        if signum != signal.SIGTERM:
            signal.raise_signal(signal.SIGTERM)  # for SafeCheckpoint
        elif self.phase == "starting":
            self._abandon(self._status)
        elif self.phase == "nothing to save" and not self._unwinding:
            self._unwind()
        elif spawns_all_ranks(self._launcher):
            self._launcher.kill(signal.SIGTERM)

    def _unwind(self) -> NoReturn:
        self._unwinding = True
        raise SystemExit(TERMINATED)

    def _on_unraisable(self, dropped: Any) -> None:
        """Python drops an exit raised in a finalizer or a fork hook. `enter` or `_watch` acts."""
        if not self._unwinding:  # the exit may cut a constructor short, and its finalizer fails
            self._unraisable_hook(dropped)
        elif dropped.exc_type is SystemExit:
            self._unwinding = False

    def enter(self, phase: Phase) -> None:
        if spawns_all_ranks(self._launcher):
            return
        if self._signalled and self.phase == "nothing to save":
            self._unwind()
        self.phase = phase

    def _note(self, signum: int) -> None:
        self._requeue |= signum == self._requeue_signal
        self._signalled |= signum in (signal.SIGTERM, self._requeue_signal)

    def _watch(self) -> None:
        since = None
        while not self._over.is_set():
            if select.select([self._reader], [], [], 0.1)[0]:
                for signum in self._reader.recv(64):
                    self._note(signum)
            if self._parent not in (None, os.getppid()):
                os._exit(FAILED)  # rank 0 is gone, and nobody else would end this one
            self._adopt_ranks()
            failure = self._failed_rank()
            if failure or (self._signalled and self.phase != "saving"):
                since = since or time.monotonic()
                busy = self._unwinding or self.phase == "saving"
                if time.monotonic() - since > (_TO_WIND_UP if busy else _TO_NOTICE):
                    if not self._signalled:
                        print(f"layerwise: error: {failure}", file=sys.stderr, flush=True)
                    self._abandon(self._status if self._signalled else FAILED)

    def _adopt_ranks(self) -> None:
        """Or Lightning would kill this process when one of them fails, before it could save."""
        self._ranks = self._ranks or adopt_ranks(self._launcher)

    def _failed_rank(self) -> str | None:
        for rank, process in enumerate(self._ranks, start=1):
            if status := process.poll():
                self._signalled |= status in (TERMINATED, -signal.SIGTERM)
                how = f"signal {-status}" if status < 0 else f"status {status}"
                return f"the process of local rank {rank} ended with {how}"
        return None

    @property
    def _status(self) -> int:
        # srun may kill rank 0 when another task fails, and it has yet to requeue the job.
        return 0 if self._requeue and not slurm.is_first_task() else TERMINATED

    def _abandon(self, status: int) -> NoReturn:
        self._end_ranks(patience=0)
        self._requeue_job()
        os._exit(status)

    def _end_ranks(self, patience: float) -> None:
        self._adopt_ranks()
        deadline = time.monotonic() + patience
        ranks = launched_ranks(self._launcher)
        for process in ranks:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
        self._failed_rank()
        self._ranks, self._launcher = [], None
        for process in ranks:
            process.kill()

    def _requeue_job(self) -> None:
        wanted, self._requeue = self._requeue and slurm.is_first_task(), False
        if wanted:
            slurm.requeue()

    def finish(self, error: BaseException | None) -> BaseException | None:
        """Stop watching. Returns what the run should end with."""
        self.phase = "saving"
        self._over.set()
        self._writer.send(b"\0")
        self._watcher.join()
        stopped = isinstance(error, SystemExit) and error.code in (0, TERMINATED)
        lost = error and lost_process(error)
        if error is not None and self._launcher is not None:
            if os.name == "posix":  # NCCL may wait for the dead at exit
                atexit.register(signal.alarm, _TO_WIND_UP)
            self._end_ranks(patience=_TO_NOTICE)
        status = 0 if error is None and self._requeue else self._status  # it finished in time
        if error is not None:
            self._requeue_job()
            if self._unwinding:  # half-built objects go while our hook is there
                traceback.clear_frames(error.__traceback__)
        self.restore_handlers()
        self._reader.close()
        self._writer.close()
        os.environ.pop(_LAUNCHER, None)
        if self._signalled and (lost or error is None or _spawned_rank_exited(error)):
            return SystemExit(status)
        if stopped and status == 0:
            return SystemExit(0)
        return LostProcess(f"{lost}. {_HOW_TO_GO_ON}") if lost else error

    def restore_handlers(self) -> None:
        signal.set_wakeup_fd(self._wakeup)
        sys.unraisablehook = self._unraisable_hook
        for signum, handler in self._handlers.items():
            signal.signal(signum, signal.SIG_DFL if handler is None else handler)


_current: Supervisor | None = None


def _spawned_rank_exited(error: BaseException) -> bool:
    return type(error).__name__ == "ProcessExitedException"


@contextlib.contextmanager
def supervised() -> Iterator[None]:
    """Does nothing inside itself, or in a thread that cannot handle signals."""
    global _current
    if _current is not None or threading.current_thread() is not threading.main_thread():
        yield
        return
    supervisor = _current = Supervisor()
    supervisor.start()
    error = None
    try:
        yield
    except BaseException as caught:
        error = caught
    _current = None
    outcome = supervisor.finish(error)
    if outcome is not error and outcome is not None:
        raise outcome from error
    if error is not None:
        raise error


def follow(launcher: Launcher, requeue_signal: int | None) -> None:
    if _current is not None:
        _current.requeue_on(requeue_signal)
        _current.follow(launcher)


def enter(phase: Phase) -> None:
    if _current is not None:
        _current.enter(phase)


def _leave_to_the_parent() -> None:
    global _current
    if _current is not None:
        _current.restore_handlers()
        _current = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_the_parent)
