"""The base of the loaders that stand in for a user's during a fit."""

from collections.abc import Iterator
from typing import Any

Progress = dict[str, Any]


class StandIn:
    """A loader's length and samplers, without its batches.

    On a resume it takes the loader's place while Lightning starts it, which would read and drop a
    batch of a stream.
    """

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    # Lightning tells these the epoch, and its batch size finder reads the last.
    sampler = property(lambda self: self.loader.sampler)
    batch_sampler = property(lambda self: self.loader.batch_sampler)
    dataset = property(lambda self: self.loader.dataset)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(())


class TrackedLoader(StandIn):
    """Gives a loader's batches, and notes what it takes to come back to the same place."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self.looks_ahead = False  # Lightning holds one batch that it has not trained yet
        self.has_ended = False  # in this pass
        self.has_cycled = False  # in this epoch, beside a longer loader
        self.combined_with: list[TrackedLoader] = []  # and itself, in a resumed epoch
        self._is_resumed = False

    def __iter__(self) -> Iterator[Any]:
        if self._is_resumed:
            self._is_resumed = False
        elif self.combined_with and all(c.has_ended or c.has_cycled for c in self.combined_with):
            # A CombinedLoader cycles until each has ended, and has forgotten which already had.
            return iter(())
        else:
            self._begin_pass()
            self.has_cycled, self.has_ended = self.has_cycled or self.has_ended, False
        return self._batches()

    def resume(self, progress: Progress) -> None:
        """Let the next `iter` go on with the pass that has been brought back to `progress`."""
        self.has_cycled = progress.get("has_cycled", False)
        self._is_resumed = True

    def close(self) -> None:
        """Stop any workers that are this object's own."""

    def _batches(self) -> Iterator[Any]:
        try:
            while True:
                yield self._fetch()
        except StopIteration:
            self.has_ended = True

    def _begin_pass(self) -> None:
        raise NotImplementedError

    def _fetch(self) -> Any:
        raise NotImplementedError
