"""Loader workers that read whole batches and report trouble as data."""

import signal
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from recipes.data.damage import DamageLog
from recipes.data.reading import ImageTooLarge

_GRACE_SECONDS = 30


class Decoded(NamedTuple):
    pixels: list[Tensor]  # uint8 batches, one for each view
    indices: Tensor  # of the images in them
    errors: list[str]


class BatchReader(Dataset):
    def read(self, task: Any) -> Decoded:
        raise NotImplementedError

    def __getitem__(self, task: Any) -> Decoded | str:
        try:
            return self.read(task)
        except ImageTooLarge as error:  # raised in a worker, it would arrive as a traceback
            return str(error)


def read_batches(
    reader: BatchReader, tasks: Iterable[Any], workers: int, log: DamageLog, pin: bool = False
) -> Iterator[Decoded]:
    loader = DataLoader(
        reader,
        batch_size=None,
        sampler=tasks,
        num_workers=workers,
        pin_memory=pin,
        worker_init_fn=outlive_sigterm,
        generator=torch.Generator(),  # or starting it would draw from the global one
    )
    for batch in loader:
        if isinstance(batch, str):
            raise ImageTooLarge(batch)
        log.record(len(batch.indices) + len(batch.errors), batch.errors)
        yield batch


def outlive_sigterm(_: int) -> None:
    """Schedulers signal every process of a job; a dead worker would abort the last checkpoint."""
    if hasattr(signal, "alarm"):
        signal.signal(signal.SIGTERM, lambda *_: signal.alarm(_GRACE_SECONDS))
