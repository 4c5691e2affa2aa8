"""Write checkpoints beside their target."""

import io
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from toolkit.support.files import write_whole


class DirectCheckpointIO(TorchCheckpointIO):
    """Lightning's own goes through $TMPDIR, which may be full, and where a kill leaves orphans."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        if "://" in str(path) or storage_options is not None:
            return super().save_checkpoint(checkpoint, path, storage_options)
        path = Path(path).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        # Through memory, as torch's writer would hide a full disk behind an error of its own.
        torch.save(checkpoint, content := io.BytesIO())
        write_whole(path, content.getbuffer())
