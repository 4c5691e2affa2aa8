"""A CSV as people save it: find its separator, its header and its columns, and read its rows."""

import csv
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path

from recipes.data.images import some_of
from recipes.data.sources.finding import Ambiguous, Finder
from recipes.data.sources.folders import EXTENSIONS
from recipes.data.sources.part import (
    IMAGE_NAMES,
    LABEL_NAMES,
    TRAINING,
    VALIDATION,
    label_column,
    named_column,
    plain_name,
    unclear_labels,
    usual_image_place,
)
from recipes.support.data_options import DataOptions, option
from toolkit.errors import BadValue

_SEPARATORS = ",;\t|"
_SPLIT_NAMES = ("split", "set", "subset")
_NOT_LABELS = {*IMAGE_NAMES, "unnamed0", "index"} - {"name"}
_HEADS = (200, 20_000)  # rows in which to look for images

Find = Callable[[str], str | None]
Line = tuple[int, list[str]]


@dataclass(frozen=True)
class Table:
    path: Path
    separator: str
    header_line: int  # 0 if it has none
    names: list[str]
    image: int
    label: int | None
    split: int | None
    find: Find

    def rows(self) -> Iterator[tuple[int, str, str, str]]:
        """Each one's line, and its cells for the image, the label and the split."""
        width, image = len(self.names), self.image
        label, split = (width if place is None else place for place in (self.label, self.split))
        blanks = [""] * width
        for line, cells in _lines(self.path, self.separator):
            if line <= self.header_line:
                continue
            if len(cells) > width and any(map(str.strip, cells[width:])):
                raise BadValue(
                    f"line {line} of {self.path} has more cells than its {width} columns: put "
                    f"quotes around a value with {self.separator!r} in it"
                )
            cells += blanks
            cell, text = cells[image], cells[label]
            if ("\n" in cell or "\n" in text) and self.separator in cell + text:
                raise BadValue(f"{self.path} has an unclosed quote before line {line}")
            if cell != self.names[image]:  # as where tables were joined
                yield line, cell.strip(), text, cells[split]


def open_table(path: Path, finder: Finder, options: DataOptions) -> Table:
    separator, head, matches, find = _layout(path, finder)
    known = {*IMAGE_NAMES, *LABEL_NAMES}
    known |= {plain_name(name) for name in (options.image_column, options.label_column) if name}
    first = _first_with_an_image(head, find, known)
    width = max(len(cells) for _, cells in head[first:])
    line, header = _header(head[:first], head[first:], known)
    numbered = [str(place + 1) for place in range(width)]
    names = [" ".join(name.split()) for name in header] or numbered
    if options.image_column is None:
        image = _image_column(names, matches, path)
    else:
        image = names.index(named_column(names, options.image_column, "image_column", path))
    columns = list(zip_longest(*(cells for _, cells in head[first:]), fillvalue=""))
    others = {name: place for place, name in enumerate(names) if place != image}
    split = next((others[n] for n in others if _is_split(n, columns[others[n] :][:1])), None)
    others = {name: place for name, place in others.items() if place != split}
    label = label_column(list(others), options, path)
    if label is None and options.labelled is not False:
        # pandas writes its index as a first column without a name.
        rest = [name for name in others if name and plain_name(name) not in _NOT_LABELS]
        if len(rest) > 1:
            raise unclear_labels(rest, path)
        label = rest[0] if rest else None
    if label is not None and names.count(label) > 1:
        raise BadValue(f"{path} has {names.count(label)} columns named {label}: rename the others")
    start = line or _first_row(head, first) - 1
    return Table(path, separator, start, names, image, others.get(label), split, find)


