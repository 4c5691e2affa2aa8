"""Seconds from `layerwise fit` to its first step, on 100,000 files with a given split."""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from PIL import Image, ImageOps

from benchmarks.common import against, print_machine, print_table

_MARK = "The first step begins"


class FirstStep(Callback):
    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        print(_MARK, flush=True)


def write_files(root: Path) -> None:
    """CIFAR-10's training images and their mirror images. A tenth of them validate."""
    for number, path in enumerate(sorted((root / "train").glob("*/*"))):
        folder = Path("images", "train" if number % 10 else "val", path.parent.name)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / path.name).write_bytes(path.read_bytes())
        ImageOps.mirror(Image.open(path)).save(folder / f"mirrored{path.name}")


def seconds(labelled: bool, devices: int, steps: int) -> float:
    """The images are streamed, so no time for loading them hides the rest."""
    command = [sys.executable, "-m", "recipes.cli", "fit", "--config=cifar10/simclr_small"]
    command += ["--data.root=images", "--data.storage=stream", f"--data.labelled={labelled}"]
    command += [f"--run_dir=run-{labelled}-{devices}", f"--trainer.max_steps={steps}"]
    command += [f"--trainer.devices={devices}", "--trainer.limit_val_batches=0"]
    command.append("--trainer.callbacks=[{class_path: benchmarks.start.FirstStep}]")
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=variables) as process:
        marks = [time.perf_counter() for line in process.stdout or () if _MARK in line]
    assert process.returncode == 0
    return marks[0] - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, required=True, help="a folder of CIFAR-10, with train")
    root, rows = parser.parse_args().root.resolve(), []
    print_machine()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_files(root)
        for devices in (1, 2):
            for steps, name in ((1, "A first start"), (2, "A resume")):
                ours, plain = (seconds(labelled, devices, steps) for labelled in (True, False))
                ratio = against(ours / plain, at_most=2) if steps > 1 else f"{ours / plain:.2f}"
                rows.append([name, devices, f"{ours:.1f}", f"{plain:.1f}", ratio])
    print_table(["", "Ranks", "With labels", "Without", "Ratio"], rows)


if __name__ == "__main__":
    main()
