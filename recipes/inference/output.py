"""A result file with a row for each image, made in bounded memory and continued after a kill."""

import glob
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from recipes.data.images import Images, Indices
from recipes.data.sources import every_image
from recipes.encoder import Encoder
from recipes.inference.extractor import Extractor, bytes_of, keys_of
from recipes.inference.rows import ABSENT, Places, RowFile, key_of
from recipes.process.hardware import best_device
from recipes.support.data_options import DataOptions, option
from recipes.support.paths import describe
from recipes.support.summary import counted, format_summary
from toolkit.errors import BadValue
from toolkit.support.files import atomic_file

_AT_ONCE = 1024  # rows


@dataclass(frozen=True)
class Results:
    """The rows of the readable images, which wait on the disk."""

    images: Images
    readable: Indices
    file: RowFile
    places: Places

    def __len__(self) -> int:
        return len(self.readable)

    def names(self) -> Iterator[str]:
        return map(self.images.name, self.readable)

    def chunks(self) -> Iterator[NDArray[np.float32]]:
        for start in range(0, len(self), _AT_ONCE):
            yield self.file.read(self.places[start : start + _AT_ONCE])

    @property
    def left_out(self) -> str:
        count = len(self.images) - len(self)
        return f"; {count:,} left out as unreadable" if count else ""


def open_inputs(
    model: str | Path, images: Any, backbone: nn.Module | str | None, given: dict[str, Any]
) -> tuple[Extractor, Images]:
    """For `embed` and `predict`, which also get their summary printed."""
    if "holdout" in given:
        raise BadValue(f"every image gets a row, so unset {option('holdout')}")
    options = DataOptions(**given)
    root = options.checked_root(images)
    encoder, found = Encoder.load(model, backbone, options.image_size), every_image(root, options)
    extractor = Extractor.for_images(encoder, found, options, best_device())
    rows = {"Model": str(model), "Images": f"{describe(root)}: {counted(len(found), 'image')}"}
    print(format_summary(rows | extractor.describe(found)))
    return extractor, found


@contextmanager
def writing(
    output: Path,
    extractor: Extractor,
    images: Images,
    progress: str,
    row_of: Callable[[Tensor], Tensor] | None = None,
    depends_on: tuple[Tensor, ...] = (),
) -> Iterator[tuple[BinaryIO, Results]]:
    """Works out every row, and then gives the output to write them to.

    Until that is whole they stay in a hidden file beside it, where the same call finds them again.
    A row is an image's features, or `row_of` them, which uses the weights `depends_on`.
    """
    work = key_of([f"{extractor.fingerprint}", *map(bytes_of, depends_on)])
    width = row_of(torch.zeros(1, extractor.width)).shape[1] if row_of else extractor.width
    rows = RowFile(output.with_name(f".{output.name}.{work:016x}.rows"), width, known_as=output)
    output.parent.mkdir(parents=True, exist_ok=True)
    try:
        with atomic_file(output) as file:  # first, so that a target that is no use costs no work
            keys = keys_of(images)
            if done := int((rows.index().find(keys) != ABSENT).sum()):
                print(f"Continuing from the {done:,} images that are done")
            extractor.fill(rows, images, keys, progress, row_of)
            places = rows.index().find(keys)
            readable = np.flatnonzero(places != ABSENT)
            yield file, Results(images, readable, rows, places[readable])
    finally:
        with suppress(OSError):
            rows.lock_path.unlink(missing_ok=True)
            if len(rows) == 0:
                rows.path.unlink()
    for kind in ("rows", "lock"):  # also those of a killed run with another model
        for used in output.parent.glob(f".{glob.escape(output.name)}.{'[0-9a-f]' * 16}.{kind}"):
            used.unlink()
