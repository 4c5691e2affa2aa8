"""Progress of work whose length is not known beforehand."""

import time

_SECONDS = 10


class SlowProgress:
    """Call it at every iteration. It prints a line every ten seconds, so quick work prints none."""

    def __init__(self, title: str) -> None:
        self.title, self._iterations, self._printed = title, 0, time.monotonic()

    def __call__(self, stage: str) -> None:
        self._iterations += 1
        if time.monotonic() - self._printed >= _SECONDS:
            print(f"{self.title}: {stage}, iteration {self._iterations:,}", flush=True)
            self._printed = time.monotonic()
