"""Training batches as a pure function of the seed, the epoch, the batch's number and the rank."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from recipes.augment import Augment
from recipes.data.damage import DamageLog
from recipes.data.images import Images, Indices
from recipes.data.streaming import Crops
from recipes.data.workers import read_batches

_CROPPING, _AUGMENTING = range(2)


@dataclass
class TrainingBatches:
    """Yields (views, labels) on the training device. An epoch's last partial batch is dropped.

    Each batch reseeds torch's global generators, so dropout and masking in the step that follows
    also differ between ranks and repeat after a resume.
    """

    images: Images
    views: Sequence[Augment]
    batch_size: int
    workers: int
    seed: int
    damage: DamageLog
    trainer: Trainer
    seconds_spent: float = 0.0

    def __len__(self) -> int:
        return len(self.images) // (self.batch_size * self.trainer.world_size)

    def __iter__(self) -> Iterator[tuple[list[Tensor], Tensor]]:
        # A generator, so these are read at the first batch, after Lightning has restored them.
        started = time.perf_counter()
        epoch = self.trainer.current_epoch
        numbers = range(self.trainer.fit_loop.epoch_loop.batch_idx + 1, len(self))
        device, resident = self.trainer.strategy.root_device, self.images.pixels is not None

        for number, (pixels, indices) in zip(numbers, self._pixels(epoch, numbers), strict=True):
            torch.manual_seed(self._seed(epoch, number, _AUGMENTING))
            views = [
                view(batch.to(device, non_blocking=True), cropped=not resident)
                for view, batch in zip(self.views, pixels, strict=True)
            ]
            labels = self.images.labels[indices].to(device, non_blocking=True)
            self.seconds_spent += time.perf_counter() - started
            yield views, labels
            started = time.perf_counter()

    def _pixels(self, epoch: int, numbers: range) -> Iterator[tuple[list[Tensor], Tensor]]:
        shape = (len(self), self.trainer.world_size, self.batch_size)
        order = np.random.default_rng([self.seed, epoch]).permutation(len(self.images))
        rows: Indices = order[: np.prod(shape)].reshape(shape)[:, self.trainer.global_rank]
        if (pixels := self.images.pixels) is not None:
            for indices in torch.from_numpy(rows[numbers.start :]):
                batch = pixels.index_select(0, indices.to(pixels.device, non_blocking=True))
                yield [batch] * len(self.views), indices
            return
        tasks = ((rows[number], self._seed(epoch, number, _CROPPING)) for number in numbers)
        pin = self.trainer.strategy.root_device.type == "cuda"
        reader = Crops(self.images, self.views)
        for decoded in read_batches(reader, tasks, self.workers, self.damage, pin):
            yield decoded.pixels, decoded.indices

    def _seed(self, epoch: int, number: int, purpose: int) -> int:
        key = (epoch, number, self.trainer.global_rank, purpose)
        return int(np.random.SeedSequence(self.seed, spawn_key=key).generate_state(1)[0])

    # The position is the Trainer's own; these tell Lightning that the loader can resume.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
