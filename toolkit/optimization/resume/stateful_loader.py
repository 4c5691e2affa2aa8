"""A loader or a stream that keeps its own place, with `state_dict` and `load_state_dict`.

Its state is taken before each fetch, and a resume repeats the last fetch from there. That brings
back a batch that Lightning had fetched ahead, and leaves the loader as the unbroken run did,
whatever its state means at the end of a pass. It also shows whether the loader has got back.
"""

import json
from collections import deque
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset

from toolkit.optimization.resume.tracked import Progress, TrackedLoader
from toolkit.support.find_generators import find_generators
from toolkit.support.loaders import iterates_as_torchs
from toolkit.support.random_state import Generators, RandomState, as_text

_MAX_HISTORY = 2  # passes of a single fetch, each of which goes by the one before


def has_state(holder: object) -> bool:
    return all(callable(getattr(holder, name, None)) for name in ("state_dict", "load_state_dict"))


def has_stream_with_state(loader: Any) -> bool:
    """Whether it is a plain DataLoader that reads such a stream in this very process."""
    if not iterates_as_torchs(loader) or loader.num_workers:
        return False
    return isinstance(loader.dataset, IterableDataset) and has_state(loader.dataset)


@dataclass
class _Fetch:
    state: Any  # before it
    random: RandomState
    origin: RandomState  # before its pass
    number: int  # in that pass
    is_first: bool  # of its pass, when a state may still be that of the pass before
    previous: Progress | None  # the end of that pass, for a first fetch
    state_after: Any = None


class StatefulStream(TrackedLoader):
    """Tracks a loader whose place is the state of `holder`: the loader itself, or its dataset."""

    def __init__(self, loader: Any, holder: Any) -> None:
        super().__init__(loader)
        self.holder, self.generators = holder, Generators(find_generators([loader]))
        self._iterator_of_pass: Iterator[Any] = iter(())
        self._origin: RandomState = {}
        self._last: _Fetch | None = None  # that gave a batch
        self._end_of_last_pass: Progress | None = None
        self._fetched, self._can_tell = 0, True
        self._ahead: list[Any] = []

    def progress(self, is_over: bool) -> Progress:
        """The place after the last trained batch. `is_over` says that the epoch wants no more."""
        is_ahead = self.looks_ahead and not (is_over or self.has_ended)
        flags = {"has_ended": self.has_ended, "has_cycled": self.has_cycled, "is_ahead": is_ahead}
        return {"fetch": self._last, **flags}

    def plain(self, progress: Progress) -> Progress:
        """The progress as a checkpoint holds it."""
        self._note_state_after()
        if (fetch := progress["fetch"]) is None or not self._can_tell:
            return {}
        before, after = _counts(fetch.state), _counts(fetch.state_after)
        return progress | {
            "num_workers": getattr(self.loader, "num_workers", 0),
            "fetch": {
                "state": fetch.state,
                "random": as_text([fetch.origin, fetch.random]),
                "number": fetch.number,
                "is_first": fetch.is_first,
                "previous": fetch.previous and self.plain(fetch.previous),
                "moved": {key: count for key, count in after.items() if before.get(key) != count},
            },
        }

    def return_to(self, saved: Progress) -> bool:
        """Bring the loader back to a saved place, and return whether it has got there."""
        if not saved or saved["num_workers"] != getattr(self.loader, "num_workers", 0):
            return False
        fetch = saved["fetch"]
        if fetch["is_first"]:
            if fetch["previous"]:
                self.return_to(fetch["previous"])
            if self._repeat(saved, skipped=0, starts_unaided=True):
                return True
        self.holder.load_state_dict(deepcopy(fetch["state"]))
        if self._repeat(saved, skipped=0):
            return True
        # torchdata miscounts a stream without a state as it skips, so that is read here instead.
        return fetch["number"] > 0 and self._repeat(saved, skipped=fetch["number"])

    def _repeat(self, saved: Progress, skipped: int, starts_unaided: bool = False) -> bool:
        """Start a pass, and after `skipped` batches repeat the saved fetch. Check its counts.

        A pass that starts unaided must also begin in the saved state, with the same shuffle.
        """
        fetch = saved["fetch"]
        origin, random = json.loads(fetch["random"])
        self.generators.restore(origin)
        self._begin_pass()
        deque(islice(self._iterator_of_pass, skipped), maxlen=0)
        self._fetched, self.has_ended = fetch["number"], saved["has_ended"]
        self.generators.restore(random)
        try:
            batch = self._fetch()
        except StopIteration:
            return False
        assert self._last is not None
        self._note_state_after()
        if starts_unaided and not _has_same_numbers(self._last.state, fetch["state"]):
            return False
        self._last.state, self._last.is_first = fetch["state"], fetch["is_first"]
        if not fetch["moved"].items() <= _counts(self._last.state_after).items():
            return False
        if saved["has_ended"]:
            next(self._iterator_of_pass, None)
            self._iterator_of_pass = iter(())
        self._ahead = [batch] if saved["is_ahead"] else []
        return True

    def load_lightnings_state(self, state: Any) -> None:
        """Go on from the state that Lightning itself has stored, which nothing can check."""
        self.holder.load_state_dict(state)
        self._begin_pass()
        self._fetched = 1  # or more

    def _begin_pass(self) -> None:
        self._note_state_after()
        if self._last:
            self._end_of_last_pass = _with_short_history(self.progress(is_over=True), _MAX_HISTORY)
        self._origin, self._fetched, self._ahead = self.generators.state(), 0, []
        self._iterator_of_pass = iter(())  # so that the last pass's workers end first
        self._iterator_of_pass = iter(self.loader)

    def _fetch(self) -> Any:
        if self._ahead:
            return self._ahead.pop()
        state = self._state()
        if self._last and self._last.state_after is None:
            self._last.state_after = state
        number, random = self._fetched, self.generators.state()
        previous = None if number else self._end_of_last_pass
        fetch = _Fetch(state, random, self._origin, number, not number, previous)
        batch = next(self._iterator_of_pass)
        self._last, self._fetched = fetch, number + 1
        return batch

    def _note_state_after(self) -> None:
        if self._last and self._last.state_after is None:
            self._last.state_after = self._state()

    def _state(self) -> Any:
        try:
            return deepcopy(self.holder.state_dict()) if self._can_tell else {}
        except Exception:  # it still trains, and a resume starts the epoch over
            self._can_tell = False
            return {}


