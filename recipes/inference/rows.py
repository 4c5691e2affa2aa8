"""Rows of numbers on disk, each under a key, in a file that any kill leaves usable."""

import hashlib
import os
import shutil
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from toolkit.errors import FileProblem
from toolkit.support.files import errors_naming

Keys = NDArray[np.uint64]
Places = NDArray[np.int64]
NO_KEY, ABSENT = 0, -1
_SCANNED_AT_ONCE = 1 << 22  # bytes


def key_of(parts: Iterable[Any]) -> int:
    """64 bits for some bytes, arrays or texts."""
    digest = hashlib.blake2b(digest_size=8)
    for part in parts:
        digest.update(ascii(part).encode() if isinstance(part, str) else part)
    return int.from_bytes(digest.digest())


@dataclass(frozen=True)
class Index:
    """Where a file's rows were when it was read."""

    keys: Keys  # in order
    places: Places

    def find(self, keys: Keys) -> Places:
        if not len(self.keys):
            return np.full(len(keys), ABSENT)
        nearest = self.keys.searchsorted(keys).clip(max=len(self.keys) - 1)
        return np.where(self.keys[nearest] == keys, self.places[nearest], ABSENT)


class RowFile:
    """Records of one length are only ever appended, by any number of processes.

    Each has a checksum, so one that is torn or damaged counts as absent. Rows are read from the
    file each time, and take no memory in between.
    """

    def __init__(self, path: Path, width: int, known_as: Path | None = None) -> None:
        self.path, self.width, self.known_as = path, width, known_as or path
        self.record = np.dtype([("key", "<u8"), ("values", "<f4", (width,)), ("checksum", "<u4")])

    @property
    def lock_path(self) -> Path:
        return self.path.with_suffix(".lock")

    def __len__(self) -> int:
        return self.path.stat().st_size // self.record.itemsize if self.path.exists() else 0

    def index(self) -> Index:
        keys, sound = [np.zeros(0, np.uint64)], [np.zeros(0, bool)]
        count = _SCANNED_AT_ONCE // self.record.itemsize + 1
        if self.path.exists():
            with self.path.open("rb") as file:
                while len(records := np.fromfile(file, self.record, count)):
                    keys.append(records["key"].copy())
                    sound.append(records["checksum"] == _checksums(records))
                    if len(records) < count:  # what another process adds now may be out of step
                        break
        every_key, places = np.concatenate(keys), np.flatnonzero(np.concatenate(sound))
        places = places[every_key[places].argsort(kind="stable")]
        return Index(every_key[places], places)

    def append(self, keys: Keys, values: NDArray[np.float32]) -> None:
        records = np.zeros(len(keys), self.record)
        records["key"], records["values"] = keys, values
        records["checksum"] = _checksums(records)
        with errors_naming(self.known_as), FileLock(self.lock_path):
            self.path.touch()
            os.truncate(self.path, whole := len(self) * self.record.itemsize)  # after a kill
            try:
                with self.path.open("ab") as file:
                    file.write(records.tobytes())
            except OSError:
                os.truncate(self.path, whole)  # so that a full disk has its last room back
                raise

    def read(self, places: Places) -> NDArray[np.float32]:
        values = np.empty((len(places), self.width), np.float32)
        with self.path.open("rb", buffering=0) as file:
            for row, place in zip(values, places.tolist(), strict=True):
                file.seek(place * self.record.itemsize)
                row[:] = np.frombuffer(file.read(self.record.itemsize), self.record)["values"]
        return values

    def check_room(self, rows: int) -> None:
        size, disk = rows * self.record.itemsize, shutil.disk_usage(self.path.parent)
        if disk.total and disk.free < size:  # some network disks report no size
            raise FileProblem(
                f"{self.known_as} needs {size:,} bytes, and its disk has {disk.free:,} free"
            )


def _checksums(records: NDArray[Any]) -> NDArray[np.uint32]:
    contents = records.view(np.uint8).reshape(len(records), records.itemsize)
    return np.array([zlib.crc32(content[:-4].data) for content in contents], np.uint32)
