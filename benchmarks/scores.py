"""Whether `evaluate`'s scores hold: near-copies, wrong labels and many classes."""

import argparse
import contextlib
import csv
import gzip
import io
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from benchmarks.common import against, print_machine, print_table
from recipes.data.images import NO_GROUP, Indices
from recipes.data.sources import open_source
from recipes.data.splitter import Splitter
from recipes.embed import embed
from recipes.evaluate import evaluate
from recipes.support.data_options import DataOptions

RESNET, DINOV2 = "timm/resnet18.a1_in1k", "facebook/dinov2-small"
SEEDS = range(3)
Rows = list[list[Any]]


def cifar(root: Path, count: int, seed: int = 0) -> list[tuple[Image.Image, str]]:
    paths = sorted((root / "train").glob("*/*"))
    chosen = (paths[n] for n in np.random.default_rng(seed).permutation(len(paths))[:count])
    return [(Image.open(path).convert("RGB"), path.parent.name) for path in chosen]


def another_shot(image: Image.Image, random: np.random.Generator) -> Image.Image:
    """Shifted by up to 2%, lit differently by up to 7%, and saved again as JPEG."""
    x, y = 2 + random.uniform(-0.02, 0.02, 2) * image.width
    padded = np.pad(np.asarray(image), [(2, 2), (2, 2), (0, 0)], "edge")
    lit = Image.fromarray((padded * random.uniform(0.93, 1.07)).clip(0, 255).astype(np.uint8))
    shift = (1, 0, x, 0, 1, y)
    moved = lit.transform(image.size, Image.Transform.AFFINE, shift, Image.Resampling.BILINEAR)
    moved.save(file := io.BytesIO(), "jpeg")
    return Image.open(file)


def write(folder: str, items: Iterable[tuple[Image.Image, object]], kind: str = "png") -> Path:
    for number, (image, label) in enumerate(items):
        Path(folder, str(label)).mkdir(parents=True, exist_ok=True)
        image.save(Path(folder, str(label), f"{number}.{kind}"))
    return Path(folder)


def quietly(*args: Any, **settings: Any) -> Any:
    with contextlib.redirect_stdout(io.StringIO()):
        return evaluate(*args, **settings)


def in_words(result: dict[str, Any], judge: str = "linear") -> str:
    low, high = result[f"{judge}_interval"]
    return f"{result[f'{judge}_top1']:.1%} ({100 * low:.1f} to {100 * high:.1f})"


def shots(args: argparse.Namespace) -> None:
    """Four shots of each of 500 parts, and 2,000 new parts."""
    rows: Rows = []
    for labels in ("random", "true"):
        for seed in SEEDS:
            random, parts = np.random.default_rng(seed), cifar(args.root, 2500, seed)
            if labels == "random":
                parts = [(image, "ab"[random.integers(2)]) for image, _ in parts]
            taken = [(another_shot(image, random), label) for image, label in parts[:500] * 4]
            new = [(another_shot(image, random), label) for image, label in parts[500:]]
            folder, saved = write(f"{labels}{seed}", taken), f"{labels}{seed}.model"
            result = quietly(RESNET, folder, image_size=32, save=saved)
            leaky = quietly(RESNET, folder, image_size=32, near_copies=False)
            later = quietly(saved, new)["classifier_top1"]
            low, high = result["linear_interval"]
            truth = 0.5 if labels == "random" else later
            verdict = "within" if low <= truth <= high else "missed"
            rows.append([labels, seed, in_words(result), f"{later:.1%}", verdict, in_words(leaky)])
    print_table(["Labels", "Seed", "Printed", "New parts", "", "Without the search"], rows)


def copy_keys(root: Any) -> Indices:
    options = DataOptions()
    splits = Splitter(open_source(root, options), "", options).split()
    keys = np.full(len(splits.train) + len(splits.val or ()), NO_GROUP)
    for side in filter(None, (splits.train, splits.val)):
        keys[side.numbers] = side.copies
    return keys


