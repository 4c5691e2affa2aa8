"""How fast large originals load from the cache, and how long many rows take to index."""

import argparse
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.common import (
    against,
    median_seconds,
    photo,
    print_machine,
    print_table,
    silence_lightning,
)
from recipes.augment import Augment
from recipes.data import ImageData
from recipes.data.loaders.streaming import RandomCropReader
from recipes.data.sources import open_source
from recipes.data.splits.holdout import held_out
from recipes.data.splits.sides import given_splits
from recipes.process.allocator import keep_freed_memory
from recipes.support.data_options import DataOptions

ORIGINALS = {
    "12-megapixel JPEG": ("jpg", (4032, 3024), 8),
    "2,048-pixel PNG": ("png", (2048, 2048), 15),
}
VIEWS = {"160, from 0.2": Augment(160, crop_scale=(0.2, 1)), "224, from 0.08": Augment(224)}
COUNT = 16
ROWS = {"paths": "class_{0}/{1:x}.jpg,class_{0}", "ids": "{1:x};class_{0}"}


def write_originals(folder: Path, extension: str, size: tuple[int, int]) -> None:
    """An enlarged photograph with a sensor's noise, which gives files of the usual size."""
    folder.mkdir()
    enlarged = np.array(photo().resize(size))
    for index in range(COUNT):
        noise = np.random.default_rng(index).normal(0, 3, enlarged.shape)
        noisy = (enlarged + noise).clip(0, 255).astype(np.uint8)
        Image.fromarray(noisy).save(folder / f"{index}.{extension}", quality=92)


def caching(scratch: Path, rounds: int) -> None:
    rows = []
    for title, (extension, size, target) in ORIGINALS.items():
        write_originals(folder := scratch / extension, extension, size)
        megabytes = (folder / f"0.{extension}").stat().st_size / 1e6
        for name, view in VIEWS.items():
            jobs = {}
            for cache in (None, str(scratch / "cache")):
                data = ImageData(str(folder), None, view.size or 0, [view] * 2, 1, cache_dir=cache)
                data.setup("fit")
                reader = RandomCropReader(data.splits.train, data.images.plan.views)
                jobs[str(cache)] = partial(reader.read, (np.arange(COUNT), 0))
            plain, cached = median_seconds(jobs, rounds).values()
            kept = data.splits.train.read(0).nbytes / 1e6
            rates = [f"{COUNT / seconds:.0f}" for seconds in (plain, cached)]
            ratio = against(plain / cached, at_least=target)
            rows.append([f"{title}, {megabytes:.1f} MB", name, *rates, ratio, f"{kept:.1f}"])
    print_table(["Original", "Two views", "Images/s", "Cached", "Speed-up", "MB each"], rows)


def peak_gb() -> float:
    """getrusage would count the parent's too."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024e-9


def index(root: str, table: str) -> None:
    """In a process of its own, for the peak of memory. `scores` times the search for copies."""
    before, start = peak_gb(), time.perf_counter()
    parts = open_source(Path(root), DataOptions(labels=table or None))
    splits = given_splits(parts, root, None)
    assert splits.unsplit is not None
    unsettled = np.zeros(len(splits.train), bool)
    held = held_out(splits.train, splits.unsplit.name_checksums(), 0.1, unsettled, unsettled)
    print(len(held), time.perf_counter() - start, peak_gb() - before)


def write_classes(scratch: Path, classes: int) -> None:
    """A thousand files for each class, each a link to its class's one picture."""
    tables = {kind: ["file,label" if kind == "paths" else "id;breed"] for kind in ROWS}
    for label in range(classes):
        (folder := scratch / f"images/class_{label}").mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(picture := scratch / f"{label}.jpg")
        for number in range(label * 1000 + 2**40, (label + 1) * 1000 + 2**40):
            (folder / f"{number:x}.jpg").hardlink_to(picture)
            for kind, row in ROWS.items():
                tables[kind].append(row.format(label, number))
    for kind, lines in tables.items():
        (scratch / f"images/{kind}.csv").write_text("\n".join(lines))


def indexing(scratch: Path, classes: int) -> None:
    write_classes(scratch, classes)
    root = scratch / "images"
    cases = {"A folder": (root, ""), "A CSV as the root": (root / "paths.csv", "")}
    cases |= {f"A folder, with a CSV of {kind}": (root, str(root / f"{kind}.csv")) for kind in ROWS}
    rows = []
    for title, places in cases.items():
        command = [sys.executable, "-m", "benchmarks.sources", "--index", *map(str, places)]
        count, seconds, added = map(float, subprocess.check_output(command, text=True).split())
        assert count == 1000 * classes
        rows.append([title, against(seconds, at_most=10), against(1000 * added, at_most=1000)])
    print_table([f"{1000 * classes:,} images", "Seconds", "MB added"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["cache", "index"])
    parser.add_argument("--index", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    silence_lightning()
    torch.set_num_threads(1)
    if args.index:
        return index(*args.index)
    keep_freed_memory()
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        if args.only != "index":
            caching(Path(scratch), args.rounds)
        if args.only != "cache":
            for classes in (100, 1000):
                indexing(Path(scratch, str(classes)), classes)


if __name__ == "__main__":
    main()
