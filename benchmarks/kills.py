"""Stop a two-rank run at seeded moments, repeat its command, and compare with the unbroken run.

Linux only.
"""

import argparse
import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback, Trainer
from torchvision.transforms.v2.functional import to_pil_image

from benchmarks.common import packaged_clothes, print_table

PHASES = ("start-up", "second rank", "first kNN", "step", "validation", "kNN", "saving", "report")
STOPS = {
    "SIGTERM to one rank": (signal.SIGTERM, ("rank 0", "rank 1")),
    "SIGTERM to all": (signal.SIGTERM, ("all",)),
    "SIGKILL": (signal.SIGKILL, ("rank 1", "rank 0", "all")),
}
PATIENCE = 120  # seconds, after which a run counts as hanging


class Announce(Callback):
    """Comes before the recipe's callbacks, so each phase is named as it begins."""

    def __init__(self) -> None:
        if "LOCAL_RANK" not in os.environ:  # Lightning is about to launch it
            print("@second rank", flush=True)

    def _say(self, trainer: Trainer, phase: str) -> None:
        if trainer.is_global_zero:
            print(f"@{phase}", flush=True)

    def on_train_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._say(trainer, "first kNN")

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._say(trainer, "step")

    def on_validation_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._say(trainer, "validation")

    def on_validation_epoch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._say(trainer, "kNN")

    def on_train_epoch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._say(trainer, "saving")

    def on_train_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._say(trainer, "report")

    def on_fit_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._say(trainer, "end")


class Moment(NamedTuple):
    phase: str
    number: int  # of the announcement, from 0 for the launch
    delay: float


class Outcome(NamedTuple):
    status: int
    seconds: float  # until the last process had gone
    output: str
    problems: list[str]


def write_images(root: Path) -> None:
    splits = packaged_clothes()
    for index in range(160):
        folder = (
            root / ("train" if index < 96 else "val") / str(int(splits.train.labels[index]) % 4)
        )
        folder.mkdir(parents=True, exist_ok=True)
        to_pil_image(splits.train.read(index)).save(folder / f"{index}.png")


