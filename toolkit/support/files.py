"""Files that are whole or absent, whenever the process is killed."""

import os
from pathlib import Path


def partial_path(path: Path) -> Path:
    """Always the same, so that the next write replaces what a kill left behind."""
    return path.with_name(f".{path.name}.partial")


def write_whole(path: Path, content: bytes | memoryview) -> None:
    """Write beside `path`, and rename."""
    unfinished = partial_path(path)
    try:
        with unfinished.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
