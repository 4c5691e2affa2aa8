"""The order in which a DataLoader draws its indices, noted so that it can be drawn again."""

from collections import deque
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any, Literal
from zlib import crc32

import torch
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from toolkit.optimization.resume.tracked import Progress
from toolkit.support.find_generators import find_generators
from toolkit.support.random_state import Generators, RandomState

Outcome = Literal["same", "other", "unrepeatable"]

_END = object()
_MAX_DRAWS = 16  # of a sampler that draws random numbers as it goes, the latest are kept
_MAX_PASSES = 10_000
_FIXED = (data.SequentialSampler, data.DistributedSampler)
_DRAWN_AT_FIRST = (RandomSampler, data.WeightedRandomSampler, data.SubsetRandomSampler)


class Order:
    """Stands in for the sampler that gives each batch's indices.

    It notes the random states from which a pass began, and those of any later draw. A checksum,
    weighted by each batch's place, shows whether a replay gives the same batches.
    """

    def __init__(self, loader: DataLoader) -> None:
        self.loader = loader
        self.sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        inner = self.sampler.sampler if type(self.sampler) is BatchSampler else self.sampler
        self.is_fixed = type(inner) in _FIXED  # the epoch alone decides it
        # torch's own draw only as a pass starts, and remember nothing of earlier passes.
        self.is_simple = self.is_fixed or (type(inner) in _DRAWN_AT_FIRST and not _redraws(inner))
        self.generators = Generators(find_generators([loader]))
        self.checksums: deque[int] = deque()  # of batches that are being loaded
        self.seeds: Any = None  # the random state from which torch drew the workers' seed
        self.present_random: RandomState | None = None  # if it has just been read for this draw
        self.is_closed = False  # it gives no more indices in this pass
        self._ahead: deque[tuple[Any, int]] | None = None  # drawn in a replay, and not yet given
        self._earlier: tuple[int, ...] = ()  # the requests of each earlier pass
        self._indices: Iterator[Any] | None = None
        self._origin: dict[str, RandomState] = {}
        self._requests = self._digest = 0
        self._is_spent = False
        self._draws: tuple[tuple[int, int, RandomState], ...] = ()  # request, digest, state

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        if self._ahead is None:
            self._start({"iter": self.generators.state()})
        if (
            self.seeds is None
        ):  # torch draws it now, between the sampler's start and its first index
            self.seeds = (self.loader.generator or torch.default_generator).get_state().numpy()
        return self._batches()

    def begin_pass(self) -> None:
        self._ahead, self.is_closed = None, False
        self.checksums.clear()

    def progress(self) -> Progress:
        origin = self._origin if self.seeds is None else self._origin | {"seeds": self.seeds}
        counts = {"requests": self._requests, "digest": self._digest, "earlier": self._earlier}
        return {"order": origin, "draws": self._draws, **counts}

    def skip(self, saved: Progress, batches: int) -> int:
        """Draw a saved pass again, skip that many batches, and return their checksum."""
        self.begin_pass()
        self._ahead, origin = deque(), saved.get("order", {})
        self.generators.restore(origin.get("iter", {}))
        self._start({"iter": self.generators.state()})
        self.generators.restore(origin.get("next", {}))
        return sum(checksum for _, checksum in self._redraw(saved, batches))

    def replay(self, saved: Progress) -> Outcome:
        """Draw a saved pass as far as it had come, and say whether it came out the same.

        A sampler may count its own passes, so it gets as many tries as it has had passes.
        """
        digests = set()
        for requests in (*(saved["earlier"] or [0]), 0):
            self.skip(saved, saved["batches"])
            self._ahead = deque(self._redraw(saved, saved["requests"]))
            if _evidence(self.progress()) == _evidence(saved):
                self._earlier = tuple(saved["earlier"])
                return "same"
            if self._digest in digests:
                return "other"
            digests.add(self._digest)
            deque(islice(self._indices or (), max(requests - self._requests, 0)), maxlen=0)
        return "unrepeatable"

    def give_empty_batches(self, count: int) -> None:
        assert self._ahead is not None
        self._ahead.extendleft([([], 0)] * count)

    def _start(self, origin: dict[str, RandomState]) -> None:
        if self._indices is not None and not self.is_simple and len(self._earlier) < _MAX_PASSES:
            self._earlier += (self._requests,)
        self._origin, self._indices = origin, iter(self.sampler)
        self._requests = self._digest = 0
        self._draws, self._is_spent = (), False

    def _batches(self) -> Iterator[Any]:
        while not self.is_closed:
            if (drawn := self._ahead.popleft() if self._ahead else self._draw()) is None:
                return
            self.checksums.append(drawn[1])
            yield drawn[0]

    def _draw(self) -> tuple[Any, int] | None:
        """The next batch's indices and their checksum, or None at the end of the pass."""
        if self._indices is None or self._is_spent:
            return None
        if not self._requests:
            self._origin = self._origin | {"next": self.generators.state()}
        before, self.present_random = self.present_random, None
        if self.is_simple or not self._requests:
            before = None
        elif before is None:
            before = self.generators.state()
        indices = next(self._indices, _END)
        if before and (moved := self.generators.moved_since(before)):
            self._draws = (*self._draws, (self._requests, self._digest, moved))[-_MAX_DRAWS:]
        self._requests += 1
        if indices is _END:
            self._is_spent = True
            return None
        checksum = _checksum(indices)
        self._digest += self._requests * checksum
        return indices, checksum

    def _redraw(self, saved: Progress, requests: int) -> Iterator[tuple[Any, int]]:
        states = {request: state for request, _, state in saved.get("draws", ())}
        while self._requests < requests:
            if self._requests in states:
                self.generators.restore(states[self._requests])
            if (drawn := self._draw()) is None:
                return
            yield drawn


def _redraws(sampler: Any) -> bool:
    """Whether a RandomSampler draws from a generator that others may share, as it goes."""
    if type(sampler) is not RandomSampler or sampler.generator is None:
        return False
    return sampler.replacement or len(sampler) > len(sampler.data_source)


def _evidence(progress: Progress) -> tuple[int, int]:
    """The part of a pass that a replay must repeat: all of it, or else its latest draws."""
    draws = progress["draws"]
    return progress["requests"], progress["digest"] - (
        draws[0][1] if len(draws) == _MAX_DRAWS else 0
    )


def _checksum(batch: Any) -> int:
    """A sum over its indices, so that it is the same however batches and ranks divide them."""
    indices = batch.tolist() if hasattr(batch, "tolist") else batch
    try:
        if isinstance(indices, Collection):  # an iterator would be used up
            return sum(map(crc32, map(b"%d".__mod__, indices)))
    except (TypeError, ValueError):  # keys of another kind
        pass
    return crc32(repr(batch).encode())
