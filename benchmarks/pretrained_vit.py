"""What the configs `adapt` and `finetune` gain on DINOv2, with Fashion-MNIST and CIFAR-10."""

import argparse
import shutil
import tempfile
from pathlib import Path

from PIL import Image

from benchmarks.common import against, print_machine, print_table
from benchmarks.recipe_runs import run_recipe
from recipes.data.fashion_mnist.cut import DEBIAN, read_split

DINOV2 = ["--model.pretrained=facebook/dinov2-small", "--data.num_workers=0"]


def clothes(folder: Path) -> Path:
    """The first 2,500 training images and 1,500 test images. The settings were chosen on others."""
    for name, split, count in (("train", "train", 2500), ("test", "t10k", 1500)):
        images, labels = read_split(DEBIAN, split)
        for number in range(count):
            (kind := folder / name / str(labels[number])).mkdir(parents=True, exist_ok=True)
            Image.fromarray(images[number]).save(kind / f"{number}.png")
    return folder


def cifar(root: Path, folder: Path, per_class: int) -> Path:
    """The first images of each class."""
    for split, count in (("train", per_class), ("test", 100)):
        for kind in (root / split).iterdir():
            (target := folder / split / kind.name).mkdir(parents=True)
            for path in sorted(kind.iterdir())[:count]:
                shutil.copy(path, target)
    return folder


def measure(part: str, root: Path, scratch: Path) -> tuple[float, float]:
    """The accuracy at the start and at the end, in percent."""
    words = [*DINOV2, f"--run_dir={scratch}/run"]
    if part.startswith("clothes"):
        words += ["--config=adapt", f"--data.root={clothes(scratch / 'data')}"]
        words += ["--data.image_size=56", "--data.batch_size=64", "--trainer.max_epochs=2"]
        words += [f"--seed_everything={part[-1]}"]
    else:
        folder = cifar(root, scratch / "data", 100 if part == "adapt" else 20)
        words += [f"--config={part}", f"--data.root={folder}", "--data.image_size=98"]
    metrics = run_recipe([*words, "--trainer.check_val_every_n_epoch=100"])
    first, last = metrics["val/top1" if part == "finetune" else "val/knn_top1"]
    return 100 * first, 100 * last


def main() -> None:
    parts = ["clothes_0", "clothes_1", "clothes_2", "adapt", "finetune"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, required=True, help="CIFAR-10, with train and test")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    print_machine()
    for part in args.only:
        with tempfile.TemporaryDirectory() as scratch:
            first, last = measure(part, args.root, Path(scratch))
        gain = against(last - first, at_least=3 if part.startswith("clothes") else 0)
        print_table(["Run", "Start", "End", "Gain"], [[part, f"{first:.2f}", f"{last:.2f}", gain]])


if __name__ == "__main__":
    main()
