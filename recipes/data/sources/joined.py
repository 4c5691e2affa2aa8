"""Several sources, one after another."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from recipes.data.cache import Cache
from recipes.data.formats.picture import Picture
from recipes.data.images import UNLABELLED, Images, Source
from recipes.data.sources.columns import Columns
from recipes.support.paths import file_stamp
from toolkit.errors import BadValue


class ShardFile(NamedTuple):
    """A shard's file, as it was when it was listed."""

    path: Path
    stamp: str
    size: int

    @classmethod
    def of(cls, path: Path) -> "ShardFile":
        return cls(path, file_stamp(path), path.stat().st_size)

    def position(self, number: int) -> str:
        return f"{self.path} row {number}"

    def open(self) -> BinaryIO:
        if self.path.stat().st_size != self.size:
            raise BadValue(f"{self.path} has changed since it was listed")
        return self.path.open("rb")


class Shard(NamedTuple):
    source: Source
    columns: Columns
    paths: Sequence[str]  # each row's, or ""


@dataclass(frozen=True)
class Joined(Source):
    noun = "row"
    sources: Sequence[Source]
    starts: Sequence[int]
    titles: Sequence[str] = ()  # with them, a name also says where the image is

    @property
    def suits_workers(self) -> bool:
        return all(source.suits_workers for source in self.sources)

    @property
    def has_unique_paths(self) -> bool:
        return all(source.has_unique_paths for source in self.sources)

    def _find(self, number: int) -> tuple[int, Source, int]:
        place = bisect_right(self.starts, number) - 1
        return place, self.sources[place], number - self.starts[place]

    def position(self, number: int) -> str:
        _, source, number = self._find(number)
        return source.position(number)

    def name(self, number: int) -> str:
        place, source, number = self._find(number)
        if not self.titles:
            return source.name(number)
        parts = self.titles[place], source.position(number), source.name(number)
        return " ".join(filter(None, dict.fromkeys(parts)))

    def stamp(self, number: int) -> str | None:
        _, source, number = self._find(number)
        return source.stamp(number)

    def read(self, number: int, min_side: int | None, seed: int) -> Picture:
        _, source, number = self._find(number)
        return source.read(number, min_side, seed)

    def for_random_access(self, cache: Cache) -> Source:
        return replace(self, sources=[source.for_random_access(cache) for source in self.sources])


def each_with_its_own_name(sets: Mapping[str, Images]) -> Images:
    """Join these splits' images, without labels and with a distinct name for each."""
    starts = [0, *accumulate(int(images.numbers.max()) + 1 for images in sets.values())]
    numbers = np.concatenate(
        [images.numbers + start for images, start in zip(sets.values(), starts, strict=False)]
    )
    source = Joined([images.source for images in sets.values()], starts[:-1])
    names = np.fromiter(map(hash, map(source.name, numbers.tolist())), np.int64)
    if len(np.unique(names)) < len(names):
        source = replace(source, titles=list(sets) if len(sets) > 1 else [""])
    return replace(Images.of(source, np.full(len(numbers), UNLABELLED)), numbers=numbers)
