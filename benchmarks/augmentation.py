"""Images per second, two views of each, on one thread: beside lightly and kornia."""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import kornia.augmentation as ka
import numpy as np
import torch
from lightly.transforms import SimCLRTransform
from PIL import Image

from benchmarks.common import against, median_seconds, photo, print_machine, print_table
from recipes.augment import MEAN, STD, Augment
from recipes.data.images import Images
from recipes.data.loaders.streaming import RandomCropReader
from recipes.data.sources.folders import FolderListing
from recipes.process.allocator import keep_freed_memory

JITTER = (0.8, 0.8, 0.8, 0.2)  # lightly's default, as are the probabilities


def small_images(rounds: int) -> list[list[str]]:
    sheet = np.array(photo())[:512].reshape(16, 32, 16, 32, 3).swapaxes(1, 2).reshape(-1, 32, 32, 3)
    batch = torch.from_numpy(sheet).permute(0, 3, 1, 2).contiguous()
    pictures, rows = [Image.fromarray(tile) for tile in sheet], []
    for blur in (0.5, 0.0):
        ours = Augment(32, jitter=JITTER, blur=blur)
        lightly = SimCLRTransform(32, gaussian_blur=blur)
        kornia = torch.nn.Sequential(
            ka.RandomResizedCrop((32, 32), cropping_mode="resample"),  # its fastest mode
            ka.RandomHorizontalFlip(),
            ka.ColorJitter(*JITTER, p=0.8),
            ka.RandomGrayscale(p=0.2),
            *[ka.RandomGaussianBlur(13, (0.1, 2.0), p=blur)] * bool(blur),
            ka.Normalize(MEAN, STD),
        )
        jobs: dict[str, Callable[..., Any]] = {
            "ours": lambda ours=ours: [ours(batch) for _ in range(2)],
            "lightly": lambda peer=lightly: torch.utils.data.default_collate(
                [*map(peer, pictures)]
            ),
            "kornia": lambda peer=kornia: [peer(batch / 255) for _ in range(2)],
        }
        seconds = median_seconds(jobs, rounds)
        for peer, target in (("lightly", 8), ("kornia", 2.5)):
            rows.append(compare(f"32 px, blur {blur:g}", len(batch), seconds, "ours", peer, target))
    return rows


def photos(paths: list[str], rounds: int) -> list[list[str]]:
    views = [Augment(224, jitter=JITTER, blur=0.5)] * 2
    crops, task = RandomCropReader(Images.from_files(paths), views), (np.arange(len(paths)), 0)
    lightly = SimCLRTransform(224)
    jobs: dict[str, Callable[[], Any]] = {
        "all": lambda: [views[0](pixels, cropped=True) for pixels in crops.read(task).pixels],
        "workers": lambda: crops.read(task),
        "lightly": lambda: torch.utils.data.default_collate(
            [lightly(Image.open(path).convert("RGB")) for path in paths]
        ),
    }
    seconds = median_seconds(jobs, rounds)
    return [
        compare("224 px from JPEG, everything", len(paths), seconds, "all", "lightly", 1.5),
        compare("224 px from JPEG, workers' share", len(paths), seconds, "workers", "lightly", 3.5),
    ]


def compare(
    title: str, images: int, seconds: dict[str, float], ours: str, peer: str, target: float
) -> list[str]:
    rates = [f"{images / seconds[ours]:,.0f}", f"{images / seconds[peer]:,.0f} ({peer})"]
    return [title, *rates, against(seconds[peer] / seconds[ours], at_least=target)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--photos", type=Path, help="a folder of JPEGs; by default one sample photo"
    )
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        if args.photos:
            found = FolderListing(args.photos).images([])
            paths = [found.name(index) for index in range(min(len(found), 64))]
        else:
            paths = [f"{scratch}/photo.jpg"] * 64
            photo().crop((0, 60, 500, 435)).save(paths[0], quality=90)  # ImageNet's usual size
        rows = small_images(args.rounds) + photos(paths, args.rounds)
        print_table(["Images per second", "Ours", "Peer", "Speed-up"], rows)


if __name__ == "__main__":
    main()
