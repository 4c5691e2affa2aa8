"""Find the image file that a table's cell means."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from os.path import abspath, exists, isabs, isfile, join, normpath, samefile
from pathlib import Path
from urllib.parse import unquote

from recipes.data.images import prefix_of, some_of
from recipes.data.sources.folders import EXTENSIONS, FolderListing, split_folders
from recipes.data.sources.split_names import TRAIN
from toolkit.errors import BadValue

Find = Callable[[str], str | None]
Index = dict[str, str | list[str]]  # a list only for namesakes, as a million lists are large
_NONE: Index = {}
# Label Studio's addresses of a file that was uploaded, and of one in its local storage.
_UPLOAD = re.compile(r"(?:.*/)?upload/(?:\d+/)?[0-9a-f]{8}-(.+)")
_LOCAL_FILE = "/data/local-files/?d="
_EXTENSIONS = {extension[1:] for extension in EXTENSIONS}


class Ambiguous(BadValue):
    pass


class Finder:
    """Finds a table's images in `folders`; or, without any, wherever a path leads."""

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
        """A map from each path to itself, so that its text is kept only once."""
        return {path: path for listing in self.listings for path in listing.paths}

    def exactly(self, cell: str) -> str | None:
        """Find a path that starts from the folder, or from the table's if there is none."""
        cell = cell.replace("\\", os.sep)
        if self.is_confined:
            return self.paths.get(self._prefixes[0] + cell)
        path = normpath(cell) if isabs(cell) else self._beside_table + normpath(cell)
        return path if isfile(path) else None

    def loosely(self, cell: str, split: str = TRAIN) -> str | None:
        """Find an id without extension, a path from another folder, or another spelling.

        Ids may start anew in each split's folder, so of namesakes it takes that `split`'s.
        """
        if isinstance(plain_id := self._indices.get(1, _NONE).get(cell), str):
            return plain_id
        if not cell or (path := self.exactly(cell)):
            return path if cell else None
        cell = unquote(cell.partition(_LOCAL_FILE)[2]) or cell
        written = normpath(cell.replace("\\", "/"))
        parts = _folded(written).strip("/").split("/")
        # The end of a file's path, or else a longer path that ends in the whole of one.
        found = self._index(len(parts)).get("/".join(parts)) if len(parts) <= self._depth else None
        for start in range(1, len(parts)):
            found = found or self._index(None).get(_folded("/".join(parts[start:])))
        if not found and (upload := _UPLOAD.fullmatch(unquote(written))):
            found = self._uploads.get(_as_uploaded(upload[1]))
        candidates = [found] if isinstance(found, str) else found or []
        if len(parts) > 1 and exists(meant := join(self._beside_table, written)):
            same = abspath(meant)
            candidates = [c for c in candidates if abspath(c) == same or samefile(c, meant)][:1]
        return self._one_of(candidates, written, split) if candidates else None

    def _one_of(self, candidates: list[str], written: str, split: str) -> str:
        if len(candidates) > 1:
            ending, folders = os.sep + written, self.split_prefixes
            for prefer in (
                lambda path: path.endswith(ending),
                lambda path: path.rpartition(".")[0].endswith(ending),
                lambda path: path.startswith(folders.get(split) or folders.get(TRAIN, "")),
            ):
                candidates = list(filter(prefer, candidates)) or candidates
        if len(candidates) > 1:
            raise Ambiguous(f"{written} could be {some_of(candidates)}: give its whole path")
        return candidates[0]

    @cached_property
    def split_prefixes(self) -> dict[str, str]:
        return {split: prefix_of(path) for split, path in split_folders(self.folders[0]).items()}

    @cached_property
    def _uploads(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for path in self.paths:
            index[_as_uploaded(path.rpartition(os.sep)[2])].append(path)
        return index

    @cached_property
    def _depth(self) -> int:
        return max(listing.depth for listing in self.listings)

    def _index(self, parts: int | None) -> Index:
        """An index of the paths by their last `parts` parts, or by all."""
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


def names_an_image(find: Find, cell: str) -> bool:
    with suppress(Ambiguous):
        return find(cell.strip()) is not None
    return True


def _as_uploaded(name: str) -> str:
    """A name as Label Studio stores it: with underscores for spaces, and no other signs."""
    return _folded(re.sub(r"[^-\w.]", "", unicodedata.normalize("NFC", name).replace(" ", "_")))


def _folded(name: str) -> str:
    """Strip what spreadsheets and systems change: extension, case, and a number's zeros."""
    name = name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()
    stem, _, extension = name.rpartition(".")
    if extension in _EXTENSIONS or (extension == "0" and stem.isdigit()):
        name = stem
    return name.lstrip("0") or "0" if name.isdigit() else name
