"""A DataLoader that can be taken up again in mid-epoch, without loading what it has given."""

import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from copy import copy
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any
from zlib import crc32

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    SequentialSampler,
    get_worker_info,
)

from toolkit.support.loaders import stop_workers
from toolkit.support.random_state import Generators, RandomState

Progress = dict[str, Any]


def is_plain(loader: object) -> bool:
    """Whether its batches follow from its sampler, and it keeps no place of its own."""
    return (
        isinstance(loader, DataLoader)
        and type(loader).__iter__ is DataLoader.__iter__
        and not isinstance(loader.dataset, IterableDataset)
        and not hasattr(loader, "state_dict")
        and loader.in_order
    )


def with_parts(holder: object) -> list[object]:
    """A loader with the samplers and data sets inside it, which may have random generators."""
    attributes = getattr(holder, "__dict__", {})
    parts = (attributes.get(name) for name in ("loader", "dataset", "sampler", "batch_sampler"))
    return [holder, *(inner for part in parts if part is not None for inner in with_parts(part))]


class ResumableLoader:
    """Gives the batches of `loader`, and notes what it takes to come back to this place.

    That is the random state from which the order was drawn, a checksum of the indices so far, and
    each worker's random state, which travels with its batches.

    Args:
        loader: The user's, which stays as it is. A copy of it does the work.
        waits: Start the first pass only when a batch is wanted, so that `resume` can come before.
    """

    def __init__(self, loader: DataLoader, waits: bool) -> None:
        self.loader, self._waits = loader, waits
        self._order = _Order(loader)
        self._copy: DataLoader | None = None
        self._resumed: Iterator[Any] | None = None
        self._batches = self._checksum = 0  # of this pass
        self._workers: dict[int, bytes] = {}  # their pickled random states

    # Lightning tells these the epoch, and its batch size finder reads the last.
    sampler = property(lambda self: self.loader.sampler)
    batch_sampler = property(lambda self: self.loader.batch_sampler)
    dataset = property(lambda self: self.loader.dataset)

    @property
    def batch_size(self) -> int:
        return getattr(self.loader.batch_sampler, "batch_size", 1)

    @property
    def has_fixed_order(self) -> bool:
        """Whether the epoch alone is known to decide it."""
        batches = self.loader.batch_sampler
        sampler = batches.sampler if type(batches) is BatchSampler else batches or self.sampler
        return type(sampler) in (SequentialSampler, DistributedSampler)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        if self._waits:
            self._waits = False
            return self._when_wanted()
        self._batches = self._checksum = 0
        self._order.begin_pass()
        if self.loader.persistent_workers and self._workers:
            # They live on, or stand in for ones that did, so their seed is not drawn again.
            return self._start(seeds=torch.Generator())
        self._workers = {}
        return self._start(self.loader.generator)

    def progress(self) -> Progress:
        counts = {"batches": self._batches, "checksum": self._checksum}
        return counts | {"order": dict(self._order.origin), "workers": dict(self._workers)}

    def replay(self, progress: Progress, batches: int) -> int:
        """Draw the saved pass's order again, skip that many batches, and return their checksum."""
        self._batches = batches
        self._checksum = self._order.replay(progress.get("order", {}), batches)
        return self._checksum

    def restore_workers(self, progress: Progress) -> None:
        states = progress.get("workers", {}).items()
        self._workers = {int(worker): pickle.dumps(state) for worker, state in states}

    def resume(self) -> None:
        """Go on with the pass that was replayed."""
        # Workers take batches in turn. Empty ones move the turn on to where it was.
        turns = self._batches % max(self.loader.num_workers, 1)
        self._order.rest = chain([[]] * turns, self._order.rest or ())
        self._resumed = self._start(self._order.seeds(), empty_batches=turns)

    def close(self) -> None:
        if self._copy is not None:
            stop_workers(self._copy)

    def _when_wanted(self) -> Iterator[Any]:
        resumed, self._resumed = self._resumed, None
        yield from resumed or self

    def _start(self, seeds: torch.Generator | None, empty_batches: int = 0) -> Iterator[Any]:
        """Start a pass over the loader. torch draws the workers' seed from `seeds`."""
        loader, own = self.loader, copy(self.loader)
        changes: dict[str, Any] = {"generator": seeds}
        changes["sampler" if loader.batch_sampler is None else "batch_sampler"] = self._order
        changes["_iterator"] = None if self._copy is None else self._copy._iterator  # if persistent
        if loader.num_workers:
            changes["collate_fn"] = _Collate(loader.collate_fn)
            changes["worker_init_fn"] = partial(_init, loader.worker_init_fn, dict(self._workers))
        vars(own).update(changes)
        self._copy, batches = own, iter(own)
        for _ in range(empty_batches):
            self._order.checksums.popleft()
            with suppress(Exception):  # some data sets raise on an empty index list
                next(batches)
        return self._counted(batches)

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            if self.loader.num_workers:
                worker, self._workers[worker], batch = batch
            self._batches += 1
            self._checksum += self._order.checksums.popleft()
            yield batch


