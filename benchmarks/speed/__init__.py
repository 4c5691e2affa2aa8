"""Every feature's speed through each of its interfaces, beside what a user would write instead."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

OURS = "ours"


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int | None = None


Costs = Mapping[str, Cost]  # of OURS, and of each peer


class Contest(NamedTuple):
    """A row of the table. It is run at `size`, and at ten times that."""

    feature: str
    interface: str
    case: str
    size: int
    unit: str
    run: Callable[[int], Costs]


Contests = Iterator[Contest]


@dataclass(frozen=True)
class Material:
    """The models and sizes that the contests use."""

    encoders: tuple[str, ...]  # the first is timm's, and also classifies
    photo_size: tuple[int, int]
    photos: int
    photos_for_ranks: int
    small_encoder: str  # for training, and for images of 32 pixels
    small_images: int
    exported: tuple[str, str]  # the second has about ten times the weights
    optimized: tuple[str, ...]
    width: int  # of the MLP that the callbacks watch
    scratch: Path = Path()


MATERIALS = {
    # Nothing is tuned on these, so theirs are the figures to report.
    "unseen": Material(
        encoders=("regnety_016", "resnet34", "swin"),
        photo_size=(640, 480),
        photos=25,
        photos_for_ranks=50,
        small_encoder="resnet10t",
        small_images=600,
        exported=("regnetx_002", "convnext_tiny"),
        optimized=("deit_tiny_patch16_224",),
        width=192,
    ),
    "tuning": Material(
        encoders=("timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k", "facebook/dinov2-small"),
        photo_size=(500, 375),
        photos=100,
        photos_for_ranks=500,
        small_encoder="resnet18",
        small_images=500,
        exported=("mobilenetv3_small_100", "resnet50"),
        optimized=("resnet50", "vit_small_patch16_224"),
        width=256,
    ),
}
