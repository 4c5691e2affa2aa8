"""Arrow tables with images in a column: a Hugging Face Dataset, and what parquet shares with it."""

import os
import re
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recipes.data.formats import decode
from recipes.data.formats.arrays import from_array
from recipes.data.formats.picture import Picture
from recipes.data.images import Files, Paths, Source
from recipes.data.sources.columns import (
    FEW_VALUES,
    Columns,
    has_usual_name,
    image_column,
)
from recipes.data.sources.joined import Shard
from recipes.data.sources.labels import ClassList
from recipes.support.data_options import DataOptions
from recipes.support.paths import file_stamp
from toolkit.errors import BadValue

_NOT_TEXT = ("binary", "large_binary", "null")
_IN_A_ZIP = re.compile(r"zip://(.+?)::(.+)")


@dataclass(frozen=True)
class Cells(Source):
    """Images in a table's cells, each a file's bytes, its path from `folder`, or an array."""

    noun = "row"
    folder: Path

    @property
    def has_unique_paths(self) -> bool:
        return False

    def content(self, number: int) -> NDArray | str | None:
        """The content of a cell. A file's bytes come as an array with one axis."""
        raise NotImplementedError

    def read(self, number: int, min_side: int | None, seed: int) -> Picture:
        content = self.content(number)
        if content is None:
            raise BadValue("its row has no image")
        if isinstance(content, str):
            return decode(self.folder / content, min_side)
        is_file = content.ndim == 1 and content.dtype == np.uint8
        return decode(content.tobytes(), min_side) if is_file else from_array(content)


@dataclass(frozen=True)
class Rows(Cells):
    """The images in a Dataset with one column. It is mapped from disk, so workers share it."""

    table: Any

    def stamp(self, number: int) -> str | None:
        return f"{self.table._fingerprint} {number}"

    def content(self, number: int) -> NDArray | str | None:
        return cell_content(self.table[number].column(0), 0)


def cell_content(cells: Any, row: int) -> NDArray | str | None:
    import pyarrow as pa

    cell = cells.slice(row, 1).combine_chunks()
    cell = cell.storage if isinstance(cell, pa.ExtensionArray) else cell
    if cell.null_count:
        return None
    if not hasattr(cell.type, "value_type") or pa.types.is_dictionary(cell.type):
        value = cell[0].as_py()
        value = value.get("bytes") or value.get("path") if isinstance(value, dict) else value
        return np.frombuffer(value, np.uint8) if isinstance(value, bytes) else value
    shape = []
    while hasattr(cell.type, "value_type"):  # lists of lists
        count, cell = len(cell), cell.flatten()
        shape.append(len(cell) // count)
    return cell.to_numpy(zero_copy_only=False).reshape(shape)


@dataclass(frozen=True)
class ZipMembers(Source):
    """Images in zip archives, with paths as `datasets` writes them: zip://MEMBER::ARCHIVE."""

    def _parts(self, number: int) -> tuple[str, str]:
        found: Any = _IN_A_ZIP.fullmatch(self.name(number))
        return found[1], found[2]

    def stamp(self, number: int) -> str:
        member, archive = self._parts(number)
        return f"{file_stamp(archive)} {member}"

    def read(self, number: int, min_side: int | None, seed: int) -> Picture:
        member, archive = self._parts(number)
        return decode(_open_zip(archive, file_stamp(archive), os.getpid()).read(member), min_side)


@lru_cache(maxsize=16)
def _open_zip(archive: str, stamp: str, process: int) -> zipfile.ZipFile:
    """Open an archive once in each process, as a forked one would share its file position."""
    return zipfile.ZipFile(archive)


def read_dataset(dataset: Any, options: DataOptions, where: str) -> Shard:
    """List a Hugging Face Dataset. We decode its images as files, and not through its library."""
    image = image_feature(dataset.features, options, where)
    table, rest = dataset.select_columns([image]), dataset.remove_columns([image]).flatten()
    table, cells = table.with_format("arrow"), rest.with_format("arrow")
    columns = read_columns(rest.features, lambda name: cells[name], len(table), options, where)
    batches = (batch.column(0) for batch in table.iter(1000))
    paths, are_files = paths_in(table.data.schema.field(image).type, batches)
    source = Rows(Path(), table, paths=Paths(paths) if all(paths) else None)
    return as_shard(source, columns, paths, are_files)


def has_paths(kind: Any) -> bool:
    import pyarrow as pa

    return pa.types.is_struct(kind) and {"path", "bytes"} <= {field.name for field in kind}


def paths_in(kind: Any, batches: Iterable[Any]) -> tuple[list[str], bool]:
    """The path in each row or "", and whether the rows hold only paths."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if not (has_paths(kind) or pa.types.is_string(kind) or pa.types.is_large_string(kind)):
        return [""], False
    paths, are_files = [], True
    for cells in batches:
        if has_paths(kind):
            are_files &= pc.struct_field(cells, "bytes").null_count == len(cells)
            cells = pc.struct_field(cells, "path")
        paths += [path or "" for path in cells.to_pylist()]
    return paths, are_files


def as_shard(source: Cells, columns: Columns, paths: list[str], are_files: bool) -> Shard:
    if not are_files:
        return Shard(source, columns, paths)
    if all(map(_IN_A_ZIP.fullmatch, paths)):
        return Shard(
            ZipMembers(paths=Paths(paths)), columns, [p[6:].partition("::")[0] for p in paths]
        )
    files = [str(source.folder / path) for path in paths]
    return Shard(Files(paths=Paths(files)), columns, files)


def image_feature(features: Any, options: DataOptions, where: object) -> str:
    typed = [name for name, kind in features.items() if type(kind).__name__ == "Image"]
    return image_column(list(features), options, where, typed)


def read_columns(
    features: Any, cells_of: Callable[[str], Any], count: int, options: DataOptions, where: object
) -> Columns:
    """Read the columns that may hold labels or splits. Others may be large, and stay empty."""
    columns = Columns({name: [] for name in features if not name.startswith("__")}, count)
    for name in columns.values:
        kind, is_wanted = features[name], has_usual_name(name, options)
        is_plain = type(kind).__name__ in ("Value", "ClassLabel") and kind.dtype not in _NOT_TEXT
        if not (is_wanted or is_plain):
            continue
        cells = cells_of(name)
        if hasattr(kind, "names"):
            names = ClassList(kind.names)
            by_number = {n: names.name_of(n, where) for n in cells.unique().to_pylist()}
            columns.values[name] = list(map(by_number.get, cells.to_pylist()))
            columns.class_lists[name] = [names]
        elif is_wanted or len(cells.unique()) <= FEW_VALUES:
            columns.values[name] = cells.to_pylist()
    return columns
