"""`layerwise embed`: features for images."""

import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn
from torch.utils.data import Dataset

from recipes.downstream.inference import compute_rows, open_inputs
from recipes.support.data_options import options_without_section
from recipes.support.outputs import claim_file


@options_without_section
def embed(
    checkpoint: str | Path,
    images: str | Path | Dataset,
    output: str | Path,
    batch_size: int = 128,
    num_workers: int | None = None,
    max_bad_share: float = 0.1,
    backbone: nn.Module | str | None = None,
    **options: Any,
) -> None:
    """Write an .npz with `features` and `paths`, one row for each readable image.

    If it is stopped, the same call goes on where it was.

    Args:
        checkpoint: Any model: a checkpoint, an export, a weights file or a pretrained name.
        images: A folder, a CSV, shards or a Dataset.
        output: The file to write, which may not exist yet.
        batch_size: Images in the model at a time.
        num_workers: Processes that decode files. By default they follow the cores.
        max_bad_share: Unreadable files are left out up to this fraction; more is an error.
        backbone: For a weights file, the backbone's name. For one of your own, a module to put the
            weights in, or its class path.
        options: Any of `ImageData`'s that say how to read images, such as `image_size`,
            `intensity` and `image_column`. Those that the model knows are by default its own.
    """
    options |= {
        "batch_size": batch_size,
        "num_workers": num_workers,
        "max_bad_share": max_bad_share,
    }
    with claim_file(output) as target:
        extractor, found = open_inputs(checkpoint, images, backbone, options)
        results = compute_rows(target, extractor, found, "Embedding")
        count, text = len(results), np.dtype(f"<U{max(map(len, results.names()))}")
        with target.writing() as file, zipfile.ZipFile(file, "w") as archive:
            _add(archive, "features", np.dtype("<f4"), (count, extractor.width), results.chunks())
            _add(archive, "paths", text, (count,), (np.array(n, text) for n in results.names()))
    print(results.summary(f"rows of {extractor.width} features", target))


def _add(
    archive: zipfile.ZipFile,
    name: str,
    dtype: np.dtype,
    shape: tuple[int, ...],
    chunks: Iterable[NDArray[Any]],
) -> None:
    """Write an array in chunks, as `np.savez` would if it had the whole array in memory."""
    with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
        header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for chunk in chunks:
            file.write(chunk.tobytes())