def found(args: argparse.Namespace) -> None:
    """The first 1,000 images of each set get a copy."""
    pixels, labels = (
        np.frombuffer(gzip.decompress((args.fashion / name).read_bytes()), np.uint8, offset=offset)
        for name, offset in (("train-images-idx3-ubyte.gz", 16), ("train-labels-idx1-ubyte.gz", 8))
    )
    # Not the first 8,000, on which the rule was chosen. CIFAR-10's seed differs too.
    pictures = (Image.fromarray(one).convert("RGB") for one in pixels.reshape(-1, 28, 28)[-8000:])
    sets = {
        "CIFAR-10": (cifar(args.root, 10_000, seed=1), 95),
        "Fashion-MNIST": (list(zip(pictures, map(str, labels[-8000:]), strict=True)), 60),
        "All of CIFAR-10": (cifar(args.root, 50_000), 95),
    }
    rows: Rows = []
    for name, (plain, target) in sets.items():
        random, count = np.random.default_rng(0), len(plain)
        keys = copy_keys(plain + [(another_shot(im, random), label) for im, label in plain[:1000]])
        recall = 100 * np.mean((keys[:1000] == keys[count:]) & (keys[:1000] != NO_GROUP))
        partnered = 100 * np.mean(copy_keys(plain) != NO_GROUP)
        rows.append([name, count, against(recall, at_least=target), against(partnered, at_most=1)])
    print_table(["Set", "Images", "Copies found, %", "Plain images with a partner, %"], rows)


def speed(args: argparse.Namespace) -> None:
    """From JPEG files. Embedding is timed on 2,000 of them, once the libraries are loaded."""
    plain = cifar(args.root, 50_000)
    items = plain + [(ImageOps.mirror(image), label) for image, label in plain]
    embed(RESNET, write("one", items[:1]), "one.npz")
    folder, start = write("embedded", items[:2000], "jpg"), time.perf_counter()
    embed(RESNET, folder, "features.npz")
    each, rows = (time.perf_counter() - start) / 2000, []
    for count in (10_000, 100_000):
        folder, start = write(str(count), items[:count], "jpg"), time.perf_counter()
        copy_keys(folder)
        seconds = time.perf_counter() - start
        ratio = against(100 * seconds / (each * count), at_most=10)
        rows.append([count, f"{seconds:.1f}", f"{each * count:.0f}", ratio])
    print_table(["Images", "Seconds to find copies", "To embed", "%"], rows)


def wrong_labels(args: argparse.Namespace) -> None:
    rows: Rows = []
    for seed in SEEDS:
        items, random = cifar(args.root, 2000, seed), np.random.default_rng(seed)
        classes = {label for _, label in items}
        items[:100] = [(im, random.choice(sorted(classes - {label}))) for im, label in items[:100]]
        quietly(DINOV2, write(f"wrong{seed}", items), image_size=98, report=f"report{seed}")
        with Path(f"report{seed}/doubted.csv").open(newline="") as file:
            doubted = [int(Path(row["path"]).stem) for row in csv.DictReader(file)]
        rows.append([seed, against(sum(number < 100 for number in doubted[:100]), at_least=70)])
    print_table(["Seed", "Wrong labels among the first 100 doubted"], rows)


def many_classes(args: argparse.Namespace) -> None:
    """A class is five random crops of one image. The command's output goes to a pipe."""
    rows: Rows = []
    for count in (500, 5000):
        random, items = np.random.default_rng(0), []
        for label, (image, _) in enumerate(cifar(args.root, count)):
            for x, y in random.integers(0, 9, (5, 2)).tolist():
                items.append((image.crop((x, y, x + 24, y + 24)), label))
        command = [sys.executable, "-u", "-m", "recipes.cli", "evaluate", RESNET]
        command += [str(write(f"classes{count}", items)), "--image_size=32"]
        times = [time.perf_counter()]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            times += [time.perf_counter() for _ in process.stdout or ()]
        assert process.returncode == 0
        rows.append([count, len(items), round(times[-1] - times[0]), round(max(np.diff(times)))])
    print_table(["Classes", "Images", "Seconds", "Longest without a new line"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (shots, found, speed, wrong_labels, many_classes)}
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--root", type=Path, required=True, help="a folder of CIFAR-10, with train")
    add("--fashion", type=Path, default="/usr/share/datasets/fashion-mnist", help="its idx files")
    add("--only", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    args.root, args.fashion = args.root.resolve(), args.fashion.resolve()
    print_machine()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for name in args.only:
            parts[name](args)


if __name__ == "__main__":
    main()
