"""What every kind of source is read into: images, and the names of their classes."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from recipes.data.images import UNLABELLED, Images, Indices, some_of
from toolkit.errors import BadValue

IMAGE_NAMES = ["image", "img", "path", "file", "filename", "filepath", "fname", "pixelvalues", "x"]
IMAGE_NAMES += ["imagepath", "imagename", "imagefile", "imageid", "idcode", "id", "name"]
LABEL_NAMES = ["label", "labels", "class", "cls", "classname", "classid", "labelname", "target"]
LABEL_NAMES += ["category", "species", "breed", "diagnosis", "y"]
# As pandas, R, databases and spreadsheets write an empty cell.
_NO_LABEL = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>", "-1")
_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,]0{1,2}")


@dataclass(frozen=True)
class Columns:
    """The user's choices among a table's columns, or among the keys of a Dataset's items."""

    image: str | None = None
    label: str | None = None
    labelled: bool | None = None


@dataclass(frozen=True, eq=False)
class Part:
    images: Images
    classes: Sequence[str] = ()
    note: str = ""
    ignored: int = 0

    @property
    def has_labels(self) -> bool:
        return bool((self.images.labels != UNLABELLED).any())

    def take(self, rows: Indices) -> Self:
        return replace(self, images=self.images.take(rows))

    def present(self) -> list[str]:
        labels = self.images.labels.unique().tolist()
        return [self.classes[label] for label in labels if label != UNLABELLED]

    def labelled_as(self, classes: Sequence[str]) -> Images:
        """With labels that are places among `classes`, by name."""
        places = {name: place for place, name in enumerate(classes)}
        table = [*(places.get(name, UNLABELLED) for name in self.classes), UNLABELLED]
        return replace(self.images, labels=torch.tensor(table)[self.images.labels])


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
        raise BadValue(
            f"data.{setting} is {name}, but the columns of {where} are {some_of(columns, shown=20)}"
        )
    return matches[0]


def label_column(columns: Sequence[Any], chosen: Columns, where: object) -> Any:
    """The one that the user has named, or the one with a usual name. None if there is neither."""
    if chosen.labelled is False:
        return None
    if chosen.label is not None:
        return named_column(columns, chosen.label, "label_column", where)
    usual = [column for column in columns if plain_name(column) in LABEL_NAMES]
    usual = [column for column in usual if plain_name(column) == "label"] or usual
    if len(usual) > 1:
        raise unclear_labels(usual, where)
    return usual[0] if usual else None


def unclear_labels(columns: Sequence[Any], where: object) -> BadValue:
    return BadValue(
        f"cannot tell which column of {where} holds the labels: set data.label_column to one of "
        f"{some_of(columns, shown=20)}, or data.labelled to false"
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
        "give one class for each image, or set data.labelled to false"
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
