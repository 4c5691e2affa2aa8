"""From a folder or a named data set to batches of augmented views."""

from recipes.data.formats.reading import ImageTooLarge, UnreadableImage, read_image
from recipes.data.module import ImageData

__all__ = ["ImageData", "ImageTooLarge", "UnreadableImage", "read_image"]
