"""Ranks for inference on Lightning Fabric: a cluster job's, or new ones on this machine."""

import atexit
import multiprocessing
import os
import pickle
import signal
import socket
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.strategies import DDPStrategy
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

from recipes.process.cluster import Cluster
from recipes.process.failures import lost_process, one_line
from recipes.process.hardware import Rank, check_usable
from recipes.process.state import quiet_lightning, variables_restored
from recipes.support.data_options import option, options_with_dashes, options_without_section
from toolkit.errors import BadValue, LostProcess
from toolkit.support.ranks import from_all_ranks

Result = TypeVar("Result")
_SECONDS_TO_STOP = 3
_joined: Fabric | None = None  # a job's ranks cannot meet twice, so later commands use it again


def join(cluster: Cluster | None, indices: list[int] | None, is_asked: bool) -> Fabric | None:
    """Join the ranks that run this program too. Return None if this process works alone.

    A program that has made its own process group may call us on one of its ranks only, so there
    the user must ask.
    """
    global _joined
    is_ours = _joined is not None and dist.is_initialized()
    if (indices and len(indices) == 1) or (dist.is_initialized() and not (is_ours or is_asked)):
        return None
    ranks = cluster.ranks if cluster else dist.get_world_size()
    per_node = cluster.ranks_per_node if cluster else len(indices or ()) or _on_this_node(ranks)
    nodes = cluster.nodes if cluster else ranks // per_node
    if (indices and len(indices) != per_node) or nodes * per_node != ranks:
        raise BadValue(
            f"this job has {ranks} ranks, which {option('devices')} does not match: unset it, and "
            "start the same number of ranks on each machine"
        )
    if ranks > 1 and not is_ours:
        if cluster and cluster.launcher == "srun":  # Lightning refuses a plain --ntasks
            os.environ.setdefault("SLURM_NTASKS_PER_NODE", str(per_node))
        with quiet_lightning():
            _joined = _fabric(indices or range(per_node), nodes)
            _joined.launch()
        atexit.register(_leave)
    return _joined if ranks > 1 else None


def _leave() -> None:
    """End the group before Python does: gloo's threads would abort an interpreter that exits."""
    if dist.is_initialized():
        dist.destroy_process_group()


def _on_this_node(ranks: int) -> int:
    return min(torch.cuda.device_count() or ranks, ranks)


def _fabric(indices: Sequence[int], nodes: int = 1, **strategy: Any) -> Fabric:
    gpus = torch.cuda.device_count()
    devices = [torch.device("cuda", n % gpus) if gpus else torch.device("cpu") for n in indices]
    # NCCL refuses ranks that share a GPU.
    backend = "gloo" if len(set(devices)) < len(devices) else None
    return Fabric(
        accelerator="cuda" if gpus else "cpu",
        strategy=DDPStrategy(parallel_devices=devices, process_group_backend=backend, **strategy),
        num_nodes=nodes,
    )


def run_as_rank(work: Callable[[Rank], Result], fabric: Fabric, call: Sequence[Any] = ()) -> Result:
    """Do this rank's part of the work. Only rank zero prints and warns."""
    check_usable(fabric.device, "set CUDA_VISIBLE_DEVICES to nothing")
    names = [os.fspath(name) for name in call if isinstance(name, str | os.PathLike)]
    if any(other != names for other in from_all_ranks(fabric, names)):
        return work(Rank(fabric.device))
    with ExitStack() as stack:
        if not fabric.is_global_zero:
            stack.enter_context(redirect_stdout(StringIO()))
            stack.enter_context(warnings.catch_warnings(action="ignore"))
        try:
            return work(Rank(fabric.device, fabric))
        except RuntimeError as error:
            if lost := lost_process(error):
                raise LostProcess(lost) from error
            raise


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
        fabric = _fabric(indices, start_method=method, cluster_environment=_ThisMachine())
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
