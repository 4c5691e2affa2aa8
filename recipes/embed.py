"""`layerwise embed`: features for images."""

import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn
from torch.utils.data import Dataset

from recipes.data.choosing import Given
from recipes.encoder import Encoder
from recipes.inference.extractor import Batching, Extractor
from recipes.inference.output import every_image, new_file, writing
from recipes.inputs import Ranges
from recipes.run.hardware import best_device


def embed(
    checkpoint: str | Path,
    images: str | Path | Dataset,
    output: str | Path,
    batch_size: int = 128,
    num_workers: int | None = None,
    max_bad_share: float = 0.1,
    backbone: nn.Module | str | None = None,
    intensity: Ranges | None = None,
    image_column: str | None = None,
    image_size: int | None = None,
) -> None:
    """Write an .npz with `features` and `paths`, one row for each readable image.

    If it is stopped, the same call goes on where it was.

    Args:
        checkpoint: Any model: a checkpoint, an export, a weights file or a published name.
        images: A folder, a CSV, shards or a Dataset.
        output: The file to write, which may not exist yet.
        batch_size: Images in the model at a time.
        num_workers: Processes that decode files. By default they follow the cores.
        max_bad_share: Unreadable files are left out up to this share; more is an error.
        backbone: For a weights file, the backbone's name. For one of your own, a module to put the
            weights in, or its class path.
        intensity: The values that become 0 and 1, in place of the model's range.
        image_column: A table's column with the images or their paths.
        image_size: The side of the input, in place of the model's own.
    """
    output, batching = new_file(output), Batching(batch_size, num_workers, max_bad_share)
    encoder = Encoder.load(checkpoint, backbone, image_size)
    given, found = Given(intensity=intensity, prefix=""), every_image(images, image_column)
    extractor = Extractor.for_images(encoder, found, given, best_device(), batching)
    with (
        writing(output, extractor, found, "Embedding") as (file, results),
        zipfile.ZipFile(file, "w") as archive,
    ):
        count, text = len(results), np.dtype(f"<U{max(map(len, results.names()), default=1)}")
        _add(archive, "features", np.dtype("<f4"), (count, extractor.width), results.pieces())
        _add(archive, "paths", text, (count,), (np.array(name, text) for name in results.names()))
    print(f"Wrote {count:,} rows of {extractor.width} features to {output}{results.left_out}")


def _add(
    archive: zipfile.ZipFile,
    name: str,
    dtype: np.dtype,
    shape: tuple[int, ...],
    pieces: Iterable[NDArray[Any]],
) -> None:
    """As `np.savez` would, which needs the whole array in memory."""
    with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
        header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for piece in pieces:
            file.write(piece.tobytes())
