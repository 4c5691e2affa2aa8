"""A run's identity under SLURM, which may stop its job and start it again."""

import hashlib
import os
import signal
import subprocess
import sys

SIGNAL = getattr(signal, "SIGUSR1", None)  # that asks for a requeue


def is_active() -> bool:
    return "SLURM_NTASKS" in os.environ and "SLURM_JOB_ID" in os.environ


def is_first_task() -> bool:
    """Whether this is SLURM's first task. The ranks that torchrun starts share one task."""
    return os.environ.get("SLURM_PROCID", "0") == os.environ.get("RANK", "0") == "0"


def was_requeued() -> bool:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0)) > 0


def run_id(command: str) -> str:
    """An id that is the same for this command after a requeue, and for no other."""
    digest = hashlib.sha256(command.encode()).hexdigest()[:6]
    return f"job{os.environ['SLURM_JOB_ID']}-{digest}"


def requeue() -> None:
    if not is_first_task():
        return
    job = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_JOB_ID" in os.environ:  # the plain id may stand for the whole array
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        subprocess.run(["scontrol", "requeue", job], check=True, timeout=60)
        print(f"Requeued SLURM job {job}", flush=True)
    except (OSError, subprocess.SubprocessError) as error:
        print(f"layerwise: could not requeue job {job}: {error}", file=sys.stderr)
