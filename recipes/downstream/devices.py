"""Run a command's work on one device, or as ranks on several."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from recipes.process.cluster import find_cluster
from recipes.process.hardware import Rank, best_device
from recipes.support.data_options import option
from recipes.support.limits import MAX_PROCESSES
from recipes.support.paths import is_named
from toolkit.errors import BadValue

Devices = int | Sequence[int] | str | None
Result = TypeVar("Result")


def run_on_devices(work: Callable[[Rank], Result], devices: Devices, call: Sequence[Any]) -> Result:
    """Call `work` once for each device, and return rank zero's result.

    Args:
        work: The command. It gets the process's device, and Fabric if there are other ranks.
        devices: As the user gave it.
        call: The command's models, images and outputs. Ranks of a cluster that were given other
            ones have each a job of their own.
    """
    indices, cluster = _indices(devices), find_cluster()
    if cluster or (_has_group() and dist.get_world_size() > 1):
        # Lightning takes seconds to import, so one process does without it.
        from recipes.downstream import fabric_ranks

        if fabric := fabric_ranks.join(cluster, indices, is_asked=devices is not None):
            return fabric_ranks.run_as_rank(work, fabric, call)
    elif devices is not None and len(chosen := indices or range(torch.cuda.device_count())) > 1:
        from recipes.downstream import new_ranks

        return new_ranks.start(work, list(chosen), can_fork())
    return work(Rank(best_device(devices[0] if isinstance(devices, list | tuple) else None)))


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def downloading_once(root: Any, rank: Rank) -> AbstractContextManager[Any]:
    """Let one rank on each machine open a named data set first, as it may download it."""
    if rank.fabric and is_named(root):
        return rank.fabric.rank_zero_first(local=True)
    return nullcontext()


def can_fork() -> bool:
    """Whether ranks can be forked, which is quick and does not run the user's script again.

    With GPUs they cannot: even `torch.cuda.is_available()` leaves CUDA unusable after a fork.
    """
    return sys.platform == "linux" and not (torch.cuda.device_count() or _has_group())


def _indices(devices: Devices) -> list[int] | None:
    """The GPUs' numbers, or without a GPU a number for each process. None stands for all."""
    name, gpus = option("devices"), torch.cuda.device_count()
    if devices in (None, "auto", -1):
        return None
    if type(devices) is int and 1 <= devices <= MAX_PROCESSES:
        indices = list(range(devices))
    elif isinstance(devices, list | tuple) and devices and all(type(n) is int for n in devices):
        if not gpus:
            raise BadValue(f"{name} lists GPUs, and there is none: give a number of processes")
        indices = list(devices)
    else:
        raise BadValue(
            f"{name} must be auto, a number from 1 to {MAX_PROCESSES} or a list of GPUs, "
            f"got {devices!r}"
        )
    # Under srun each task may see only its own GPU.
    is_absent = gpus and not find_cluster() and max(indices) >= gpus
    if is_absent or min(indices) < 0 or len(set(indices)) < len(indices):
        raise BadValue(f"{name} is {devices}, but the GPUs here are {list(range(gpus))}")
    return indices
