"""Check on one's own GPU that the fast paths work, and how fast they are."""

from collections.abc import Callable, Iterator

# A check returns its figures as text, and fails by raising an error.
Checks = Iterator[tuple[str, Callable[[], str]]]


class CheckFailed(Exception):
    """A result that is wrong."""


def require(holds: bool, figures: str) -> str:
    if not holds:
        raise CheckFailed(figures)
    return figures
