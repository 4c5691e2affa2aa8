"""An encoder's features for a set of images."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from recipes.augment import normalise
from recipes.data.cache import key_of
from recipes.data.formats import DECODERS
from recipes.data.images import Images, Indices
from recipes.data.loaders.centre_crops import CentreCropReader
from recipes.data.loaders.unreadable import UnreadableFiles
from recipes.data.loaders.worker_count import worker_count
from recipes.data.preprocess.resolve import Resolved, describe_crop, for_trained_model
from recipes.data.preprocess.sample import Sample
from recipes.encoder import Encoder
from recipes.encoder.preprocessing import noise
from recipes.encoder.stem import feature_width
from recipes.features.forward import Forward
from recipes.features.precision import check_precision
from recipes.features.streams import Batches, Streams
from recipes.process.hardware import Rank, describe_machine
from recipes.support.data_options import DataOptions, option
from recipes.support.inputs import Inputs
from recipes.support.out_of_memory import oom_hint
from toolkit.errors import BadValue
from toolkit.support.devices import upload


@dataclass
class Extractor:
    """Computes an encoder's features, and leaves out the images that cannot be read."""

    encoder: Encoder
    inputs: Inputs
    rank: Rank
    options: DataOptions
    precision: str = "fp32"
    sample: Sample = field(default_factory=lambda: Sample([], []))  # of the images
    memory_advice: str | None = None
    keeps_depth: bool = False  # this and the next are as for `Images`
    may_be_dark: bool = False

    @classmethod
    def for_fitting(
        cls,
        encoder: Encoder,
        like: Images,
        options: DataOptions,
        rank: Rank,
        precision: str = "fp32",
    ) -> "Extractor":
        """An extractor with the encoder's input settings, and a measured range if it has none."""
        resolved, sample = _resolved(encoder, like, options, keeps_measured=True)
        if resolved.range_is_measured:
            warnings.warn(
                "the encoder has no intensity range for such images, so they are read with "
                f"{resolved.description}. To read others alike, give it as {option('intensity')}",
                stacklevel=1,
            )
        return cls(encoder, resolved.inputs, rank, options, precision, sample)

    @classmethod
    def for_each_image(
        cls,
        encoder: Encoder,
        like: Images,
        options: DataOptions,
        rank: Rank,
        precision: str = "fp32",
    ) -> "Extractor":
        """An extractor with which no image's features depend on the other images."""
        resolved, sample = _resolved(encoder, like, options)
        inputs, own = resolved.inputs, encoder.inputs
        if options.intensity is None:
            inputs = replace(inputs, intensity=own.intensity, deep=own.deep)
        extractor = cls(encoder, inputs, rank, options, precision, sample)
        extractor.keeps_depth, extractor.may_be_dark = not own.declared_depth, resolved.inputs.deep
        return extractor

    def __post_init__(self) -> None:
        _ = self.width  # which raises an error for a size that the model cannot take
        check_precision(self.precision, self.device)
        self._forward = Forward(self.encoder, self.inputs, self.device, self.precision)

    @property
    def device(self) -> torch.device:
        return self.rank.device

    @cached_property
    def streams(self) -> Streams:
        if self.options.batch_size:
            return Streams(self.options.batch_size)
        # A user's module may keep values in its attributes, as forward hooks often do.
        is_thread_safe = not self.encoder.architecture.is_own
        return Streams.suiting(self.device, self.encoder.image_size, is_thread_safe)

    @cached_property
    def width(self) -> int:
        encoder = self.encoder
        return feature_width(encoder.model, encoder.image_size, channels=self.inputs.channels)

    @cached_property
    def fingerprint(self) -> int:
        """A key that changes with anything that the features depend on, other than the image."""
        encoder = self.encoder
        settings = encoder.image_size, encoder.eval_crop, self.inputs, self.keeps_depth
        model = repr(encoder.architecture), self._code(), *encoder.model.state_dict()
        reduced = [] if self.precision == "fp32" else [self.precision]
        return key_of([DECODERS, repr(settings), *reduced, *model, *self._weights_keys])

    def _code(self) -> Any:
        """A library's version; or, of a user's own backbone, what it makes of some noise."""
        model, architecture = self.encoder.model, self.encoder.architecture
        if not architecture.is_own:
            package = sys.modules[type(model).__module__.partition(".")[0]]
            return getattr(package, "__version__", "")
        image = noise(self.encoder.image_size, self.inputs)
        with self.in_use():
            return bytes_of(self._forward.of_normalised(image.to(self.device)))

    @property
    def identity(self) -> list[int]:
        """A teacher's key in a checkpoint. Unlike `fingerprint`, it outlasts an upgrade."""
        return [key_of(sorted(self._weights_keys)), self.encoder.image_size]

    @cached_property
    def _weights_keys(self) -> list[str]:
        weights = self.encoder.model.state_dict().values()
        return [str(key_of([bytes_of(w)])) for w in weights if isinstance(w, Tensor)]

    @torch.no_grad()
    def encode(self, pixels: Tensor) -> Tensor:
        """Compute features within a training step, in its precision and on our device."""
        images = normalise(upload(pixels, self.device), self.inputs)
        return self.encoder.model.to(self.device)(images)

    def workers_for(self, images: Images) -> int:
        values = self.streams.batch_size * self.inputs.channels * self.encoder.image_size**2
        batch_bytes = values * replace(images, inputs=self.inputs).dtype.itemsize
        return worker_count(self.options.num_workers, images, self.rank.fabric, batch_bytes)

    def describe(self, images: Images) -> dict[str, str]:
        """Rows for a summary."""
        precision = "float32" if self.precision == "fp32" else self.precision
        workers, ranks = self.workers_for(images), self.rank.world_size
        machine = describe_machine(self.device, precision, workers, ranks)
        crop = describe_crop(self.sample, self.encoder.eval_crop, self.inputs)
        pixels = f"{self.encoder.image_size} pixels, {self.inputs}; {crop}"
        return {"Input": pixels, "Machine": machine}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with (
            oom_hint("computing features", self.memory_advice or f"Lower {option('batch_size')}"),
            self._forward.in_use(),
        ):
            yield

    def computed(
        self, batches: Batches, row_of: Callable[[Tensor], Tensor] | None = None
    ) -> Batches:
        """Each batch's features on the CPU, or `row_of` them. NaN and infinity are refused."""
        with (
            self.in_use(),
            closing(batches),  # or an error's traceback would keep its workers alive
            closing(self.streams.features(self._forward, batches, self.device)) as computed,
        ):
            for rows, features in computed:
                values = row_of(features) if row_of else features
                if not (features.isfinite().all() and values.isfinite().all()):
                    overflow = f". It may overflow fp16: set {option('precision')} to bf16 or fp32"
                    advice = overflow if self.precision == "fp16" else ""
                    raise BadValue(f"the model gives NaN or infinity for these images{advice}")
                yield rows, values

    def batches(self, images: Images, rows: Indices, progress: str | None) -> Batches:
        # From the originals: what a run keeps of them is made for its own model.
        originals = Images(
            images.labels,
            images.numbers,
            images.source,
            inputs=self.inputs,
            keeps_depth=self.keeps_depth,
            may_be_dark=self.may_be_dark,
        )
        size, crop = self.encoder.image_size, self.encoder.eval_crop
        # A pretrained model's library decodes every pixel, and fewer would move its features.
        reader = CentreCropReader(originals, size, crop, may_reduce=not self.inputs.resizing)
        unreadable = UnreadableFiles(len(images), self.options.max_bad_share)
        unreadable.record(len(images) - len(rows), [])  # or only an earlier pass's bad ones count
        batches = reader.batches(
            rows, self.streams.batch_size, self.workers_for(images), unreadable, progress
        )
        return ((read.numpy(), pixels) for (pixels,), read, _ in batches if len(read))


def _resolved(
    encoder: Encoder, like: Images, options: DataOptions, keeps_measured: bool = False
) -> tuple[Resolved, Sample]:
    encoder.eval_crop = options.eval_crop_for(encoder.eval_crop, encoder.inputs)
    sample = Sample.of(like, 2 * encoder.image_size)
    resolved = for_trained_model(options, sample, encoder.inputs, keeps_measured=keeps_measured)
    if resolved.warning:
        warnings.warn(resolved.warning, stacklevel=1)
    return resolved, sample


def bytes_of(values: Tensor) -> memoryview:
    return values.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
