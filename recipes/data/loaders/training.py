"""Training batches as a pure function of the seed, the epoch, the batch's number and the rank."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from recipes.augment import Augment
from recipes.augment.view import render_together
from recipes.data.images import Images, Indices
from recipes.data.loaders.streaming import RandomCropReader
from recipes.data.loaders.transform_views import TransformView
from recipes.data.loaders.unreadable import UnreadableFiles
from recipes.data.loaders.workers import ReaderPool
from recipes.support.data_options import option
from recipes.support.limits import MAX_VIEWS, check_settings
from toolkit.support.devices import upload, upload_together
from toolkit.support.lightning_internals import next_batch_index

_CROPPING, _AUGMENTING = range(2)
# Small batches would leave a GPU waiting for launches, so several are augmented together: up to
# this many, and this many values.
_MAX_TOGETHER, _MAX_VALUES = 4, 1 << 26


def checked_views(given: Sequence[Any] | None, channels: int | None) -> list[Augment]:
    """The views of an image, each repeated as often as it has `copies`."""
    given = [Augment(copies=2)] if given is None else given
    views = [one if type(one) is Augment else TransformView.of(one, channels) for one in given]
    count = sum(view.copies for view in views)
    check_settings((option("views"), count, 1 <= count <= MAX_VIEWS, f"1 to {MAX_VIEWS} in all"))
    return [view for view in views for _ in range(view.copies)]


@dataclass
class TrainingBatches:
    """Yields (views, labels) on the training device. An epoch's last partial batch is dropped.

    The tensors that `targets_of` gives for the images' indices follow the labels.

    Each batch reseeds torch's global generators, so dropout and masking in the step that follows
    also differ between ranks and repeat after a resume.
    """

    images: Images
    views: Sequence[Augment]
    batch_size: int
    workers: int
    seed: int
    unreadable: UnreadableFiles
    trainer: Trainer
    targets_of: Callable[[Tensor], list[Tensor]] | None = None
    seconds_spent: float = 0.0

    follows_the_trainer = True  # so an exact resume only has to set the batch's number

    def __len__(self) -> int:
        return len(self.images) // (self.batch_size * self.trainer.world_size)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        # A generator, so these are read at the first batch, after Lightning has restored them.
        started = time.perf_counter()
        epoch = self.trainer.current_epoch
        numbers = range(next_batch_index(self.trainer), len(self))
        batches = zip(numbers, self._pixels(epoch, numbers), strict=True)
        while together := list(islice(batches, self._batches_together)):
            for batch in self._augmented(epoch, together):
                self.seconds_spent += time.perf_counter() - started
                yield batch
                started = time.perf_counter()

    @property
    def _device(self) -> torch.device:
        return self.trainer.strategy.root_device

    @property
    def _batches_together(self) -> int:
        pixels = self.batch_size * sum((view.size or 1) ** 2 for view in self.views)
        values = pixels * self.images.inputs.channels
        return 1 if self._device.type == "cpu" else min(_MAX_VALUES // values or 1, _MAX_TOGETHER)

    def _augmented(
        self, epoch: int, batches: list[tuple[int, tuple[list[Tensor], Tensor]]]
    ) -> Iterator[tuple[Any, ...]]:
        """Augment batches together, each with the random state that it would have had alone."""
        resident = self.images.pixels
        indices = torch.stack([rows for _, (_, rows) in batches])
        targets = self.targets_of(indices.flatten()) if self.targets_of else []
        wanted = [rows.unflatten(0, indices.shape) for rows in targets]
        indices, *known = upload_together(
            [indices, self.images.labels[indices], *wanted], self._device
        )
        pending, random_states = [], []
        for (number, (crops, on_host)), rows in zip(batches, indices, strict=True):
            shapes = None if self.images.shapes is None else self.images.shapes[on_host]
            if resident is None:
                sources = [upload(crop, self._device) for crop in crops]
            else:
                sources = [resident.index_select(0, rows)] * len(self.views)
            torch.default_generator.manual_seed(seed := self._seed(epoch, number, _AUGMENTING))
            for view, images in zip(self.views, sources, strict=True):
                pending.append(view.prepare(images, resident is None, self.images.inputs, shapes))
            random_states.append((seed, torch.get_rng_state()))

        views = iter(render_together(pending))
        for (seed, state), *of_the_batch in zip(random_states, *known, strict=True):
            torch.manual_seed(seed)
            torch.set_rng_state(state)
            yield list(islice(views, len(self.views))), *of_the_batch

    def _pixels(self, epoch: int, numbers: range) -> Iterator[tuple[list[Tensor], Tensor]]:
        """Yield each batch's crops and its images' indices. Images in memory need no crops."""
        shape = (len(self), self.trainer.world_size, self.batch_size)
        shuffle = 0 if self.trainer.overfit_batches else epoch  # type: ignore[attr-defined]
        order = np.random.default_rng([self.seed, shuffle]).permutation(len(self.images))
        rows: Indices = order[: np.prod(shape)].reshape(shape)[:, self.trainer.global_rank]
        if self.images.pixels is not None:
            yield from (([], indices) for indices in torch.from_numpy(rows[numbers.start :]))
            return
        tasks = ((rows[number], self._seed(epoch, number, _CROPPING)) for number in numbers)
        for decoded in self._readers.read(tasks, self.unreadable):
            yield decoded.pixels, decoded.indices

    @cached_property
    def _readers(self) -> ReaderPool:
        crops = RandomCropReader(self.images, self.views)
        return ReaderPool(crops, self.workers, pin=self._device.type == "cuda")

    def close(self) -> None:
        self._readers.close()

    def _seed(self, epoch: int, number: int, purpose: int) -> int:
        key = (epoch, number, self.trainer.global_rank, purpose)
        return int(np.random.SeedSequence(self.seed, spawn_key=key).generate_state(1)[0])

    # The position is the Trainer's own; these tell Lightning that the loader can resume.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
