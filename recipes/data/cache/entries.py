"""A cache's entries for some keys: find them, read them and add those that it lacks."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recipes.data.cache import records
from recipes.data.cache.folder import Cache
from recipes.support.rank_zero import rank_zero_warn

Keys = NDArray[np.uint64]
Rows = Sequence[int] | NDArray[np.int64]
NO_KEY = 0
_PLACE = np.dtype([("key", "u8"), ("start", "i8"), ("size", "i8"), ("pack", "i4")])


def key_of(parts: Iterable[Any]) -> int:
    """A 64-bit hash of some bytes, arrays or texts."""
    digest = hashlib.blake2b(digest_size=8)
    for part in parts:
        digest.update(ascii(part).encode() if isinstance(part, str) else part)
    return int.from_bytes(digest.digest())


class Entries:
    """Cached values by row. With `settings`, a row's key must cover all that it depends on."""

    def __init__(self, cache: Cache, settings: Iterable[Any], keys: Keys) -> None:
        self.cache, self.kind, self.keys = cache, f"{key_of(settings):016x}", keys
        self._find()

    def _find(self) -> None:
        self._packs = list(self.cache.packs(self.kind))
        self._own_pack_bytes: int | None = None  # of the last pack, if this is its writer
        index = np.concatenate([np.zeros(1, _PLACE), *map(self._scan, range(len(self._packs)))])
        self._index = index[index["key"].argsort(kind="stable")]
        self._places = self._look_up(self.keys)
        wanted = self._places["pack"][self._places["size"] > 0]
        used, held = (
            np.bincount(p, minlength=len(self._packs)) for p in (wanted, index["pack"][1:])
        )
        self.cache.keep([name for n, name in enumerate(self._packs) if 2 * used[n] >= held[n] > 0])

    def _scan(self, pack: int) -> NDArray[Any]:
        with suppress(OSError), (self.cache.folder / self._packs[pack]).open("rb") as file:
            return np.fromiter(((*place, pack) for place in records.scan(file)), _PLACE)
        return np.zeros(0, _PLACE)

    def _look_up(self, keys: Keys) -> NDArray[Any]:
        """The place of each key's newest record, with a size of 0 if it has none."""
        places = self._index[self._index["key"].searchsorted(keys, side="right") - 1]
        places["size"][(places["key"] != keys) | (keys == NO_KEY)] = 0
        return places

    def set_keys(self, rows: Rows, keys: Keys) -> None:
        """Give keys to rows that had NO_KEY."""
        self.keys[rows], self._places[rows] = keys, self._look_up(keys)

    def lacking(self, rows: Rows) -> NDArray[np.int64]:
        return np.asarray(rows, np.int64)[self._places["size"][rows] == 0]

    @contextmanager
    def filling(self, shard: int = 0) -> Iterator[None]:
        """Lock a shard while many rows are added. Each process must give its own shard."""
        self.cache.problem = None
        self.cache.trim()
        with self.cache.write_lock(self.kind, shard):
            self._find()
            yield
        self.cache.trim()  # writers that add at the same moment may pass the limit

    def warn_if_full(self, what: str, rows: Rows) -> None:
        if problem := self.cache.problem:
            held = len(rows) - len(self.lacking(rows))
            rank_zero_warn(
                f"{self.cache.folder} holds {held:,} of {len(rows):,} {what} ({problem}). The "
                "rest are made anew at every use, which is slow"
            )

    def add(self, rows: Rows, values: Iterable[NDArray]) -> bool:
        """Whether they were kept. If not, the cache's `problem` says why."""
        encoded = list(map(records.encode, self.keys[rows].tolist(), values))
        sizes = np.array([len(record) for record in encoded], np.int64)
        try:
            self.cache.create()
            if not encoded or not self.cache.make_room(int(sizes.sum())):
                return not encoded
            start = self._append(encoded)
        except OSError as error:
            self.cache.problem = error.strerror or str(error)
            return False
        places = self._places
        places["start"][rows], places["size"][rows] = start + sizes.cumsum() - sizes, sizes
        places["pack"][rows] = len(self._packs) - 1
        return True

    def _append(self, encoded: list[NDArray[np.uint8]]) -> int:
        """Append records to this writer's pack, or to a new one if that is full or changed."""
        start, self._own_pack_bytes = self._own_pack_bytes, None
        if start is None or start >= self.cache.pack_bytes or start != self._size_of_last_pack():
            self._packs.append(self.cache.new_pack(self.kind))
            start = 0
        path = self.cache.folder / self._packs[-1]
        try:
            with path.open("ab" if start else "xb") as file:
                file.writelines(record.data for record in encoded)
        except OSError:
            with suppress(OSError):
                os.truncate(path, start)  # so that a full disk has its last room back
            raise
        self._own_pack_bytes = start + sum(map(len, encoded))
        return start

    def _size_of_last_pack(self) -> int | None:
        with suppress(OSError):
            return (self.cache.folder / self._packs[-1]).lstat().st_size
        return None

    def read(self, rows: Rows) -> list[NDArray | None]:
        """Read rows, with None for one that is absent or damaged. A damaged pack is removed."""
        values: list[NDArray | None] = [None] * len(rows)
        wanted = zip(self._places[rows].tolist(), self.keys[rows].tolist(), strict=True)
        held = sorted(
            (pack, start, size, key, position)
            for position, ((_, start, size, pack), key) in enumerate(wanted)
            if size
        )
        for pack, places in groupby(held, key=lambda place: place[0]):
            name = self._packs[pack]
            with suppress(OSError), (self.cache.folder / name).open("rb", buffering=0) as file:
                for _, start, size, key, position in places:
                    values[position] = records.read(file, start, size, key)
                    if values[position] is None:
                        self.cache.remove(name)
        return values
