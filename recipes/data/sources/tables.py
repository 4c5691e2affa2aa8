"""Images whose labels are in a table."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import filterfalse
from operator import methodcaller
from pathlib import Path

import numpy as np
from lightning.pytorch.utilities import rank_zero_warn

from recipes.data.images import Images, prefix_of, some_of
from recipes.data.sources.csv_file import Table, open_table
from recipes.data.sources.finding import Ambiguous, Finder
from recipes.data.sources.part import TRAINING, VALIDATION, Part, encoded, plain_label
from recipes.support.data_options import DataOptions
from toolkit.errors import BadValue

_Label = str | int | None


@dataclass
class _Remarks:
    """Counts of what is amiss, each with its first examples."""

    counts: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    examples: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def add(self, kind: str, example: str) -> None:
        self.counts[kind] += 1
        if self.counts[kind] <= 5:
            self.examples[kind].append(example)

    def __str__(self) -> str:
        return "; ".join(
            f"{count:,} {kind} ({some_of(self.examples[kind], count)})"
            for kind, count in self.counts.items()
        )


def table_parts(path: Path, folders: Sequence[Path], options: DataOptions) -> dict[str, Part]:
    """By split. All images in `folders` are used, of which a second is for validation."""
    finder = Finder(path, folders)
    table, remarks = open_table(path, finder, options), _Remarks()
    labels, splits = _read(table, remarks)
    if remarks.counts:
        rank_zero_warn(f"{path}: {remarks}")
    ignored = 0
    if folders:
        ignored = sum(listing.ignored for listing in finder.listings)
        for file in filterfalse(labels.__contains__, finder.paths):
            labels[file] = None
            remarks.add("images without a row", file)
    prefixes = list(map(prefix_of, finder.folders))
    note = "" if table.label is None else f"; labels from the column {table.names[table.label]}"
    if remarks.counts:
        note += f"; {remarks}"
    del finder, table  # and their indices

    # In a folder's order, so that sorting the table changes nothing.
    files = sorted(labels, key=methodcaller("replace", os.sep, "\0"))
    places, classes = encoded(map(labels.__getitem__, files), None, path)
    _warn_of_like_classes(classes, path)
    whole = Part(Images.from_files(files, places, prefixes[0]), classes, note, ignored)
    sides = np.array(_sides(files, splits, prefixes))
    names = ("train", *VALIDATION)
    return {names[side]: whole.take(np.flatnonzero(sides == side)) for side in np.unique(sides)}


def _read(table: Table, remarks: _Remarks) -> tuple[dict[str, _Label], dict[str, str]]:
    """Each file's label, and its split if a column gives one."""
    labels: dict[str, _Label] = {}
    splits: dict[str, str] = {}
    plain = cache(partial(plain_label, where=table.path))
    conflicts = _Remarks()
    for line, cell, text, split in table.rows():
        try:
            file = table.find(cell)
        except Ambiguous as error:
            raise BadValue(f"line {line} of {table.path}: {error}") from None
        label = plain(text)
        if file is None:
            remarks.add("rows whose image is missing", f"{cell[:80] or 'none'} in line {line}")
            continue
        if file in labels:
            remarks.add("repeated rows", f"{cell} in line {line}")
            if None not in (label, labels[file]) and label != labels[file]:
                example = f"{cell} is {labels[file]}, and {label} in line {line}"
                conflicts.add("repeated rows with another label", example)
            label = labels[file] if label is None else label
        labels[file] = label
        if split and (split := split.strip().lower()):
            if split not in (*TRAINING, *VALIDATION):
                raise BadValue(
                    f"line {line} of {table.path} has the split {split[:40]}, which is none of "
                    f"{', '.join((*TRAINING, *VALIDATION))}"
                )
            splits[file] = split
    if conflicts.counts:
        raise BadValue(f"{table.path} has {conflicts}: give each image one class")
    if not labels:
        raise BadValue(f"the column {table.names[table.image]} of {table.path} names no image")
    return labels, splits


def _sides(files: list[str], splits: dict[str, str], prefixes: list[str]) -> list[int]:
    """0 for training, or else one more than the split's place in VALIDATION."""
    sides = dict.fromkeys(TRAINING, 0) | {name: n + 1 for n, name in enumerate(VALIDATION)}
    start = len(prefixes[0])
    found = [0] * len(files)
    if any(entry.name.lower() in TRAINING for entry in Path(prefixes[0]).iterdir()):
        tops = [sides.get(file[start:].partition(os.sep)[0].lower()) for file in files]
        found = [top or 0 for top in tops] if 0 in tops else found
    if splits:
        found = [sides.get(splits.get(f, ""), side) for f, side in zip(files, found, strict=True)]
    for prefix in prefixes[1:]:
        found = [1 if f.startswith(prefix) else side for f, side in zip(files, found, strict=True)]
    return found


def _warn_of_like_classes(classes: list[str], path: Path) -> None:
    spellings = defaultdict(list)
    for name in classes:
        spellings[unicodedata.normalize("NFKC", name).casefold().rstrip(".")].append(name)
    if alike := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
        rank_zero_warn(f"{path} has classes that are spelt nearly alike: {some_of(alike)}")
