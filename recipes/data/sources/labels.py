"""The one rule by which labels from any source become classes."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from recipes.data.images import UNLABELLED, Indices, some_of
from recipes.support.data_options import DataOptions, option
from toolkit.errors import BadValue

# As pandas, R, databases and spreadsheets write an empty cell.
_NO_LABEL = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>")
_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,]0{1,2}")
_SCIENTIFIC = re.compile(r"-?\d(\.\d+)?[eE]\+0\d")  # as numpy.savetxt writes
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?%?")
_INTEGER = re.compile(r"-?\d{1,30}")
_TAG = re.compile(r"[^\s,;|]+")


class Labels(NamedTuple):
    places: Indices  # each image's among the classes, or UNLABELLED
    classes: list[str]
    are_declared: bool = False  # as classes, by folders or by a list of names


def class_name(text: object) -> str:
    """Unify what systems and spreadsheets spell in several ways: accents, spaces and 1.0."""
    name = unicodedata.normalize("NFC", " ".join(str(text).split()))
    if _SCIENTIFIC.fullmatch(name) and float(name).is_integer():
        return str(int(float(name)))
    return whole[1] if (whole := _WHOLE_NUMBER.fullmatch(name)) else name


def in_order(classes: Iterable[str]) -> list[str]:
    """Sort names: whole numbers by their value, and then the rest."""
    return sorted(classes, key=lambda c: (int(c) if _INTEGER.fullmatch(c) else math.inf, c))


def plain_label(value: Any, where: object) -> str | int | None:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic) and math.prod(value.shape) == 1:
        value = value.item()
    if isinstance(value, list | tuple) and len(value) < 2:
        return plain_label(value[0], where) if value else None
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    if isinstance(value, str | float):
        return None if (name := class_name(value)) in _NO_LABEL else name
    shown = " ".join(repr(value).split())
    raise BadValue(
        f"a label is one whole number or one text, and {where} has {shown:.60}: "
        f"give one class for each image, or set {option('labelled')} to false"
    )


class ClassList:
    """The names that a source gives to its labels' numbers."""

    def __init__(self, names: Sequence[Any]) -> None:
        self.names = list(map(class_name, names))
        seen = set()
        for number, name in enumerate(self.names):  # ImageNet has two classes called crane
            self.names[number] = f"{name} ({number})" if name in seen else name
            seen.add(name)

    def name_of(self, label: Any, where: object) -> str | None:
        """The name of a label. A negative number marks an image without one."""
        label = plain_label(label, where)
        if not isinstance(label, int):
            return label
        if label >= len(self.names):
            raise BadValue(f"{where} has the label {label}, and names {len(self.names)} classes")
        return self.names[label] if label >= 0 else None


def from_names(names: Sequence[str | None], lists: Iterable[ClassList]) -> Labels:
    """Build labels from names, with the classes in the order of these lists."""
    listed = dict.fromkeys(name for one in lists for name in one.names)
    classes = [*listed, *in_order(set(filter(None, names)) - listed.keys())]
    places: dict[Any, int] = {name: place for place, name in enumerate(classes)}
    return Labels(np.array([places.get(n, UNLABELLED) for n in names], np.int64), classes, True)


def from_values(values: Sequence[Any], options: DataOptions, where: object) -> Labels:
    try:
        distinct = set(values)
    except TypeError:  # lists or arrays
        distinct = set(values := [plain_label(value, where) for value in values])
    plain = {value: plain_label(value, where) for value in distinct}
    names = {value: str(label) for value, label in plain.items() if label is not None}
    classes = in_order(set(names.values()))
    negative = [name for name in classes if _INTEGER.fullmatch(name) and name[0] == "-"]
    if negative and options.negative_labels is None and not _are_measurements(classes):
        raise BadValue(
            f"{where} has the label {negative[-1]}, which may be a class or may mark images "
            f"without one: set {option('negative_labels')} to classes or to unlabelled"
        )
    if options.negative_labels == "unlabelled":
        classes = classes[len(negative) :]
    places = {name: place for place, name in enumerate(classes)}
    table = {value: places.get(names.get(value, ""), UNLABELLED) for value in distinct}
    return Labels(np.fromiter(map(table.__getitem__, values), np.int64, len(values)), classes)


def doubt_about(classes: Sequence[str], images: int) -> str | None:
    """Why these values may be something other than one class for each image."""
    if _are_measurements(classes):
        fractions = [name for name in classes if not _INTEGER.fullmatch(name)]
        return f"look like measurements ({some_of(fractions)}), and only classes can be learnt"
    if combined := _combinations(classes):
        examples = some_of(list(map(repr, combined)), shown=3)
        return f"hold several tags in a cell ({examples}), and an image can have only one class"
    spellings = defaultdict(list)
    for name in classes:
        spellings[unicodedata.normalize("NFKC", name).casefold().rstrip(".")].append(name)
    if alike := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
        return f"are spelt nearly alike ({some_of(alike)})"
    if mostly_have_one_image(classes, images):
        return f"make {len(classes):,} classes, most with one image ({some_of(classes)})"
    return None


def mostly_have_one_image(classes: Sequence[str], images: int) -> bool:
    return len(classes) > max(images / 2, 20)


def _are_measurements(classes: Sequence[str]) -> bool:
    numbers = list(filter(_NUMBER.fullmatch, classes))
    return len(numbers) > len(classes) / 2 and not all(map(_INTEGER.fullmatch, numbers))


def _combinations(classes: Sequence[str]) -> list[str]:
    """Lists, and names such as "rust scab" whose every word is a class too."""
    if lists := [name for name in classes if name[0] in "[{" and "," in name]:
        return lists
    tags = {name: _TAG.findall(name) for name in classes}
    combined = [n for n in classes if len(tags[n]) > 1 and all(tag in tags for tag in tags[n])]
    if len(combined) >= len(classes) / 10:
        return combined
    return [name for name in combined if re.search("[,;|]", name)]
