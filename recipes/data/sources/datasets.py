"""Any map-style Dataset of pictures, arrays or paths, with or without labels."""

import os
import pickle
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from rich.progress import track
from torch.utils.data import IterableDataset

from recipes.data.formats import decode
from recipes.data.formats.arrays import from_array
from recipes.data.formats.photos import from_pillow
from recipes.data.formats.picture import Picture
from recipes.data.images import Images, Paths, Source, prefix_of, some_of
from recipes.data.sources.part import (
    Part,
    encoded,
    label_column,
    named_column,
    plain_label,
    usual_image_place,
)
from recipes.support.data_options import DataOptions, option
from toolkit.errors import BadType, BadValue

_TRIES = 16  # items, to learn what they are like
_SHOWS_PROGRESS_FROM = 2000


@dataclass(frozen=True)
class Items(Source):
    noun = "item"
    dataset: Any
    image_at: Any  # a key or a place in an item; None if the item is the image

    def read(self, number: int, min_side: int | None, seed: int) -> Picture:
        with _seeded(seed, number):
            item = self.dataset[number]
        return as_picture(_at(item, self.image_at), min_side)

    @cached_property
    def suits_workers(self) -> bool:
        """Not with an open file or connection: forked workers would share its position."""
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


def dataset_part(dataset: Any, options: DataOptions, where: str, progress: bool) -> Part:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise BadType(f"{where} must have a length and items by number, so that a run can resume")
    if not len(dataset):
        raise BadValue(f"found 0 images in {where}")
    with _seeded(0, 0):
        tried = _some_items(dataset)
        first = next(iter(tried.values()))
        image_at, label_at = _places(first, options, where)
        are_paths = isinstance(_at(first, image_at), str | os.PathLike)
        labels = [None] * len(dataset) if label_at is None else _targets(dataset, tried, label_at)
        names = _sample_names(dataset)
        if are_paths or labels is None:
            labels, found = _scan(dataset, image_at, label_at, where, progress)
            names = found if are_paths or len(set(found) - {""}) == len(found) else names
    is_remapped = getattr(dataset, "target_transform", None)
    places, classes = encoded(
        labels, None if is_remapped else getattr(dataset, "classes", None), where
    )
    prefix = common_prefix(names or [])
    if are_paths and names:
        names = [name or f"item {number}" for number, name in enumerate(names)]
        return Part(Images.from_files(names, places, prefix), classes)
    source = Items(dataset, image_at, paths=Paths(names) if names else None, prefix=prefix)
    return Part(Images.of(source, places), classes)


def common_prefix(names: Sequence[str]) -> str:
    folder = os.path.commonprefix(list(filter(None, names))).rpartition(os.sep)[0]  # noqa: RUF071
    return folder and prefix_of(folder)


@contextmanager
def _seeded(seed: int, number: int) -> Iterator[None]:
    """So that a Dataset which draws random numbers gives the same after a resume."""
    # Not Lightning's isolate_rng, which restores nothing when an item raises an error.
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    own = int(np.random.SeedSequence([seed, number]).generate_state(1)[0])
    random.seed(own)
    np.random.seed(own)
    torch.default_generator.manual_seed(own)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def _at(item: Any, place: Any) -> Any:
    return item if place is None else item[place]


def _some_items(dataset: Any) -> dict[int, Any]:
    """If all fail, the Dataset has a bug, which keeps its traceback."""
    items = {}
    for number in np.unique(np.linspace(0, len(dataset) - 1, _TRIES, dtype=int)).tolist():
        with suppress(Exception):
            items[number] = dataset[number]
    return items or {0: dataset[0]}


def _places(item: Any, options: DataOptions, where: str) -> tuple[Any, Any]:
    """Those of the image and of the label in an item."""
    if isinstance(item, Mapping) and "bytes" not in item:
        keys = list(item)
        if options.image_column is not None:
            image = named_column(keys, options.image_column, "image_column", where)
        elif (usual := usual_image_place(keys)) is not None:
            image = keys[usual]
        else:
            raise BadValue(
                f"set {option('image_column')} to one of {where}'s keys: {some_of(keys)}"
            )
        return image, label_column([key for key in keys if key != image], options, where)
    if options.image_column or options.label_column:
        raise BadValue(
            f"{option('image_column')} and label_column name keys, and {where} gives no dicts"
        )
    if not isinstance(item, tuple | list):
        return None, None
    return 0, 1 if len(item) > 1 and options.labelled is not False else None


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
    """As torchvision's ImageFolder lists them."""
    with suppress(AttributeError, TypeError, LookupError):
        if len(dataset.samples) == len(dataset) and isinstance(dataset.samples[0], tuple):
            return [os.fspath(sample[0]) for sample in dataset.samples]
    return None


def _scan(
    dataset: Any, image_at: Any, label_at: Any, where: str, progress: bool
) -> tuple[list[Any], list[str]]:
    """Each item's label and path. One that fails is reported when its image is wanted."""
    labels: list[Any] = [None] * len(dataset)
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
        if label_at is not None:
            labels[number] = plain_label(item[label_at], where)
    return labels, names
