"""A result file with a row for each image, made in bounded memory and continued after a kill."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from recipes.data.cache import Cache
from recipes.data.images import Images, Indices
from recipes.data.sources import every_image
from recipes.encoder import Encoder
from recipes.features.cached import CachedFeatures
from recipes.features.extractor import Extractor
from recipes.process.hardware import best_device
from recipes.support.data_options import DataOptions, option
from recipes.support.outputs import NewFile
from recipes.support.paths import describe
from recipes.support.summary import counted, format_summary, printable
from toolkit.errors import BadValue, FileProblem

_AT_ONCE = 1024  # rows


@dataclass(frozen=True)
class Results:
    """The rows of the readable images, which wait on the disk."""

    features: CachedFeatures
    readable: Indices

    def __len__(self) -> int:
        return len(self.readable)

    def names(self) -> Iterator[str]:
        return map(self.features.images.name, self.readable)

    def chunks(self) -> Iterator[NDArray[np.float32]]:
        for start in range(0, len(self), _AT_ONCE):
            values = self.features.read(self.readable[start : start + _AT_ONCE])
            if np.isnan(values[:, 0]).any():
                raise FileProblem("some images could be read at first, and cannot be any more")
            yield values

    def summary(self, what: str, output: NewFile) -> str:
        count = len(self.features.images) - len(self)
        left_out = f"; {count:,} left out as unreadable" if count else ""
        return printable(f"Wrote {len(self):,} {what} to {output.path}{left_out}")


def open_inputs(
    model: str | Path, images: Any, backbone: nn.Module | str | None, given: dict[str, Any]
) -> tuple[Extractor, Images]:
    """Open the model and the images for `embed` or `predict`, and print a summary."""
    if unused := given.keys() & {"holdout", "near_copies"}:
        raise BadValue(f"every image gets a row, so unset {option(min(unused))}")
    options = DataOptions(**given)
    root = options.checked_root(images)
    encoder, found = Encoder.load(model, backbone, options.image_size), every_image(root, options)
    extractor = Extractor.for_each_image(encoder, found, options, best_device())
    rows = {"Model": str(model), "Images": f"{describe(root)}: {counted(len(found), 'image')}"}
    print(format_summary(rows | extractor.describe(found)))
    return extractor, found


def compute_rows(
    output: NewFile,
    extractor: Extractor,
    images: Images,
    progress: str,
    row_of: Callable[[Tensor], Tensor] | None = None,
    depends_on: tuple[Tensor, ...] = (),
) -> Results:
    """Compute the rows into a cache beside the output, where the same call finds them again."""
    cache = Cache(output.path.parent, prefix=output.progress_prefix)
    features = CachedFeatures(extractor, images, cache, row_of, depends_on)
    if done := len(images) - len(features.entries.lacking(features.rows)):
        print(f"Continuing from the {done:,} images that are done")
    size, disk = features.lacking_bytes, shutil.disk_usage(cache.folder)
    if disk.total and disk.free < size:  # some network disks report no size
        raise FileProblem(
            f"{output.path} needs {size:,} bytes, and its disk has {disk.free:,} free"
        )
    features.fill(progress)
    if cache.problem:
        raise FileProblem(f"{output.path}: {cache.problem}")
    if not features.is_readable.any():
        raise BadValue("none of the images can be read")
    return Results(features, np.flatnonzero(features.is_readable))
