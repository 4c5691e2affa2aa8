"""Find the column of a table that names the images."""

import re
from pathlib import Path
from typing import Any

from recipes.data.images import some_of
from recipes.data.sources.columns import (
    LABEL_NAMES,
    named_column,
    plain_name,
    unclear_images,
    usual_image_column,
)
from recipes.data.sources.csv_file import HEADS
from recipes.data.sources.finding import Find, Finder, names_an_image
from recipes.data.sources.folders import EXTENSIONS
from recipes.support.data_options import DataOptions, option
from toolkit.errors import BadValue

_BARE_NUMBER = re.compile(r"\s*\d+(\.0)?\s*")


def cell_text(cell: Any) -> str:
    return "" if cell is None else str(cell).strip()


def find_image_column(
    columns: dict[str, list[Any]], finder: Finder, options: DataOptions, path: Path
) -> tuple[str, Find]:
    if options.image_column is not None:
        image = named_column(list(columns), options.image_column, "image_column", path)
        columns = {image: columns[image]}
    for length in HEADS:
        heads = {
            name: set(map(cell_text, cells[:length])) - {""} for name, cells in columns.items()
        }
        for find in (finder.exactly, finder.loosely):
            counts = {n: sum(names_an_image(find, c) for c in head) for n, head in heads.items()}
            if any(counts.values()):
                # To search the table's own folder, which may be anything, is the last resort.
                find = finder.loosely if finder.is_confined else find
                return _likeliest(heads, counts, path), find
    raise BadValue(f"none of the columns {some_of(list(columns))} of {path} names an image")


def _likeliest(heads: dict[str, set[str]], counts: dict[str, int], path: Path) -> str:
    """The likeliest column of images. Bare numbers come last, as labels can look like ids."""
    likely = [name for name, count in counts.items() if count > max(counts.values()) / 2]
    named = [n for n in likely if plain_name(n) not in LABEL_NAMES and not n.startswith("Unnamed")]
    likely = named or likely
    if in_words := [name for name in likely if not all(map(_BARE_NUMBER.fullmatch, heads[name]))]:
        likely = in_words
    elif files := [
        n for n, head in heads.items() if any(c.lower().endswith(EXTENSIONS) for c in head)
    ]:
        raise BadValue(
            f"the column {files[0]} of {path} names files that are not there, such as "
            f"{min(heads[files[0]]):.80}. If the numbers in {likely[0]} are the images' names, "
            f"set {option('image_column')} to that"
        )
    usual = usual_image_column(likely)
    if len(likely) > 1 and (usual is None or (not in_words and plain_name(usual) == "id")):
        raise unclear_images(likely, path)
    return usual or likely[0]
