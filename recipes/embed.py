"""`layerwise embed`: features for a folder of images."""

from pathlib import Path

import numpy as np
import torch

from recipes.augment import normalise
from recipes.data.folders import FolderListing
from recipes.data.resident import CentreCropReader
from recipes.data.unreadable import UnreadableFiles
from recipes.encoder import Encoder
from recipes.run.hardware import cuda_problem
from toolkit.support.devices import upload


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
    encoder, found = Encoder.load(checkpoint), FolderListing(Path(images)).images([])
    output.parent.mkdir(parents=True, exist_ok=True)
    problem = cuda_problem() if torch.cuda.device_count() else None
    if problem:
        print(f"Using the CPU: there is a GPU, but {problem}")
    device = torch.device("cuda" if torch.cuda.device_count() and not problem else "cpu")
    model = encoder.model.to(device)

    reader = CentreCropReader(found, encoder.image_size, encoder.eval_crop)
    features, rows = torch.empty(0), 0
    kept = np.empty(len(found), np.int64)
    unreadable = UnreadableFiles(len(found), max_bad_share)
    for batch in reader.batches(batch_size, num_workers, unreadable, "Embedding"):
        if count := len(batch.indices):
            batch_features = model(normalise(upload(batch.pixels[0], device)))
            if not rows:
                features = torch.empty(len(found), batch_features.shape[1])
            # A copy: a ViT's features are a view that would keep all its tokens alive.
            features[rows : rows + count] = batch_features
            kept[rows : rows + count] = batch.indices.numpy()
            rows += count
    paths = np.array([found.name(index) for index in kept[:rows]])
    with output.open("wb") as file:
        np.savez(file, features=features[:rows].numpy(), paths=paths)
    print(f"Wrote {rows:,} rows of {features.shape[1]} features to {output}")
