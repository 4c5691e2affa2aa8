"""A record in a pack file: a header with a checksum and a key, and then an array's bytes."""

import os
import struct
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

_HEADER = struct.Struct("<I4sQQ4I")  # checksum, dtype, key, the record's size, axes, shape
HEADER_BYTES = _HEADER.size


def encode(key: int, values: NDArray) -> NDArray[np.uint8]:
    """Encode an array with up to three axes as a record."""
    record = np.empty(HEADER_BYTES + values.nbytes, np.uint8)
    record[HEADER_BYTES:].view(values.dtype).reshape(values.shape)[...] = values
    shape = (values.ndim, *values.shape, *[0] * (3 - values.ndim))
    _HEADER.pack_into(record.data, 0, 0, values.dtype.str.encode(), key, len(record), *shape)
    struct.pack_into("<I", record.data, 0, _crc32(record[4:]))
    return record


def read(file: Any, start: int, size: int, key: int) -> NDArray | None:
    """Read a record's array, or return None if it is damaged."""
    record = np.empty(size, np.uint8)
    file.seek(start)
    if file.readinto(record) != size:
        return None
    checksum, dtype, found, _, axes, *shape = _HEADER.unpack_from(record.data)
    if (found, checksum) != (key, _crc32(record[4:])):
        return None
    return record[HEADER_BYTES:].view(dtype.rstrip(b"\0").decode()).reshape(shape[:axes])


def scan(file: BinaryIO) -> Iterator[tuple[int, int, int]]:
    """Yield each record's key, start and size, up to a record that is cut short."""
    start, end = 0, os.fstat(file.fileno()).st_size
    while len(header := file.read(HEADER_BYTES)) == HEADER_BYTES:
        _, _, key, size, *_ = _HEADER.unpack(header)
        if not HEADER_BYTES <= size <= end - start:
            return
        yield key, start, size
        start = file.seek(start + size)


def _crc32(content: Any) -> int:
    if len(content) < 1 << 16:
        return zlib.crc32(content)
    import imagecodecs

    return imagecodecs.deflate_crc32(content)  # the same number, six times as fast
