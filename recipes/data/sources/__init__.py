"""From whatever is given as the images to its parts: one for each split that it names."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from recipes.data.images import Images, joined
from recipes.data.sources.datasets import dataset_part
from recipes.data.sources.folders import FolderListing, folder_parts, has_image_files
from recipes.data.sources.named import named_parts
from recipes.data.sources.part import GIVEN, TRAINING, VALIDATION, Part, validation_split
from recipes.data.sources.shards import arrow_part, shard_parts
from recipes.data.sources.tables import table_parts
from recipes.support.data_options import DataOptions, option
from recipes.support.paths import TABLES, as_root, describe, is_folder, is_named, shard_files
from toolkit.errors import BadValue


def open_source(root: Any, options: DataOptions, progress: bool = True) -> dict[str, Part]:
    """By split. `root` has been through `as_root`."""
    val_root: Any = None if options.val_root is None else as_root(options.val_root)
    if options.labels:
        folders = [root, val_root] if is_folder(val_root) else [root]
        parts = table_parts(Path(options.labels).expanduser(), folders, options)
        if val_root is None or ("val" in parts and parts["val"].has_labels):
            return parts
    else:
        parts = _parts(root, options, progress, val_root)
    if val_root is not None and not (is_folder(val_root) and GIVEN in parts):
        parts[GIVEN] = _validation_part(val_root, options, progress)
    return parts


def every_image(root: Any, options: DataOptions) -> Images:
    """Whatever its split. Labels are read only if an option asks for them."""
    if not (options.labels or options.label_column or options.labelled or is_named(root)):
        options = replace(options, labelled=False)
    if is_folder(root) and not options.labels and not _holds_only_shards(root):
        _check_no_columns(root, options)
        sets = [FolderListing(root).images([])]
        if options.val_root is not None:
            sets.append(_validation_part(as_root(options.val_root), options, True).images)
    else:
        sets = [part.images for part in open_source(root, options).values()]
    return sets[0] if len(sets) == 1 else joined(sets)


def _parts(
    root: Any, options: DataOptions, progress: bool, val_root: Any = None
) -> dict[str, Part]:
    if is_named(root):
        return named_parts(root, Path(options.download_dir).expanduser())
    if isinstance(root, Path):
        if root.suffix.lower() in TABLES and root.is_file():
            return table_parts(root, [], options)
        if not root.is_dir() or _holds_only_shards(root):
            return shard_parts(shard_files(root), options)
        if val_root is None or is_folder(val_root):
            _check_no_columns(root, options)
        beside = val_root if is_folder(val_root) and not _holds_only_shards(val_root) else None
        return folder_parts(root, beside, options.labelled)
    if isinstance(root, Mapping) and any(name in root for name in (*TRAINING, *VALIDATION)):
        by_split = {"train" if name in TRAINING else name: one for name, one in root.items()}
        return {
            name: _parts(as_root(one), options, progress)["train"] for name, one in by_split.items()
        }
    arrow = getattr(sys.modules.get("datasets"), "Dataset", ())
    if isinstance(root, arrow) and root.format["type"] != "custom":  # or its transform counts
        return {"train": arrow_part(root, options, describe(root))}
    return {"train": dataset_part(root, options, describe(root), progress)}


def _validation_part(root: Any, options: DataOptions, progress: bool) -> Part:
    if is_folder(root) and not _holds_only_shards(root):
        return FolderListing(root).part(labelled=options.labelled is not False)
    parts = _parts(root, options, progress)
    return parts[validation_split(parts) or next(iter(parts))]


def _check_no_columns(folder: Path, options: DataOptions) -> None:
    if options.image_column or options.label_column:
        columns = f"{option('image_column')} and {option('label_column')}"
        raise BadValue(f"{columns} need a table as {option('labels')}, and {folder} is a folder")


def _holds_only_shards(folder: Path) -> bool:
    return not has_image_files(folder) and bool(shard_files(folder))
