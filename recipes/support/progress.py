"""Progress of work that is mostly quick, and sometimes takes minutes."""

import time
from collections.abc import Callable

_SECONDS = 5
Progress = Callable[[str], None]  # is told often where the work stands


def silent(_: str) -> None:
    pass


def slow_progress(title: str) -> Progress:
    """A reporter that prints a line every five seconds, so that quick work prints none."""
    printed = time.monotonic()

    def show(stage: str) -> None:
        nonlocal printed
        if time.monotonic() - printed >= _SECONDS:
            print(f"{title}: {stage}", flush=True)
            printed = time.monotonic()

    return show
