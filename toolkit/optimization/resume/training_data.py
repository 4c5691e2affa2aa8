"""The training loaders of a fit, and their way back to a place in an epoch."""

from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from lightning.pytorch import Trainer

from toolkit.optimization.resume.loader import Progress, ResumableLoader, is_plain, with_parts
from toolkit.optimization.schedule.planner import replicas
from toolkit.support import lightning_loop as loop
from toolkit.support.ranks import from_all_ranks

Saved = list[list[Progress]]  # for each rank, for each plain loader


class TrainingData:
    """Puts a ResumableLoader in the loop for each plain DataLoader, for the length of a fit."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.is_resuming = trainer, False
        self._loaders: list[Any] = []

    @property
    def plain(self) -> list[ResumableLoader]:
        return [loader for loader in self._loaders if isinstance(loader, ResumableLoader)]

    def attach(self) -> None:
        loop.on_new_loaders(self.trainer, self._wrap)
        self._wrap()
        if self.plain:  # they were set up early, as for `estimated_stepping_batches`
            loop.restart_loaders(self.trainer)

    def detach(self) -> None:
        for place, loader in enumerate(self._loaders):
            if isinstance(loader, ResumableLoader):
                loader.close()
                self._loaders[place] = loader.loader

    def generator_holders(self) -> list[object]:
        return [part for loader in self._loaders for part in with_parts(loader)]

    def progress(self) -> list[Progress]:
        count = replicas(self.trainer)
        return [one.progress() | {"samples": one.batch_size * count} for one in self.plain]

    def restore_workers(self, saved: list[Progress]) -> None:
        for loader, progress in zip(self.plain, saved, strict=False):
            loader.restore_workers(progress)

    def replay(self, saved: Saved, batches: int) -> int | None:
        """Skip what the epoch has trained. Returns how many batches that is now, if it is possible.

        The batch size and the number of ranks may have changed: it is enough that all ranks
        together skip the very samples that were trained.
        """
        plain, rank = self.plain, self.trainer.global_rank
        if not all(one in plain or hasattr(one, "state_dict") for one in self._loaders):
            return None
        if not saved or len(saved[0]) != len(plain):
            for loader in plain:
                loader.replay({}, batches % len(loader))
            return batches if all(loader.has_fixed_order for loader in plain) else None
        own, ratio = saved[rank % len(saved)], Fraction(1)
        if plain:
            ratio = Fraction(own[0]["samples"], plain[0].batch_size * replicas(self.trainer))
        skipped = [
            loader.replay(progress, int(progress["batches"] * ratio))
            for loader, progress in zip(plain, own, strict=True)
        ]
        trained = [[progress["checksum"] for progress in some] for some in saved]
        is_same = _totals(from_all_ranks(self.trainer, skipped)) == _totals(trained)
        return int(batches * ratio) if is_same else None

    def resume(self) -> None:
        for loader in self.plain:
            loader.resume()

    def start_over(self) -> None:
        if not any(isinstance(loader, Iterator) for loader in self._loaders):  # it would lose one
            loop.restart_loaders(self.trainer)

    def _wrap(self) -> None:
        self.detach()
        self._loaders = loaders = loop.training_loaders(self.trainer)
        for place, loader in enumerate(loaders):
            if is_plain(loader):
                loaders[place] = ResumableLoader(loader, waits=self.is_resuming)


def _totals(checksums: list[list[int]]) -> list[int]:
    return [sum(of_a_loader) for of_a_loader in zip(*checksums, strict=True)]