@dataclass
class Run:
    """BYOL with BatchNorm and streamed images, on two ranks that Lightning launches."""

    images: Path
    folder: Path

    @property
    def settings(self) -> list[str]:
        return [
            *("--config=cifar10/byol_resnet18", f"--data.root={self.images}"),
            *("--data.storage=stream", "--data.num_workers=1", "--data.global_batch_size=16"),
            *("--model.backbone=resnet_mini", "--model.hidden_dim=64", "--trainer.max_epochs=3"),
            *("--trainer.accelerator=cpu", "--trainer.check_val_every_n_epoch=1"),
            *("--model.optimization.optimizer.backend=fused", "--checkpoint.every_n_steps=4"),
            "--model.optimization.schedule.warmup_epochs=1",
            "--trainer.enable_progress_bar=false",
            "--trainer.callbacks=benchmarks.kills.Announce",
        ]

    @property
    def command(self) -> list[str]:
        more = [f"--run_dir={self.folder}", "--trainer.devices=2"]
        return [sys.executable, "-m", "recipes.cli", "fit", *self.settings, *more]

    def start(self, variables: dict[str, str]) -> subprocess.Popen:
        with self.log.open("w") as log:
            return subprocess.Popen(
                self.command, env=os.environ | variables, stdout=log, stderr=log, process_group=0
            )

    @contextlib.contextmanager
    def launched(self) -> Iterator[subprocess.Popen]:
        process = self.start({"OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parents[1])})
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    @property
    def log(self) -> Path:
        return self.images.with_name(f"{self.folder.name}.log")

    def phases(self, process: subprocess.Popen) -> Iterator[str]:
        """Each as it begins."""
        yield "start-up"
        with self.log.open() as log:
            waiting_since = time.monotonic()
            while (line := log.readline()) or process.poll() is None:
                if line.startswith("@"):
                    yield line[1:].strip()
                    waiting_since = time.monotonic()
                elif time.monotonic() - waiting_since > PATIENCE:
                    raise TimeoutError(self.log.read_text())
                elif not line:
                    time.sleep(0.002)

    def to_the_end(self) -> list[tuple[str, float]]:
        """Each phase, with the time at which it began."""
        with self.launched() as process:
            timeline = [(phase, time.monotonic()) for phase in self.phases(process)]
            if process.wait():
                raise ChildProcessError(self.log.read_text())
        return timeline

    def stopped(self, moment: Moment, signum: int, target: str) -> Outcome:
        with self.launched() as process:
            for number, _ in enumerate(self.phases(process)):
                if number == moment.number:
                    break
            time.sleep(moment.delay)
            with contextlib.suppress(ProcessLookupError):
                if target == "all":
                    os.killpg(process.pid, signum)
                else:
                    os.kill(_second_rank(process) if target == "rank 1" else process.pid, signum)
            sent = time.monotonic()
            while _members(process) and time.monotonic() - sent < PATIENCE:
                time.sleep(0.05)
            seconds, problems = time.monotonic() - sent, ["hung"] * bool(_members(process))
        status = 128 - process.returncode if process.returncode < 0 else process.returncode
        # By the report, rank 1 has no work left to be stopped in.
        finished = status == 0 and (self.folder / ".finished").exists()
        if signum == signal.SIGTERM and status != 143 and not finished:
            problems.append(f"status {status}")
        return Outcome(status, seconds, self.log.read_text(), problems)

    def differences(self, unbroken: "Run") -> list[str]:
        ours, theirs = (
            torch.load(run.folder / "last.ckpt", weights_only=True)["state_dict"]
            for run in (self, unbroken)
        )
        pages = [(run.folder / "report.html").read_text() for run in (self, unbroken)]
        results = [page.partition("</h1>")[2].partition("</dl>")[0] for page in pages]
        files = [sorted(path.name for path in run.folder.iterdir()) for run in (self, unbroken)]
        checks = {
            "other weights": all(torch.equal(ours[name], theirs[name]) for name in theirs),
            "other results in the report": results[0] == results[1],
            "other files": files[0] == files[1],
        }
        return [problem for problem, passed in checks.items() if not passed]


def _members(process: subprocess.Popen) -> list[int]:
    """The live processes of the group that `process` leads, oldest first."""
    process.poll()
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, group, *rest = stat.read_text().rpartition(")")[2].split()
            if int(group) == process.pid and state != "Z":
                found.append((int(rest[16]), int(stat.parent.name)))
    return [pid for _, pid in sorted(found)]


def _second_rank(process: subprocess.Popen) -> int:
    """Or the first, until the second has been launched."""
    for pid in _members(process):
        with contextlib.suppress(OSError):
            if b"\0LOCAL_RANK=1\0" in Path(f"/proc/{pid}/environ").read_bytes():
                return pid
    return process.pid


def draw_moments(timeline: list[tuple[str, float]], count: int, seed: int = 0) -> list[Moment]:
    """The phases take turns, since by the clock most moments would fall into the start-up."""
    generator, moments = random.Random(seed), []
    for index in range(count):
        phase = PHASES[index % len(PHASES)]
        number = generator.choice([n for n, (name, _) in enumerate(timeline) if name == phase])
        length = timeline[number + 1][1] - timeline[number][1]
        moments.append(Moment(phase, number, generator.random() * length))
    return moments


def trial(unbroken: Run, folder: Path, moment: Moment, signum: int, target: str) -> Outcome:
    run = Run(unbroken.images, folder)
    outcome = run.stopped(moment, signum, target)
    run.to_the_end()
    return outcome._replace(problems=outcome.problems + run.differences(unbroken))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--moments", type=int, default=20)
    parser.add_argument("--stops", nargs="+", choices=STOPS, default=list(STOPS))
    args = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        write_images(images := Path(scratch, "images"))
        unbroken = Run(images, Path(scratch, "unbroken"))
        moments = draw_moments(unbroken.to_the_end(), args.moments)
        for stop in args.stops:
            (signum, targets), outcomes = STOPS[stop], []
            for index, moment in enumerate(moments):
                # Shifted after each round, so that a phase meets every target.
                target = targets[(index % len(PHASES) + index // len(PHASES)) % len(targets)]
                outcome = trial(unbroken, Path(scratch, f"{stop} {index}"), moment, signum, target)
                verdict = f"{outcome.problems}\n{outcome.output}" if outcome.problems else "same"
                print(
                    f"{signum.name} to {target}, {moment.delay:.2f} s into {moment.phase}: "
                    f"status {outcome.status} after {outcome.seconds:.1f} s, {verdict}",
                    flush=True,
                )
                outcomes.append(outcome)
            right = sum(not outcome.problems for outcome in outcomes)
            rows.append(
                [stop, f"{right} of {len(moments)}", f"{max(o.seconds for o in outcomes):.1f}"]
            )
    print_table(["Stop", "Ended as the unbroken run", "Slowest exit, s"], rows)
    if any(row[1] != f"{len(moments)} of {len(moments)}" for row in rows):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
