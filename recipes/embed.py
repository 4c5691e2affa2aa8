"""`layerwise embed`: features for images."""

import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from torch import nn
from torch.utils.data import Dataset

from recipes.downstream.devices import Devices
from recipes.downstream.inference import (
    Inference,
    Results,
    cache_beside,
    options_for_every_image,
    write_rows,
)
from recipes.encoder.options import ModelOptions
from recipes.encoder.stored import Network
from recipes.features.cached import CachedFeatures
from recipes.process.hardware import Rank
from recipes.support.data_options import options_without_section


@options_without_section
def embed(
    checkpoint: str | Path,
    images: str | Path | Dataset,
    output: str | Path,
    batch_size: int | None = None,
    num_workers: int | None = None,
    max_bad_share: float = 0.1,
    backbone: nn.Module | str | None = None,
    *,
    backbone_args: Mapping[str, Any] | None = None,
    network: Network | None = None,
    precision: str = "fp32",
    devices: Devices = None,
    **options: Any,
) -> None:
    """Write an .npz with `features` and `paths`, one row for each readable image.

    If it is stopped, the same call goes on where it was.

    Args:
        checkpoint: Any model: a checkpoint, an export, a weights file or a pretrained name.
        images: A folder, a CSV, shards or a Dataset.
        output: The file to write, which may not exist yet.
        batch_size: Images in the model at a time. By default a number that suits the device.
        num_workers: Processes that decode files. By default they follow the cores.
        max_bad_share: Unreadable files are left out up to this fraction; more is an error.
        backbone: For a weights file, the backbone's name. For one of your own, a module to put the
            weights in, or its class path.
        backbone_args: More arguments for that backbone's constructor.
        network: "student" or "teacher", for a checkpoint with both. By default the one that its
            method's paper scores.
        precision: "fp32", or for speed "bf16", "fp16" or, on a GPU, "tf32".
        devices: A number of GPUs, a list of them, or "auto" for all; without a GPU, a number of
            processes. By default one device, or the ranks that torchrun or srun has started.
        options: Any of `ImageData`'s that say how to read images, such as `image_size`,
            `intensity` and `image_column`. Those that the model knows are by default its own.
    """
    options |= {
        "batch_size": batch_size,
        "num_workers": num_workers,
        "max_bad_share": max_bad_share,
    }
    reading = options_for_every_image(options)
    opening = ModelOptions(backbone, backbone_args, network)
    Inference(checkpoint, images, output, opening, precision, reading).run(_embed, devices)


def _embed(job: Inference, rank: Rank) -> None:
    with job.claim(rank) as output:
        features = CachedFeatures(*job.open(rank, "features"), cache_beside(output))
        what = f"rows of {features.width} features"
        write_rows(output, features, "Embedding", _write_arrays, what)


def _write_arrays(file: BinaryIO, results: Results) -> None:
    count, width = len(results), results.features.width
    text = np.dtype(f"<U{max(map(len, results.names()))}")
    with zipfile.ZipFile(file, "w") as archive:
        _add(archive, "features", np.dtype("<f4"), (count, width), results.chunks())
        _add(archive, "paths", text, (count,), (np.array(n, text) for n in results.names()))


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
