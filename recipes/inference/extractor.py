"""An encoder's features for a set of images."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from recipes.augment import normalise
from recipes.data.images import Images, Indices
from recipes.data.loaders.resident import CentreCropReader
from recipes.data.loaders.unreadable import UnreadableFiles
from recipes.data.loaders.worker_count import worker_count
from recipes.data.loaders.workers import Decoded
from recipes.data.preprocess.resolve import for_trained_model
from recipes.data.preprocess.sample import Sample
from recipes.encoder import Encoder
from recipes.encoder.stem import feature_width
from recipes.inference.float32 import full_float32
from recipes.inference.rows import ABSENT, NO_KEY, Keys, RowFile, key_of
from recipes.process.hardware import describe_machine
from recipes.support.data_options import DataOptions, option
from recipes.support.inputs import Inputs
from recipes.support.out_of_memory import oom_hint
from toolkit.errors import BadValue
from toolkit.support.devices import moved_to, upload


@dataclass
class Extractor:
    """Reads images with `inputs`, and leaves out those that cannot be read."""

    encoder: Encoder
    inputs: Inputs
    device: torch.device
    options: DataOptions
    memory_advice: str | None = None

    @classmethod
    def for_images(
        cls, encoder: Encoder, like: Images, options: DataOptions, device: torch.device
    ) -> "Extractor":
        """With the encoder's input settings, and a range for these images if it has none."""
        encoder.eval_crop = options.eval_crop or encoder.eval_crop
        sample = Sample.of(like, 2 * encoder.image_size)
        inputs, description, warning, is_measured = for_trained_model(
            options, sample, encoder.inputs
        )
        if is_measured:
            warning = (
                f"the encoder has no intensity range for such images, so they are read with "
                f"{description}. To read other images alike, give it as {option('intensity')}"
            )
        if warning:
            warnings.warn(warning, stacklevel=1)
        extractor = cls(encoder, inputs, device, options)
        _ = extractor.width  # which raises an error for a size that the model cannot take
        return extractor

    @cached_property
    def width(self) -> int:
        encoder = self.encoder
        return feature_width(encoder.model, encoder.image_size, channels=self.inputs.channels)

    @cached_property
    def fingerprint(self) -> int:
        """Changes with anything that the features depend on, other than the image."""
        encoder = self.encoder
        settings = encoder.architecture, encoder.image_size, encoder.eval_crop, self.inputs
        return key_of([repr(settings), "float32", *encoder.model.state_dict(), *self._weights_keys])

    @property
    def identity(self) -> list[int]:
        """What a checkpoint keeps of its teacher. Unlike `fingerprint`, it outlasts an upgrade."""
        return [key_of(sorted(self._weights_keys)), self.encoder.image_size]

    @cached_property
    def _weights_keys(self) -> list[str]:
        weights = self.encoder.model.state_dict().values()
        return [str(key_of([bytes_of(w)])) for w in weights if isinstance(w, Tensor)]

    @torch.no_grad()
    def encode(self, pixels: Tensor) -> Tensor:
        """From squares of the encoder's size, on any device, to features on ours."""
        images = normalise(upload(pixels, self.device), self.inputs)
        return self.encoder.model.to(self.device)(images)

    def features(self, images: Images, progress: str | None) -> tuple[Tensor, Indices]:
        """In memory: those of the readable images, and their indices."""
        features = torch.empty(len(images), self.width)
        readable = np.zeros(len(images), bool)
        with self._in_use():
            for batch in self._batches(images, np.arange(len(images)), progress):
                features[batch.indices] = self._checked(batch.pixels[0])
                readable[batch.indices.numpy()] = True
        return features if readable.all() else features[readable], np.flatnonzero(readable)

    def fill(
        self,
        file: RowFile,
        images: Images,
        keys: Keys,
        progress: str | None,
        row_of: Callable[[Tensor], Tensor] | None = None,
        shard: slice = slice(None),
    ) -> None:
        """Add a row for each image of the `shard` that has none: its features, or `row_of` them.

        An image without a key is read, and gets one in `keys` from its pixels.
        """
        index, rows = file.index(), np.arange(len(images))[shard]
        lacking = rows[index.find(keys[rows]) == ABSENT]
        file.check_room(len(lacking))
        with self._in_use():
            for (pixels,), batch_rows, _ in self._batches(images, lacking, progress):
                indices = batch_rows.numpy()
                for place in np.flatnonzero(keys[indices] == NO_KEY):
                    keys[indices[place]] = key_of([bytes_of(pixels[place])])
                if (is_new := index.find(keys[indices]) == ABSENT).any():
                    features = self._checked(pixels[is_new])
                    file.append(keys[indices[is_new]], (row_of or Tensor.float)(features).numpy())

    def workers_for(self, images: Images) -> int:
        values = self.options.batch_size * self.inputs.channels * self.encoder.image_size**2
        batch_bytes = values * replace(images, inputs=self.inputs).dtype.itemsize
        return worker_count(self.options.num_workers, images, batch_bytes=batch_bytes)

    def describe(self, images: Images) -> dict[str, str]:
        """Rows for a summary."""
        machine = describe_machine(self.device, "float32", self.workers_for(images))
        return {"Input": f"{self.encoder.image_size} pixels, {self.inputs}", "Machine": machine}

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        with (
            oom_hint("computing features", self.memory_advice or f"Lower {option('batch_size')}"),
            moved_to(self.encoder.model, self.device),
            full_float32(),
        ):
            yield

    def _checked(self, pixels: Tensor) -> Tensor:
        features = self.encode(pixels).float().cpu()
        if not features.isfinite().all():
            raise BadValue("the model gives NaN or infinity for these images")
        return features

    def _batches(self, images: Images, rows: Indices, progress: str | None) -> Iterator[Decoded]:
        # From the originals: what a run keeps of them is made for its own model.
        originals = replace(images, inputs=self.inputs, pixels=None, cache=None)
        reader = CentreCropReader(originals, self.encoder.image_size, self.encoder.eval_crop)
        unreadable = UnreadableFiles(len(images), self.options.max_bad_share)
        unreadable.record(len(images) - len(rows), [])  # or only an earlier pass's bad ones count
        batches = reader.batches(
            rows, self.options.batch_size, self.workers_for(images), unreadable, progress
        )
        return (batch for batch in batches if len(batch.indices))


def keys_of(images: Images) -> Keys:
    """One for each image, which changes with it. NO_KEY where only its pixels can tell."""
    keys = np.full(len(images), NO_KEY, np.uint64)
    for index, number in enumerate(images.numbers):
        with suppress(OSError):  # whoever reads the image will report it
            if (stamp := images.source.stamp(int(number))) is not None:
                keys[index] = key_of([stamp])
    return keys


def bytes_of(values: Tensor) -> memoryview:
    return values.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
