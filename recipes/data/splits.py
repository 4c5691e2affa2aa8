"""The one function that turns a source's parts into training, validation and test images."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from lightning.pytorch.utilities import rank_zero_warn
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, Subset

from recipes.data.images import UNLABELLED, Images, some_of
from recipes.data.sources.labels import class_name, doubt_about, mostly_have_one_image
from recipes.data.sources.part import Part, validation_split
from recipes.data.sources.split_names import GIVEN, TRAIN
from recipes.support.data_options import NO_COLUMN, option
from recipes.support.summary import counted
from toolkit.errors import BadValue


@dataclass(frozen=True)
class Splits:
    train: Images
    val: Images | None = None
    classes: Sequence[str] = ()
    ignored: int = 0
    note: str = ""
    test: Part | None = None  # its classes are matched only when it is used
    is_held_out: bool = False

    @property
    def suits_workers(self) -> bool:
        return self.train.suits_workers and (self.val is None or self.val.suits_workers)

    def changed(self, change: Callable[[Images], Images]) -> Self:
        """With that change to the training and the validation images."""
        train = change(self.train)
        return replace(self, train=train, val=(self.val and change(self.val)) or None)

    def __str__(self) -> str:
        found = [counted(len(self.train), "training image")]
        if self.val is not None:
            found.append(counted(len(self.val), "validation image"))
        found.append(f"{len(self.classes):,} classes" if self.classes else "no labels")
        if self.ignored:
            found.append(f"{counted(self.ignored, 'file')} ignored")
        return ", ".join(found) + self.note


def split(
    parts: Mapping[str, Part],
    where: str,
    labelled: bool | None,
    holdout: float,
    known: Sequence[str] = (),
) -> Splits:
    """Without labelled validation images, the fraction `holdout` of each class validates.

    If the classes are those that a model has `known`, they get its order and its spelling.
    """
    if TRAIN not in parts and len(own := [name for name in parts if name != GIVEN]) > 1:
        raise BadValue(
            f"{where} has the splits {some_of(own)}, and none to train on: give one of them as "
            f"{option('root')}, or set {option('split_column')} to {NO_COLUMN}"
        )
    parts = _numbered_if_known_so(parts, known)
    train = parts.get(TRAIN) or next(iter(parts.values()))
    val_name = validation_split(parts) if TRAIN in parts or GIVEN in parts else None
    val = parts[val_name] if val_name else None
    unused = {name: part for name, part in parts.items() if part not in (train, val)}
    classes, note = _classes(train, where, labelled, known)
    if unused and not train.unused_folders:  # which its note has listed
        note += f"; splits not used: {', '.join(unused)}"
    images = train.labelled_as(classes, "training")
    val_images = val.labelled_as(classes, "validation") if val else None
    splits = Splits(images, val_images, classes, train.ignored, note, unused.get("test"))
    if not classes or (val and val.has_labels):
        return splits
    if val_name == GIVEN:
        return replace(splits, note=f"{note}; no kNN or probe, as validation has no labels")
    # Any other unlabelled split, such as a competition's test images, is for predictions.
    splits = replace(splits, val=None, test=splits.test or val)
    if not holdout:
        unknown = "no validation, as this model may have trained on any of these images"
        return replace(splits, note=f"{note}; {unknown}")
    if not (held := _held_out(train, holdout)).any():
        return replace(splits, note=f"{note}; too few to hold any out")
    kept, held_out = (images.take(np.flatnonzero(side)) for side in (~held, held))
    note += "; validation is a hold-out by name"
    return replace(splits, train=kept, val=held_out, note=note, is_held_out=True)


def _numbered_if_known_so(parts: Mapping[str, Part], known: Sequence[str]) -> Mapping[str, Part]:
    """A stored model may have met a Subset's classes only as the numbers in their list."""
    first = next(iter(parts.values()))
    numbers = [str(place) for place in range(len(first.classes))]
    is_wrapped = type(getattr(first.images.source, "dataset", None)) in (Subset, ConcatDataset)
    if not (is_wrapped and known and set(known) <= set(numbers) - set(first.classes)):
        return parts
    by_name = dict(zip(first.classes, numbers, strict=True))
    return {
        name: replace(part, classes=[by_name.get(own, own) for own in part.classes])
        for name, part in parts.items()
    }


def _classes(
    train: Part, where: str, labelled: bool | None, known: Sequence[str]
) -> tuple[list[str], str]:
    classes, count = train.present(), len(train.images.labelled())
    if len(classes) < 2:
        why = train.why_no_labels or f"{where} has fewer than two classes"
        if labelled:
            raise BadValue(f"{option('labelled')} is true, but {why}")
        why = f"{option('labelled')} is false" if labelled is False else why
        return [], f"{train.note}; no kNN or probe, as {why}"
    if sorted(map(class_name, known)) == sorted(classes):
        classes = list(known)
    elif not (labelled or train.are_declared) and (doubt := doubt_about(classes, count)):
        raise BadValue(
            f"the labels of {where} {doubt}. If they are classes as they stand, set "
            f"{option('labelled')} to true. Or else choose another {option('label_column')}, or "
            f"train without labels: unset {option('labels')}, and set {option('labelled')} to false"
        )
    elif not labelled and mostly_have_one_image(classes, count):
        rank_zero_warn(
            f"most of the {len(classes):,} classes have one image ({some_of(classes)}): if these "
            f"are no classes, set {option('labelled')} to false"
        )
    if unlabelled := len(train.images) - count:
        return classes, f"{train.note}; {counted(unlabelled, 'image')} without a label"
    return classes, train.note


def _held_out(part: Part, fraction: float) -> NDArray[np.bool_]:
    """Hash each group to [0, 1), so that no seed has a say and other images may come and go."""
    rows, sums = np.flatnonzero(part.images.labels.numpy() != UNLABELLED), part.groups()
    # Like names have like checksums. MurmurHash3's last step (Appleby 2011) scatters them.
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        sums = (sums ^ sums >> shift) * np.uint32(factor)
    labels, chosen = part.images.labels.numpy()[rows], sums / 2**32 < fraction
    order = np.lexsort((sums, labels))
    for members in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        chosen[members[0]] = True  # so that a small class is on both sides too
        chosen[members[-1]] &= not chosen[members].all()
    held = np.zeros(len(part.images), bool)
    held[rows] = chosen
    return held
