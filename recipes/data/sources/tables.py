"""Images whose labels are in a table."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, filterfalse
from pathlib import Path
from typing import Any

import numpy as np

from recipes.data.images import NO_GROUP, UNLABELLED, Files, Paths, prefix_of, some_of
from recipes.data.sources.columns import (
    Columns,
    Meaning,
    interpret,
)
from recipes.data.sources.csv_file import Table, read_csv
from recipes.data.sources.finding import Ambiguous, Find, Finder
from recipes.data.sources.folders import in_folder_order
from recipes.data.sources.image_column import cell_text, find_image_column
from recipes.data.sources.json_file import read_json
from recipes.data.sources.part import Part
from recipes.data.sources.split_names import GIVEN, TRAIN, VALIDATION
from recipes.support.data_options import DataOptions
from recipes.support.paths import JSON_TABLES
from recipes.support.rank_zero import rank_zero_warn
from toolkit.errors import BadValue

_OWN_TABLES = ("_classes.csv", "metadata.jsonl", "metadata.csv")  # Roboflow's, Hugging Face's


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


def own_table(folder: Path) -> Path | None:
    """The table that a labelling tool's export keeps beside its images, if any."""
    for path in (folder / name for name in _OWN_TABLES):
        if path.is_file():
            with path.open("rb") as file:
                if path.name != "metadata.csv" or b"file_name" in file.readline():
                    return path
    return None


def own_table_parts(table: Path, options: DataOptions) -> dict[str, Part]:
    """The parts from a folder's own table. Hugging Face's may hold only captions."""
    return table_parts(table, [table.parent], options, is_for_labels=table.name == "_classes.csv")


def table_parts(
    path: Path, folders: Sequence[Path], options: DataOptions, is_for_labels: bool = True
) -> dict[str, Part]:
    """A table's parts. All images in `folders` are used, and a second folder's validate."""
    finder, remarks = Finder(path, folders), _Remarks()
    labels, splits, groups, meaning = _read(path, finder, options, is_for_labels, remarks)
    if remarks.counts:
        rank_zero_warn(f"{path}: {remarks}")
    prefixes, by_folder = list(map(prefix_of, finder.folders)), finder.split_prefixes
    listings = finder.listings if folders else []
    if listings[1:] and all(labels.get(f, UNLABELLED) == UNLABELLED for f in listings[1].paths):
        for file in listings.pop().paths:  # which that folder's own layout may label
            labels.pop(file, None)
        prefixes.pop()
    ignored = sum(listing.ignored for listing in listings)
    for file in filterfalse(labels.__contains__, (f for one in listings for f in one.paths)):
        labels[file] = UNLABELLED
        remarks.add("images without a row", file)
    del finder  # and its indices
    files = sorted(labels, key=in_folder_order)  # so that sorting the table changes nothing
    places = np.fromiter(map(labels.__getitem__, files), np.int64, len(files))
    source = Files(paths=Paths(files), prefix=prefixes[0])
    keys = (
        np.array([groups.get(file, NO_GROUP) for file in files]) if options.group_column else None
    )
    meaning = meaning._replace(labels=meaning.labels._replace(places=places), groups=keys)
    remarked = f"; {remarks}" if remarks.counts else ""
    whole = replace(Part.of(source, meaning), ignored=ignored, remarks=remarked)
    if not (splits or by_folder or prefixes[1:]):
        return {TRAIN: whole}
    sides = list(map(splits.get, files))
    for split, prefix in by_folder.items():
        sides = [
            s or (split if f.startswith(prefix) else None)
            for f, s in zip(files, sides, strict=True)
        ]
    for prefix in prefixes[1:]:  # the table's own `val` rows join them
        sides = [
            GIVEN if f.startswith(prefix) or s == VALIDATION[0] else s
            for f, s in zip(files, sides, strict=True)
        ]
    return whole.by_split(sides)


