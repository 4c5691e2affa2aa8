"""Models with random weights, saved as their libraries publish them."""

from pathlib import Path
from typing import Any

import timm
import torch
from timm.models._hub import save_for_hf


def save_timms(name: str, folder: Path, side: int | None = None) -> None:
    overlay = {"input_size": (3, side, side)} if side else {}
    model: Any = timm.create_model(name, pretrained_cfg_overlay=overlay)
    if any(isinstance(layer, torch.nn.BatchNorm2d) for layer in model.modules()):
        with torch.no_grad():  # for its statistics, without which the features fade to nothing
            for _ in range(20):
                model(torch.randn(4, 3, 64, 64))
    save_for_hf(model, str(folder), safe_serialization=True)


def save_swin(folder: Path) -> None:
    """A small Swin of transformers."""
    import transformers

    transformers.logging.disable_progress_bar()
    sizes: Any = {"depths": [2, 2, 4, 2], "embed_dim": 64, "num_heads": [2, 4, 8, 16]}
    transformers.SwinModel(transformers.SwinConfig(**sizes)).save_pretrained(folder)
    transformers.BitImageProcessor().save_pretrained(folder)
