"""The number of loader workers that suits the machine."""

import math
import multiprocessing
import os
import sys
from contextlib import suppress
from pathlib import Path

from recipes.data.images import Images
from recipes.data.splits.sides import Splits
from recipes.distributed import Ranks

_MAX_WORKERS = 16
_MAX_PREFETCHED_BYTES = 8 << 30  # each worker keeps two batches ready
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def worker_count(
    setting: int | None,
    images: Images | Splits,
    trainer: Ranks = None,
    batch_bytes: int = 1,
) -> int:
    """The user's setting, or else one for each of this rank's cores but the one that trains."""
    if setting is not None:
        return setting
    if not (_can_start_workers() and images.suits_workers):
        return 0
    fitting = max(_MAX_PREFETCHED_BYTES // (2 * batch_bytes), 2)
    return max(min(_cores_of_this_rank(trainer) - 1, fitting, _MAX_WORKERS), 0)


def usable_cores() -> int:
    """The number of cores that this process may run on, within a container's quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # no such file, or a quota of "max"
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def _cores_of_this_rank(trainer: Ranks) -> int:
    if trainer is None:
        return usable_cores()
    from lightning.fabric.plugins.environments import SLURMEnvironment

    environment = getattr(trainer.strategy, "cluster_environment", None)
    if isinstance(environment, SLURMEnvironment) and "SLURM_CPUS_PER_TASK" in os.environ:
        return int(os.environ["SLURM_CPUS_PER_TASK"])  # srun has shared them out already
    return usable_cores() // len(getattr(trainer.strategy, "parallel_devices", None) or [None])


def _can_start_workers() -> bool:
    """Whether workers are safe. One that is not forked imports the script, which may train."""
    if multiprocessing.current_process().daemon:
        return False
    method = multiprocessing.get_start_method(allow_none=True)
    forks = (method or multiprocessing.get_all_start_methods()[0]) == "fork"
    script = Path(sys.argv[0])
    is_our_command = script.stem == "layerwise" or script.match("recipes/cli/__main__.py")
    return forks or is_our_command or multiprocessing.parent_process() is not None
