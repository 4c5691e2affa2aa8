"""The sides of a split, and those that a source gives itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch.utils.data import ConcatDataset, Subset

from recipes.data.images import UNLABELLED, Images, Mask, some_of
from recipes.data.sources.labels import class_name, doubt_about, mostly_have_one_image
from recipes.data.sources.part import Part, validation_split
from recipes.data.sources.split_names import GIVEN, TRAIN
from recipes.support.data_options import NO_COLUMN, option
from recipes.support.rank_zero import rank_zero_warn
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
    val_is_test: bool = False  # so it is scored, but never used to select a model
    whole_val: Images | None = None  # `val` lacks the labels of those that may not be scored
    remarks: str = ""  # the source's, which name files
    unsplit: Part | None = None  # if the source gives no validation images, so that we choose them

    @property
    def sides(self) -> list[Images]:
        """The training images, and any validation images with all their labels."""
        return [*filter(None, (self.train, self.whole_val or self.val))]

    @property
    def labelled_sides(self) -> list[Images]:
        return [images.labelled() for images in self.sides]

    @property
    def scored_labels(self) -> bytes:
        return self.val.labels.numpy().tobytes() if self.val else b""

    @property
    def suits_workers(self) -> bool:
        return self.train.suits_workers and (self.val is None or self.val.suits_workers)

    @property
    def leaves_some_out(self) -> bool:
        """Whether some labelled validation images are left out of the score."""
        scored, labelled = (len(s.labelled()) if s else 0 for s in (self.val, self.whole_val))
        return scored < labelled

    def changed(self, change: Callable[[Images], Images]) -> Self:
        """A copy with this change made to the training and the validation images."""
        train = change(self.train)
        return replace(self, train=train, val=(self.val and change(self.val)) or None)

    def noting(self, note: str) -> Self:
        return replace(self, note=f"{self.note}; {note}")

    def validated_on(self, val: Images, leaks: Mask, seen: Mask) -> Self:
        """A copy that validates on `val`, without the labels of images that training gives away."""
        splits = self
        for left_out, why in (
            (leaks, "with a copy or a group among the training images"),
            (seen & ~leaks, "that the model was trained on"),
        ):
            if count := int((left_out & val.has_label).sum()):
                splits = splits.noting(f"the score leaves out {counted(count, 'image')} {why}")
        labels = val.labels.masked_fill(torch.from_numpy(leaks | seen), UNLABELLED)
        splits = replace(splits, val=replace(val, labels=labels), whole_val=val)
        lacking = [name for name, (_, scored) in splits.class_counts().items() if not scored]
        return splits.noting(f"no image to score of {some_of(lacking)}") if lacking else splits

    def class_counts(self) -> dict[str, tuple[int, int]]:
        """Count each class's training images, and its images that are scored."""
        sides = self.train.labels, self.val.labels if self.val else self.train.labels[:0]
        counts = (s[s != UNLABELLED].bincount(minlength=len(self.classes)).tolist() for s in sides)
        return dict(zip(self.classes, zip(*counts, strict=True), strict=True))

    def __str__(self) -> str:
        found = [counted(len(self.train), "training image")]
        if self.val is not None:
            found.append(
                counted(len(self.val), "test image" if self.val_is_test else "validation image")
            )
        found.append(f"{len(self.classes):,} classes" if self.classes else "no labels")
        if self.ignored:
            found.append(f"{counted(self.ignored, 'file')} ignored")
        return ", ".join(found) + self.note + self.remarks


def given_splits(
    parts: Mapping[str, Part], where: str, labelled: bool | None, known: Sequence[str] = ()
) -> Splits:
    """The splits and classes of a source's parts.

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
    splits = replace(splits, remarks=train.remarks)
    if not classes or (val and val.has_labels):
        return replace(splits, val_is_test=bool(val and (val.is_test or val_name == "test")))
    if val_name == GIVEN:
        return splits.noting("no kNN or probe, as validation has no labels")
    # Any other unlabelled split, such as a competition's test images, is for predictions.
    return replace(splits, val=None, test=splits.test or val, unsplit=train)


def _numbered_if_known_so(parts: Mapping[str, Part], known: Sequence[str]) -> Mapping[str, Part]:
    """Number a Subset's classes, if a stored model has met them only as those numbers."""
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
