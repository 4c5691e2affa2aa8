"""`layerwise embed`: features for images."""

import shutil
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.utils.data import Dataset

from recipes.augment import normalise
from recipes.data.choosing import Given, choose_inputs
from recipes.data.images import Images
from recipes.data.resident import CentreCropReader
from recipes.data.sample import Sample
from recipes.data.sources import Origin, as_root
from recipes.data.sources.part import Columns
from recipes.data.unreadable import UnreadableFiles
from recipes.encoder import Encoder
from recipes.inputs import Hold, Ranges
from recipes.limits import MAX_PROCESSES, check_settings
from recipes.run.hardware import cuda_problem
from toolkit.errors import ExistingFile, FileProblem
from toolkit.support.devices import upload
from toolkit.support.files import whole_file


def embed(
    checkpoint: str | Path,
    images: str | Path | Dataset,
    output: str | Path,
    batch_size: int = 128,
    num_workers: int = 0,
    max_bad_share: float = 0.1,
    backbone: nn.Module | str | None = None,
    intensity: Ranges | None = None,
    image_column: str | None = None,
) -> None:
    """Write an .npz with `features` and `paths`, one row for each readable image.

    `checkpoint` may also be an export's folder. `backbone` is for one of your own: a module to put
    the weights in, or its class path. `intensity` takes the place of the encoder's range.
    """
    output = Path(output).expanduser()
    check_settings(
        ("batch_size", batch_size, batch_size >= 1, "positive"),
        ("num_workers", num_workers, 0 <= num_workers <= MAX_PROCESSES, f"0 to {MAX_PROCESSES}"),
        ("max_bad_share", max_bad_share, 0 <= max_bad_share <= 1, "a share from 0 to 1"),
    )
    if output.exists():
        raise ExistingFile(f"{output} exists already: remove it or choose another name")
    encoder = Encoder.load(checkpoint, backbone)
    origin = Origin(as_root(images), columns=Columns(image_column, labelled=False))
    given, found = Given(intensity=intensity, prefix=""), origin.everything()
    output.parent.mkdir(parents=True, exist_ok=True)
    with whole_file(output) as file:  # first, so that a target that cannot be written costs no work
        found = _as_it_takes_them(encoder, found, given)
        unreadable = UnreadableFiles(len(found), max_bad_share)
        features, kept = _features(encoder, found, batch_size, num_workers, unreadable, output)
        np.savez(file, features=features, paths=np.array([found.name(index) for index in kept]))
    print(f"Wrote {len(kept):,} rows of {features.shape[1]} features to {output}")


def _as_it_takes_them(encoder: Encoder, images: Images, given: Given) -> Images:
    sample = Sample.of(images, 2 * encoder.image_size)
    inputs, note, doubt, is_measured = choose_inputs(given, sample, encoder.inputs, Hold.IN_USE)
    if is_measured:
        doubt = (
            f"the encoder has no intensity range for such images, so they are read with {note}. "
            "To read other images alike, give that range as --intensity"
        )
    if doubt:
        warnings.warn(doubt, stacklevel=1)
    return replace(images, inputs=inputs)


def _features(
    encoder: Encoder,
    images: Images,
    batch_size: int,
    workers: int,
    unreadable: UnreadableFiles,
    output: Path,
) -> tuple[NDArray, NDArray]:
    """Those of the readable images, and their indices."""
    device = _device()
    model = encoder.model.to(device)
    reader = CentreCropReader(images, encoder.image_size, encoder.eval_crop)
    features, rows = torch.empty(0, 0), 0
    kept = np.empty(len(images), np.int64)
    for batch in reader.batches(range(len(images)), batch_size, workers, unreadable, "Embedding"):
        if count := len(batch.indices):
            with torch.no_grad():
                batch_features = model(normalise(upload(batch.pixels[0], device), images.inputs))
            if not rows:
                features = torch.empty(len(images), batch_features.shape[1])
                _check_room(output, features.nbytes)
            # A copy: a ViT's features are a view that would keep all its tokens alive.
            features[rows : rows + count] = batch_features
            kept[rows : rows + count] = batch.indices.numpy()
            rows += count
    return features[:rows].numpy(), kept[:rows]


def _device() -> torch.device:
    problem = cuda_problem() if torch.cuda.device_count() else None
    if problem:
        print(f"Using the CPU: there is a GPU, but {problem}")
    return torch.device("cuda" if torch.cuda.device_count() and not problem else "cpu")


def _check_room(output: Path, size: int) -> None:
    disk = shutil.disk_usage(output.parent)
    if disk.total and disk.free < size:  # some network disks report no size
        raise FileProblem(f"{output} needs {size:,} bytes, and its disk has {disk.free:,} free")
