"""`layerwise embed`: features for a folder of images."""

from pathlib import Path

import numpy as np
import torch

from recipes.augment import normalise
from recipes.data.damage import DamageLog
from recipes.data.folders import Listing
from recipes.data.resident import Squares
from recipes.encoder import Encoder


@torch.inference_mode()
def embed(
    checkpoint: str | Path,
    images: str | Path,
    output: str | Path,
    batch_size: int = 128,
    num_workers: int = 0,
    max_bad_share: float = 0.1,
) -> None:
    """Write an .npz with `features` and `paths`, one row for each readable image."""
    output = Path(output)
    if batch_size < 1:
        raise ValueError(f"batch_size must be positive, got {batch_size}")
    if output.exists():
        raise FileExistsError(f"{output} exists already: remove it or choose another name")
    encoder, found = Encoder.load(checkpoint), Listing(Path(images)).images([])
    output.parent.mkdir(parents=True, exist_ok=True)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = encoder.model.to(device)

    squares = Squares(found, encoder.image_size, encoder.eval_crop)
    features = []
    paths: list[str] = []
    log = DamageLog(len(found), max_bad_share)
    for batch in squares.batches(batch_size, num_workers, log, "Embedding"):
        if len(batch.indices):
            features.append(model(normalise(batch.pixels[0].to(device))).cpu())
            paths += map(found.name, batch.indices.tolist())
    with output.open("wb") as file:
        np.savez(file, features=torch.cat(features).numpy(), paths=np.array(paths))
    print(f"Wrote {len(paths):,} rows of {features[0].shape[1]} features to {output}")
