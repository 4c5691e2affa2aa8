"""Images and models to time, which are made here so that nothing is downloaded."""

from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.common import CLOTHES, photo
from benchmarks.random_models import save_swin, save_timms

_CLASSES = 5


@cache
def images(scratch: Path, count: int, size: tuple[int, int]) -> Path:
    """A folder of JPEG files with train/ and val/, and in each a folder for every class.

    Each is a garment over a part of a photograph, with grain, so it decodes as slowly as a photo.
    """
    root, random = scratch / f"images-{count}-{size[0]}", np.random.default_rng(0)
    with np.load(CLOTHES) as arrays:
        garments, labels = arrays["train_images"], arrays["train_labels"] % _CLASSES
    by_class, scene = [np.flatnonzero(labels == label) for label in range(_CLASSES)], photo()
    grain = random.normal(0, 6, (size[1], size[0], 3)).astype(np.float32)
    for number in range(count):
        turn, label = divmod(number, _CLASSES)
        garment = Image.fromarray(garments[by_class[label][turn % len(by_class[label])]])
        left, top = random.integers(0, 250, 2)
        behind = scene.resize(size, box=(left, top, left + 250, top + 250))
        mixed = np.asarray(Image.blend(behind, garment.resize(size).convert("RGB"), 0.6)) + grain
        folder = root / ("val" if turn % 5 == 1 else "train") / f"kind{label}"
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(mixed.clip(0, 255).astype("u1")).save(folder / f"{number}.jpg", quality=90)
    return root


@cache
def model(scratch: Path, name: str, side: int = 224) -> str:
    """A model with random weights, in its library's folder. A Hub's name stays as it is."""
    if "/" in name:
        return name
    folder = scratch / f"{name}-{side}"
    torch.manual_seed(0)
    if name == "swin":
        save_swin(folder)
    else:
        save_timms(name, folder, side)
    return str(folder)


def for_its_library(model: str) -> str:
    """The name by which a peer opens that model."""
    is_timms = (
        config := Path(model, "config.json")
    ).exists() and "pretrained_cfg" in config.read_text()
    return f"local-dir:{model}" if is_timms else model