class StatefulLoader(StatefulStream):
    """A StatefulStream whose state Lightning stores too, for a resume without `exact_resume`."""

    def state_dict(self) -> Any:
        return self.loader.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.loader.load_state_dict(state)


def _with_short_history(progress: Progress, passes: int) -> Progress:
    fetch = progress["fetch"]
    if fetch.previous is None:
        return progress
    if not passes:
        return progress | {"fetch": replace(fetch, previous=None, is_first=False)}
    earlier = _with_short_history(fetch.previous, passes - 1)
    return progress | {"fetch": replace(fetch, previous=earlier)}


def _has_same_numbers(state: Any, other: Any) -> bool:
    """Whether two states agree in their whole numbers and arrays. The rest may be times."""
    if isinstance(state, Mapping) and isinstance(other, Mapping):
        return all(_has_same_numbers(state[key], other[key]) for key in state.keys() & other.keys())
    if isinstance(state, list | tuple) and isinstance(other, list | tuple):
        return len(state) == len(other) and all(map(_has_same_numbers, state, other))
    if hasattr(state, "tolist") and hasattr(other, "tolist"):
        return state.tolist() == other.tolist()
    return type(state) is not int or state == other


def _counts(state: Any, path: str = "") -> dict[str, int]:
    """The whole numbers in a state, by their paths."""
    if isinstance(state, Mapping):
        inner = (_counts(value, f"{path}/{key}") for key, value in state.items())
        return {key: count for counts in inner for key, count in counts.items()}
    return {path: state} if type(state) is int else {}
