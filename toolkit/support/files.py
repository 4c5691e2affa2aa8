"""Files that are whole or absent, whenever the process is killed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO


def partial_path(path: Path) -> Path:
    """The path of a file being written. It is fixed, so that a write replaces a kill's remains."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def errors_naming(path: Path) -> Iterator[None]:
    """Make a failed write name the file that the user knows, and not a hidden one beside it."""
    try:
        yield
    except OSError as error:
        if error.errno and (error.filename is None or f".{path.name}." in str(error.filename)):
            error.filename = str(path)
        raise


@contextmanager
def fresh_file(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Open a new file in place of any of that name, never through a link, and sync it after."""
    path.unlink(missing_ok=True)
    with open(path, "xb", opener=partial(os.open, mode=mode)) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def write_atomically(path: Path, content: bytes | memoryview, private: bool = False) -> None:
    """Replace a file in a folder that one process writes to. Only its owner reads a private one."""
    unfinished = partial_path(path)
    try:
        with errors_naming(path):
            with fresh_file(unfinished, 0o600 if private else 0o666) as file:
                file.write(content)
            unfinished.replace(path)
    finally:
        with suppress(OSError):  # this fails on a read-only disk too
            unfinished.unlink()
