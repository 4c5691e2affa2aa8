"""Let any writer of checkpoints replace a local file in one step."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning.pytorch.plugins import CheckpointIO

from toolkit.support.files import errors_naming, partial_path

PREVIOUS = "previous.ckpt"  # a sharded checkpoint that has made way, as folders cannot be swapped


def write_staged(path: Path, write: Callable[[Path], None], moves_files: bool = True) -> bool:
    """Have `path` written in a hidden folder beside it, and then move all of that into place.

    Returns whether anything was there: a CheckpointIO may keep its files elsewhere. Of several
    ranks, all write and one moves.
    """
    stage = partial_path(path)
    try:
        with errors_naming(path):
            if moves_files:
                _remove(stage)  # a kill's
                stage.mkdir(parents=True)
            write(stage / path.name)
            written = list(stage.iterdir()) if moves_files else []
            for new in written:
                _replace(new, path.with_name(new.name))
    finally:
        if moves_files:
            _remove(stage)
    return bool(written)


class StagingCheckpointIO(CheckpointIO):
    """Stages the local files of one name that `inner` writes, in an AsyncCheckpointIO's thread."""

    def __init__(self, inner: CheckpointIO, name: str) -> None:
        self.inner, self.name = inner, name

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        def write(target: Any) -> None:
            self.inner.save_checkpoint(checkpoint, target, storage_options=storage_options)

        is_staged = Path(path).name == self.name and "://" not in str(path)
        if not (is_staged and write_staged(Path(path), write)):
            write(path)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return self.inner.load_checkpoint(*args, **kwargs)

    def remove_checkpoint(self, path: Any) -> None:
        self.inner.remove_checkpoint(path)


def _replace(new: Path, path: Path) -> None:
    if not new.is_dir():
        with new.open("r+b") as file:
            os.fsync(file.fileno())
    if path.exists() and (new.is_dir() or path.is_dir()):
        _remove(previous := path.with_name(PREVIOUS))
        path.rename(previous)
    new.replace(path)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    elif os.path.lexists(path):
        path.unlink()
