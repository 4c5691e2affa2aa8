"""Decode a file, or a Dataset's item, into its values."""

import io
import os
import stat
from typing import BinaryIO

import PIL
import torch

from recipes.data.formats.photos import decode_photo
from recipes.data.formats.picture import Picture
from recipes.data.formats.tiff import SIGNATURES, decode_tiff
from toolkit.errors import BadValue

# What decoded pixels depend on, for a cache's keys. Raise the number when ours change.
DECODERS = f"3 {PIL.__version__} {torch.__version__}"
File = str | os.PathLike[str] | bytes  # a path, or the content


def decode(file: File, min_side: int | None = None) -> Picture:
    """Decode an image file by its content, whatever its extension says."""
    with opened(file) as stream:
        signature = stream.read(4)
        if not signature:
            raise BadValue("it is empty")
        stream.seek(0)
        return decode_tiff(stream) if signature in SIGNATURES else decode_photo(stream, min_side)


def opened(file: File) -> BinaryIO:
    if isinstance(file, bytes):
        return io.BytesIO(file)
    if not stat.S_ISREG(os.stat(file).st_mode):  # noqa: PTH116  (to open a pipe would wait forever)
        raise BadValue("it is not a regular file")
    return open(file, "rb")  # noqa: PTH123
