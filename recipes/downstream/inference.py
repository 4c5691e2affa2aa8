"""A result file with a row for each image, made in bounded memory and continued after a kill."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from recipes.data.cache import Cache
from recipes.data.images import Images, Indices
from recipes.data.sources import every_image
from recipes.distributed import on_rank_zero
from recipes.downstream.devices import Devices, downloading_once, run_on_devices
from recipes.encoder import Encoder
from recipes.encoder.options import ModelOptions
from recipes.encoder.stored import Use
from recipes.features.cached import CachedFeatures
from recipes.features.extractor import Extractor
from recipes.features.sharing import fill_cache
from recipes.process.hardware import Rank
from recipes.support.data_options import DataOptions, check_precision_name, option
from recipes.support.outputs import NewFile, claim_file
from recipes.support.paths import describe, local_path
from recipes.support.summary import counted, format_summary, printable, with_network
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


@dataclass(frozen=True)
class Inference:
    """A call of `embed` or `predict`: its model, images, output and settings."""

    model: str | Path
    images: Any
    output: str | Path
    opening: ModelOptions
    precision: str
    options: DataOptions

    def run(self, work: Callable[["Inference", Rank], None], devices: Devices) -> None:
        check_precision_name(self.precision)
        run_on_devices(partial(work, self), devices, (self.model, self.images, self.output))

    def claim(self, rank: Rank) -> AbstractContextManager[NewFile]:
        """Claim the output on rank zero. The others only put their progress beside it."""
        if rank.is_first:
            return claim_file(self.output)
        return nullcontext(NewFile(local_path(self.output, "the output")))

    def open(self, rank: Rank, use: Use) -> tuple[Extractor, Images]:
        """Open the model and the images, and print a summary."""
        options, root = self.options, self.options.checked_root(self.images)
        stored = self.opening.read(self.model, use)
        encoder = Encoder.from_stored(stored, self.opening, options.image_size)
        with downloading_once(root, rank):
            found = every_image(root, options)
        extractor = Extractor.for_each_image(encoder, found, options, rank, self.precision)
        images = f"{describe(root)}: {counted(len(found), 'image')}"
        rows = {"Model": with_network(self.model, encoder.network), "Images": images}
        print(format_summary(rows | extractor.describe(found)))
        return extractor, found


def options_for_every_image(given: dict[str, Any]) -> DataOptions:
    if unused := given.keys() & {"holdout", "near_copies"}:
        raise BadValue(f"every image gets a row, so unset {option(min(unused))}")
    return DataOptions(**given)


def write_rows(
    output: NewFile,
    features: CachedFeatures,
    progress: str,
    write: Callable[[BinaryIO, Results], None],
    what: str,
) -> None:
    """Compute the rows that the cache lacks, and on rank zero `write` the output from them."""
    rank, cache = features.extractor.rank, features.entries.cache
    if done := len(features.rows) - len(features.entries.lacking(features.rows)):
        print(f"Continuing from the {done:,} images that are done")
    if rank.is_first:
        size, disk = features.lacking_bytes, shutil.disk_usage(cache.folder)
        if disk.total and disk.free < size:  # some network disks report no size
            raise FileProblem(
                f"{output.path} needs {size:,} bytes, and its disk has {disk.free:,} free"
            )
    fill_cache(features, progress)

    def finish() -> None:
        if cache.problem:
            raise FileProblem(f"{output.path}: {cache.problem}")
        if not features.is_readable.any():
            raise BadValue("none of the images can be read")
        results = Results(features, np.flatnonzero(features.is_readable))
        with output.writing() as file:
            write(file, results)
        print(results.summary(what, output))

    on_rank_zero(rank.fabric, finish)
    if not rank.is_first:
        output.forget_progress()  # on a disk that rank zero does not see


def cache_beside(output: NewFile) -> Cache:
    """The cache for an output's rows, where the same call finds them again."""
    return Cache(output.path.parent, prefix=output.progress_prefix)
