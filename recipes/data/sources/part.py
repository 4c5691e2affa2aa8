"""What every source is read into: for each split, images with their labels and groups."""

import math
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from recipes.data.images import UNLABELLED, Images, Indices, checksums, some_of
from recipes.support.data_options import DataOptions, option
from toolkit.errors import BadValue

TRAINING = ("train", "training")
VALIDATION = ("val", "valid", "validation", "test")  # in order of preference
GIVEN = "given"  # a split that validates even without labels, so that nothing is held out
IMAGE_NAMES = ["image", "img", "path", "file", "filename", "filepath", "fname", "pixelvalues", "x"]
IMAGE_NAMES += ["imagepath", "imagename", "imagefile", "imageid", "idcode", "id", "name"]
LABEL_NAMES = ["label", "labels", "class", "cls", "classname", "classid", "labelname", "target"]
LABEL_NAMES += ["category", "species", "breed", "diagnosis", "y"]
# As pandas, R, databases and spreadsheets write an empty cell.
_NO_LABEL = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>", "-1")
_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,]0{1,2}")


@dataclass(frozen=True, eq=False)
class Part:
    images: Images
    classes: Sequence[str] = ()
    note: str = ""
    ignored: int = 0  # files that are not images
    why_no_labels: str | None = None
    unused_folders: Sequence[str] = ()

    @property
    def has_labels(self) -> bool:
        return bool((self.images.labels != UNLABELLED).any())

    def take(self, rows: Indices) -> Self:
        return replace(self, images=self.images.take(rows))

    def groups(self) -> NDArray[np.uint32]:
        """A checksum for each labelled image. Those with the same one stay in one split.

        It is that of the name below the class's folder, so a table or a shard gives the same.
        """
        images = self.images.labelled()
        labels = images.labels.numpy()
        folders = np.array([f"{os.sep}{name}{os.sep}" for name in self.classes], object)[labels]
        sums = checksums(map(_below_its_folder, images.every_key(), folders))
        # Equal names within a class, such as one scan.png for each patient, go by their paths.
        _, kinds, sizes = np.unique(labels << 32 | sums, return_inverse=True, return_counts=True)
        repeated = np.flatnonzero(sizes[kinds] > 1)
        sums[repeated] = checksums(images.take(repeated).every_key())
        return sums

    def present(self) -> list[str]:
        labels = self.images.labels.unique().tolist()
        return [self.classes[label] for label in labels if label != UNLABELLED]

    def labelled_as(self, classes: Sequence[str], split: str) -> Images:
        """With labels that are places among `classes`, by name. Without any, it has none."""
        if classes and (unknown := sorted(set(self.present()) - set(classes))):
            raise BadValue(
                f"the {split} images have classes that training lacks: {some_of(unknown)}"
            )
        places = {name: place for place, name in enumerate(classes)}
        table = [*(places.get(name, UNLABELLED) for name in self.classes), UNLABELLED]
        return replace(self.images, labels=torch.tensor(table)[self.images.labels])


def _below_its_folder(key: str, folder: str) -> str:
    """Without its extension. If no folder has the class's name, the first one stands for it."""
    below = (os.sep + key).partition(folder)[2] or key.partition(os.sep)[2] or key
    stem, _, extension = below.rpartition(".")
    return stem if stem and len(extension) <= 4 else below


def validation_split(parts: Mapping[str, Part]) -> str | None:
    """The given one, or else the first with labels, or else the first."""
    named = [name for name in VALIDATION if name in parts]
    labelled = [name for name in named if parts[name].has_labels]
    return GIVEN if GIVEN in parts else next(iter(labelled + named), None)


def plain_name(name: object) -> str:
    """Of a column: `Image ID` and `image_id` are one."""
    return re.sub(r"[\W_]", "", str(name)).casefold()


def usual_image_place(columns: Sequence[Any]) -> int | None:
    """That of the column whose name comes first among the usual ones for images."""
    names = list(map(plain_name, columns))
    return next((names.index(name) for name in IMAGE_NAMES if name in names), None)


def named_column(columns: Sequence[Any], name: str, setting: str, where: object) -> Any:
    matches = [c for c in columns if c == name] or [
        c for c in columns if plain_name(c) == plain_name(name)
    ]
    if len(matches) != 1:
        known = some_of(columns, shown=20)
        raise BadValue(f"{option(setting)} is {name}, but the columns of {where} are {known}")
    return matches[0]


def label_column(columns: Sequence[Any], options: DataOptions, where: object) -> Any:
    """The one that the user has named, or the one with a usual name. None if there is neither."""
    if options.labelled is False:
        return None
    if options.label_column is not None:
        return named_column(columns, options.label_column, "label_column", where)
    usual = [column for column in columns if plain_name(column) in LABEL_NAMES]
    usual = [column for column in usual if plain_name(column) == "label"] or usual
    if len(usual) > 1:
        raise unclear_labels(usual, where)
    return usual[0] if usual else None


def unclear_labels(columns: Sequence[Any], where: object) -> BadValue:
    return BadValue(
        f"cannot tell which column of {where} holds the labels: set {option('label_column')} "
        f"to one of {some_of(columns, shown=20)}, or {option('labelled')} to false"
    )


def plain_label(value: Any, where: object) -> str | int | None:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic) and math.prod(value.shape) == 1:
        value = value.item()
    if isinstance(value, str):
        text = unicodedata.normalize("NFC", " ".join(value.split()))
        text = whole[1] if (whole := _WHOLE_NUMBER.fullmatch(text)) else text
        return None if text in _NO_LABEL else text
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return int(value) if value >= 0 else None
    shown = " ".join(repr(value).split())
    raise BadValue(
        f"a label is one whole number or one text, and {where} has {shown:.60}: "
        f"give one class for each image, or set {option('labelled')} to false"
    )


def encoded(
    labels: Iterable[str | int | None], names: Sequence[Any] | None, where: object
) -> tuple[Indices, list[str]]:
    """Each one's place among the classes, and those. A number may be a place among `names`."""
    labels = list(labels)
    found = {label for label in labels if label is not None}
    numbers = sorted(label for label in found if isinstance(label, int))
    order: list[Any] = numbers + sorted(found.difference(numbers))
    classes = list(map(str, order))
    if names is not None and len(numbers) == len(found) and found:
        if numbers[-1] >= len(names):
            raise BadValue(f"{where} has the label {numbers[-1]}, and names {len(names)} classes")
        order, classes = list(range(len(names))), list(map(str, names))
    places = {label: place for place, label in enumerate(order)} | {None: UNLABELLED}
    return np.fromiter(map(places.__getitem__, labels), np.int64, len(labels)), classes