def plain_progress(progress: Progress) -> Progress:
    """The progress with the workers' states unpickled. Those bytes never come from a file."""
    return progress | {"workers": {n: pickle.loads(s) for n, s in progress["workers"].items()}}


class _Order:
    """Stands in for the sampler that gives each batch's indices."""

    def __init__(self, loader: DataLoader) -> None:
        self.loader = loader
        self.sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self.generators = Generators(with_parts(loader))
        self.begin_pass()

    def begin_pass(self) -> None:
        self.origin: dict[str, Any] = {}  # the random states that this pass has started from
        self.rest: Iterator[Any] | None = None  # of a pass that was replayed
        self.checksums: deque[int] = deque()  # of batches that are being loaded

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        if self.rest is not None:
            return self._noted(self.rest)
        # A sampler may draw now, or as it is first asked. torch draws the workers' seed between.
        self.origin["iter"] = self.generators.state()
        indices = iter(self.sampler)
        seeds = self.loader.generator or torch.default_generator
        self.origin.setdefault("seeds", seeds.get_state().numpy())
        return self._noted(indices)

    def replay(self, origin: dict[str, Any], batches: int) -> int:
        self.begin_pass()
        self.origin = origin
        self.generators.restore(origin.get("iter", {}))
        self.rest = iter(self.sampler)
        self.generators.restore(origin.get("next", {}))
        return sum(map(_checksum, islice(self.rest, batches)))

    def seeds(self) -> torch.Generator:
        generator = torch.Generator()
        if "seeds" in self.origin:
            generator.set_state(torch.tensor(self.origin["seeds"], dtype=torch.uint8))
        return generator

    def _noted(self, indices: Iterable[Any]) -> Iterator[Any]:
        self.origin.setdefault("next", self.generators.state())
        for batch in indices:
            self.checksums.append(_checksum(batch))
            yield batch


def _checksum(batch: Any) -> int:
    """A sum over its indices, so that it is the same however batches and ranks divide them."""
    try:
        return sum(crc32(b"%d" % index) for index in batch)
    except TypeError:  # one index, or keys of another kind
        return crc32(repr(batch).encode())


class _Collate:
    """Runs in a worker, and sends its random state along with each batch."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self.collate = collate

    @cached_property
    def _generators(self) -> Generators:
        return _workers_generators()

    def __call__(self, samples: Any) -> tuple[int, bytes, Any]:
        batch = None if isinstance(samples, list) and not samples else self.collate(samples)
        worker: Any = get_worker_info()
        return worker.id, pickle.dumps(self._generators.state()), batch


def _init(users: Callable[[int], None] | None, states: dict[int, bytes], worker: int) -> None:
    if users is not None:
        users(worker)
    if worker in states:
        state: RandomState = pickle.loads(states[worker])
        _workers_generators().restore(state)


def _workers_generators() -> Generators:
    worker: Any = get_worker_info()
    return Generators(with_parts(worker.dataset))
