"""What a run does under SLURM, which may stop its job and start it again."""

import hashlib
import json
import os
import subprocess
import sys
from collections.abc import Sequence


def is_active() -> bool:
    return "SLURM_NTASKS" in os.environ and "SLURM_JOB_ID" in os.environ


def is_first_task() -> bool:
    """The ranks that torchrun starts within one task share its SLURM_PROCID."""
    return os.environ.get("SLURM_PROCID", "0") == os.environ.get("RANK", "0") == "0"


def was_requeued() -> bool:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0)) > 0


def run_id(arguments: Sequence[str]) -> str:
    """The same for this command after a requeue, and for no other command or job."""
    command = hashlib.sha256(json.dumps(list(arguments)).encode()).hexdigest()[:6]
    return f"job{os.environ['SLURM_JOB_ID']}-{command}"


def requeue() -> None:
    job = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_JOB_ID" in os.environ:  # the plain id may stand for the whole array
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        subprocess.run(["scontrol", "requeue", job], check=True, timeout=60)
        print(f"Requeued SLURM job {job}", flush=True)
    except (OSError, subprocess.SubprocessError) as error:
        print(f"layerwise: could not requeue job {job}: {error}", file=sys.stderr)
