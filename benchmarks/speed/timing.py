"""Time functions and whole commands in turn, and take their peak memory."""

import ctypes
import gc
import io
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from benchmarks.speed import Cost, Costs

Job = Callable[[], Any]  # which may time itself, and then returns its Cost

_SECONDS, _MIN_ROUNDS, _MAX_ROUNDS = 4, 3, 41  # for which a contest is repeated
# A command starts from this small process, since a child's peak begins at its parent's size.
_MEASURE = """
import resource, subprocess, sys
status = subprocess.run(sys.argv[1:]).returncode
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, end="")
sys.exit(status)
"""


def race(jobs: Mapping[str, Job], warm_up: bool = True) -> Costs:
    """Each job's median time. They take turns, so that a slow moment hits them all alike.

    A job's `prepare`, if it has one, runs before it and is not timed. Without `warm_up` the first
    turn counts, and is the only one of a slow job.
    """
    costs = {name: [_with_peak(job)] for name, job in jobs.items()}
    end = time.monotonic() + _SECONDS - sum(first.seconds for (first,) in costs.values())
    for done in range(_MAX_ROUNDS):
        if time.monotonic() > end and (done >= _MIN_ROUNDS or not warm_up):
            break
        for name, job in jobs.items():
            costs[name].append(_timed(job))
    return {
        name: Cost(statistics.median(cost.seconds for cost in own[warm_up:]), own[0].peak_bytes)
        for name, own in costs.items()
    }


def _timed(job: Job) -> Cost:
    getattr(job, "prepare", lambda: None)()
    with redirect_stdout(io.StringIO()):
        start = time.perf_counter()
        result = job()
        return result if isinstance(result, Cost) else Cost(time.perf_counter() - start)


def _with_peak(job: Job) -> Cost:
    """A job's cost, with how far it raises this process's memory. That needs Linux and glibc."""
    if platform.libc_ver()[0] != "glibc":
        return _timed(job)
    getattr(job, "prepare", lambda: None)()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before, cost = _peak(), _timed(job)
    return Cost(cost.seconds, cost.peak_bytes or _peak() - before)


def _peak() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def run_python(arguments: Sequence[Any], **variables: str) -> tuple[Cost, str]:
    """The cost of a whole Python command, by its largest process, and what it printed."""
    command = [sys.executable, "-c", _MEASURE, sys.executable, *map(str, arguments)]
    start = time.perf_counter()
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if done.returncode:
        raise RuntimeError(f"{command[4:]} failed:\n{done.stderr[-3000:]}")
    output, _, peak = done.stdout.rpartition("\n")
    return Cost(seconds, int(peak) * (1 if sys.platform == "darwin" else 1024)), output