def _read(
    path: Path, finder: Finder, options: DataOptions, is_for_labels: bool, remarks: _Remarks
) -> tuple[dict[str, int], dict[str, str | None], dict[str, int], Meaning]:
    """Read each file's label, and its split and its group if columns give them."""
    is_json = path.suffix.lower() in JSON_TABLES
    table = read_json(path) if is_json else read_csv(path, finder, options)
    columns = _by_name(table)
    image, find = find_image_column(columns, finder, options, path)
    table.check_quotes(columns[image])
    cells = list(map(cell_text if is_json else str.strip, columns.pop(image)))
    files = _files(cells, table, find, remarks)
    found, lines = columns, table.lines
    if None in files:  # such rows, as a footer is, say nothing about the columns
        found = {name: list(compress(column, files)) for name, column in columns.items()}
        cells, lines = list(compress(cells, files)), list(compress(lines, files))
        files = list(filter(None, files))
    if not files:
        raise BadValue(f"the column {image} of {path} names no image")
    meaning = interpret(
        Columns(dict(found), len(files)), options, path, is_label_table=is_for_labels
    )
    if (label := meaning.label_column) is not None:
        table.check_quotes(columns[label])
        if (count := table.names.count(label)) > 1:
            raise BadValue(f"{path} has {count} columns named {label}: rename the others")
    if meaning.splits and finder.split_prefixes and find == finder.loosely:
        for row, split in enumerate(meaning.splits):
            if split and split != TRAIN:  # an id may start anew in its split's folder
                files[row] = finder.loosely(cells[row], split)
    labels = dict(zip(files, meaning.labels.places.tolist(), strict=True))
    splits = dict(zip(files, meaning.splits or (), strict=False))
    if len(labels) < len(files):
        _merge_repeats(
            zip(lines, cells, files, strict=True), labels, splits, meaning, remarks, path
        )
    return labels, splits, _groups(files, lines, meaning, path), meaning


def _groups(files: list[str], lines: Iterable[int], meaning: Meaning, path: Path) -> dict[str, int]:
    groups: dict[str, int] = {}
    keys = [] if meaning.groups is None else meaning.groups.tolist()
    for file, line, key in zip(files, lines, keys, strict=False):
        if key != NO_GROUP and groups.setdefault(file, key) != key:
            raise BadValue(f"line {line} of {path} puts {file} in a second group: give it one")
    return groups


def _by_name(table: Table) -> dict[str, list[Any]]:
    """The columns by name. Unnamed and repeated ones are named as pandas names them."""
    columns: dict[str, list[Any]] = {}
    for place, (name, column) in enumerate(zip(table.names, table.columns, strict=True)):
        name = name or f"Unnamed: {place}"
        columns[f"{name}.{place}" if name in columns else name] = column
    return columns


def _files(cells: list[str], table: Table, find: Find, remarks: _Remarks) -> list[Any]:
    files: list[str | None] = []
    for line, cell in zip(table.lines, cells, strict=True):
        try:
            files.append(file := find(cell))
        except Ambiguous as error:
            raise BadValue(f"line {line} of {table.path}: {error}") from None
        if file is None:
            remarks.add("rows whose image is missing", f"{cell[:80] or 'none'} in line {line}")
    return files


def _merge_repeats(
    rows: Iterable[tuple[int, str, str]],
    labels: dict[str, int],
    splits: dict[str, str | None],
    meaning: Meaning,
    remarks: _Remarks,
    path: Path,
) -> None:
    """Merge an image's rows. A later one may fill in blanks, and may not contradict."""
    places, classes, _ = meaning.labels
    seen, conflicts = set(), _Remarks()
    for row, (line, cell, file) in enumerate(rows):
        label, split = int(places[row]), meaning.splits[row] if meaning.splits else None
        if file in seen:
            remarks.add("repeated rows", f"{cell} in line {line}")
            if UNLABELLED not in (label, labels[file]) and label != labels[file]:
                example = f"{cell} is {classes[labels[file]]}, and {classes[label]} in line {line}"
                conflicts.add("repeated rows with another label", example)
            if split and splits[file] not in (None, split):
                example = f"{cell} is in {splits[file]}, and in {split} in line {line}"
                conflicts.add("repeated rows with another split", example)
            label, split = max(label, labels[file]), split or splits[file]
        seen.add(file)
        labels[file], splits[file] = label, split
    if conflicts.counts:
        raise BadValue(f"{path} has {conflicts}: give each image one class and one split")
