"""Data sets by name."""

from pathlib import Path

import numpy as np
import torch
from torchvision import datasets

from recipes.data.folders import open_folder
from recipes.data.images import Images, Splits
from toolkit.errors import FileProblem

NAMES = ("fashion-mnist-10k", "cifar10", "cifar100", "stl10", "imagenette")
_CLOTHES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"


def is_named(root: object) -> bool:
    return isinstance(root, str) and root in NAMES and not Path(root).is_dir()


def open_named(name: str, folder: Path) -> Splits:
    """torchvision downloads a set into `folder` unless it is there already."""
    try:
        return _open(name, folder)
    except (OSError, RuntimeError) as error:
        raise FileProblem(
            f"{name} is not in {folder} and could not be downloaded ({error}). "
            "Point data.root at a folder of images, or data.download_dir at a copy"
        ) from error


def _open(name: str, folder: Path) -> Splits:
    if name == "fashion-mnist-10k":
        with np.load(Path(__file__).with_name("fashion_mnist") / "images.npz") as arrays:
            train, val = (
                Images.from_array(
                    torch.from_numpy(arrays[f"{split}_images"])[:, None].repeat(1, 3, 1, 1),
                    arrays[f"{split}_labels"],
                )
                for split in ("train", "val")
            )
        return Splits(train, val, _CLOTHES.split(","))
    if name == "imagenette":
        datasets.Imagenette(folder, size="320px", download=True)
        return open_folder(folder / "imagenette2-320", None, labelled=True, holdout=0)
    if name == "stl10":
        sets = [datasets.STL10(folder, s, download=True) for s in ("train+unlabeled", "test")]
        train, val = (Images.from_array(torch.from_numpy(s.data), s.labels) for s in sets)
    else:
        kind = datasets.CIFAR10 if name == "cifar10" else datasets.CIFAR100
        sets = [kind(folder, train=training, download=True) for training in (True, False)]
        train, val = (
            Images.from_array(torch.from_numpy(s.data).permute(0, 3, 1, 2).contiguous(), s.targets)
            for s in sets
        )
    return Splits(train, val, sets[0].classes)
