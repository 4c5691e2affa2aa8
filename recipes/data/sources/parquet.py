"""A parquet file with images in a column, read where it lies."""

from bisect import bisect_right
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recipes.data.cache import Cache, Entries
from recipes.data.images import Paths, Source
from recipes.data.sources.arrow import (
    Cells,
    as_shard,
    cell_content,
    has_paths,
    image_feature,
    paths_in,
    read_columns,
)
from recipes.data.sources.joined import Shard, ShardFile
from recipes.support.data_options import DataOptions
from recipes.support.extras import optional
from toolkit.errors import BadValue


@dataclass(frozen=True)
class ParquetRows(Cells):
    """Images in parquet. Rows come only in groups, so shuffled reading uses a cached copy."""

    file: ShardFile
    column: str
    starts: list[int]  # of its row groups, and its end
    entries: Entries | None = None

    def position(self, number: int) -> str:
        return self.file.position(number)

    def stamp(self, number: int) -> str:
        return f"{self.file.stamp} {self.column} {number}"

    def content(self, number: int) -> NDArray | str | None:
        if self.entries and (kept := self.entries.read([number])[0]) is not None:
            return kept
        group = bisect_right(self.starts, number) - 1
        cells = _row_group(self.file, self.column, group)
        return cell_content(cells, number - self.starts[group])

    def for_random_access(self, cache: Cache) -> Source:
        rows = np.arange(self.starts[-1])
        entries = Entries(cache, ["parquet", self.stamp(0)], (rows + 1).astype(np.uint64))
        with entries.filling():
            lacking = entries.lacking(rows)
            for some in np.split(lacking, range(100, len(lacking), 100)):
                arrays = {}
                for row in some.tolist():
                    with suppress(Exception):  # whoever reads the image will report it
                        content = self.content(row)
                        if isinstance(content, np.ndarray) and content.ndim <= 3:
                            arrays[row] = content
                if not entries.add(list(arrays), arrays.values()):
                    break
        entries.warn_if_full(f"rows of {self.file.path}", rows)
        return replace(self, entries=entries)


@lru_cache(maxsize=1)
def _row_group(file: ShardFile, column: str, group: int) -> Any:
    import pyarrow.parquet as pq

    with file.open() as stream, pq.ParquetFile(stream) as parquet:
        return parquet.read_row_group(group, [column], use_threads=False).column(0)


def read_parquet(file: Path, options: DataOptions) -> Shard:
    datasets = optional("datasets", "datasets", file.name)
    import pyarrow as pa
    import pyarrow.parquet as pq

    listed = ShardFile.of(file)
    try:
        with pq.ParquetFile(file) as parquet:
            schema, about = parquet.schema_arrow, parquet.metadata
            features = datasets.Features.from_arrow_schema(schema)
            image = image_feature(features, options, file)
            others = datasets.Features({k: v for k, v in features.items() if k != image}).flatten()
            columns = read_columns(
                others, partial(_parquet_column, parquet), about.num_rows, options, file
            )
            paths, are_files = _parquet_paths(parquet, image)
    except pa.ArrowException as error:
        raise BadValue(f"cannot read {file}: {error}") from error
    starts = [0, *accumulate(about.row_group(n).num_rows for n in range(about.num_row_groups))]
    own = Paths(paths) if all(paths) else None
    source = ParquetRows(file.parent, listed, image, starts, paths=own)
    return as_shard(source, columns, paths, are_files)


def _parquet_column(parquet: Any, name: str) -> Any:
    table = parquet.read([name])
    while name not in table.column_names:  # a field of a struct
        table = table.flatten()
    return table.column(name)


def _parquet_paths(parquet: Any, image: str) -> tuple[list[str], bool]:
    """Read the images' paths. Their bytes are not read, unless the first row has none."""
    kind = parquet.schema_arrow.field(image).type
    first = (batch.column(0) for batch in islice(parquet.iter_batches(1, columns=[image]), 1))
    paths, are_files = paths_in(kind, first)
    if are_files:
        return paths_in(kind, (b.column(0) for b in parquet.iter_batches(1000, columns=[image])))
    if not has_paths(kind):
        return paths, False
    return [path or "" for path in _parquet_column(parquet, f"{image}.path").to_pylist()], False
