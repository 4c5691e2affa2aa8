"""A tar shard in WebDataset's form, read where it lies: `0001.jpg` beside `0001.cls`."""

import json
import tarfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recipes.data.cache import Cache, Entries, key_of
from recipes.data.formats import decode
from recipes.data.formats.picture import Picture
from recipes.data.images import Paths, Source
from recipes.data.sources.columns import FEW_VALUES, Columns, has_usual_name, unclear_images
from recipes.data.sources.folders import EXTENSIONS
from recipes.data.sources.joined import Shard, ShardFile
from recipes.support.data_options import DataOptions
from toolkit.errors import BadValue

_MAX_FIELD_BYTES = 1 << 16  # of a member that may hold a label


@dataclass(frozen=True)
class Members(Source):
    file: ShardFile
    spans: NDArray[np.int64]  # each image's start and size

    @property
    def has_unique_paths(self) -> bool:
        return False

    def position(self, number: int) -> str:
        return self.file.position(number)

    def stamp(self, number: int) -> str:
        return f"{self.file.stamp} {self.spans[number, 0]}"

    def read(self, number: int, min_side: int | None, seed: int) -> Picture:
        start, size = self.spans[number].tolist()
        with self.file.open() as file:
            file.seek(start)
            return decode(file.read(size), min_side)


def read_tar(file: Path, options: DataOptions, cache: Cache | None) -> Shard:
    """List a tar shard. That takes a seek for each member, so a cache keeps the list."""
    listed = ShardFile.of(file)
    if cache is None:
        listing = _list(file, options)
    else:
        named = options.label_column, options.split_column, options.group_column
        columns = repr((options.image_column, *named))
        entries = Entries(cache, ["tar", listed.stamp], np.array([key_of([columns])], np.uint64))
        if (kept := entries.read([0])[0]) is None:
            kept = np.frombuffer(json.dumps(_list(file, options)).encode(), np.uint8)
            entries.add([0], [kept])
        listing = json.loads(kept.tobytes())
    paths, spans, values = listing
    source = Members(listed, np.array(spans, np.int64), paths=Paths(paths))
    return Shard(source, Columns(values, len(paths)), paths)


def _list(file: Path, options: DataOptions) -> tuple[list[str], list[Any], dict[str, Any]]:
    """The images' names and spans, and the other members' values as columns."""
    images: dict[str, dict[str, tuple[int, int]]] = defaultdict(dict)
    fields: dict[str, dict[str, Any]] = defaultdict(dict)
    try:
        with tarfile.open(file, "r:") as tar:
            for member in tar:
                folder, slash, name = member.name.rpartition("/")
                stem, _, field = name.partition(".")
                if not stem or not (member.isfile() or member.islnk()):
                    continue
                content = tar.getmember(member.linkname) if member.islnk() else member
                if name.lower().endswith(EXTENSIONS):
                    images[folder + slash + stem][field] = content.offset_data, content.size
                elif content.size <= _MAX_FIELD_BYTES and (data := tar.extractfile(content)):
                    fields[folder + slash + stem] |= _values(field, data.read())
    except (tarfile.TarError, KeyError, json.JSONDecodeError) as error:
        raise BadValue(f"cannot read {file} as an uncompressed tar shard: {error}") from error
    chosen = {key: _image_field(list(own), options, file) for key, own in images.items()}
    chosen = {key: field for key, field in chosen.items() if field}
    rows = [fields[key] for key in chosen]
    columns = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        cells = [row.get(name) for row in rows]
        is_wanted = has_usual_name(name, options) or len(set(map(str, cells))) <= FEW_VALUES
        columns[name] = cells if is_wanted else []
    spans = [images[key][field] for key, field in chosen.items()]
    return [f"{key}.{field}" for key, field in chosen.items()], spans, columns


def _values(field: str, content: bytes) -> dict[str, Any]:
    """The columns of a member. The fields of a JSON member are columns too, as json.label."""
    text = content.decode("utf-8-sig", errors="replace")
    value = json.loads(text) if field.lower().endswith("json") else text.strip()
    return _flattened(field, value)


def _flattened(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        return {name: value}
    return {
        k: v for key, inner in value.items() for k, v in _flattened(f"{name}.{key}", inner).items()
    }


def _image_field(fields: list[str], options: DataOptions, file: Path) -> str:
    """The image's field in a sample, or "" if it lacks the one that the user has named."""
    if options.image_column is not None:
        return options.image_column if options.image_column in fields else ""
    if len(fields) > 1:
        raise unclear_images(fields, file)
    return fields[0]