def _lines(path: Path, separator: str) -> Iterator[Line]:
    """Those that are not blank."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(file, delimiter=separator, skipinitialspace=True)
        try:
            for cells in reader:
                if "".join(cells).strip():
                    yield reader.line_num, cells
        except UnicodeDecodeError:
            raise BadValue(f"{path} is not text in UTF-8: save it as CSV UTF-8") from None
        except csv.Error as error:
            raise BadValue(f"{path} is no CSV, near line {reader.line_num}: {error}") from None


def _layout(path: Path, finder: Finder) -> tuple[str, list[Line], list[int], Find]:
    """The separator is the one with which a column names the most images."""
    for length in _HEADS:
        heads = {mark: list(islice(_lines(path, mark), length)) for mark in _SEPARATORS}
        for find in (finder.exactly, finder.loosely):
            counts = {mark: _matches(head, find) for mark, head in heads.items()}
            best = max(counts, key=lambda mark: max(counts[mark], default=0))
            if any(counts[best]):
                # To search the table's own folder, which may be anything, is the last resort.
                return (
                    best,
                    heads[best],
                    counts[best],
                    finder.loosely if finder.is_confined else find,
                )
    start = [",".join(cells)[:80] for _, cells in heads[","][:3]]
    raise BadValue(
        f"no column of {path} names an image in {finder.folders[0]}"
        + (f"; it begins {some_of(list(map(repr, start)))}" if start else ": it is empty")
        + f". Give the images' folder as {option('root')} and the table as {option('labels')}"
    )


def _matches(head: list[Line], find: Find) -> list[int]:
    """For each column, how many of its different values name an image."""
    columns = zip_longest(*(cells for _, cells in head), fillvalue="")
    return [sum(_finds(find, cell) for cell in set(column)) for column in columns]


def _finds(find: Find, cell: str) -> bool:
    with suppress(Ambiguous):
        return find(cell.strip()) is not None
    return True


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _first_with_an_image(head: list[Line], find: Find, known: set[str]) -> int:
    """A column's name is no id, even where there is an image.png."""
    for place, (_, cells) in enumerate(head):
        if any(plain_name(cell) not in known and _finds(find, cell) for cell in cells):
            return place
    return 0


def _header(above: list[Line], data: list[Line], known: set[str]) -> Line:
    """Among titles, notes and rows whose files are missing."""
    width = min(max(_filled(cells) for _, cells in data), 2)
    values = {pair for _, cells in data for pair in enumerate(cells) if pair[1]}
    rows = [
        (line, cells)
        for line, cells in above
        if _filled(cells) >= width
        and not any(c.strip().lower().endswith(EXTENSIONS) for c in cells)
    ]
    named = [row for row in rows if known.intersection(map(plain_name, row[1]))]
    unlike_data = [row for row in rows if values.isdisjoint(enumerate(row[1]))]
    in_words = [row for row in unlike_data if not any(map(str.isdigit, "".join(row[1])))]
    return (named or in_words or unlike_data or [(0, [])])[-1]


def _first_row(head: list[Line], first: int) -> int:
    """The line of a table without a header: a title has fewer cells than a row."""
    return next(line for line, cells in head if _filled(cells) >= _filled(head[first][1]))


def _image_column(names: list[str], matches: list[int], path: Path) -> int:
    """Row numbers and labels can look like ids too, so a usual name counts for more."""
    counts = dict(zip(range(len(names)), matches, strict=False))
    likely = [place for place, count in counts.items() if count > max(matches) / 2]
    if (usual := usual_image_place([names[place] for place in likely])) is not None:
        return likely[usual]
    likely = [p for p in likely if names[p] and plain_name(names[p]) not in LABEL_NAMES] or likely
    if len(likely) != 1:
        raise BadValue(
            f"cannot tell which column of {path} names the images: set {option('image_column')} "
            f"to one of {some_of([names[place] for place in likely] or names)}"
        )
    return likely[0]


def _is_split(name: str, column: list[tuple[str, ...]]) -> bool:
    values = {cell.strip().lower() for cells in column for cell in cells}
    return plain_name(name) in _SPLIT_NAMES and bool(values & {*TRAINING, *VALIDATION})
