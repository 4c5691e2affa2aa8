"""Write checkpoints beside their target, and read one only once."""

import io
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from toolkit.support.files import write_atomically


class DirectCheckpointIO(TorchCheckpointIO):
    """A CheckpointIO that avoids $TMPDIR, which may be full and where a kill leaves orphans."""

    def __init__(self, loaded: dict[str, Any] | None = None) -> None:
        super().__init__()
        self._loaded = loaded  # the checkpoint to resume from, if it has been read already

    def __getstate__(self) -> dict[str, Any]:
        return {"_loaded": None}  # a spawned rank reads the file itself

    def load_checkpoint(self, path: str | Path, *args: Any, **kwargs: Any) -> dict[str, Any]:
        loaded, self._loaded = self._loaded, None
        return loaded or super().load_checkpoint(path, *args, **kwargs)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        if "://" in str(path) or storage_options is not None:
            return super().save_checkpoint(checkpoint, path, storage_options)
        path = Path(path).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        # Through memory, as torch's writer would hide a full disk behind an error of its own.
        torch.save(checkpoint, content := io.BytesIO())
        write_atomically(path, content.getbuffer())
