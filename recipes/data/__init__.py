"""Turn a folder or a named data set into batches of augmented views."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from recipes.data.formats.reading import ImageTooLarge, UnreadableImage, read_image

if TYPE_CHECKING:
    from recipes.data.module import ImageData

__all__ = ["ImageData", "ImageTooLarge", "UnreadableImage", "read_image"]


def __getattr__(name: str) -> Any:
    """Import ImageData only when it is asked for: inference starts sooner without Lightning."""
    if name != "ImageData":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module("recipes.data.module").ImageData
