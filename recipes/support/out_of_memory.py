"""Say which setting to change when memory runs out."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from toolkit.errors import OUT_OF_MEMORY


def add_oom_hint(error: BaseException, work: str, advice: str) -> None:
    """Add advice to an error for memory. It keeps its type, which other code looks for.

    The first note stands, as it comes from nearest the cause.
    """
    on_a_cpu = isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)
    is_noted = any(OUT_OF_MEMORY in note for note in getattr(error, "__notes__", ()))
    if (on_a_cpu or isinstance(error, torch.OutOfMemoryError)) and not is_noted:
        error.add_note(f"{work} {OUT_OF_MEMORY}. {advice}")


@contextmanager
def oom_hint(work: str, advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        add_oom_hint(error, work, advice)
        raise
