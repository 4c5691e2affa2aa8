"""Large originals, decoded once and kept on disk at the size that the views need."""

import errno
import hashlib
import io
import shutil
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock, Timeout
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor
from torchvision.transforms.v2.functional import resize

from recipes.data.formats.reading import UnreadableImage, as_unreadable
from recipes.data.images import Images
from recipes.data.loaders.unreadable import UnreadableFiles
from recipes.data.loaders.workers import BatchReader, Decoded
from recipes.data.sources.folders import CACHE_FOLDER
from toolkit.errors import BadValue
from toolkit.support.files import write_atomically

_VERSION = 2  # raise it when a file would be decoded or reduced to other values
_BLOCK = 4096
_LEFT_FREE = 1 << 28  # bytes of the disk, for checkpoints
_IMAGES_IN_A_TASK = 4


@dataclass(frozen=True)
class DiskCache:
    """One whole file for each image, named after the original's stamp and the settings.

    So nothing in it can be stale, and no index can disagree with it. An image that it lacks is
    reduced in the same way when it is read, so a run does not depend on what is there.
    """

    parent: Path
    side: int  # the shorter one, at most
    max_bytes: int

    @property
    def folder(self) -> Path:
        return self.parent / CACHE_FOLDER

    def read(self, images: Images, index: int) -> Tensor:
        entry = self.folder / self._entry(images, index)
        try:
            return torch.from_numpy(np.load(entry)).permute(2, 0, 1)
        except (ValueError, EOFError):  # damaged: the next run writes it anew
            with suppress(OSError):
                entry.unlink()
        except OSError:
            pass
        return self.reduced(images, index)

    def reduced(self, images: Images, index: int) -> Tensor:
        pixels = images.decode(index, self.side)
        return pixels if min(pixels.shape[1:]) <= self.side else resize(pixels, [self.side])

    def fill(
        self, sets: list[tuple[Images, UnreadableFiles]], workers: int, progress: bool
    ) -> None:
        """Whichever process comes first does the work, and the others wait for it."""
        wanted = [self._entries(images) for images, _ in sets]
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._lock():
            room = _Room(self.folder, self.max_bytes, {e for some in wanted for e in some.values()})
            for (images, unreadable), entries in zip(sets, wanted, strict=True):
                lacking = [index for index, entry in entries.items() if entry not in room.sizes]
                batches = _Reducer(self, images).batches(
                    lacking, _IMAGES_IN_A_TASK, workers, unreadable, "Caching" if progress else None
                )
                with closing(batches):
                    found = (
                        pair
                        for batch in batches
                        for pair in zip(batch.indices.tolist(), batch.pixels, strict=True)
                    )
                    if not all(room.store(entries[index], pixels) for index, pixels in found):
                        break
        total = sum(map(len, wanted))
        held = sum(entry in room.sizes for some in wanted for entry in some.values())
        line = f"{self.folder} holds {held:,} of {total:,} images in {room.used / 1e9:.2f} GB"
        if room.problem:
            rank_zero_warn(f"{line}. The rest are decoded at every use, as {room.problem}")
        else:
            rank_zero_info(line)

    def _lock(self) -> FileLock:
        lock = FileLock(self.folder / ".lock")
        try:
            with lock.acquire(timeout=2):
                pass
        except Timeout:
            rank_zero_info(f"Waiting for another process, which is filling {self.folder}")
        return lock

    def _entry(self, images: Images, index: int) -> str:
        with as_unreadable(images.name(index)):
            stamp = images.source.stamp(int(images.numbers[index]))
        if stamp is None:
            raise BadValue(
                "data.cache_dir needs files or shards, since nobody can tell when another "
                "Dataset's items change: unset it, or let the Dataset give paths"
            )
        inputs = images.inputs
        reading = inputs.channels, inputs.intensity, inputs.deep, inputs.declared_depth
        key = _VERSION, stamp, self.side, *reading
        digest = hashlib.blake2b(ascii(key).encode(), digest_size=16).hexdigest()
        return f"{digest[:2]}/{digest}.npy"

    def _entries(self, images: Images) -> dict[int, str]:
        entries = {}
        for index in range(len(images)):
            with suppress(UnreadableImage):
                entries[index] = self._entry(images, index)
        return entries


@dataclass
class _Reducer(BatchReader):
    cache: DiskCache
    images: Images

    def read(self, task: list[int]) -> Decoded:
        pixels, errors = {}, []
        for index in task:
            try:
                pixels[index] = self.cache.reduced(self.images, index)
            except UnreadableImage as error:
                errors.append(str(error))
        return Decoded(list(pixels.values()), torch.tensor(list(pixels), dtype=torch.long), errors)


class _Room:
    """Keeps the folder within its limit, by removing the oldest entries of other runs."""

    def __init__(self, folder: Path, limit: int, wanted: set[str]) -> None:
        self.folder, self.limit = folder, limit
        self.problem: str | None = None
        for unfinished in folder.glob("??/.*.npy.partial"):
            unfinished.unlink()
        found = {}
        for path in folder.glob("??/*.npy"):
            with suppress(FileNotFoundError):
                status = path.stat()
                found[f"{path.parent.name}/{path.name}"] = status.st_mtime, status.st_size
        self.sizes = {entry: _on_disk(size) for entry, (_, size) in found.items()}
        self.used = sum(self.sizes.values())
        self._spare = sorted(found.keys() - wanted, key=found.__getitem__, reverse=True)
        while not self._frees(0):  # the limit has been lowered
            self._remove(next(reversed(self.sizes)))

    def store(self, entry: str, pixels: Tensor) -> bool:
        np.save(content := io.BytesIO(), pixels.permute(1, 2, 0).contiguous().numpy())
        size, path = _on_disk(content.tell()), self.folder / entry
        disk = shutil.disk_usage(self.folder)
        if not self._frees(size):
            self.problem = f"data.cache_gb is {self.limit / 1e9:g}"
        elif disk.total and disk.free < size + _LEFT_FREE:  # some network disks report no size
            self.problem = "its disk is nearly full"
        else:
            try:
                path.parent.mkdir(exist_ok=True)
                write_atomically(path, content.getbuffer())
                self.sizes[entry], self.used = size, self.used + size
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                self.problem = "its disk is full"
        return self.problem is None

    def _frees(self, size: int) -> bool:
        while self.used + size > self.limit and self._spare:
            self._remove(self._spare.pop())
        return self.used + size <= self.limit

    def _remove(self, entry: str) -> None:
        (self.folder / entry).unlink(missing_ok=True)
        self.used -= self.sizes.pop(entry)


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK
