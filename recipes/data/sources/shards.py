"""Parquet files and tar shards, each read by its own columns and class names, and then joined."""

from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np

from recipes.data.cache import Cache
from recipes.data.images import Paths, some_of
from recipes.data.sources.columns import Columns, interpret, label_column
from recipes.data.sources.datasets import common_prefix
from recipes.data.sources.joined import Joined, Shard
from recipes.data.sources.parquet import read_parquet
from recipes.data.sources.part import Part
from recipes.data.sources.split_names import TRAIN, splits_in
from recipes.data.sources.tar import read_tar
from recipes.support.data_options import NO_COLUMN, DataOptions, option
from toolkit.errors import BadValue


def shard_parts(
    files: Sequence[Path], options: DataOptions, cache: Cache | None
) -> dict[str, Part]:
    """The shards' parts, by a split column or else by a word in a file's or its folder's name."""
    if len({file.suffix.lower() for file in files}) > 1:
        raise BadValue(f"{files[0].parent} has parquet and tar files: give a pattern for one kind")
    words = _split_words(files) if options.split_column != NO_COLUMN else {}
    groups = _by_split(words) if options.split_column is None else {TRAIN: list(files)}
    parts: dict[str, Part] = {}
    for split, group in groups.items():
        shards = [
            read_tar(file, options, cache)
            if file.suffix.lower() == ".tar"
            else read_parquet(file, options)
            for file in group
        ]
        by_name = [min(words.get(file, set()) - {TRAIN}, default=TRAIN) for file in group]
        found = joined_parts(shards, by_name, options, some_of(group, shown=1))
        if len(groups) > 1 and found.keys() != {split}:
            raise BadValue(
                f"the name of {group[0]} says {split}, and a column says {some_of(list(found))}: "
                f"to go by that, give it as {option('split_column')}"
            )
        parts |= found
    return parts


def _split_words(files: Sequence[Path]) -> dict[Path, set[str]]:
    """The words for splits in each file's path, but for those that all files have."""
    start = len(common_prefix(list(map(str, files))))
    words = {file: splits_in(str(file)[start:]) for file in files}
    in_every_name = set.intersection(*words.values())
    return {file: own - in_every_name for file, own in words.items()}


def _by_split(words: dict[Path, set[str]]) -> dict[str, list[Path]]:
    groups: dict[str | None, list[Path]] = {}
    for file, own in words.items():
        if len(own) > 1:
            raise _unclear_split([file])
        groups.setdefault(min(own, default=None), []).append(file)
    if None in groups and TRAIN in groups:
        raise _unclear_split(groups[None])
    return {split or TRAIN: group for split, group in groups.items()}


def _unclear_split(files: Sequence[Path]) -> BadValue:
    return BadValue(
        f"cannot tell the split of {some_of(files)}: give patterns as {option('root')} and "
        f"{option('val_root')}, or set {option('split_column')} to {NO_COLUMN} to train on all"
    )


def joined_parts(
    shards: Sequence[Shard], splits: Sequence[str], options: DataOptions, where: str
) -> dict[str, Part]:
    """Join shards into parts. A row that no column puts elsewhere is in its shard's split."""
    by_row = np.repeat(np.array(splits, object), [shard.columns.count for shard in shards]).tolist()
    if not (shards := [shard for shard in shards if shard.columns.count]):
        raise BadValue(f"found 0 images in {where}")
    meaning = interpret(_joined_columns(shards, options, where), options, where)
    paths = [path for shard in shards for path in shard.paths]
    starts = [0, *accumulate(shard.columns.count for shard in shards)]
    source = Joined(
        [shard.source for shard in shards],
        starts[:-1],
        paths=Paths(paths) if len(paths) == starts[-1] and all(paths) else None,
        prefix=common_prefix(paths),
    )
    if meaning.splits:
        by_row = [own or split for own, split in zip(meaning.splits, by_row, strict=True)]
    return Part.of(source, meaning).by_split(by_row)


def _joined_columns(shards: Sequence[Shard], options: DataOptions, where: str) -> Columns:
    """Join the shards' columns. One that a shard lacks is blank there."""
    names = list(dict.fromkeys(name for shard in shards for name in shard.columns.values))
    joined = Columns({}, sum(shard.columns.count for shard in shards))
    for name in names:
        cells: list[object] = []
        for own in (shard.columns for shard in shards):
            cells += own.values.get(name) or [None] * own.count
            joined.class_lists.setdefault(name, []).extend(own.class_lists.get(name, ()))
        joined.values[name] = cells
    label = label_column(names, options, where)
    for own in (shard.columns for shard in shards):
        theirs = None if options.label_column else label_column(list(own.values), options, where)
        if theirs not in (None, label):
            raise BadValue(
                f"of the shards {where}, some have their labels in {label} and some in {theirs}: "
                f"rename a column, or choose one as {option('label_column')}"
            )
        has_numbers = (isinstance(cell, int) for cell in own.values.get(label, ()))
        if joined.class_lists.get(label) and any(has_numbers):
            raise BadValue(f"of the shards {where}, only some name the classes of {label}")
    return joined
