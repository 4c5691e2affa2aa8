"""Start ranks for inference on this machine, and bring back their result or their error."""

import multiprocessing
import pickle
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import LightningEnvironment
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

from recipes.downstream.fabric_ranks import fabric_on, run_as_rank
from recipes.process.failures import one_line
from recipes.process.hardware import Rank
from recipes.process.state import quiet_lightning, variables_restored
from recipes.support.data_options import option, options_with_dashes, options_without_section
from toolkit.errors import LostProcess

Result = TypeVar("Result")
_SECONDS_TO_STOP = 3


class _ThisMachine(LightningEnvironment):
    """An environment for new ranks, whatever job the variables that they inherit may describe."""

    def __init__(self) -> None:
        super().__init__()
        with socket.create_server((self.main_address, 0)) as free:
            self._port = free.getsockname()[1]

    @property
    def main_address(self) -> str:
        return "127.0.0.1"

    @property
    def main_port(self) -> int:
        return self._port

    def node_rank(self) -> int:
        return 0


def start(work: Callable[[Rank], Result], indices: list[int], forks: bool) -> Result:
    """Start a rank for each device, and return rank zero's result or raise the first error."""
    method = "fork" if forks else "spawn"
    with (
        quiet_lightning(),
        variables_restored("MASTER_PORT"),
        tempfile.TemporaryDirectory() as folder,
    ):
        fabric = fabric_on(indices, start_method=method, cluster_environment=_ThisMachine())
        outcome = Path(folder, "outcome")
        try:
            _launch(fabric, partial(_run_new_rank, work, outcome, option("") == "--"))
        except ProcessExitedException as error:
            if not outcome.exists():
                raise LostProcess(f"a rank has ended early: {error}") from error
        except ProcessRaisedException:
            if not outcome.exists():  # a bug, whose traceback this holds
                raise
        result = pickle.loads(outcome.read_bytes())
    if isinstance(result, Exception):
        raise result
    return result


def _launch(fabric: Fabric, function: Callable[[Fabric], None]) -> None:
    """Launch from a new thread. One that has used OpenMP would wait for its team after a fork."""
    launched, others = Future[None](), set(multiprocessing.active_children())

    def launch() -> None:
        try:
            launched.set_result(fabric.launch(function))
        except BaseException as error:
            launched.set_exception(error)

    threading.Thread(target=launch, daemon=True).start()
    try:
        launched.result()
    except KeyboardInterrupt:  # which a notebook sends to this process alone
        wait([launched], _SECONDS_TO_STOP)
        for process in set(multiprocessing.active_children()) - others:
            process.terminate()
        wait([launched], _SECONDS_TO_STOP)
        raise


@options_without_section
def _run_new_rank(
    work: Callable[[Rank], Any], outcome: Path, is_command: bool, fabric: Fabric
) -> None:
    """Work, and leave the outcome in a file. Fabric's queue would block on a large result."""
    # torch sends the first if the parent dies, and the second if another rank fails.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        result = (options_with_dashes(run_as_rank) if is_command else run_as_rank)(work, fabric)
    except KeyboardInterrupt:
        raise SystemExit(1) from None  # torch would take it for success
    except LostProcess:
        time.sleep(_SECONDS_TO_STOP)  # so that the parent reports the rank that has caused it
        raise SystemExit(1) from None
    except Exception as error:
        if one_line(error):
            _publish(error, outcome, fabric.global_rank)
        raise
    if fabric.is_global_zero:
        _publish(result, outcome, 0)


def _publish(result: Any, outcome: Path, rank: int) -> None:
    own = outcome.with_suffix(f".{rank}")
    own.write_bytes(pickle.dumps(result))
    own.replace(outcome)
