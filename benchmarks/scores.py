"""Whether `evaluate`'s scores hold: near-copies, few labels, wrong labels and many classes."""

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
import torch
from PIL import Image, ImageOps

from benchmarks.common import against, print_machine, print_table
from recipes.data.images import NO_GROUP
from recipes.data.sources import open_source
from recipes.data.splitter import Splitter
from recipes.embed import embed
from recipes.encoder import Encoder
from recipes.evaluate import evaluate
from recipes.support.data_options import DataOptions
from recipes.support.trained_on import NOTHING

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
    """Several shots of each of some parts, with no split, and then 2,000 new parts."""
    rows: Rows = []
    for labels, count, each in (("random", 500, 4), ("random", 40, 200), ("true", 500, 4)):
        for seed in SEEDS:
            random, parts = np.random.default_rng(seed), cifar(args.root, count + 2000, seed)
            if labels == "random":
                parts = [(image, "ab"[n % 2]) for n, (image, _) in enumerate(parts)]
            taken = [(another_shot(image, random), label) for image, label in parts[:count] * each]
            new = [(another_shot(image, random), label) for image, label in parts[count:]]
            folder = write(f"{labels}{each}-{seed}", taken)
            result = quietly(RESNET, folder, image_size=32, save=f"{folder}.model")
            leaky = quietly(RESNET, folder, image_size=32, near_copies=False)
            later = quietly(f"{folder}.model", new)["classifier_top1"]
            truth = 0.5 if labels == "random" else later
            judges = ("knn", "linear") if labels == "random" else ("linear",)  # that one is saved
            bounds = (result[f"{judge}_interval"] for judge in judges)
            verdict = "within" if all(low <= truth <= high for low, high in bounds) else "missed"
            printed = in_words(result, "knn"), in_words(result)
            rows.append([labels, each, seed, *printed, f"{later:.1%}", verdict, in_words(leaky)])
    headings = ["Labels", "Shots", "Seed", "kNN", "Regression", "New parts", ""]
    print_table([*headings, "Regression without the search"], rows)


def few_labels(args: argparse.Namespace) -> None:
    """The score that 160 labels print, against that of the saved classifier on 5,000 new images."""
    items = cifar(args.root, 5000 + 30 * 160, seed=2)
    embed(RESNET, write("fresh", items[:5000]), "fresh.npz", image_size=64)
    with np.load("fresh.npz") as fresh:
        features = torch.from_numpy(fresh["features"])
        truth = np.array([Path(path).parent.name for path in fresh["paths"]])
    rows: Rows = []
    for name, settings in (("Out of fold", {}), ("A hold-out of a tenth", {"holdout": 0.1})):
        printed, real = [], []
        for draw in range(30):
            folder = write(f"draw{draw}", items[5000 + 160 * draw :][:160])
            saved = f"{name}{draw}"
            result = quietly(RESNET, folder, image_size=64, save=saved, **settings)
            classifier: Any = Encoder.load(saved).classifier
            guesses = np.array(classifier.classes)[classifier(features).argmax(dim=1)]
            printed.append(100 * result["linear_top1"])
            real.append(100 * np.mean(guesses == truth))
        error = against(np.abs(np.subtract(printed, real)).mean(), at_most=4)
        rows.append([name, f"{np.mean(printed):.1f}", f"{np.mean(real):.1f}", error])
    print_table(["", "Printed", "On new images", "Mean absolute error"], rows)


def copy_keys(root: Any) -> Any:
    options = DataOptions()
    return Splitter(open_source(root, options), "", options).for_evaluation(NOTHING).train.copies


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
    """From JPEG files, with reading them. The one scene has more or less noise in each image."""
    plain, random = cifar(args.root, 50_000), np.random.default_rng(0)
    scene = np.asarray(plain[0][0])

    def noisy() -> Image.Image:
        noise = random.normal(0, random.uniform(2, 25), scene.shape)
        return Image.fromarray((scene + noise).clip(0, 255).astype(np.uint8))

    sets = {
        "Many scenes": plain + [(ImageOps.mirror(image), label) for image, label in plain],
        "One scene": [(noisy(), "ab"[number % 2]) for number in range(100_000)],
    }
    rows: Rows = []
    for name, items in sets.items():
        seconds = []
        for count in (10_000, 100_000):
            folder, start = write(f"{name}{count}", items[:count], "jpg"), time.perf_counter()
            copy_keys(folder)
            seconds.append(time.perf_counter() - start)
        rows.append(
            [name, *(f"{value:.1f}" for value in seconds), f"{seconds[1] / seconds[0]:.1f}"]
        )
    print_table(["", "Seconds for 10,000", "For 100,000", "Ratio"], rows)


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
        command += [str(write(f"classes{count}", items)), "--image_size=32", "--holdout=0.1"]
        times = [time.perf_counter()]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            times += [time.perf_counter() for _ in process.stdout or ()]
        assert process.returncode == 0
        rows.append([count, len(items), round(times[-1] - times[0]), round(max(np.diff(times)))])
    print_table(["Classes", "Images", "Seconds", "Longest without a new line"], rows)


def main() -> None:
    every = shots, few_labels, found, speed, wrong_labels, many_classes
    parts = {part.__name__: part for part in every}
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
