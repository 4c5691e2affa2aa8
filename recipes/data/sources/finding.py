"""From a table's cell to the image file that it means."""

import os
import unicodedata
from collections.abc import Sequence
from functools import cached_property
from os.path import abspath, exists, isabs, isfile, join, normpath, samefile
from pathlib import Path

from recipes.data.images import prefix_of, some_of
from recipes.data.sources.folders import EXTENSIONS, FolderListing, training_folder
from toolkit.errors import BadValue

Index = dict[str, str | list[str]]  # a list only for namesakes, as a million lists are large
_NONE: Index = {}
_EXTENSIONS = {extension[1:] for extension in EXTENSIONS}


class Ambiguous(BadValue):
    pass


class Finder:
    """Among the images in `folders`; or, without any, wherever a path from the table leads."""

    def __init__(self, table: Path, folders: Sequence[Path] = ()) -> None:
        self.is_confined = bool(folders)
        self.folders = list(folders) or [table.parent]
        self._beside_table = prefix_of(table.parent)
        self._prefixes = list(map(prefix_of, self.folders))
        self._indices: dict[int, Index] = {}

    @cached_property
    def listings(self) -> list[FolderListing]:
        return list(map(FolderListing, self.folders))

    @cached_property
    def paths(self) -> dict[str, str]:
        """Each to itself, so that its text is kept only once."""
        return {path: path for listing in self.listings for path in listing.paths}

    def exactly(self, cell: str) -> str | None:
        """For a path from the folder, or from the table's if there is none."""
        cell = cell.replace("\\", os.sep)
        if self.is_confined:
            return self.paths.get(self._prefixes[0] + cell)
        path = normpath(cell) if isabs(cell) else self._beside_table + normpath(cell)
        return path if isfile(path) else None

    def loosely(self, cell: str) -> str | None:
        """Also for an id without extension, a path from another folder, or another spelling."""
        if isinstance(plain_id := self._indices.get(1, _NONE).get(cell), str):
            return plain_id
        if not cell or (path := self.exactly(cell)):
            return path if cell else None
        written = normpath(cell.replace("\\", "/"))
        parts = _folded(written).strip("/").split("/")
        # The end of a file's path, or else a longer path that ends in the whole of one.
        found = self._index(len(parts)).get("/".join(parts)) if len(parts) <= self._depth else None
        for start in range(1, len(parts)):
            found = found or self._index(None).get(_folded("/".join(parts[start:])))
        candidates = [found] if isinstance(found, str) else found or []
        if len(parts) > 1 and exists(meant := join(self._beside_table, written)):
            same = abspath(meant)
            candidates = [c for c in candidates if abspath(c) == same or samefile(c, meant)][:1]
        return self._one_of(candidates, written) if candidates else None

    def _one_of(self, candidates: list[str], written: str) -> str:
        if len(candidates) > 1:
            ending = os.sep + written
            for prefer in (
                lambda path: path.endswith(ending),
                lambda path: path.rpartition(".")[0].endswith(ending),
                lambda path: path.startswith(self._training),  # ids may start anew in test/
            ):
                candidates = list(filter(prefer, candidates)) or candidates
        if len(candidates) > 1:
            raise Ambiguous(f"{written} could be {some_of(candidates)}: give its whole path")
        return candidates[0]

    @cached_property
    def _training(self) -> str:
        return prefix_of(training_folder(self.folders[0]))

    @cached_property
    def _depth(self) -> int:
        return max(listing.depth for listing in self.listings)

    def _index(self, parts: int | None) -> Index:
        """By the last so many parts of each path, or by all."""
        parts = parts or self._depth
        if parts not in self._indices:
            index = self._indices[parts] = {}
            for listing, prefix in zip(self.listings, self._prefixes, strict=True):
                for path in listing.paths:
                    if parts == 1:
                        key = _folded(path.rpartition(os.sep)[2])
                    else:
                        key = _folded("/".join(path[len(prefix) :].split(os.sep)[-parts:]))
                    if isinstance(first := index.setdefault(key, path), list):
                        first.append(path)
                    elif first is not path:
                        index[key] = [first, path]
        return self._indices[parts]


def _folded(name: str) -> str:
    """Without what spreadsheets and systems change: extension, case, and a number's zeros."""
    name = name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()
    stem, _, extension = name.rpartition(".")
    if extension in _EXTENSIONS or (extension == "0" and stem.isdigit()):
        name = stem
    return name.lstrip("0") or "0" if name.isdigit() else name
