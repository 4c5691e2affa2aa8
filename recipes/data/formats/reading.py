"""One image file to upright RGB, and the errors of one that cannot be read."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from recipes.data.formats import decode
from recipes.data.formats.picture import TooLarge
from recipes.support.inputs import Inputs
from recipes.support.summary import printable
from toolkit.errors import BadValue, FileProblem, Refusal


class UnreadableImage(FileProblem):
    """A file that is damaged, or is not an image of the kind that is needed. Training skips it."""


class ImageTooLarge(UnreadableImage, BadValue):
    """An image past the limit of pixels. This is raised before it is decoded."""


def read_image(path: str | os.PathLike[str], *, min_side: int | None = None) -> Tensor:
    """Read a file as uint8 3 x H x W: upright, scaled from its declared depth, and on white.

    With `min_side`, a JPEG may be decoded at a fraction of its size, but no smaller than that.
    """
    with as_unreadable(os.fsdecode(path)):
        return decode(os.fsdecode(path), min_side).pixels(Inputs())


@contextmanager
def as_unreadable(name: str) -> Iterator[None]:
    try:
        yield
    except TooLarge as error:
        raise ImageTooLarge(printable(f"cannot read {name}: {error}")) from None
    except Exception as error:  # decoders raise many kinds on damaged input
        kind = "" if isinstance(error, Refusal | OSError) else f"{type(error).__name__}: "
        raise UnreadableImage(printable(f"cannot read {name}: {kind}{error}")) from error
