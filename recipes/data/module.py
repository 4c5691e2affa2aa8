"""The recipes' data module."""

import math
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch.utils.data import DataLoader, Dataset

from recipes.augment import Augment
from recipes.data.checks import DEFAULT_BATCH_SIZE, DEFAULT_CACHE_GB, check_batch, check_data
from recipes.data.choosing import Given
from recipes.data.evaluation import PADDING, PlainImages
from recipes.data.images import Images, Indices, Splits, evenly
from recipes.data.loading import Loading
from recipes.data.named import is_named, open_named
from recipes.data.seeding import BatchSeed
from recipes.data.sources import Origin, as_root, describe
from recipes.data.sources.part import Columns
from recipes.data.storage import Storage, read_with
from recipes.data.training import TrainingBatches
from recipes.data.worker_count import worker_count
from recipes.data.workers import worker_loader
from recipes.inputs import Hold, Inputs
from recipes.memory import note_if_out_of_memory
from toolkit.errors import BadValue
from toolkit.support.lightning_internals import datamodule_of

if TYPE_CHECKING:
    Root = str | Path | Dataset
else:  # where a class may stand, the parser of configs would read a file's name as more config
    Root = str


class ImageData(LightningDataModule):
    """Augmented views of images from a folder, a table, a Dataset, shards or a named set.

    Args:
        root: A folder, a CSV, parquet files or tar shards, a map-style Dataset, or one of
            fashion-mnist-10k, cifar10, cifar100, stl10 and imagenette.
        val_root: Separate validation images, of any of those kinds but a named set.
        image_size: The side of the network's input.
        views: The views of each training image. By default two of the same kind.
        batch_size: Images for each process, unless `global_batch_size` is given.
        num_workers: Processes that decode files, for each rank. By default they follow its share of
            the cores.
        storage: "device" decodes once and keeps the images on the training device; "stream" reads
            files as it goes. "auto" takes "device" up to 96 pixels and 4 GiB.
        labelled: Whether to use labels. By default a folder is judged by its layout.
        holdout: The share of each class kept for validation when there is no such split.
        eval_crop: The central share of the shorter side that evaluation looks at.
        bank_size: At most this many training images vote in the kNN.
        max_bad_share: Unreadable files are skipped up to this share; more is an error.
        download_dir: Where torchvision keeps the named sets.
        global_batch_size: Images for each optimizer step, shared among the processes and the
            accumulated batches. Give it in place of `batch_size`.
        labels: A CSV with labels for the images in `root`.
        image_column: The column, or the key of an item, with the image or its path.
        label_column: That with the label. Both are needed only where the names leave doubt.
        channels: How many the network takes. This and the next three are by default those of the
            pretrained model, or the usual ones for 8-bit pictures, or measured on a sample.
        intensity: The values that become 0 and 1: one pair, or one for each channel.
        mean: Subtracted after that: one number, or one for each channel.
        std: Then divides.
        cache_dir: Keep each image there, decoded and reduced to what the views need.
        cache_gb: The most that the cache may take.
    """

    def __init__(
        self,
        root: Root,
        val_root: Root | None = None,
        image_size: int = 224,
        views: list[Augment] | None = None,
        batch_size: int = DEFAULT_BATCH_SIZE,
        num_workers: int | None = None,
        storage: Literal["auto", "device", "stream"] = "auto",
        labelled: bool | None = None,
        holdout: float = 0.1,
        eval_crop: float = 1.0,
        bank_size: int = 50_000,
        max_bad_share: float = 0.1,
        download_dir: str = "data",
        global_batch_size: int | None = None,
        labels: str | None = None,
        image_column: str | None = None,
        label_column: str | None = None,
        channels: int | None = None,
        intensity: list[float] | list[list[float]] | None = None,
        mean: float | list[float] | None = None,
        std: float | list[float] | None = None,
        cache_dir: str | None = None,
        cache_gb: float = DEFAULT_CACHE_GB,
    ) -> None:
        super().__init__()
        self.named = is_named(root)
        self.root = Path(str(root)) if self.named else as_root(root)
        self.val_root = None if val_root is None else as_root(val_root)
        self.name = describe(self.root)
        self.image_size, self.eval_crop = image_size, eval_crop
        self.batch_size, self.num_workers, self.storage = batch_size, num_workers, storage
        self.labelled, self.holdout, self.bank_size = labelled, holdout, bank_size
        self.max_bad_share, self.download_dir = max_bad_share, Path(download_dir).expanduser()
        self.global_batch_size, self.cache_gb = global_batch_size, cache_gb
        self.labels, self.cache_dir = (
            Path(p).expanduser() if p else None for p in (labels, cache_dir)
        )
        self.image_column, self.label_column = image_column, label_column
        check_data(self, views)
        self.views = [
            replace(view, size=view.size or image_size)
            for view in views or [Augment(copies=2)]
            for _ in range(view.copies)
        ]
        self._given = Given(channels, intensity, mean, std)
        self.splits: Splits
        self.test_images: Images
        self._seed = BatchSeed()
        self._skips_unlabelled = False

    @cached_property
    def _loading(self) -> Loading:
        columns = Columns(self.image_column, self.label_column, self.labelled)
        sizes = self.views, self.image_size, self.eval_crop
        return Loading(
            Origin(self.root, self.val_root, self.labels, columns),
            self.download_dir if self.named else None,
            self.holdout,
            self._given,
            Storage(self.storage, *sizes, self.cache_dir, self.cache_gb, self.max_bad_share),
        )

    @property
    def inputs(self) -> Inputs:
        """The input settings, once the data is set up."""
        return self.splits.train.inputs

    def prepare_data(self) -> None:
        if self.named and not hasattr(self, "splits"):
            open_named(str(self.root), self.download_dir)

    def setup(self, stage: str) -> None:
        trainer = self.trainer
        processes, accumulation = self._parts_of_a_step
        if self.global_batch_size is not None:
            self.batch_size, rest = divmod(self.global_batch_size, processes * accumulation)
            if rest:
                raise BadValue(
                    f"data.global_batch_size {self.global_batch_size} cannot be shared evenly "
                    f"among {processes} processes x {accumulation} accumulated batches"
                )
        model = trainer and trainer.lightning_module
        self._skips_unlabelled = getattr(model, "skips_unlabelled", False)
        self.load(stage)
        if stage == "fit" and trainer:
            self._seed.begin(trainer)

    def go_on_from(self, inputs: Inputs, state: dict[str, Any]) -> None:
        """Keep a checkpoint's input settings and hold-out. `state` is its part for the data.

        Lightning reads a checkpoint after `setup`, so a method then calls this and `load`.
        """
        self._loading.go_on_from(inputs, state)

    def load(self, stage: str) -> None:
        """The images, as the Trainer's model takes them. What is loaded already stays."""
        trainer = self.trainer
        model: Any = trainer and trainer.lightning_module
        hold = getattr(model, "hold", Hold.UNTRAINED)
        self.splits = self._loading.splits(
            getattr(model, "inputs", Inputs()),
            Hold.PRETRAINED if (hold, stage) == (Hold.IN_USE, "fit") else hold,
            getattr(self, "splits", None),
            self.num_workers,
            trainer,
        )
        device = trainer.strategy.root_device if trainer else "cpu"
        self.splits = self.splits.changed(lambda images: images.on(device))
        if stage == "fit":
            check_batch(self, *self._parts_of_a_step)
        elif stage in ("test", "predict"):
            self._find_test_images(needs_labels=stage == "test")

    @property
    def _parts_of_a_step(self) -> tuple[int, int]:
        trainer = self.trainer
        return (trainer.world_size, trainer.accumulate_grad_batches) if trainer else (1, 1)

    def _find_test_images(self, needs_labels: bool) -> None:
        splits = self.splits
        test = None if self.named else self._loading.origin.test_images(splits)
        test = test and read_with(test, self.inputs)
        self.test_images = test or splits.val or splits.train
        if needs_labels and not ((test or splits.val) and (self.test_images.labels >= 0).any()):
            raise BadValue(f"a test needs labels, and {self.name} has no labelled test images")
        which = "test" if test else "validation" if splits.val else "training"
        rank_zero_info(f"{self.name}: using the {len(self.test_images):,} {which} images")

    def teardown(self, stage: str) -> None:
        if self.trainer and isinstance(self.trainer.train_dataloader, TrainingBatches):
            self.trainer.train_dataloader.close()
        self._seed.end()
        self._loading.end()

    def state_dict(self) -> dict[str, Any]:
        skips = {"skips_unlabelled": self._skips_unlabelled}
        return self._seed.state_dict() | self._loading.state() | skips

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._seed.load_state_dict(state_dict)
        self._skips_unlabelled = bool(state_dict.get("skips_unlabelled"))  # its epochs stay as long

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")
        advice = "Lower data.batch_size"
        if self.global_batch_size is not None:
            advice = "Raise trainer.accumulate_grad_batches, or lower data.global_batch_size"
        note_if_out_of_memory(exception, "the run", advice)

    @property
    def can_evaluate(self) -> bool:
        """Whether both splits have labels, as any accuracy needs."""
        val = self.splits.val
        return val is not None and bool((val.labels >= 0).any())

    @property
    def training_images(self) -> Images:
        """A supervised method gets only those with a label, if they fill a step."""
        some = self.splits.train.labelled() if self._skips_unlabelled else self.splits.train
        fills = len(some) >= self.batch_size * math.prod(self._parts_of_a_step)
        return some if fills else self.splits.train

    @property
    def training_workers(self) -> int | None:
        """None if the images are in memory."""
        images = self.splits.train
        if images.pixels is not None:
            return None
        pixels = sum((view.size or self.image_size) ** 2 for view in self.views)
        return self._workers(images, pixels * images.dtype.itemsize)

    def _workers(self, images: Images, bytes_per_channel: int) -> int:
        batch_bytes = self.batch_size * images.inputs.channels * bytes_per_channel
        return worker_count(self.num_workers, images, self.trainer, batch_bytes)

    def train_dataloader(self) -> TrainingBatches:
        if self.trainer is None:
            raise BadValue(
                "ImageData makes its training batches for a Trainer: give it to `fit` as "
                "datamodule=..., in place of its loader"
            )
        return TrainingBatches(
            self.training_images,
            self.views,
            self.batch_size,
            self.training_workers or 0,
            seed=self._seed.for_training(self.trainer),
            unreadable=self._loading.storage.unreadable(self.splits.train, self.splits),
            trainer=self.trainer,
        )

    def val_dataloader(self) -> DataLoader:
        """The validation images, or some training images if there are none."""
        return self._padded_loader(*self._validation_rows())

    def monitor_dataloader(self) -> DataLoader:
        """The same without padding, for monitors, which share it among the ranks themselves."""
        return self.plain_loader(*self._validation_rows())

    def _validation_rows(self) -> tuple[Images, Indices]:
        images = self.splits.val or self.splits.train
        rows = np.arange(len(images))
        return images, rows if self.splits.val else evenly(rows, 2048)

    def test_dataloader(self) -> DataLoader:
        """`test_images`: the split named test, or else the validation images, or else all."""
        return self._padded_loader(self.test_images, np.arange(len(self.test_images)))

    def predict_dataloader(self) -> DataLoader:
        """`test_images`, in order. One that cannot be read comes as NaN."""
        rows = np.arange(len(self.test_images))
        return self.plain_loader(self.test_images, rows, blank_with_nan=True, strict=False)

    def _padded_loader(self, images: Images, rows: Indices) -> DataLoader:
        # Or Lightning's sampler would pad with duplicates, which would be counted.
        padding = np.full(-len(rows) % (self.trainer.world_size if self.trainer else 1), PADDING)
        return self.plain_loader(images, np.concatenate([rows, padding]))

    @property
    def bank_rows(self) -> Indices:
        return evenly(np.flatnonzero(self.splits.train.labels.numpy() >= 0), self.bank_size)

    def bank_dataloader(self) -> DataLoader:
        return self.plain_loader(self.splits.train, self.bank_rows)

    def plain_loader(
        self,
        images: Images,
        rows: Indices,
        workers: bool = True,
        blank_with_nan: bool = False,
        strict: bool = True,
    ) -> DataLoader:
        """With `strict`, too many bad files are an error."""
        count = 0
        if workers and images.pixels is None:
            batches = math.ceil(len(rows) / self.batch_size)
            count = min(self._workers(images, self.image_size**2 * torch.float32.itemsize), batches)
        plain = PlainImages(images, rows, self.image_size, self.eval_crop, blank_with_nan)
        if strict:
            plain.unreadable = self._loading.storage.unreadable(images, self.splits)
            plain.readers = max(count, 1) * self._parts_of_a_step[0]
        return worker_loader(plain, count, batch_size=self.batch_size)


def data_of(trainer: Trainer) -> ImageData:
    data = datamodule_of(trainer)
    if not isinstance(data, ImageData):
        raise BadValue(
            "the recipes need their views and classes from recipes.data.ImageData: give one to "
            "the Trainer as datamodule=..., in place of loaders"
        )
    return data
