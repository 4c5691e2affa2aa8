"""Sets of images with labels, whatever they come from."""

import os
import unicodedata
import warnings
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from recipes.data.cache import NO_KEY, Cache, Keys, key_of
from recipes.data.formats import decode
from recipes.data.formats.picture import Picture
from recipes.data.formats.reading import as_unreadable
from recipes.support.data_options import option
from recipes.support.inputs import Inputs
from recipes.support.out_of_memory import oom_hint
from recipes.support.paths import file_stamp
from recipes.support.summary import printable
from toolkit.errors import BadValue

UNLABELLED, NO_GROUP = -1, 0
STREAM_THEM = "Set data.storage to stream"
_AT_ONCE = 50_000  # names: enough to be quick, and few enough to take little memory
_FOR_EACH_IMAGE = ("labels", "numbers", "pixels", "shapes", "groups", "copies", "digests")
Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]


class Paths:
    """Many paths in one buffer: reading a list of strings makes a forked worker copy it."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._text = bytearray()
        starts = [np.zeros(1, np.int64)]
        for first in range(0, len(paths), _AT_ONCE):
            chunk = os.fsencode("\0".join(paths[first : first + _AT_ONCE]) + "\0")
            starts.append(np.flatnonzero(np.frombuffer(chunk, np.uint8) == 0) + len(self._text) + 1)
            self._text += chunk
        self._starts = np.concatenate(starts)
        if len(self._starts) != len(paths) + 1:
            raise BadValue("an image's name has a NUL character in it")

    def __getitem__(self, index: int) -> str:
        return os.fsdecode(bytes(self._text[self._starts[index] : self._starts[index + 1] - 1]))

    def below(self, prefix: str, indices: Indices) -> list[str]:
        """The paths at these indices, without the prefix where they have it."""
        places = map(slice, self._starts[indices].tolist(), self._starts[indices + 1].tolist())
        text = "\0" + os.fsdecode(b"".join(map(self._text.__getitem__, places)))
        return text.replace(f"\0{prefix}", "\0").split("\0")[1:-1]


@dataclass(frozen=True, kw_only=True)
class Source:
    """Images by number. Batching, caching and resuming know nothing else about them."""

    noun: ClassVar[str] = "image"  # for those without a path, which go by their numbers
    paths: Paths | None = None
    prefix: str = ""  # the folder that holds them, as their paths begin

    @property
    def suits_workers(self) -> bool:
        """Whether copies of it in other processes read the same."""
        return True

    @property
    def has_random_transform(self) -> bool:
        """Whether an image may differ each time that it is read, so that it must not be kept."""
        return False

    @property
    def has_unique_paths(self) -> bool:
        """Whether two with the same path are the same image."""
        return True

    def position(self, number: int) -> str:
        return f"{self.noun} {number}"

    def name(self, number: int) -> str:
        return self.position(number) if self.paths is None else self.paths[number]

    def keys(self, numbers: Indices) -> list[str]:
        """The images' names within the set, which stay the same when the set is moved."""
        if self.paths is None:
            return [f"{self.noun} {number}" for number in numbers.tolist()]
        return self.paths.below(self.prefix, numbers)

    def stamp(self, number: int) -> str | None:
        """A text that changes whenever the image does, or None if nobody can tell."""
        return None

    def read(self, number: int, min_side: int | None, seed: int) -> Picture:
        """Read an image, perhaps reduced to `min_side`. Random choices follow from `seed`."""
        raise NotImplementedError

    def for_random_access(self, cache: Cache) -> "Source":
        """The same images, made quick to read shuffled."""
        return self


@dataclass(frozen=True)
class Files(Source):
    def stamp(self, number: int) -> str:
        return file_stamp(self.name(number))

    def read(self, number: int, min_side: int | None, seed: int) -> Picture:
        return decode(self.name(number), min_side)


def prefix_of(folder: os.PathLike[str] | str) -> str:
    return os.path.join(folder, "")  # noqa: PTH118  (a Path drops the last separator)


@dataclass(frozen=True)
class InMemory(Source):
    pixels: Tensor  # uint8, on the CPU

    def read(self, number: int, min_side: int | None, seed: int) -> Picture:
        return Picture(self.pixels[number].permute(1, 2, 0).numpy())


class DecodedImages(Protocol):
    def read(self, images: "Images", index: int) -> Tensor: ...


