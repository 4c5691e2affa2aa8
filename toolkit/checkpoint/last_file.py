"""A run's `last.ckpt`: always whole, written through the Trainer, and known by the run's id."""

import zipfile
from pathlib import Path
from typing import Any

import fsspec
from lightning.pytorch import Trainer

from toolkit.checkpoint.io import DirectCheckpointIO
from toolkit.checkpoint.staging import StagingCheckpointIO, write_staged
from toolkit.errors import BadValue
from toolkit.support import lightning_internals as internals

RUN_ID = "layerwise_run_id"


class LastFile:
    """A checkpoint that each save replaces in one step.

    A local one is staged. A remote one is written directly, as a store shows an object only once
    it is whole.
    """

    def __init__(self, trainer: Trainer, path: str) -> None:
        self.trainer, self.path = trainer, path
        self.files, self._path_in_files = fsspec.core.url_to_fs(path)
        strategy, is_local = trainer.strategy, "://" not in path
        if not is_local and internals.is_lightnings(strategy, "ModelParallelStrategy"):
            raise BadValue(f"ModelParallelStrategy would write {path} to the local disk: mount it")
        self._is_async = internals.is_lightnings(strategy.checkpoint_io, "AsyncCheckpointIO")
        if self._is_async:
            internals.wrap_async_writer(strategy.checkpoint_io, self._staging)
        else:
            strategy.checkpoint_io = _direct(strategy.checkpoint_io)
        self._is_staged = is_local and not self._is_async

    def save(self, weights_only: bool) -> None:
        """Save on all ranks together."""
        trainer = self.trainer
        if self._is_staged:
            has_moved = write_staged(
                Path(self.path),
                lambda target: trainer.save_checkpoint(target, weights_only),
                moves_files=trainer.is_global_zero,
            )
            self._is_staged = trainer.strategy.broadcast(has_moved)
        if not self._is_staged:
            trainer.save_checkpoint(self.path, weights_only)

    def save_alone(self, checkpoint: dict[str, Any]) -> None:
        """Save on rank 0, without a collective."""
        io = self.trainer.strategy.checkpoint_io
        if self._is_staged:
            write_staged(Path(self.path), lambda target: io.save_checkpoint(checkpoint, target))
        else:
            io.save_checkpoint(checkpoint, self.path)

    def wait(self) -> None:
        """Wait for a save that is still being written."""
        if self._is_async:
            self.trainer.strategy.checkpoint_io.teardown()

    def exists(self) -> bool:
        return self.files.exists(self._path_in_files)

    def is_at(self, other: str | Path | None) -> bool:
        if other is None:
            return False
        if "://" in self.path:
            return str(other) == self.path
        return Path(other).expanduser().resolve() == Path(self.path).resolve()

    def belongs_to(self, run_id: str) -> bool:
        """Whether the file has this id. torch's pickle is searched, so that nothing in it runs."""
        path = self._path_in_files
        for file in self.files.glob(f"{path}/**/*.pt") if self.files.isdir(path) else [path]:
            with self.files.open(file, "rb") as content:
                if not zipfile.is_zipfile(content):
                    return self._stored_id() == run_id
                with zipfile.ZipFile(content) as archive:
                    pickles = (name for name in archive.namelist() if name.endswith("data.pkl"))
                    if any(run_id.encode() in archive.read(name) for name in pickles):
                        return True
        return False

    def _stored_id(self) -> str | None:
        """The id in a file of a CheckpointIO's own format."""
        try:
            io = self.trainer.strategy.checkpoint_io
            return io.load_checkpoint(self.path, weights_only=True).get(RUN_ID)
        except Exception:  # it is no checkpoint of that kind
            return None

    def _staging(self, inner: Any) -> StagingCheckpointIO:
        if isinstance(inner, StagingCheckpointIO):
            return inner
        return StagingCheckpointIO(_direct(inner), Path(self.path).name)


def _direct(io: Any) -> Any:
    is_default = internals.is_lightnings_class(type(io), "TorchCheckpointIO")
    return DirectCheckpointIO() if is_default else io
