"""Data sets by name."""

from pathlib import Path

import numpy as np
import torch
from torchvision import datasets

from recipes.data.images import Images
from recipes.data.sources.folders import folder_parts
from recipes.data.sources.part import Part
from recipes.data.sources.split_names import GIVEN
from recipes.support.data_options import option
from toolkit.errors import FileProblem

_CLOTHES = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker"]
_CLOTHES += ["Bag", "Ankle boot"]


def named_parts(name: str, folder: Path) -> dict[str, Part]:
    """The parts of a named set, which torchvision downloads into `folder` unless it is there."""
    try:
        return _open(name, folder)
    except (OSError, RuntimeError) as error:
        raise FileProblem(
            f"{name} is not in {folder} and could not be downloaded ({error}). "
            f"Give a folder of images, or point {option('download_dir')} at a copy"
        ) from error


def _open(name: str, folder: Path) -> dict[str, Part]:
    if name == "fashion-mnist-10k":
        with np.load(Path(__file__).parents[1] / "fashion_mnist/images.npz") as arrays:
            train, val = (
                Images.from_array(
                    torch.from_numpy(arrays[f"{split}_images"])[:, None].repeat(1, 3, 1, 1),
                    arrays[f"{split}_labels"],
                )
                for split in ("train", "val")
            )
        return {"train": Part(train, _CLOTHES), GIVEN: Part(val, _CLOTHES)}
    if name == "imagenette":
        datasets.Imagenette(folder, size="320px", download=True)
        return folder_parts(folder / "imagenette2-320", None, labelled=True)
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
    return {"train": Part(train, sets[0].classes), GIVEN: Part(val, sets[0].classes, is_test=True)}
