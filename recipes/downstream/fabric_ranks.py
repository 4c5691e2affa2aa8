"""Run inference as a rank of Lightning Fabric, and join the ranks of a cluster's job."""

import atexit
import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, redirect_stdout
from io import StringIO
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.fabric.strategies import DDPStrategy

from recipes.process.cluster import Cluster
from recipes.process.failures import lost_process
from recipes.process.hardware import Rank, check_usable
from recipes.process.state import quiet_lightning
from recipes.support.data_options import option
from toolkit.errors import BadValue, LostProcess
from toolkit.support.ranks import from_all_ranks

Result = TypeVar("Result")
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
            _joined = fabric_on(indices or range(per_node), nodes)
            _joined.launch()
        atexit.register(_leave)
    return _joined if ranks > 1 else None


def _leave() -> None:
    """End the group before Python does: gloo's threads would abort an interpreter that exits."""
    if dist.is_initialized():
        dist.destroy_process_group()


def _on_this_node(ranks: int) -> int:
    return min(torch.cuda.device_count() or ranks, ranks)


def fabric_on(indices: Sequence[int], nodes: int = 1, **strategy: Any) -> Fabric:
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
