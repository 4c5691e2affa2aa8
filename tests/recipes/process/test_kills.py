"""Real signals to a real two-rank run. `benchmarks.kills` tries many more moments."""

import multiprocessing
import os
import re
import shlex
import signal
import socket
import sys
import weakref
from dataclasses import dataclass
from pathlib import Path

import pytest
from lightning.pytorch import Callback
from torch.utils.data import DataLoader

from benchmarks import kills
from benchmarks.kills import PATIENCE, Moment, write_images
from tests.documents import examples
from tests.processes import Forked

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("kills"),
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"),
]


class Run(kills.Run):
    """Rank 0 starts at once. It launches rank 1 as usual."""

    def start(self, variables):
        return Forked(*self.command[1:], log=self.log, **variables)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kills")
    write_images(folder / "images")
    run = Run(folder / "images", folder / "unbroken")
    run.timeline = [phase for phase, _ in run.to_the_end()]
    return run


def at(unbroken, phase, occurrence):
    numbers = [number for number, name in enumerate(unbroken.timeline) if name == phase]
    return Moment(phase, numbers[occurrence], 0.0)


class StoppedAgain(Run):
    """Counts the phases of one name only, since a resumed run has a timeline of its own."""

    counted = None

    def phases(self, process):
        return (phase for phase in super().phases(process) if self.counted in (None, phase))


def test_the_same_command_after_each_stop_ends_as_the_unbroken_run(unbroken, tmp_path):
    run = StoppedAgain(unbroken.images, tmp_path / "run")
    for run.counted, occurrence, signum, target, status, said in [
        ("first kNN", 0, signal.SIGTERM, "rank 1", 143, ""),
        ("step", 9, signal.SIGKILL, "rank 1", 2, "error: another process of this run died"),
        ("kNN", 1, signal.SIGTERM, "all", 143, "SIGTERM: saved step 18"),
    ]:
        outcome = run.stopped(Moment(run.counted, occurrence, 0.0), signum, target)
        assert (outcome.status, outcome.problems) == (status, []), outcome.output
        assert said in outcome.output and "Traceback" not in outcome.output
    assert "18 steps, interrupted" in (run.folder / "report.html").read_text()
    run.to_the_end()
    assert run.differences(unbroken) == []


class SignalInAFinalizer(Callback):
    """Python drops what a handler raises there, as it does in the hooks around a fork."""

    def setup(self, *_, **__):
        weakref.finalize(set(), signal.raise_signal, signal.SIGTERM)


class SignalAsWorkersStart(Callback):
    """torch asks the sampler again once it has forked. Its iterator is then only half built."""

    def __iter__(self):
        if multiprocessing.active_children():
            signal.raise_signal(signal.SIGTERM)
        return iter([0])

    def setup(self, *_, **__):
        iter(DataLoader([0], batch_size=None, sampler=self, num_workers=1))


@dataclass
class Interrupted(Run):
    by: type

    @property
    def command(self):
        callback = f"--trainer.callbacks+={__name__}.{self.by.__name__}"
        return [*super().command, "--trainer.devices=1", callback]


@pytest.mark.parametrize("by", [SignalInAFinalizer, SignalAsWorkersStart])
def test_a_sigterm_at_an_awkward_moment_still_ends_the_run_quietly(tmp_path, by):
    write_images(tmp_path / "images")
    with Interrupted(tmp_path / "images", tmp_path / "run", by).launched() as process:
        status = process.wait(PATIENCE)
    output = (tmp_path / "run.log").read_text()
    assert status == 143 and "@validation" not in output and "Traceback" not in output, output


# Two nodes with one task each. The job's own settings give way to those of the small run.
SRUN = """#!/bin/bash
trap '' USR1
shift; shift; shift; shift; shift
for task in 0 1; do
  SLURM_PROCID=$task SLURM_NODEID=$task {fit} "$@" {settings} --trainer.devices=1 &
  tasks[$task]=$!
done
wait ${{tasks[1]}} && wait ${{tasks[0]}}
"""


class Job(kills.Run):
    @property
    def command(self):
        return ["bash", "job.sh"]


def test_the_manuals_slurm_script_saves_requeues_and_goes_on(unbroken, monkeypatch):
    (script,) = [text for text in examples("docs/scaling.md", "sh") if "#SBATCH" in text]
    assert "srun --kill-on-bad-exit layerwise fit --config " in script  # what SRUN shifts away
    Path("job.sh").write_text(script.replace("srun ", "exec srun "))
    fit = shlex.join([sys.executable, "-m", "recipes.cli", "fit"])
    for name, text in {
        "srun": SRUN.format(fit=fit, settings=shlex.join(unbroken.settings)),
        "scontrol": '#!/bin/sh\necho "$@" >> scontrol.log\n',
    }.items():
        Path(name).write_text(text)
        Path(name).chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as free:
        monkeypatch.setenv("MASTER_PORT", str(free.getsockname()[1]))
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=os.pathsep)
    slurm = {"JOB_ID": 7001, "NTASKS": 2, "NTASKS_PER_NODE": 1, "NNODES": 2, "LOCALID": 0}
    for name, value in (slurm | {"NODELIST": "127.0.0.1", "JOB_NAME": "job.sh"}).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))

    job = Job(unbroken.images, Path.cwd() / "runs/job-7001")
    warning = signal.Signals["SIG" + re.search(r"--signal=(\w+)@", script)[1]]
    number = at(unbroken, "step", 8).number + 1  # each of the two tasks announces a second rank
    outcome = job.stopped(Moment("step", number, 0.0), warning, "all")
    assert (outcome.status, outcome.problems) == (143, []), outcome.output
    assert "SIGTERM: saved step" in outcome.output

    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert 0 < [phase for phase, _ in job.to_the_end()].count("step") < 10
    assert job.differences(unbroken) == []
    assert Path("scontrol.log").read_text() == "requeue 7001\n"
