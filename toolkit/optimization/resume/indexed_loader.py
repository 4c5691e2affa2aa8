"""A DataLoader that can be taken up again in mid-epoch, without loading what it has given."""

import pickle
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from functools import cached_property
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from toolkit.optimization.resume.order import Order
from toolkit.optimization.resume.tracked import Progress, TrackedLoader
from toolkit.support.find_generators import find_generators
from toolkit.support.loaders import iterates_as_torchs, stop_workers
from toolkit.support.random_state import Generators, RandomState


def is_indexed(loader: Any) -> bool:
    """Whether a loader's batches follow from its sampler."""
    return (
        iterates_as_torchs(loader)
        and not isinstance(loader.dataset, IterableDataset)
        and loader.in_order
    )


class IndexedLoader(TrackedLoader):
    """Tracks a plain DataLoader. That stays as it is, and a copy of it does the work.

    Its progress is the order of its indices, and each worker's random state, which travels with
    the batches.
    """

    def __init__(self, loader: DataLoader) -> None:
        super().__init__(loader)
        self.order = Order(loader)
        self._copy: DataLoader | None = None
        self._has_workers = False
        self._iterator_of_pass: Iterator[Any] = iter(())
        self._given = self._checksum = 0  # of this pass's batches
        self._workers: dict[int, bytes] = {}  # their pickled random states
        self._before_last_fetch: Progress = {}
        self._random_for_next_fetch: RandomState = {}

    def progress(self, is_over: bool) -> Progress:
        """The place after the last trained batch. `is_over` says that the epoch wants no more."""
        if is_over:
            self._collect_prefetched()
        elif self.looks_ahead:
            return self._before_last_fetch
        return self._present_progress()

    def restore_workers(self, saved: Progress) -> None:
        self.close()
        states = saved.get("workers", {}).items()
        self._workers = {int(worker): pickle.dumps(state) for worker, state in states}
        self.order.seeds = saved.get("order", {}).get("seeds")

    def go_on_from(self, saved: Progress, batches: int, checksum: int) -> None:
        """Start the workers on the pass that `order` has drawn again up to that many batches."""
        self._given, self._checksum = batches, checksum
        self._random_for_next_fetch = saved.get("random", {})
        # Workers take batches in turn. Empty ones move the turn on to where it was.
        turns = batches % max(self.loader.num_workers, 1)
        self.order.give_empty_batches(turns)
        self._start()
        for _ in range(turns):
            self.order.checksums.popleft()
            with suppress(Exception):  # some datasets raise on an empty index list
                next(self._iterator_of_pass)
        self.resume(saved)

    def close(self) -> None:
        self._iterator_of_pass = iter(())
        self.order.checksums.clear()
        if self._copy is not None:
            stop_workers(self._copy)

    def _begin_pass(self) -> None:
        self._collect_prefetched()
        self._given = self._checksum = 0
        self.order.begin_pass()
        if not self.loader.persistent_workers:
            self._workers, self.order.seeds = {}, None
        self._start()

    def _fetch(self) -> Any:
        if self._random_for_next_fetch:
            self.order.generators.restore(self._random_for_next_fetch)
            self._random_for_next_fetch = {}
        if self.looks_ahead:
            random = self.order.present_random = self.order.generators.state()
            self._before_last_fetch = self._present_progress() | {"random": random}
        try:
            batch = next(self._iterator_of_pass)
        finally:
            self.order.present_random = None
        if self._has_workers:
            worker, self._workers[worker], batch = batch
        self._given += 1
        self._checksum += self.order.checksums.popleft()
        return batch

    def _present_progress(self) -> Progress:
        own = {"batches": self._given, "checksum": self._checksum, "has_cycled": self.has_cycled}
        return self.order.progress() | own | {"workers": dict(self._workers)}

    def _collect_prefetched(self) -> None:
        """Note what persistent workers have drawn for the batches that a cut pass leaves over."""
        self.order.is_closed = True
        while self.loader.persistent_workers and self.order.checksums:
            self.order.checksums.popleft()
            with suppress(Exception):  # torch would drop that batch, and its error with it
                worker, self._workers[worker], _ = next(self._iterator_of_pass)

    def _seeds(self) -> torch.Generator | None:
        """The generator for the workers' seed. Those that stand in for others draw no new one."""
        if self.order.seeds is None:
            return self.loader.generator
        return torch.Generator().set_state(torch.tensor(self.order.seeds, dtype=torch.uint8))

    def _start(self) -> None:
        loader, own = self.loader, copy(self.loader)
        changes: dict[str, Any] = {"generator": self._seeds()}
        changes["sampler" if loader.batch_sampler is None else "batch_sampler"] = self.order
        changes["_iterator"] = None if self._copy is None else self._copy._iterator  # if persistent
        self._has_workers = loader.num_workers > 0
        if self._has_workers:
            in_worker = _InWorker(loader, dict(self._workers))
            changes |= {"collate_fn": in_worker.collate, "worker_init_fn": in_worker.start}
        vars(own).update(changes)
        self._iterator_of_pass = iter(())  # so that the last pass's workers end first
        self._copy, self._iterator_of_pass = own, iter(own)


def plain_progress(progress: Progress) -> Progress:
    """The progress with the workers' states unpickled. Those bytes never come from a file."""
    return progress | {"workers": {n: pickle.loads(s) for n, s in progress["workers"].items()}}


class _InWorker:
    """Restores a worker's random state, and sends the state along with each batch."""

    def __init__(self, loader: DataLoader, states: dict[int, bytes]) -> None:
        self.users_collate, self.users_start = loader.collate_fn, loader.worker_init_fn
        self.states = states

    def start(self, worker: int) -> None:
        if self.users_start is not None:
            self.users_start(worker)
        if worker in self.states:
            self._find_generators().restore(pickle.loads(self.states[worker]))

    def collate(self, samples: Any) -> tuple[int, bytes, Any]:
        is_empty = isinstance(samples, list) and not samples
        batch = None if is_empty else self.users_collate(samples)
        worker: Any = get_worker_info()
        return worker.id, pickle.dumps(self._generators.state()), batch

    @cached_property
    def _generators(self) -> Generators:
        return self._find_generators()

    def _find_generators(self) -> Generators:
        worker: Any = get_worker_info()
        return Generators(find_generators([worker.dataset, self.users_collate]))
