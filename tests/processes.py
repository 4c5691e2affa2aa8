"""Run test code in other processes."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def environment(**variables):
    return os.environ | {"PYTHONPATH": str(ROOT), **variables}


def python(*arguments, timeout=300, **variables):
    """Run Python, and return what it printed."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, env=environment(**variables), capture_output=True, text=True, timeout=timeout
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout


def on_two_ranks(script, *arguments, **variables):
    """Run a script under torchrun, on loopback and on the CPU."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher.append("--nproc-per-node=2")
    return python(*launcher, script, *arguments, CUDA_VISIBLE_DEVICES="", **variables)
