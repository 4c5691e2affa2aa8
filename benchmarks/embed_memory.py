"""Peak memory of `layerwise embed` with a ViT, for some images and for ten times as many."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import against, print_table
from benchmarks.kills import write_images
from benchmarks.recipe_runs import run_recipe

# Started from a small process: a child's peak begins at its parent's size.
MEASURE = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "recipes.cli", "embed", *sys.argv[1:]], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


def peak_and_features(scratch: Path, count: int) -> tuple[int, int]:
    """Both in bytes."""
    originals = sorted(scratch.glob("images/*/*/*.png"))
    (folder := scratch / str(count)).mkdir()
    for index in range(count):
        os.link(originals[index % len(originals)], folder / f"{index}.png")
    output = folder.with_suffix(".npz")
    command = [
        sys.executable,
        "-c",
        MEASURE,
        *map(str, (scratch / "run/last.ckpt", folder, output)),
    ]
    peak = int(subprocess.check_output(command).split()[-1])
    with np.load(output) as arrays:
        return peak, arrays["features"].nbytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=5000)
    counts = [(images := parser.parse_args().images), 10 * images]
    with tempfile.TemporaryDirectory() as name:
        write_images((scratch := Path(name)) / "images")
        run_recipe([
            *("--config=cifar10/mocov3_vit", f"--data.root={scratch}/images"),
            *("--model.backbone_args={depth: 1}", "--trainer.max_steps=1", "--trainer.devices=1"),
            *("--data.batch_size=8", f"--run_dir={scratch}/run"),
        ])  # fmt: skip
        few, many = (peak_and_features(scratch, count) for count in counts)
    sizes = zip(counts, (few, many), strict=True)
    rows = [[f"{count:,}", *(f"{size / 1e6:.1f}" for size in both)] for count, both in sizes]
    print_table(["Images", "Peak, MB", "Features, MB"], rows)
    growth = (many[0] - few[0]) / (many[1] - few[1])
    print(f"\nAdded memory over added features: {against(growth, at_most=0.5)}")


if __name__ == "__main__":
    main()
