"""Loaders whose workers persist."""

from typing import Any

from torch.utils.data import DataLoader


def stop_workers(loader: DataLoader) -> None:
    """The next pass starts new ones. Left to the garbage collector, each takes 5 s to stop."""
    iterator: Any = loader._iterator
    if iterator is not None:
        loader._iterator = None
        iterator._shutdown_workers()
