"""Loader workers that read whole batches and report trouble as data."""

import multiprocessing
import os
import shutil
import signal
import threading
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.progress import track
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset, get_worker_info

from recipes.data.formats.reading import UnreadableImage
from recipes.data.images import Indices
from recipes.data.loaders.unreadable import UnreadableFiles
from toolkit.errors import FileProblem
from toolkit.support.loaders import stop_workers

_GRACE_SECONDS = 120
_SHARED = Path("/dev/shm")
_shared_memory_is_full = False  # as this worker has found


class Decoded(NamedTuple):
    pixels: list[Tensor]  # a batch for each view
    indices: Tensor  # of the images in them
    errors: list[str]

    @classmethod
    def of_each(cls, rows: Iterable[int], read: Callable[[int], Tensor]) -> "Decoded":
        """Read these rows, into a tensor for each image that can be read."""
        pixels, indices, errors = [], [], []
        for index in rows:
            try:
                pixels.append(read(index))
                indices.append(index)
            except UnreadableImage as error:
                errors.append(str(error))
        return cls(pixels, torch.tensor(indices, dtype=torch.long), errors)


class BatchReader(Dataset):
    def read(self, task: Any) -> Decoded:
        raise NotImplementedError

    def __getitem__(self, task: Any) -> Decoded:
        return self.read(task)

    def batches(
        self,
        rows: Sequence[int] | Indices,
        batch_size: int,
        workers: int,
        unreadable: UnreadableFiles,
        progress: str | None,
    ) -> Generator[Decoded, None, None]:
        """Read these rows once, in batches. The reader must take rows as its task."""
        if tasks := [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]:
            workers = min(workers, len(tasks)) if len(tasks) > 1 else 0
            with closing(ReaderPool(self, workers)) as readers:
                batches = readers.read(tasks, unreadable)
                yield from track(batches, progress or "", len(tasks), disable=progress is None)


class ReaderPool:
    """Workers that stay from one list of tasks to the next: to spawn one takes seconds."""

    def __init__(self, reader: BatchReader, workers: int, pin: bool = False) -> None:
        self._tasks: list[Any] = []
        self._loader = worker_loader(
            reader,
            workers,
            persist=True,
            batch_size=None,
            sampler=self._tasks,
            pin_memory=pin,
            generator=torch.Generator(),  # or starting it would draw from the global one
        )

    def close(self) -> None:
        stop_workers(self._loader)

    def read(self, tasks: Iterable[Any], unreadable: UnreadableFiles) -> Iterator[Decoded]:
        self._tasks[:] = tasks
        for batch in self._loader:
            unreadable.record(len(batch.indices) + len(batch.errors), batch.errors)
            yield batch


def worker_loader(
    batches: Dataset, workers: int, persist: bool = False, **settings: Any
) -> DataLoader:
    """A loader for a data set that makes whole batches itself. Workers end with each pass.

    With `persist` they stay until they are stopped, and hold their memory meanwhile.
    """
    if workers and _SHARED.is_dir() and not shutil.disk_usage(_SHARED).free:
        raise FileProblem(
            "data workers cannot start, as shared memory (/dev/shm) is full: enlarge it"
        )
    return DataLoader(
        batches,
        num_workers=workers,
        collate_fn=_for_delivery,
        worker_init_fn=_obey_only_the_parent,
        persistent_workers=persist and workers > 0,
        **settings,
    )


def _for_delivery(batch: Any) -> Any:
    return batch if get_worker_info() is None else tree_map_only(Tensor, _shared, batch)


def _shared(tensor: Tensor) -> Any:
    """Move a batch to shared memory. torch does so in a thread, where a failure hangs the run."""
    global _shared_memory_is_full
    if not _shared_memory_is_full:
        with suppress(RuntimeError):
            return tensor.share_memory_()
        _shared_memory_is_full = True
        warnings.warn(
            "shared memory (/dev/shm) is full, so batches go through a pipe, which is slower. "
            "Enlarge it (for Docker, --shm-size) or lower data.num_workers",
            stacklevel=1,
        )
    return _ThroughThePipe(tensor)


class _ThroughThePipe:
    """A tensor that is pickled by value, and arrives as a plain tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self.values = tensor.numpy()

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.from_numpy, (self.values,)


def _obey_only_the_parent(_: int) -> None:
    """Make a worker ignore a scheduler's signals, as its death would abort the last save."""
    if os.name != "posix":
        return
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    # Where the sender cannot be told, the worker leaves the run time to save.
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(_GRACE_SECONDS))
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_exit_when_told, daemon=True).start()


def _exit_when_told() -> None:
    parent: Any = multiprocessing.parent_process()
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent.pid:
        pass
    os._exit(0)
