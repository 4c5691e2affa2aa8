"""Check the kernels, training and inference on this machine's GPU, offline, and print a table.

Each part has a process of its own, so one that crashes or hangs does not stop the others.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import torch

from benchmarks.common import print_machine, print_table
from benchmarks.gpu_check import CheckFailed

# A part's module, and the seconds that are planned for it on a GPU: 9 minutes in all.
PARTS = {
    "kernels": ("optimizers", 80),
    "step_times": ("optimizers", 40),
    "configs": ("training", 130),
    "two_ranks": ("training", 40),
    "resume": ("training", 30),
    "compile": ("training", 120),
    "inference": ("inference", 50),
    "inference_times": ("inference", 60),
}
_PATIENCE = {"cuda": 2, "cpu": 10}  # a part is ended after this many times its planned seconds
Row = list[str]  # part, check, verdict and figures


def run_checks(part: str, device: str, folder: Path) -> None:
    """In the part's own process. Each row is written at once, so a crash keeps the earlier ones."""
    module = import_module(f"benchmarks.gpu_check.{PARTS[part][0]}")
    for name, check in getattr(module, f"check_{part}")(device, folder):
        try:
            row = [part, name, "ok", check()]
        except Exception as error:
            traceback.print_exc()
            kind = "" if isinstance(error, CheckFailed) else f"{type(error).__name__}: "
            row = [part, name, "FAILS", kind + " ".join(str(error).split())[:200]]
        if os.environ.get("LOCAL_RANK", "0") == "0":
            with (folder / f"{part}.jsonl").open("a") as rows:
                print(json.dumps(row), file=rows)


def run_part(part: str, device: str, folder: Path, log: Path) -> Iterator[Row]:
    command = [sys.executable, "-m", "benchmarks.gpu_check", f"--device={device}"]
    command += [f"--parts={part}", f"--scratch={folder}"]
    limit, problem = PARTS[part][1] * _PATIENCE[device], None
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    variables = os.environ | {"HF_HUB_OFFLINE": "1", "TORCH_HOME": str(folder)} | hidden
    with log.open("w") as output:
        process = subprocess.Popen(
            command, env=variables, stdout=output, stderr=output, start_new_session=True
        )
    try:
        if status := process.wait(limit):
            last_line = ["", *log.read_text(errors="replace").strip().splitlines()][-1]
            problem = f"ended with status {status}: {last_line[:200]}"
    except subprocess.TimeoutExpired:
        problem = f"stopped after {limit} s"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with its ranks and workers
        process.wait()
    with suppress(FileNotFoundError):
        yield from map(json.loads, (folder / f"{part}.jsonl").read_text().splitlines())
    if problem:
        yield [part, "its process", "FAILS", problem]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=list(_PATIENCE), default="cuda", help="cpu rehearses, at small sizes")
    add("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    add("--logs", type=Path, default=Path("runs/gpu-check"), help="for each part's full output")
    add("--scratch", type=Path, help=argparse.SUPPRESS)  # given to a part's own process
    args = parser.parse_args()
    if args.scratch:
        return run_checks(args.parts[0], args.device, args.scratch)
    if args.device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("torch finds no GPU: `layerwise doctor` says why. --device cpu rehearses")

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the running part is ended
    args.logs.mkdir(parents=True, exist_ok=True)
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as folder:
        for part in args.parts:
            started = time.monotonic()
            rows += run_part(part, args.device, Path(folder), args.logs / f"{part}.log")
            print(f"{part} took {time.monotonic() - started:.0f} s", flush=True)
    print()
    print_machine(args.device)
    cells = ([cell.replace("|", "\\|") for cell in row] for row in rows)
    print_table(["Part", "Check", "Result", "Figures"], cells)
    if failures := sum(row[2] != "ok" for row in rows):
        raise SystemExit(f"\n{failures} of {len(rows)} checks fail. The logs are in {args.logs}")


if __name__ == "__main__":
    main()
