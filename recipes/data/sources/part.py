"""The form that every source is read into: for each split, images with their labels and groups."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from recipes.data.images import UNLABELLED, Images, Source, checksums, some_of
from recipes.data.sources.columns import Meaning
from recipes.data.sources.labels import class_name
from recipes.data.sources.split_names import GIVEN, TRAIN, VALIDATION
from toolkit.errors import BadValue


@dataclass(frozen=True, eq=False)
class Part:
    images: Images
    classes: Sequence[str] = ()
    are_declared: bool = True  # as classes, and not just the values that some column has
    note: str = ""
    ignored: int = 0  # files that are not images
    why_no_labels: str | None = None
    unused_folders: Sequence[str] = ()
    is_test: bool = False  # though it is given to validate
    remarks: str = ""  # like `note`, but with the names of files

    @classmethod
    def of(cls, source: Source, meaning: Meaning) -> Self:
        places, classes, are_declared = meaning.labels
        images = replace(Images.of(source, places), groups=meaning.groups)
        return cls(images, classes, are_declared, meaning.note)

    @property
    def has_labels(self) -> bool:
        return bool((self.images.labels != UNLABELLED).any())

    def by_split(self, splits: Sequence[str | None] | None) -> dict[str, Self]:
        """Divide the part by each image's split. An image without one trains."""
        if splits is None:
            return {TRAIN: self}
        rows = defaultdict(list)
        for row, split in enumerate(splits):
            rows[split or TRAIN].append(row)
        return {
            split: replace(self, images=self.images.take(np.array(rows[split])))
            for split in (TRAIN, GIVEN, *VALIDATION)
            if split in rows
        }

    def name_checksums(self) -> NDArray[np.uint32]:
        """A checksum for each labelled image, from which its side of a hold-out follows.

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
        if not images.source.has_unique_paths:  # and equal paths in shards by their rows
            _, first = np.unique((labels << 32 | sums)[repeated], return_index=True)
            later = np.delete(repeated, first)
            sums[later] = checksums(map(str, images.numbers[later]))
        return sums

    def present(self) -> list[str]:
        labels = self.images.labels.unique().tolist()
        return [self.classes[label] for label in labels if label != UNLABELLED]

    def labelled_as(self, classes: Sequence[str], split: str) -> Images:
        """The images with labels that index `classes`, by name; unlabelled if that is empty."""
        if classes and (unknown := sorted(set(self.present()) - set(map(class_name, classes)))):
            raise BadValue(
                f"the {split} images have classes that training lacks: {some_of(unknown)}"
            )
        places = {class_name(name): place for place, name in enumerate(classes)}
        table = [*(places.get(name, UNLABELLED) for name in self.classes), UNLABELLED]
        return replace(self.images, labels=torch.tensor(table)[self.images.labels])


def _below_its_folder(key: str, folder: str) -> str:
    """A path below its class's folder, or else below the first one, without its extension."""
    below = (os.sep + key).partition(folder)[2] or key.partition(os.sep)[2] or key
    stem, _, extension = below.rpartition(".")
    return stem if stem and len(extension) <= 4 else below


def validation_split(parts: Mapping[str, Part]) -> str | None:
    """The name of the split that validates: the given one, or the first labelled, or the first."""
    named = [name for name in VALIDATION if name in parts]
    labelled = [name for name in named if parts[name].has_labels]
    return GIVEN if GIVEN in parts else next(iter(labelled + named), None)
