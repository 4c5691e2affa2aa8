"""The kinds of training data in the seeded set-ups. A sample is its index, plus any noise."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader


class Noise:
    """An augmentation with a generator of its own."""

    def __init__(self):
        self.rng = np.random.default_rng(2)

    def __call__(self):
        return (torch.rand(()).item() + random.random() + np.random.rand() + self.rng.random()) / 8


class Numbers(data.Dataset):
    def __init__(self, size, offset, noisy):
        self.size, self.offset, self.transforms = size, offset, [Noise()] * noisy

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.offset + index + sum(transform() for transform in self.transforms)


class Sampler:
    """Gives the indices of a function, and has no length."""

    def __init__(self, indices):
        self.indices = indices

    def __iter__(self):
        return iter(self.indices())


class SizedSampler(Sampler):
    def __init__(self, indices, size):
        self.indices, self.size = indices, size

    def __len__(self):
        return self.size


class CountsItsEpochs:
    def __init__(self, size):
        self.size, self.epoch = size, 0

    def __len__(self):
        return self.size

    def __iter__(self):
        self.epoch += 1
        yield from random.Random(self.epoch).sample(range(self.size), self.size)


class IsToldItsEpoch(CountsItsEpochs):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        yield from random.Random(self.epoch).sample(range(self.size), self.size)


class Stream(data.IterableDataset):
    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        worker = data.get_worker_info()
        first, step = (worker.id, worker.num_workers) if worker else (0, 1)
        return (self.numbers[index] for index in range(first, len(self.numbers), step))


class Cursor(data.IterableDataset):
    """A stream with a state, which goes on where a cut epoch has left it."""

    def __init__(self, numbers):
        self.numbers, self.place, self.rounds = numbers, 0, 0

    def __iter__(self):
        while self.place < len(self.numbers):
            self.place += 1
            yield self.numbers[(self.place + self.rounds) % len(self.numbers)]
        self.place, self.rounds = 0, self.rounds + 1

    def state_dict(self):
        return {"place": self.place, "rounds": self.rounds}

    def load_state_dict(self, state):
        self.place, self.rounds = state["place"], state["rounds"]


class OwnLoader:
    """A loader with a length, whose loaded state applies to its next pass only."""

    def __init__(self, numbers, batch_size):
        self.numbers, self.batch_size, self.given, self.start = numbers, batch_size, 0, 0

    def __len__(self):
        return len(self.numbers) // self.batch_size

    def __iter__(self):
        start, self.start = self.start, 0
        for number in range(start, len(self)):
            self.given, first = number + 1, number * self.batch_size
            yield torch.tensor([self.numbers[first + row] for row in range(self.batch_size)])

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.start = state["given"]


def seeded():
    return torch.Generator().manual_seed(3)


def endless(size, generator=None):
    def indices():
        while True:
            yield from torch.randperm(size, generator=generator).tolist()

    return Sampler(indices)


def token_budget(size):
    def batches():
        order = random.sample(range(size), size)
        for start in range(0, size, 5):
            yield from filter(None, (order[start : start + 2], order[start + 2 : start + 5]))

    return Sampler(batches)


def one_by_one(size):
    return Sampler(lambda: (random.randrange(size) for _ in range(size)))


def unrepeatable(size):
    return SizedSampler(lambda: random.SystemRandom().sample(range(size), size), size)


def with_sampler(make):
    return lambda rows, batch, **more: DataLoader(rows, batch, sampler=make(len(rows)), **more)


def in_dataset(rows, batch, **more):
    rows.sampler = data.RandomSampler(rows, generator=seeded())
    return DataLoader(rows, batch, sampler=rows.sampler, **more)


class Kind(NamedTuple):
    make: Callable
    can_be_split: bool = False  # by Lightning, among ranks
    is_endless: bool = False
    takes_workers: bool = True
    has_workers_noise: bool = True  # torchdata does not keep its workers' random numbers


KINDS = {
    "in order": Kind(DataLoader, True),
    "shuffled": Kind(lambda *given, **more: DataLoader(*given, shuffle=True, **more), True),
    "own generator": Kind(
        lambda *given, **more: DataLoader(*given, shuffle=True, generator=seeded(), **more), True
    ),
    "sampler in the dataset": Kind(in_dataset),
    "with replacement": Kind(
        with_sampler(lambda n: data.RandomSampler(range(n), True, generator=seeded()))
    ),
    "weighted": Kind(
        with_sampler(lambda n: data.WeightedRandomSampler([1.0] * n, n, generator=seeded())), True
    ),
    "counts its epochs": Kind(with_sampler(CountsItsEpochs), True),
    "is told its epoch": Kind(with_sampler(IsToldItsEpoch), True),
    "endless": Kind(with_sampler(endless), is_endless=True),
    "endless, own generator": Kind(with_sampler(lambda n: endless(n, seeded())), is_endless=True),
    "drawn one by one": Kind(with_sampler(one_by_one)),
    "token budget": Kind(
        lambda rows, _, **more: DataLoader(rows, batch_sampler=token_budget(len(rows)), **more)
    ),
    "torchdata": Kind(
        lambda *given, **more: StatefulDataLoader(*given, shuffle=True, **more),
        has_workers_noise=False,
    ),
    "torchdata's stream": Kind(
        lambda rows, batch, **more: StatefulDataLoader(Stream(rows), batch, **more),
        can_be_split=True,
        has_workers_noise=False,
    ),
    "torchdata's cursor": Kind(
        lambda rows, batch: StatefulDataLoader(Cursor(rows), batch), True, takes_workers=False
    ),
    "cursor": Kind(lambda rows, batch: DataLoader(Cursor(rows), batch), True, takes_workers=False),
    "own loader": Kind(OwnLoader, True, takes_workers=False),
    "stream": Kind(lambda rows, batch: DataLoader(Stream(rows), batch), True, takes_workers=False),
    "system's random": Kind(with_sampler(unrepeatable)),
}
UNREPEATABLE = ("stream", "system's random")


@dataclass
class Data:
    kind: str
    size: int
    batch_size: int
    is_noisy: bool
    wrapper: str | None
    workers: dict

    @classmethod
    def drawn(cls, rng, ranks):
        name = rng.choice(list(KINDS))
        kind, workers = KINDS[name], {}
        if kind.takes_workers and rng.random() < 0.25:
            workers = {"num_workers": rng.choice([1, 2]), "persistent_workers": rng.random() < 0.5}
        is_noisy = rng.random() < 0.7 and (kind.has_workers_noise or not workers)
        wrapper = rng.choice([None, None, "Subset", "random Subset", "ConcatDataset"])
        return cls(
            name, rng.randint(12, 17) * ranks, rng.choice([2, 3, 4]), is_noisy, wrapper, workers
        )

    def loader(self, epoch, rank):
        """Each reload and each rank has numbers of its own."""
        rows = Numbers(self.size, 20 * epoch + 7 * rank, self.is_noisy)
        if self.wrapper == "ConcatDataset":
            rows = data.ConcatDataset([rows, Numbers(2, 90, self.is_noisy)])
        elif self.wrapper:
            is_random = self.wrapper == "random Subset"
            order = torch.randperm(self.size) if is_random else torch.arange(self.size)
            rows = data.Subset(rows, order.tolist())
        return KINDS[self.kind].make(rows, self.batch_size, **self.workers)