@dataclass(frozen=True)
class Images:
    """A set of images. Image i has `labels[i]`, and is `numbers[i]` of its source."""

    labels: Tensor
    numbers: Indices
    source: Source
    pixels: Tensor | None = None
    inputs: Inputs = field(default_factory=Inputs)
    cache: DecodedImages | None = None
    shapes: Tensor | None = None  # each one's own height and width, if `pixels` has stretched it
    keeps_depth: bool = False  # without a range, give a file of more than 8 bits as floats
    may_be_dark: bool = False  # as other such files of this set fill their type's range
    groups: Indices | None = None  # a key for each one's patient or part, or NO_GROUP
    copies: Indices | None = None  # a key that near-copies share, or NO_GROUP
    digests: Indices | None = None  # of each labelled one's pixels, or NO_GROUP if unreadable

    @classmethod
    def of(cls, source: Source, labels: Any) -> Self:
        return cls(torch.as_tensor(np.asarray(labels)).long(), np.arange(len(labels)), source)

    @classmethod
    def from_files(cls, paths: Sequence[str], labels: Any = None, prefix: str = "") -> Self:
        labels = np.full(len(paths), UNLABELLED) if labels is None else labels
        return cls.of(Files(paths=Paths(paths), prefix=prefix), labels)

    @classmethod
    def from_array(cls, pixels: Tensor, labels: Any) -> Self:
        return replace(cls.of(InMemory(pixels), labels), pixels=pixels)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def suits_workers(self) -> bool:
        return self.source.suits_workers

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.inputs.intensity else torch.uint8

    def name(self, index: int) -> str:
        return self.source.name(int(self.numbers[index]))

    def every_key(self) -> Iterator[str]:
        chunks = np.split(self.numbers, range(_AT_ONCE, len(self), _AT_ONCE))
        return chain.from_iterable(map(self.source.keys, chunks))

    def cache_keys(self) -> Keys:
        """A key for each image, which changes with it. NO_KEY where only its pixels can tell."""
        keys = np.full(len(self), NO_KEY, np.uint64)
        for index, number in enumerate(self.numbers.tolist()):
            with suppress(OSError):  # whoever reads the image will report it
                if (stamp := self.source.stamp(number)) is not None:
                    keys[index] = key_of([stamp])
        return keys

    def picture(self, index: int, min_side: int | None = None, seed: int = 0) -> Picture:
        with as_unreadable(self.name(index)):
            return self.source.read(int(self.numbers[index]), min_side, seed)

    def decode(self, index: int, min_side: int | None = None, seed: int = 0) -> Tensor:
        picture = self.picture(index, min_side, seed)
        with as_unreadable(self.name(index)):
            inputs = picture.at_own_depth(self.inputs) if self.keeps_depth else self.inputs
            pixels = picture.pixels(inputs)
        has_own_scale = picture.has_high_depth and not (self.inputs.deep or self.may_be_dark)
        dim = 16 if pixels.dtype == torch.uint8 else 1 / 16
        if has_own_scale and pixels.max() <= dim and picture.values.max() > 16:
            why = "uses few of its bits, and comes out near black: give the range of its values as"
            if not self.inputs.declared_depth:
                raise BadValue(f"{printable(self.name(index))} {why} {option('intensity')}")
            # One text for all such files, which Python then shows once.
            warnings.warn(f"a file of more than 8 bits {why} the intensity", stacklevel=1)
        return pixels

    def read(self, index: int, min_side: int | None = None, seed: int = 0) -> Tensor:
        """Read an image as channels x height x width of `dtype`, from wherever is quickest."""
        if self.pixels is not None:
            return self.pixels[index]
        return self.cache.read(self, index) if self.cache else self.decode(index, min_side, seed)

    def on(self, device: torch.device | str) -> Self:
        with oom_hint("keeping the images on the device", STREAM_THEM):
            return self if self.pixels is None else replace(self, pixels=self.pixels.to(device))

    def read_with(self, inputs: Inputs) -> Self:
        as_they_are = inputs.channels == 3 and inputs.intensity is None
        return replace(self, inputs=inputs, pixels=self.pixels if as_they_are else None)

    @property
    def has_label(self) -> Mask:
        return self.labels.numpy() != UNLABELLED

    def labelled(self) -> Self:
        rows = np.flatnonzero(self.has_label)
        return self if len(rows) == len(self) else self.take(rows)

    def take(self, indices: Indices) -> Self:
        own = {name: getattr(self, name) for name in _FOR_EACH_IMAGE}
        return replace(self, **{name: v[indices] for name, v in own.items() if v is not None})


def checksums(texts: Iterable[str]) -> NDArray[np.uint32]:
    """A CRC of each text that is the same on every system, however it spells accents."""
    sums, texts = [np.zeros(0, np.uint32)], iter(texts)
    while some := list(islice(texts, _AT_ONCE)):
        text = unicodedata.normalize("NFC", "\0".join(some)).replace(os.sep, "/")
        names = text.encode(errors="surrogatepass").split(b"\0")
        sums.append(np.fromiter(map(zlib.crc32, names), np.uint32))
    return np.concatenate(sums)


def evenly(rows: Indices, limit: int) -> Indices:
    return rows[np.linspace(0, len(rows) - 1, min(limit, len(rows)), dtype=int)]


def some_of(names: Sequence[object], count: int | None = None, shown: int = 5) -> str:
    """The first few names, for a message."""
    more = (count or len(names)) - min(len(names), shown)
    first = printable(", ".join(map(str, names[:shown])))
    return f"{first} and {more:,} more" if more > 0 else first
