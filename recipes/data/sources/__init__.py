"""From whatever is given as `data.root` to training and validation images."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch.utilities import rank_zero_warn

from recipes.data.folders import (
    TRAINING,
    VALIDATION,
    FolderListing,
    NoImages,
    doubt_of_classes,
    open_folder,
    open_test_folder,
    training_folder,
)
from recipes.data.holdout import hold_out
from recipes.data.images import Files, Images, Splits, joined, some_of
from recipes.data.named import NAMES
from recipes.data.sources.datasets import dataset_part
from recipes.data.sources.part import Columns, Part
from recipes.data.sources.shards import BUILDERS, arrow_part, shard_files, shard_parts
from recipes.data.sources.tables import table_parts
from toolkit.errors import BadType, BadValue, MissingFile

_TABLES = (".csv", ".tsv", ".txt")


def as_root(given: Any) -> Any:
    """A path that leads somewhere, or a Dataset."""
    if not isinstance(given, str | os.PathLike):
        if not hasattr(given, "__getitem__") and not hasattr(given, "__iter__"):
            raise BadType(f"images must be a folder, a file or a Dataset, got {given!r:.80}")
        return given
    path = Path(given).expanduser()
    if path.is_dir() or (path.is_file() and path.suffix.lower() in _TABLES) or shard_files(path):
        return path
    if str(given).startswith("<") and str(given).endswith(" object>"):
        raise BadValue(f"the images were a {given} in Python: give it to `fit` again")
    if path.is_file():
        raise BadValue(f"{path} is not a folder, a CSV, a parquet file or a tar shard")
    if path.suffix.lower() in (*_TABLES, *BUILDERS):
        raise MissingFile(f"there is no file {path}")
    raise MissingFile(f"there is no folder {path}, and the named data sets are {', '.join(NAMES)}")


def describe(root: Any) -> str:
    return str(root) if isinstance(root, Path) else f"the {type(root).__name__}"


@dataclass(frozen=True)
class Origin:
    """Where images and their labels are. Roots have been through `as_root`."""

    root: Any
    val_root: Any = None
    table: Path | None = None
    columns: Columns = field(default_factory=Columns)
    progress: bool = True

    @property
    def is_folders(self) -> bool:
        roots = [root for root in (self.root, self.val_root) if root is not None]
        return self.table is None and all(map(_is_folder, roots))

    def splits(self, holdout: float, legacy: bool = False) -> Splits:
        if self.is_folders:
            with _unless_shards(self.root, self.val_root):
                labelled = self.columns.labelled
                splits = open_folder(self.root, self.val_root, labelled, holdout, legacy)
                if self.columns.image or self.columns.label:
                    raise BadValue("data.image_column and label_column need a table as data.labels")
                return splits
        parts = self._parts(self.root)
        train, val = parts.get("train") or next(iter(parts.values())), None
        if self.val_root is not None and not (self.table and _labelled(parts.get("val"))):
            others = self._parts(self.val_root, validates=True)
            val = _validating(others) or next(iter(others.values()))
        elif "train" in parts:
            val = _validating(parts)
        if unused := [name for name, part in parts.items() if part not in (train, val)]:
            train = replace(train, note=f"{train.note}; splits not used: {', '.join(unused)}")
        return self._joined(train, val, parts["test"] if "test" in unused else None, holdout)

    def test_images(self, splits: Splits) -> Images | None:
        """The split named test, unless there is none or it serves for validation."""
        if (
            splits.test is not None
            or not self.is_folders
            or not isinstance(splits.train.source, Files)
        ):
            return splits.test
        return open_test_folder(self.root, self.val_root, splits.classes)

    def everything(self) -> Images:
        """All images, whatever their split."""
        if _is_folder(self.root):
            with _unless_shards(self.root):
                images = FolderListing(self.root).images([])
                if self.columns.image:
                    raise BadValue(f"image_column is for a table, and {self.root} is a folder")
                return images
        return joined([part.images for part in self._parts(self.root).values()])

    def _parts(self, root: Any, validates: bool = False) -> dict[str, Part]:
        columns, where = self.columns, describe(root)
        if self.table and not validates:
            folders = [root, self.val_root] if _is_folder(self.val_root) else [root]
            return table_parts(self.table, folders, columns)
        if isinstance(root, Path):
            if root.suffix.lower() in _TABLES and root.is_file():
                return table_parts(root, [], columns)
            if root.is_dir():
                with _unless_shards(root):
                    return {"train": _folder_part(root, columns.labelled, validates)}
            return shard_parts(shard_files(root), columns)
        if isinstance(root, Mapping) and any(name in root for name in (*TRAINING, *VALIDATION)):
            by_split = {"train" if name in TRAINING else name: one for name, one in root.items()}
            return {name: self._parts(as_root(one))["train"] for name, one in by_split.items()}
        arrow = getattr(sys.modules.get("datasets"), "Dataset", ())
        if isinstance(root, arrow) and root.format["type"] != "custom":  # or its transform counts
            return {"train": arrow_part(root, columns, where)}
        return {"train": dataset_part(root, columns, where, self.progress)}

    def _joined(self, train: Part, val: Part | None, test: Part | None, holdout: float) -> Splits:
        classes, note = train.present(), train.note
        if len(classes) < 2:
            doubt = f"{describe(self.table or self.root)} has fewer than two classes"
            if self.columns.labelled:
                raise BadValue(f"data.labelled is true, but {doubt}")
            doubt = "data.labelled is false" if self.columns.labelled is False else doubt
            classes, note = [], f"{note}; kNN and the probe are off, as {doubt}"
        elif val and (unknown := sorted(set(val.present()) - set(classes))):
            raise BadValue(
                f"the validation images have classes that training lacks: {some_of(unknown)}"
            )
        elif loose := int(np.sum(train.images.labels.numpy() < 0)):
            note += f"; {loose:,} training images have no label"
        if len(classes) > max(int((train.images.labels >= 0).sum()) / 2, 20):
            rank_zero_warn(
                f"most of the {len(classes):,} classes have one image ({some_of(classes)}): if "
                "these are no classes, set data.label_column, or data.labelled to false"
            )
        images, val_images, test_images = (
            None if part is None else part.labelled_as(classes) for part in (train, val, test)
        )
        assert images is not None
        splits = Splits(images, val_images, classes, train.ignored, note, test_images)
        if not classes or (val and (val.has_labels or self.val_root is not None)):
            return splits
        # Such as a competition's test images, which are for predictions.
        kept, held, how = hold_out(images, classes, holdout)
        return replace(
            splits, train=kept, val=held, note=note + how, test=test_images or val_images
        )


@contextmanager
def _unless_shards(*folders: Path | None) -> Iterator[None]:
    """That a folder has no image files is no error if it has shards."""
    try:
        yield
    except NoImages:
        if not any(shard_files(folder) for folder in folders if folder):
            raise


def _is_folder(root: Any) -> bool:
    return isinstance(root, Path) and root.is_dir()


def _labelled(part: Part | None) -> bool:
    return part is not None and part.has_labels


def _validating(parts: dict[str, Part]) -> Part | None:
    named = [parts[name] for name in VALIDATION if name in parts]
    return next(filter(_labelled, named), named[0] if named else None)


def _folder_part(root: Path, labelled: bool | None, validates: bool) -> Part:
    listing = FolderListing(root if validates else training_folder(root))
    trusted = labelled is not False if validates else not doubt_of_classes(listing, None, labelled)
    classes = listing.classes if trusted else []
    return Part(listing.images(classes), classes, ignored=listing.ignored)
