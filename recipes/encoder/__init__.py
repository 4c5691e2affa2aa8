"""The encoder inside a recipe's checkpoint."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from recipes.encoder.backbones import Architecture

KEY = "encoder"


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no checkpoint {path}")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged, or is not a checkpoint of a recipe") from error
    if not isinstance(checkpoint, dict) or KEY not in checkpoint:
        raise ValueError(f"{path} is not a checkpoint of a recipe")
    return checkpoint


@dataclass
class Encoder:
    architecture: Architecture
    image_size: int
    eval_crop: float
    model: nn.Module

    @classmethod
    def load(cls, path: str | Path) -> "Encoder":
        checkpoint = read_checkpoint(path)
        about = checkpoint[KEY]
        architecture = Architecture(**about["architecture"])
        model = architecture.build()
        weights = checkpoint["state_dict"].items()
        model.load_state_dict(
            {key.removeprefix("backbone."): w for key, w in weights if key.startswith("backbone.")}
        )
        return cls(architecture, about["image_size"], about["eval_crop"], model.eval())
