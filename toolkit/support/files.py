"""Files that are whole or absent, whenever the process is killed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


def partial_path(path: Path) -> Path:
    """Always the same, so that the next write replaces what a kill left behind."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def errors_naming(path: Path) -> Iterator[None]:
    """A failed write names the file that the user knows, and not the unfinished one."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename in (None, str(partial_path(path))):
            error.filename = str(path)
        raise


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Opens a file beside `path` at once, and renames it if the block ends well."""
    unfinished = partial_path(path)
    try:
        with errors_naming(path):
            with unfinished.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            unfinished.replace(path)
    finally:
        with suppress(OSError):  # this fails on a read-only disk too
            unfinished.unlink()


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    with atomic_file(path) as file:
        file.write(content)
