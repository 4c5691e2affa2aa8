"""A CSV as people save it: find its separator and its header, and read its columns."""

import csv
import sys
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import dropwhile, islice, zip_longest
from pathlib import Path
from typing import Any

from recipes.data.images import some_of
from recipes.data.sources.columns import IMAGE_NAMES, LABEL_NAMES, plain_name
from recipes.data.sources.finding import Find, Finder, names_an_image
from recipes.data.sources.folders import EXTENSIONS
from recipes.support.data_options import DataOptions, option
from toolkit.errors import BadValue

_SEPARATORS = ",;\t|"
HEADS = (200, 20_000)  # rows in which to look for images
_AT_ONCE = 256  # rows: more would keep Python's garbage collector busy

Line = tuple[int, list[str]]


@dataclass(frozen=True)
class Table:
    path: Path
    names: list[str]
    columns: list[list[Any]]
    lines: Sequence[int]  # each row's in the file
    separator: str | None = None

    def check_quotes(self, cells: Sequence[Any]) -> None:
        """Refuse line breaks in a column that can have none: an unclosed quote swallows rows."""
        if self.separator and "\n" in "".join(cells):
            for line, cell in zip(self.lines, cells, strict=True):
                if "\n" in cell and self.separator in cell:
                    raise BadValue(f"{self.path} has an unclosed quote before line {line}")


def read_csv(path: Path, finder: Finder, options: DataOptions) -> Table:
    separator, head, find = _layout(path, finder)
    known = {*IMAGE_NAMES, *LABEL_NAMES}
    known |= {plain_name(name) for name in (options.image_column, options.label_column) if name}
    first = _first_with_an_image(head, find, known)
    line, header = _header(head[:first], head[first:], known)
    width = len(header) or max(len(cells) for _, cells in head[first:])
    names = [" ".join(name.split()) for name in header] or [str(n + 1) for n in range(width)]
    start = line or _first_row(head, first) - 1
    rows = dropwhile(lambda row: row[0] <= start, _lines(path, separator))
    table = Table(path, names, [[] for _ in names], lines := array("q"), separator)
    # A header comes again where tables were joined.
    while some := list(islice((row for row in rows if row[1] != header), _AT_ONCE)):
        numbers, cells = zip(*some, strict=True)
        lines.extend(numbers)
        columns = list(zip_longest(*cells, [""] * width, fillvalue=""))
        for column, more in zip(table.columns, columns, strict=False):
            column += map(sys.intern, more[:-1]) if len(set(more)) < _AT_ONCE else more[:-1]
        if len(columns) > width and (wide := [n for n, row in some if _filled(row[width:])]):
            raise BadValue(
                f"line {wide[0]} of {path} has more cells than its {width} columns: put quotes "
                f"around a value with {separator!r} in it"
            )
    return table


def _lines(path: Path, separator: str) -> Iterator[Line]:
    """Yield the rows that are not blank, with their line numbers."""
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


def _layout(path: Path, finder: Finder) -> tuple[str, list[Line], Find]:
    """Find the layout. The separator is the one with which a column names the most images."""
    for length in HEADS:
        heads = {mark: list(islice(_lines(path, mark), length)) for mark in _SEPARATORS}
        for find in (finder.exactly, finder.loosely):
            counts = {mark: _most_matches(head, find) for mark, head in heads.items()}
            if counts[best := max(counts, key=counts.__getitem__)]:
                return best, heads[best], finder.loosely if finder.is_confined else find
    start = [",".join(cells)[:80] for _, cells in heads[","][:3]]
    raise BadValue(
        f"no column of {path} names an image in {finder.folders[0]}"
        + (f"; it begins {some_of(list(map(repr, start)))}" if start else ": it is empty")
        + f". Give the images' folder as {option('root')} and the table as {option('labels')}"
    )


def _most_matches(head: list[Line], find: Find) -> int:
    columns = zip_longest(*(cells for _, cells in head), fillvalue="")
    return max((sum(names_an_image(find, c) for c in set(column)) for column in columns), default=0)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _first_with_an_image(head: list[Line], find: Find, known: set[str]) -> int:
    """Find the first row that names an image. A header does not, even beside an image.png."""
    for place, (_, cells) in enumerate(head):
        if any(plain_name(cell) not in known and names_an_image(find, cell) for cell in cells):
            return place
    return 0


def _header(above: list[Line], data: list[Line], known: set[str]) -> Line:
    """Find the header among the titles, notes and rows of missing files above the data."""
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
    candidates = named or in_words or unlike_data
    return candidates[-1] if candidates else (0, [])


def _first_row(head: list[Line], first: int) -> int:
    """The first line of a table without a header: a title has fewer cells than a row."""
    return next(line for line, cells in head if _filled(cells) >= _filled(head[first][1]))
