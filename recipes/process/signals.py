"""End a run promptly, with the right status, when a signal comes or one of its processes dies.

While Lightning trains, SafeCheckpoint answers SIGTERM. At any other time there is nothing to save,
and the process just ends. This imports nothing heavy, so it is in place before torch has loaded.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from recipes.process import slurm
from recipes.process.failures import lost_process
from recipes.process.ranks import TERMINATED, RankWatcher
from toolkit.errors import LostProcess
from toolkit.support.lightning_internals import Launcher, handles_sigterm, has_spawned_ranks

_HOW_TO_CONTINUE = "--run_dir or --ckpt_path continues the run from its last checkpoint"


def exit_unless_training(*_: Any) -> None:
    if not handles_sigterm():  # or else Lightning has called this after its own handler
        os._exit(TERMINATED)


@contextmanager
def _handling(signum: int, handler: Callable[..., None]) -> Iterator[None]:
    """Set a signal's handler for a while, unless the user has one or this is another thread."""
    before = signal.getsignal(signum)
    is_free = before in (signal.SIG_DFL, signal.SIG_IGN)
    if not is_free or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signum, handler)
    try:
        yield
    finally:
        signal.signal(signum, before)


@contextmanager
def supervised(launcher: Launcher = None, requeue_on: int | None = slurm.SIGNAL) -> Iterator[None]:
    """Answer signals and lost processes. `launcher` is that of the Trainer about to run."""
    pid, received = os.getpid(), set()

    def on_sigterm(*_: Any) -> None:
        if has_spawned_ranks(launcher) and os.getpid() == pid:
            received.add("terminate")
            launcher.kill(signal.SIGTERM)  # they train, and this process only waits for them
        else:
            exit_unless_training()

    def on_requeue(*_: Any) -> None:
        """Save and requeue. This keeps Lightning's handler out, which would save in mid-step."""
        received.add("requeue")
        if handles_sigterm():
            return signal.raise_signal(signal.SIGTERM)
        slurm.requeue()
        # srun may kill rank 0 when another task fails, and it has yet to requeue the job.
        os._exit(TERMINATED if slurm.is_first_task() else 0)

    with ExitStack() as stack:
        stack.enter_context(_handling(signal.SIGTERM, on_sigterm))
        if requeue_on is not None and slurm.is_active():
            stack.enter_context(_handling(requeue_on, on_requeue))
        ranks = stack.enter_context(RankWatcher(launcher))
        try:
            yield
        except BaseException as error:
            was_terminated = ranks.end() or bool(received)
            if "requeue" in received:
                slurm.requeue()
            lost, kind = lost_process(error), type(error).__name__
            is_lightnings = kind == "SIGTERMException" and not error.args
            if is_lightnings or (was_terminated and (lost or kind == "ProcessExitedException")):
                raise SystemExit(TERMINATED) from error
            if lost:
                raise LostProcess(f"{lost}. {_HOW_TO_CONTINUE}") from error
            raise
        if "terminate" in received:
            raise SystemExit(TERMINATED)
