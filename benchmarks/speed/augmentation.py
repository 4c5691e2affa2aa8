"""Two augmented views of each image on one thread, beside lightly and kornia."""

from collections.abc import Mapping
from functools import partial

import kornia.augmentation as ka
import numpy as np
import torch
from lightly.transforms import SimCLRTransform
from PIL import Image
from torch.utils.data import default_collate
from torchvision.transforms.functional import pil_to_tensor

from benchmarks.speed import OURS, Contest, Contests, Costs, Material
from benchmarks.speed.material import images
from benchmarks.speed.timing import Job, race
from recipes.augment import MEAN, STD, Augment
from recipes.data.images import Images
from recipes.data.loaders.streaming import RandomCropReader

_JITTER = (0.8, 0.8, 0.8, 0.2)  # lightly's default, as are the probabilities


def augmentation_contests(material: Material) -> Contests:
    small, photos = partial(_in_memory, material), partial(_from_files, material)
    yield Contest("Augment", "Python", "from memory", 50, "images of 32 px", small)
    yield Contest("Augment", "Python", "224 px from JPEG", 10, "photos", photos)


def _on_one_thread(jobs: Mapping[str, Job]) -> Costs:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return race(jobs)
    finally:
        torch.set_num_threads(threads)


def _in_memory(material: Material, count: int) -> Costs:
    paths = images(material.scratch, count, (32, 32)).rglob("*.jpg")
    pictures = [Image.open(path).convert("RGB") for path in paths]
    batch = torch.stack([pil_to_tensor(picture) for picture in pictures])
    ours, lightly = Augment(32, jitter=_JITTER, blur=0.5), SimCLRTransform(32)
    kornia = torch.nn.Sequential(
        ka.RandomResizedCrop((32, 32), cropping_mode="resample"),  # its fastest mode
        ka.RandomHorizontalFlip(),
        ka.ColorJitter(*_JITTER, p=0.8),
        ka.RandomGrayscale(p=0.2),
        ka.RandomGaussianBlur(13, (0.1, 2.0), p=0.5),
        ka.Normalize(MEAN, STD),
    )
    return _on_one_thread(
        {
            OURS: lambda: [ours(batch) for _ in range(2)],
            "lightly": lambda: default_collate([lightly(picture) for picture in pictures]),
            "kornia": lambda: [kornia(batch / 255) for _ in range(2)],
        }
    )


def _from_files(material: Material, count: int) -> Costs:
    paths = list(map(str, images(material.scratch, count, material.photo_size).rglob("*.jpg")))
    view, lightly = Augment(224, jitter=_JITTER, blur=0.5), SimCLRTransform(224)
    crops, task = RandomCropReader(Images.from_files(paths), [view] * 2), (np.arange(count), 0)
    return _on_one_thread(
        {
            OURS: lambda: [view(pixels, cropped=True) for pixels in crops.read(task).pixels],
            "lightly": lambda: default_collate(
                [lightly(Image.open(path).convert("RGB")) for path in paths]
            ),
        }
    )
