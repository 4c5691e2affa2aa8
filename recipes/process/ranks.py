"""Watch the ranks that Lightning's launcher starts on this machine."""

import atexit
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any, Self

from toolkit.support import lightning_internals as internals

TERMINATED, FAILED = 128 + signal.SIGTERM, 2
_PARENT = "LAYERWISE_RANK_0"  # its process id
# Seconds for a main thread that may be blocked in a collective, and for one that may be saving.
_TO_NOTICE, _TO_SAVE = 3, 45


class RankWatcher(threading.Thread):
    """Watches the other ranks from a thread, as a blocked rank runs no signal handler.

    It takes over from Lightning's observer, which would kill rank 0 before it could save.
    """

    def __init__(self, launcher: internals.Launcher) -> None:
        super().__init__(daemon=True)
        self.launcher = None if internals.spawns_all_ranks(launcher) else launcher
        self._over = threading.Event()

    def __enter__(self) -> Self:
        if self.launcher is not None:
            if os.environ.get("LOCAL_RANK", "0") == "0":
                os.environ[_PARENT] = str(os.getpid())
            self.start()
        return self

    def __exit__(self, *_: Any) -> None:
        self._over.set()
        if os.environ.get(_PARENT) == str(os.getpid()):
            del os.environ[_PARENT]

    def run(self) -> None:
        parent = int(os.environ.get(_PARENT, 0)) if os.name == "posix" else 0
        ranks: list[subprocess.Popen] = []
        while not self._over.wait(0.1):
            if parent not in (0, os.getpid(), os.getppid()):
                os._exit(FAILED)  # rank 0 is gone, and nobody else would end this one
            ranks = ranks or internals.adopt_ranks(self.launcher)
            for rank, process in enumerate(ranks, start=1):
                patience = _TO_SAVE if internals.handles_sigterm() else _TO_NOTICE
                if (status := process.poll()) and not self._over.wait(patience):
                    if self.end():
                        os._exit(TERMINATED)
                    how = f"signal {-status}" if status < 0 else f"status {status}"
                    print(f"layerwise: error: local rank {rank} ended with {how}", file=sys.stderr)
                    os._exit(FAILED)

    def end(self) -> bool:
        """End the other ranks after a failure. Return whether SIGTERM had ended one of them."""
        self._over.set()
        if self.launcher is not None and os.name == "posix":
            atexit.register(signal.alarm, _TO_SAVE)  # NCCL may wait for the dead at exit
        ranks = internals.launched_ranks(self.launcher)
        for process in ranks:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_TO_NOTICE / len(ranks))
            process.kill()
        return any(process.returncode in (TERMINATED, -signal.SIGTERM) for process in ranks)
