"""`layerwise export`: weights that stock torchvision or timm can load."""

import json
from dataclasses import asdict
from pathlib import Path

from safetensors.torch import save_file

from recipes.augment import MEAN, STD
from recipes.encoder import Encoder


def export(checkpoint: str | Path, folder: str | Path) -> None:
    """Write `model.safetensors` and `config.json`. Neither may exist yet."""
    encoder = Encoder.load(checkpoint)
    weights, config = Path(folder, "model.safetensors"), Path(folder, "config.json")
    for path in (weights, config):
        if path.exists():
            raise FileExistsError(f"{path} exists already: remove it or choose another folder")
    weights.parent.mkdir(parents=True, exist_ok=True)
    save_file({key: w.contiguous() for key, w in encoder.model.state_dict().items()}, weights)
    inputs = {"input_size": encoder.image_size, "eval_crop": encoder.eval_crop}
    description = asdict(encoder.architecture) | inputs | {"mean": MEAN, "std": STD}
    config.write_text(json.dumps(description, indent=2) + "\n", encoding="utf-8")
    print(f"Wrote {weights} and {config}")
