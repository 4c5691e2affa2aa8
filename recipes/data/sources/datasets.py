"""Any map-style Dataset of pictures, arrays or paths, with or without labels."""

import os
import pickle
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from rich.progress import track
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from recipes.data.formats import decode
from recipes.data.formats.arrays import from_array
from recipes.data.formats.photos import from_pillow
from recipes.data.formats.picture import Picture
from recipes.data.images import Files, Paths, Source, prefix_of
from recipes.data.random_draws import is_random, seeded
from recipes.data.sources.columns import (
    Columns,
    group_column,
    image_column,
    interpret,
    label_column,
    may_hold_splits,
)
from recipes.data.sources.labels import ClassList, plain_label
from recipes.data.sources.part import Part
from recipes.support.data_options import NO_COLUMN, DataOptions, option
from toolkit.errors import BadType, BadValue

_TRIES = 16  # items, to learn what they are like
_SHOWS_PROGRESS_FROM = 2000


@dataclass(frozen=True)
class Items(Source):
    noun = "item"
    dataset: Any
    image_at: Any  # a key or a place in an item; None if the item is the image

    def read(self, number: int, min_side: int | None, seed: int) -> Picture:
        with seeded(seed, number):
            item = self.dataset[number]
        return as_picture(_at(item, self.image_at), min_side)

    @cached_property
    def has_random_transform(self) -> bool:
        def pixels(number: int) -> np.ndarray:
            return as_picture(_at(self.dataset[number], self.image_at), None).values

        for number in _spread_over(self.dataset):
            with suppress(Exception):  # whoever reads the image will report it
                if is_random(partial(pixels, number)):
                    return True
        return False

    @cached_property
    def suits_workers(self) -> bool:
        """False with an open file or connection, whose position forked workers would share."""
        try:
            with Path(os.devnull).open("wb") as nowhere:
                _HandleFinder(nowhere, pickle.HIGHEST_PROTOCOL).dump(self.dataset)
        except Exception:
            return False
        return True


class _HandleFinder(pickle.Pickler):
    """Fails on what cannot be pickled, but skips code and pixels, which a fork takes along."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            raise pickle.PicklingError("a forked worker cannot use a GPU")
        skipped = (torch.Tensor, np.ndarray, Image.Image, FunctionType, type)
        return (int, ()) if isinstance(value, skipped) and value is not int else NotImplemented


def as_picture(image: Any, min_side: int | None) -> Picture:
    if isinstance(image, Mapping) and "bytes" in image:  # as Hugging Face stores one
        image = image["bytes"] or image.get("path")
    if isinstance(image, str | os.PathLike | bytes):
        return decode(image, min_side)
    if isinstance(image, Image.Image):
        return from_pillow(ImageOps.exif_transpose(image))
    if not hasattr(image, "__array__"):
        raise BadValue(f"it is a {type(image).__name__}, not a picture, an array or a path")
    return from_array(image)


def dataset_parts(
    dataset: Any, options: DataOptions, where: str, progress: bool
) -> dict[str, Part]:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise BadType(f"{where} must have a length and items by number, so that a run can resume")
    if not len(dataset):
        raise BadValue(f"found 0 images in {where}")
    with seeded(0, 0):
        tried = _some_items(dataset)
        first = next(iter(tried.values()))
        image_at, label_at, other_keys = _places(list(tried.values()), options, where)
        are_paths = isinstance(_at(first, image_at), str | os.PathLike)
        labels = [None] * len(dataset) if label_at is None else _targets(dataset, tried, label_at)
        values: dict[Any, Any] = {} if label_at is None else {label_at: labels}
        names = _sample_names(dataset)
        if are_paths or labels is None or other_keys:
            values, found = _scan(dataset, image_at, [*values, *other_keys], where, progress)
            names = found if are_paths or len(set(found) - {""}) == len(found) else names
    if label_at is not None and not isinstance(first, Mapping):
        values, label_at = {"label": values[label_at]}, "label"
    columns = Columns(values, len(dataset))
    if label_at is not None and None not in (lists := _class_lists(dataset)):
        pairs = zip(lists, values[label_at], strict=True)
        values[label_at] = [names.name_of(label, where) for names, label in pairs]
        columns.class_lists[label_at] = list(dict.fromkeys(lists))
    meaning, prefix = interpret(columns, options, where), common_prefix(names or [])
    source: Source = Items(dataset, image_at, paths=Paths(names) if names else None, prefix=prefix)
    if are_paths and names:
        names = [name or f"item {number}" for number, name in enumerate(names)]
        source = Files(paths=Paths(names), prefix=prefix)
    note = meaning.note if isinstance(first, Mapping) else ""
    return Part.of(source, meaning._replace(note=note)).by_split(meaning.splits)


def _class_lists(dataset: Any) -> list[Any]:
    """The ClassList that names each item's label, or None for an item without one."""
    classes = getattr(dataset, "classes", None)
    if classes is not None and not getattr(dataset, "target_transform", None):
        return [ClassList(classes)] * len(dataset)
    # Not their subclasses, which may change the labels.
    if type(dataset) is Subset:
        lists = _class_lists(dataset.dataset)
        return [lists[index] for index in dataset.indices]
    if type(dataset) is ConcatDataset:
        return [names for one in dataset.datasets for names in _class_lists(one)]
    return [None] * len(dataset)


