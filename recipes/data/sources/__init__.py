"""Open any source of images as its parts: one for each split that it names."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from recipes.data.cache import Cache
from recipes.data.images import Images
from recipes.data.sources.arrow import read_dataset
from recipes.data.sources.datasets import dataset_parts
from recipes.data.sources.folders import (
    FolderListing,
    chosen_folders,
    folder_parts,
    has_image_files,
)
from recipes.data.sources.joined import each_with_its_own_name
from recipes.data.sources.named import named_parts
from recipes.data.sources.part import Part, validation_split
from recipes.data.sources.shards import joined_parts, shard_parts
from recipes.data.sources.split_names import GIVEN, TRAIN, split_named, splits_in
from recipes.data.sources.tables import own_table, own_table_parts, table_parts
from recipes.support.data_options import NO_COLUMN, DataOptions, option
from recipes.support.paths import TABLES, as_root, describe, is_folder, is_named, shard_files
from toolkit.errors import BadValue


def open_source(
    root: Any, options: DataOptions, progress: bool = True, cache: Cache | None = None
) -> dict[str, Part]:
    """Open a source as a part for each split. `root` has been through `as_root`."""
    val_root: Any = None if options.val_root is None else as_root(options.val_root)
    parts = _all_parts(root, val_root, options, progress, cache)
    if options.group_column and all(part.images.groups is None for part in parts.values()):
        raise BadValue(
            f"{option('group_column')} needs a table with each image's label and group: give one "
            f"as {option('labels')}"
        )
    name = validation_split(parts)
    given = val_root or (name == GIVEN and is_folder(root) and chosen_folders(root, None)[GIVEN])
    if name and isinstance(given, Path) and splits_in(given.name) == {"test"}:
        parts[name] = replace(parts[name], is_test=True)
    return parts


def _all_parts(
    root: Any, val_root: Any, options: DataOptions, progress: bool, cache: Cache | None
) -> dict[str, Part]:
    if options.labels:
        folders = [root, val_root] if is_folder(val_root) else [root]
        parts = table_parts(Path(options.labels).expanduser(), folders, options)
        if val_root is None or GIVEN in parts:
            return parts
    elif _is_image_folder(root):
        parts = _folder_parts(root, val_root, options)
        if val_root is None or _is_image_folder(val_root):
            return parts
    else:
        parts = _parts(root, options, progress, cache)
    if val_root is not None:
        parts[GIVEN] = _validation_part(val_root, options, progress, cache)
    return parts


def every_image(root: Any, options: DataOptions) -> Images:
    """List a source's images of all splits. Labels are read only if an option asks for them."""
    if not (options.labels or options.label_column or options.labelled or is_named(root)):
        options = replace(options, labelled=False)
    if not options.labels and _is_image_folder(root):
        _check_no_columns(root, options)
        sets = {TRAIN: FolderListing(root).images([])}
        if options.val_root is not None:
            sets["val"] = _validation_part(as_root(options.val_root), options, True, None).images
    else:  # neither splits nor classes matter here, so no doubt about them may stop it
        split_column = options.split_column or NO_COLUMN
        options = replace(options, split_column=split_column, negative_labels="classes")
        sets = {split: part.images for split, part in open_source(root, options).items()}
    return each_with_its_own_name(sets)


def _parts(root: Any, options: DataOptions, progress: bool, cache: Cache | None) -> dict[str, Part]:
    """The parts of any source but a folder of images."""
    if is_named(root):
        return named_parts(root, Path(options.download_dir).expanduser())
    if isinstance(root, Path):
        if root.suffix.lower() in TABLES and root.is_file():
            return table_parts(root, [], options)
        return shard_parts(shard_files(root), options, cache)
    if isinstance(root, Mapping) and any(map(split_named, root)):
        if options.named_split_column:
            raise BadValue(f"{describe(root)} has its splits, so unset {option('split_column')}")
        return {
            split_named(name) or name: _whole(as_root(one), options, progress, cache)
            for name, one in root.items()
        }
    arrow = getattr(sys.modules.get("datasets"), "Dataset", ())
    if isinstance(root, arrow) and root.format["type"] != "custom":  # or its transform counts
        shard = read_dataset(root, options, describe(root))
        return joined_parts([shard], [TRAIN], options, describe(root))
    return dataset_parts(root, options, describe(root), progress)


def _whole(root: Any, options: DataOptions, progress: bool, cache: Cache | None) -> Part:
    """A source's images as one part."""
    options = replace(options, split_column=NO_COLUMN)
    if not _is_image_folder(root):
        return next(iter(_parts(root, options, progress, cache).values()))
    part = FolderListing(root).part(labelled=options.labelled is not False)
    table = None if part.has_labels or options.labelled is False else own_table(root)
    return own_table_parts(table, options)[TRAIN] if table else part


def _validation_part(root: Any, options: DataOptions, progress: bool, cache: Cache | None) -> Part:
    if _is_image_folder(root):
        return _whole(root, options, progress, cache)
    if options.split_column != NO_COLUMN:  # a column that is named is one of `root`
        options = replace(options, split_column=None)
    parts = _parts(root, options, progress, cache)
    name = validation_split(parts) or next(iter(parts))
    return replace(parts[name], is_test=True) if name == "test" else parts[name]


def _folder_parts(root: Path, val_root: Any, options: DataOptions) -> dict[str, Part]:
    """A folder's parts, by its subfolders. If those are no classes, its tables may give some."""
    beside = val_root if _is_image_folder(val_root) else None
    parts = folder_parts(root, beside, options.labelled)
    has_classes = parts[TRAIN].classes and not options.names_a_column
    is_settled = has_classes or options.labelled is False
    if not is_settled and (from_tables := _own_tables_parts(root, beside, options)):
        return from_tables if any(part.has_labels for part in from_tables.values()) else parts
    if val_root is None or beside or options.named_split_column:  # the others may be val_root's
        _check_no_columns(root, options)
    return parts


def _own_tables_parts(root: Path, val_folder: Path | None, options: DataOptions) -> dict[str, Part]:
    """The parts that a folder's own tables give: one table for all, or one for each split."""
    if table := own_table(root):
        given = {GIVEN: _whole(val_folder, options, True, None)} if val_folder else {}
        return own_table_parts(table, options) | given
    folders = chosen_folders(root, val_folder)
    if not own_table(folders[TRAIN]):
        return {}
    return {split: _whole(folder, options, True, None) for split, folder in folders.items()}


def _check_no_columns(folder: Path, options: DataOptions) -> None:
    if options.names_a_column:
        names = "group_column", "split_column", "image_column", "label_column"
        columns = ", ".join(map(option, names))
        raise BadValue(f"{columns} need a table as {option('labels')}, and {folder} is a folder")


def _is_image_folder(root: Any) -> bool:
    """Whether `root` is a folder of images, and not one that holds only shards."""
    return is_folder(root) and (has_image_files(root) or not shard_files(root))
