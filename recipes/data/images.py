"""Sets of images with labels, on disk or in memory."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from recipes.data.reading import read_image

UNLABELLED = -1
Indices = NDArray[np.int64]


class Paths:
    """Many paths in one buffer: reading a list of strings makes a forked worker copy it."""

    def __init__(self, paths: Iterable[str]) -> None:
        encoded = list(map(os.fsencode, paths))
        self._ends = np.cumsum([0, *map(len, encoded)])
        self._text = b"".join(encoded)

    def __getitem__(self, index: int) -> str:
        return os.fsdecode(self._text[self._ends[index] : self._ends[index + 1]])


@dataclass(frozen=True)
class Images:
    """Image i has `labels[i]`, the path `paths[files[i]]` if any, and `pixels[i]` if in memory."""

    labels: Tensor
    files: Indices
    paths: Paths | None = None
    pixels: Tensor | None = None

    @classmethod
    def from_files(cls, paths: Sequence[str], labels: Any = None) -> Self:
        labels = np.full(len(paths), UNLABELLED) if labels is None else np.asarray(labels)
        return cls(torch.from_numpy(labels).long(), np.arange(len(paths)), Paths(paths))

    @classmethod
    def from_array(cls, pixels: Tensor, labels: Any) -> Self:
        return cls(torch.as_tensor(labels).long(), np.arange(len(pixels)), pixels=pixels)

    def __len__(self) -> int:
        return len(self.labels)

    def name(self, index: int) -> str:
        file = self.files[index]
        return f"image {file}" if self.paths is None else self.paths[file]

    def read(self, index: int, min_side: int | None = None) -> Tensor:
        if self.pixels is not None:
            return self.pixels[index]
        return read_image(self.name(index), min_side=min_side)

    def take(self, indices: Indices) -> Self:
        pixels = None if self.pixels is None else self.pixels[indices]
        return replace(self, labels=self.labels[indices], files=self.files[indices], pixels=pixels)


@dataclass(frozen=True)
class Splits:
    train: Images
    val: Images | None = None
    classes: Sequence[str] = ()
    ignored: int = 0
    note: str = ""

    def __str__(self) -> str:
        found = f"{len(self.train):,} training images"
        if self.val is not None:
            found += f", {len(self.val):,} validation images"
        labels = f"{len(self.classes):,} classes" if self.classes else "no labels"
        return f"{found}, {labels}, {self.ignored:,} files ignored{self.note}"