def common_prefix(names: Sequence[str]) -> str:
    folder = os.path.commonprefix(list(filter(None, names))).rpartition(os.sep)[0]  # noqa: RUF071
    return folder and prefix_of(folder)


def _at(item: Any, place: Any) -> Any:
    return item if place is None else item[place]


def _spread_over(dataset: Any) -> list[int]:
    return np.unique(np.linspace(0, len(dataset) - 1, _TRIES, dtype=int)).tolist()


def _some_items(dataset: Any) -> dict[int, Any]:
    """Read some items. If all fail, the Dataset has a bug, which keeps its traceback."""
    items = {}
    for number in _spread_over(dataset):
        with suppress(Exception):
            items[number] = dataset[number]
    return items or {0: dataset[0]}


def _places(items: list[Any], options: DataOptions, where: str) -> tuple[Any, Any, list[Any]]:
    """The places of the image and the label in an item, and the keys for its split and group."""
    item = items[0]
    if not isinstance(item, Mapping) or "bytes" in item:
        if replace(options, split_column=options.named_split_column).names_a_column:
            raise BadValue(
                f"{option('image_column')}, label_column, split_column and group_column name keys, "
                f"and {where} gives no dicts"
            )
        if not isinstance(item, tuple | list):
            return None, None, []
        return 0, 1 if len(item) > 1 and options.labelled is not False else None, []
    keys = list(item)
    keys.remove(image := image_column(keys, options, where))
    group = group_column(keys, options, where)
    label = label_column([key for key in keys if key != group], options, where)
    split_keys = [
        key
        for key in keys
        if key != label
        and options.split_column != NO_COLUMN
        and may_hold_splits(key, [one.get(key) for one in items], options)
    ]
    return image, label, split_keys if group is None else [*split_keys, group]


def _targets(dataset: Any, tried: dict[int, Any], label_at: Any) -> list[Any] | None:
    """The labels as torchvision's sets list them, if the items agree: to read all is slow."""
    targets = getattr(dataset, "targets", None)
    if targets is None or getattr(dataset, "target_transform", None):
        return None
    with suppress(BadValue, TypeError):
        labels = [plain_label(target, "") for target in targets]
        listed = len(labels) == len(dataset)
        if listed and all(labels[n] == plain_label(i[label_at], "") for n, i in tried.items()):
            return labels
    return None


def _sample_names(dataset: Any) -> list[str] | None:
    """The items' paths, if the Dataset lists them as torchvision's ImageFolder does."""
    with suppress(AttributeError, TypeError, LookupError):
        if len(dataset.samples) == len(dataset) and isinstance(dataset.samples[0], tuple):
            return [os.fspath(sample[0]) for sample in dataset.samples]
    return None


def _scan(
    dataset: Any, image_at: Any, places: list[Any], where: str, progress: bool
) -> tuple[dict[Any, list[Any]], list[str]]:
    """Read each item's path and its values at `places`. A failure is reported with its image."""
    values: dict[Any, list[Any]] = {place: [None] * len(dataset) for place in places}
    names = [""] * len(dataset)
    quiet = not progress or len(dataset) < _SHOWS_PROGRESS_FROM
    for number in track(range(len(dataset)), "Reading labels", disable=quiet):
        try:
            item = dataset[number]
        except Exception:
            continue
        image = _at(item, image_at)
        is_path = isinstance(image, str | os.PathLike)
        names[number] = os.fsdecode(image if is_path else getattr(image, "filename", None) or "")
        for place, column in values.items():
            value = item.get(place) if isinstance(item, Mapping) else item[place]
            column[number] = plain_label(value, where)
    return values, names
