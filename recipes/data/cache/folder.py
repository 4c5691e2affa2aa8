"""A cache's folder: its pack files, the limit on their size, and the lock for filling it."""

import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import torch
from filelock import FileLock, Timeout

from recipes.support.data_options import option
from recipes.support.paths import local_path
from recipes.support.rank_zero import rank_zero_info
from toolkit.errors import BadValue

CACHE_FOLDER, DEFAULT_CACHE_GB = "layerwise-cache", 50.0
_MAX_PACK_BYTES = 1 << 28
_LEFT_FREE = 1 << 28  # bytes of the disk, for checkpoints
_PATIENCE_SECONDS = 15


class Cache:
    """A folder of pack files. It removes only its own, and the least recently used first.

    Args:
        folder: The cache's folder, which need not exist.
        max_bytes: The limit for all packs together. Without it, they may fill the disk.
        prefix: The prefix of the packs' names.
    """

    def __init__(self, folder: Path, max_bytes: int | None = None, prefix: str = "") -> None:
        self.folder, self.max_bytes, self.prefix = folder, max_bytes, prefix
        self.pack_bytes = min(_MAX_PACK_BYTES, (max_bytes or 2**40) // 32)
        self.reserved = 0  # bytes, for values that come later and cost more
        self.problem: str | None = None  # why the last values were not kept
        self._spare: set[str] | None = None  # packs that were there first, and are not needed
        self._pattern = re.compile(rf"{re.escape(prefix)}[0-9a-f]{{16}}-[0-9a-f]{{16}}\.pack")

    @classmethod
    def below(cls, parent: str | Path | None, gigabytes: float) -> Self:
        """The cache in `parent`, or else beside torch's downloads, which TORCH_HOME moves."""
        parent = local_path(parent, "a cache") if parent else Path(torch.hub.get_dir()).parent
        return cls(parent / CACHE_FOLDER, round(gigabytes * 1e9))

    def create(self) -> None:
        """Make the folder for its owner alone, as it may hold pictures. One that exists stays."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)

    @property
    def is_used(self) -> bool:
        return self._spare is not None

    def packs(self, kind: str = "") -> dict[str, os.stat_result]:
        """The pack files of a kind by their names, the oldest first."""
        found = {}
        with suppress(OSError), os.scandir(self.folder) as entries:
            for entry in entries:
                name = entry.name
                if name.startswith(self.prefix + kind) and self._pattern.fullmatch(name):
                    with suppress(OSError):
                        if entry.is_file(follow_symlinks=False):
                            found[name] = entry.stat(follow_symlinks=False)
        return dict(sorted(found.items(), key=lambda item: item[1].st_mtime_ns))

    def used_bytes(self, kind: str = "") -> int:
        return sum(status.st_size for status in self.packs(kind).values())

    def new_pack(self, kind: str) -> str:
        return f"{self.prefix}{kind}-{secrets.token_hex(8)}.pack"

    def keep(self, packs: list[str]) -> None:
        """Protect these packs from eviction, and any that appear after the first call."""
        if self.folder.name == CACHE_FOLDER and self.folder.is_symlink():
            raise BadValue(f"{self.folder} is a link: remove it, or set {option('cache_dir')}")
        self._spare = set(self.packs()) if self._spare is None else self._spare
        self._spare.difference_update(packs)
        for name in packs:
            with suppress(OSError):
                os.utime(self.folder / name)

    def remove(self, pack: str) -> None:
        with suppress(OSError):
            (self.folder / pack).unlink()

    def make_room(self, size: int) -> bool:
        """Evict packs that this run does not need. If that is not enough, `problem` says why."""
        if self.max_bytes is None:
            return True
        if not self._evict(self.max_bytes - size, only_spare=True):
            self.problem = f"{option('cache_gb')} is {self.max_bytes / 1e9:g}"
        elif (disk := shutil.disk_usage(self.folder)).total:  # some disks report no size
            self.problem = "its disk is nearly full" if disk.free < size + _LEFT_FREE else None
        return self.problem is None

    def trim(self) -> None:
        """Shrink the cache to its limit, which may have been lowered. Needed packs go last."""
        if self.max_bytes is not None:
            self._evict(self.max_bytes, only_spare=False)

    def _evict(self, limit: int, only_spare: bool) -> bool:
        packs, spare = self.packs(), self._spare or set()
        excess = sum(status.st_size for status in packs.values()) + self.reserved - limit
        needed = [] if only_spare else [name for name in packs if name not in spare]
        for name in [*filter(spare.__contains__, packs), *needed]:
            if excess > 0:
                self.remove(name)
                excess -= packs[name].st_size
        return excess <= 0

    @contextmanager
    def write_lock(self, kind: str, shard: int) -> Iterator[None]:
        """Wait for another process that adds the same, but only while it makes progress.

        The lock only saves work, so one that cannot be had is passed over.
        """
        lock = FileLock(self.folder / f"{self.prefix}{kind}-{shard}.lock")
        size, has_waited = None, False
        while not lock.is_locked and size != (size := self.used_bytes(kind)):
            try:
                self.create()  # or the lock would, for all to read
                lock.acquire(timeout=_PATIENCE_SECONDS)
            except Timeout:
                if not has_waited:
                    rank_zero_info(f"Waiting for another process, which is filling {self.folder}")
                has_waited = True
            except OSError:
                break
        try:
            yield
        finally:
            with suppress(OSError):
                Path(lock.lock_file).unlink()
            lock.release()
