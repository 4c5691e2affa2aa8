"""From a folder or a named data set to batches of augmented views."""

from recipes.data.module import ImageData
from recipes.data.reading import ImageTooLarge, UnreadableImage, read_image

__all__ = ["ImageData", "ImageTooLarge", "UnreadableImage", "read_image"]
