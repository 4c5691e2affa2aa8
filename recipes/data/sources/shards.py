"""Parquet files, tar shards and Hugging Face's own data sets, through its library `datasets`."""

import glob
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recipes.data.formats.picture import Picture
from recipes.data.images import Images, Paths, Source, some_of
from recipes.data.sources.datasets import as_picture, common_prefix
from recipes.data.sources.part import (
    TRAINING,
    VALIDATION,
    Part,
    encoded,
    label_column,
    named_column,
    plain_label,
    usual_image_place,
)
from recipes.support.data_options import DataOptions, option
from recipes.support.extras import optional
from recipes.support.paths import SHARDS
from toolkit.errors import BadValue


@dataclass(frozen=True)
class Rows(Source):
    """A table of one column, which is mapped from disk, so workers share it."""

    noun = "row"
    table: Any

    def stamp(self, number: int) -> str:
        return f"{self.table._fingerprint} {number}"

    def read(self, number: int, min_side: int | None, seed: int) -> Picture:
        (image,) = self.table[number].values()
        if image is None:
            raise BadValue("its row has no image")
        return as_picture(image, min_side)


def shard_parts(files: Sequence[Path], options: DataOptions) -> dict[str, Part]:
    """By split, which a word in a file's name or in its folder's gives."""
    if len(kinds := {file.suffix.lower() for file in files}) > 1:
        raise BadValue(f"{files[0].parent} has parquet and tar files: give a pattern for one kind")
    start = len(common_prefix(list(map(str, files))))
    by_split = defaultdict(list)
    for file in files:
        words = re.findall("[a-z]+", str(file)[start:].lower())
        split = next((word for word in words if word in (*TRAINING, *VALIDATION)), "train")
        by_split["train" if split in TRAINING else split].append(file)
    builder = SHARDS[kinds.pop()]
    return {
        split: arrow_part(_loaded(builder, shards), options, shards[0], shards[0].parent)
        for split, shards in by_split.items()
    }


def _loaded(builder: str, files: list[Path]) -> Any:
    datasets = optional("datasets", "datasets", files[0].name)

    # Or it would report to a server, for its statistics, that local files are being read.
    reports = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    try:
        names = [glob.escape(str(file.absolute())) for file in files]
        return datasets.load_dataset(builder, data_files=names, split="train")
    except PermissionError:
        raise
    except Exception as error:  # it has no one kind for a damaged file
        raise BadValue(f"cannot read {some_of(files)}: {error.__cause__ or error}") from error
    finally:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = reports


def arrow_part(table: Any, options: DataOptions, where: object, folder: Path = Path()) -> Part:
    """Of a `datasets.Dataset`. Images are decoded as files are, and not by that library."""
    import datasets

    table = table.with_format(None)
    image = _image_column(table.features, options, where)
    # The fields of a tar's JSON are columns too, as json.label.
    rest = table.remove_columns([image]).flatten()
    label = label_column(rest.column_names, options, where)
    values = [None] * len(table) if label is None else rest.with_format("arrow")[label].to_pylist()
    plain = (plain_label(value, where) for value in values)
    places, classes = encoded(plain, getattr(rest.features.get(label), "names", None), where)
    others = [name for name in rest.column_names if not name.startswith("__")]
    note = f"; labels from the column {label}" if label else ""
    if not label and others and options.labelled is None:
        note = f"; {option('label_column')} could be one of {some_of(others)}"

    table, feature = table.select_columns([image]), table.features[image]
    paths, are_files = _paths(table)
    if are_files:
        files = [str(folder / path) for path in paths]
        return Part(Images.from_files(files, places, common_prefix(files)), classes, note)
    if isinstance(feature, datasets.Image):
        table = table.cast_column(image, datasets.Image(decode=False)) if feature.decode else table
    elif hasattr(feature, "shape"):
        table = table.with_format("numpy", dtype=feature.dtype)
    rows = Rows(table, paths=Paths(paths) if all(paths) else None, prefix=common_prefix(paths))
    return Part(Images.of(rows, places), classes, note)


def _image_column(features: Any, options: DataOptions, where: object) -> str:
    if options.image_column is not None:
        return named_column(list(features), options.image_column, "image_column", where)
    typed = [name for name, kind in features.items() if type(kind).__name__ == "Image"]
    if len(typed) == 1:
        return typed[0]
    likely = typed or list(features)
    if (usual := usual_image_place(likely)) is not None:
        return likely[usual]
    raise BadValue(
        f"cannot tell which column of {where} holds the images: set {option('image_column')} "
        f"to one of {some_of(likely, shown=20)}"
    )


def _paths(table: Any) -> tuple[list[str], bool]:
    """Each row's path or "", and whether the rows hold only paths."""
    import pyarrow as pa
    import pyarrow.compute as pc

    paths: list[str | None] = []
    are_files = True
    for batch in table.with_format("arrow").iter(1000):
        (column,) = batch.columns
        fields = {field.name for field in column.type} if pa.types.is_struct(column.type) else ()
        if "path" in fields and "bytes" in fields:
            are_files &= pc.struct_field(column, "bytes").null_count == len(column)
            paths += pc.struct_field(column, "path").to_pylist()
        elif pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
            paths += column.to_pylist()
        else:
            return [""], False
    return [path or "" for path in paths], are_files
