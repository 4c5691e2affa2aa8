"""The recipes' data module."""

import math
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch.utils.data import DataLoader, Dataset

from recipes.augment import Augment
from recipes.data.cache import DEFAULT_CACHE_GB, key_of
from recipes.data.images import Images, Indices, evenly
from recipes.data.loaders.evaluation import PADDING, PlainImages
from recipes.data.loaders.seeding import BatchSeed
from recipes.data.loaders.storage import Sizes, Storage
from recipes.data.loaders.training import TrainingBatches, checked_views
from recipes.data.loaders.worker_count import worker_count
from recipes.data.loaders.workers import worker_loader
from recipes.data.preprocess.resolve import describe_crop, for_new_run
from recipes.data.preprocess.sample import Sample
from recipes.data.sources import open_source
from recipes.data.splits.fingerprint import fingerprint
from recipes.data.splits.sides import Splits
from recipes.data.splits.stored import EarlierSplit, StoredSplit, changes_since, read_split
from recipes.data.splitter import Splitter
from recipes.support.data_options import DataOptions, option
from recipes.support.inputs import USUAL_SIDE, Inputs
from recipes.support.limits import MAX_BATCH_VALUES, check_settings
from recipes.support.out_of_memory import add_oom_hint
from recipes.support.paths import describe, is_named
from recipes.support.trained_on import NOTHING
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
        image_size: The side of the network's input. By default the pretrained model's, or else 224.
        views: The views of each training image. By default two of the same kind.
        batch_size: Images for each process. By default 256, or all if there are fewer.
        num_workers: Processes that decode files, for each rank. By default they follow the cores.
        storage: "device" decodes once and keeps the images on the training device; "stream" reads
            files as it goes. "auto" takes "device" up to 96 pixels and 4 GiB.
        labelled: Whether to use labels. By default a folder is judged by its layout.
        holdout: The fraction of each class kept for validation when there is no such split.
        eval_crop: The central fraction of the shorter side that evaluation looks at. By default the
            pretrained model's, or else 1.
        bank_size: At most this many training images vote in the kNN.
        max_bad_share: Unreadable files are skipped up to this fraction; more is an error.
        download_dir: Where torchvision keeps the named sets.
        global_batch_size: Images for each optimizer step, divided among the processes and the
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
        cache_gb: The most that a cache may take: there, or else in ~/.cache/torch.
        shrink_batch: With fewer images than one batch, lower its size. The packaged configs do so.
        split_column: The column with each image's split, or "none". By default the one that holds
            words such as train and val.
        negative_labels: Whether a label such as -1 marks an image as "unlabelled", or is one of
            the "classes".
        group_column: The column with each image's patient, part or the like. No split divides one.
        near_copies: Keep near-copies on one side of a hold-out, as equal images always are.
        crop_mode: How an image becomes square: "center" cuts its middle out, "squash" stretches it
            and "border" pads it. By default the pretrained model's, or else "center".
    """

    def __init__(
        self,
        root: Root,
        val_root: Root | None = None,
        image_size: int | None = None,
        views: list[Augment] | None = None,
        batch_size: int | None = None,
        num_workers: int | None = None,
        storage: Literal["auto", "device", "stream"] = "auto",
        labelled: bool | None = None,
        holdout: float = 0.1,
        eval_crop: float | None = None,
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
        shrink_batch: bool = False,
        split_column: str | None = None,
        negative_labels: Literal["unlabelled", "classes"] | None = None,
        group_column: str | None = None,
        near_copies: bool = True,
        crop_mode: Literal["center", "squash", "border"] | None = None,
    ) -> None:
        super().__init__()
        if batch_size is not None and global_batch_size is not None:
            raise BadValue(
                f"give {option('batch_size')} or {option('global_batch_size')}, not both. To take "
                "a global batch in smaller parts, raise trainer.accumulate_grad_batches"
            )
        self.shrink_batch = shrink_batch or (batch_size is None and global_batch_size is None)
        self.batch_size = batch_size = 256 if batch_size is None else batch_size
        given = locals()
        self.options = DataOptions(
            **{field.name: given[field.name] for field in fields(DataOptions)}
        )
        self.root = self.options.checked_root(root)
        self.name, self.bank_size = describe(self.root), bank_size
        self.global_batch_size = whole = global_batch_size
        check_settings(
            (option("global_batch_size"), whole, whole is None or whole >= 1, "positive"),
            (option("bank_size"), bank_size, bank_size >= 1, "positive"),
        )
        if is_named(self.root) and storage == "stream":
            raise BadValue(f"{option('storage')} is for folders, not for {root}")
        self.storage = Storage(storage, cache_dir, cache_gb, max_bad_share)
        self._views = checked_views(views)
        self.image_size, self.eval_crop = image_size or USUAL_SIDE, eval_crop or 1.0
        self.inputs = Inputs()
        self._loaded: Splits | None = None
        self._loaded_for: object = None
        self._seed = BatchSeed()
        self._skips_unlabelled = False
        self._earlier_split: EarlierSplit | None = None

    @property
    def views(self) -> list[Augment]:
        return [replace(view, size=view.size or self.image_size) for view in self._views]

    @cached_property
    def _splitter(self) -> Splitter:
        trainer = self.trainer
        shows = trainer is None or (trainer.progress_bar_callback and trainer.is_global_zero)
        cache, where = self.storage.cache(), describe(self.options.labels or self.root)
        parts = open_source(self.root, self.options, bool(shows), cache)
        return Splitter(parts, where, self.options, cache if self.storage.cache_dir else None)

    def prepare_data(self) -> None:
        if is_named(self.root):
            _ = self._splitter  # which downloads it

    def setup(self, stage: str) -> None:
        trainer, parts = self.trainer, self._parts_of_a_step
        if self.global_batch_size is not None:
            self.batch_size, rest = divmod(self.global_batch_size, math.prod(parts))
            if rest:
                raise BadValue(
                    f"{option('global_batch_size')} {self.global_batch_size} cannot be divided "
                    f"evenly among {parts[0]} processes x {parts[1]} accumulated batches"
                )
        model = trainer and trainer.lightning_module
        self._skips_unlabelled = getattr(model, "skips_unlabelled", False)
        self.resolve(model, stage)
        if stage == "fit":
            self.check_batch_limit(trainer)
            if trainer is None:
                self.fit_batch_to_images()
            else:
                self._seed.begin(trainer)
        else:  # without a Trainer no checkpoint is to come, so the images are loaded too
            _ = self.found if trainer else self.splits

    def check_batch_limit(self, trainer: Trainer | None) -> None:
        """Refuse a batch that is too large. The images are listed only if their number decides."""
        parts = trainer.world_size * trainer.accumulate_grad_batches if trainer else 1
        batch_size = self.global_batch_size // parts if self.global_batch_size else self.batch_size
        channels = self.options.channels or self.inputs.channels
        each = channels * sum((view.size or 0) ** 2 for view in self.views)
        if batch_size * each > MAX_BATCH_VALUES:
            values = min(batch_size, len(self._splitter.listed().train)) * each
            if values > MAX_BATCH_VALUES:
                raise BadValue(
                    f"the views of one batch hold {values:,} values, past the limit of "
                    f"{MAX_BATCH_VALUES:,}: lower the batch size, or their number or size"
                )

    def resolve(self, model: Any, stage: str) -> None:
        """List the images and decide the preprocessing. A model's own are the defaults.

        The images are split and loaded later, since Lightning reads a checkpoint after `setup`.
        """
        options, self._stage = self.options, stage
        if hasattr(model, "resolve_inputs"):
            self.image_size = options.image_size or model.image_size
            self.eval_crop = options.eval_crop_for(model.eval_crop, model.inputs)
        self._trained_on = getattr(model, "trained_on", NOTHING)
        self.listed = self._splitter.listed(getattr(model, "known_classes", ()))
        self._sample = Sample.of(self.listed.train, 2 * self._sizes.side)
        if hasattr(model, "resolve_inputs"):
            self._resolved = model.resolve_inputs(options, self._sample, stage)
        else:
            self._resolved = for_new_run(options, self._sample, None)
        self.inputs = self._resolved.inputs
        for cached in ("_split", "test_images", "checksum"):
            vars(self).pop(cached, None)

    @cached_property
    def _split(self) -> tuple[Splits, StoredSplit]:
        """The splits and their stored form. All ranks must ask, as they share the reading."""
        settings = self.listed, self._trained_on, self._earlier_split, self.trainer
        found, stored = self._splitter.for_run(*settings)
        sides = key_of([found.train.numbers, found.scored_labels])
        if (wanted := (self.inputs, self._sizes, sides, found.classes)) != self._loaded_for:
            self._loaded, self._loaded_for = None, wanted
        return found, stored

    @property
    def found(self) -> Splits:
        """The images that were `listed`, split into those that train and those that are scored."""
        return self._split[0]

    @cached_property
    def checksum(self) -> int:
        """A checksum of all names, classes and sides, and some pixels, which `best.ckpt` stores."""
        found = self.found
        pixels = (p.values.tobytes() for p in Sample.of(found.train, 2 * self._sizes.side).pictures)
        return key_of([fingerprint(found).tobytes(), found.scored_labels, *pixels])

    def has_other_images(self, known: Sequence[str]) -> bool:
        """Whether the images differ from the stored run's, whose model has the `known` classes."""
        earlier = self._earlier_split
        return earlier is not None and not earlier.lists(self._splitter.listed(known))

    @property
    def _sizes(self) -> Sizes:
        return Sizes(self.views, self.image_size, self.eval_crop)

    @property
    def splits(self) -> Splits:
        """The images that were `found`, ready to use. The first call decodes or caches them."""
        trainer, found = self.trainer, self.found
        if self._loaded is None:
            if self._resolved.warning:
                rank_zero_warn(self._resolved.warning)
            splits = found.changed(lambda images: images.read_with(self.inputs))
            self._loaded = self.storage.load(splits, self._sizes, self.options.num_workers, trainer)
        device = trainer.strategy.root_device if trainer else torch.device("cpu")
        pixels = self._loaded.train.pixels
        if pixels is not None and pixels.device != device:
            self._loaded = self._loaded.changed(lambda images: images.on(device))
        return self._loaded

    def fit_batch_to_images(self) -> None:
        processes, accumulation = self._parts_of_a_step
        train = self.splits.train
        usable = len(train.labelled() if self._skips_unlabelled else train)
        if self.shrink_batch and usable >= processes * accumulation:
            self.batch_size = min(self.batch_size, usable // (processes * accumulation))
        if len(train) < (needed := self.batch_size * processes * accumulation):
            setting = option(
                "batch_size" if self.global_batch_size is None else "global_batch_size"
            )
            raise BadValue(
                f"{self.name} has {len(train)} training images, fewer than one global batch of "
                f"{needed} ({self.batch_size} x {processes} processes x {accumulation} "
                f"accumulated): lower {setting}"
            )

    def describe(self, names_files: bool = True) -> dict[str, str]:
        """Rows for a summary. They count the images that are really used."""
        splits = self.splits if names_files else replace(self.splits, remarks="")
        images = f"{self.name}: {replace(splits, train=self.training_images)}"
        sides = (self.found.train, self.found.val), (splits.train, splits.val)
        found, kept = (len(train) + len(val or ()) for train, val in sides)
        if kept < found:
            images += f"; {found - kept:,} left out as unreadable"
        images += self.storage.advice(splits, self._sizes, self._sample)
        crop = describe_crop(self._sample, self.eval_crop, self.inputs)
        return {
            "Images": images,
            "Input": f"{self.image_size} pixels, {self._resolved.description}; {crop}",
        }

    @property
    def _parts_of_a_step(self) -> tuple[int, int]:
        trainer = self.trainer
        return (trainer.world_size, trainer.accumulate_grad_batches) if trainer else (1, 1)

    @cached_property
    def test_images(self) -> Images:
        """The split named test, or else the validation images, or else all."""
        test, note = None, ""
        if self.found.test:
            splits = self._splitter.with_test_images(self.found, self._trained_on, self.trainer)
            test, note = splits.val and splits.val.read_with(self.inputs), splits.note
        images = test or self.splits.val
        which = "test" if test else "validation" if images else "training"
        images = images or self.splits.train
        rank_zero_info(f"{self.name}: using the {len(images):,} {which} images{note}")
        return images

    def teardown(self, stage: str) -> None:
        if self.trainer and isinstance(self.trainer.train_dataloader, TrainingBatches):
            self.trainer.train_dataloader.close()
        self._seed.end()

    def state_dict(self) -> dict[str, Any]:
        own = {"split": dict(vars(self._split[1])), "skips_unlabelled": self._skips_unlabelled}
        return self._seed.state_dict() | own

    def keep_split(self, state_dict: dict[str, Any]) -> None:
        """Keep the split of the run that stored this state, from the next split on."""
        self._earlier_split = read_split(state_dict["split"])

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._seed.load_state_dict(state_dict)
        self._skips_unlabelled = bool(state_dict["skips_unlabelled"])  # its epochs stay as long
        if self.trainer and self._stage == "fit":
            self.keep_split(state_dict)
            vars(self).pop("_split", None)
            if self._earlier_split and (change := changes_since(self._earlier_split, *self._split)):
                rank_zero_info(change)

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")
        advice = f"Lower {option('batch_size')}"
        if self.global_batch_size is not None:
            advice = (
                f"Raise trainer.accumulate_grad_batches, or lower {option('global_batch_size')}"
            )
        add_oom_hint(exception, "the run", advice)

    @property
    def can_evaluate(self) -> bool:
        """Whether both splits have labels, as any accuracy needs."""
        val = self.found.val
        return val is not None and bool(val.has_label.any())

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
        return worker_count(self.options.num_workers, images, self.trainer, batch_bytes)

    def train_dataloader(self) -> TrainingBatches:
        if self.trainer is None:
            raise BadValue(
                "ImageData makes its training batches for a Trainer: give it to `fit` as "
                "datamodule=..., in place of its loader"
            )
        self.fit_batch_to_images()
        return TrainingBatches(
            self.training_images,
            self.views,
            self.batch_size,
            self.training_workers or 0,
            seed=self._seed.for_training(),
            unreadable=self.storage.unreadable(self.splits.train),
            trainer=self.trainer,
        )

    def val_dataloader(self) -> DataLoader:
        """The validation images, or some training images if there are none."""
        return self._padded_loader(*self._validation_rows())

    def monitor_dataloader(self) -> DataLoader:
        """The same without padding, for monitors, which divide it among the ranks themselves."""
        return self.plain_loader(*self._validation_rows())

    def _validation_rows(self) -> tuple[Images, Indices]:
        images = self.splits.val or self.splits.train
        rows = np.arange(len(images))
        return images, rows if self.splits.val else evenly(rows, 2048)

    def test_dataloader(self) -> DataLoader:
        if not self.test_images.labelled() or not (self.found.test or self.found.val):
            raise BadValue(f"a test needs labels, and {self.name} has no labelled test images")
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
        return evenly(np.flatnonzero(self.splits.train.has_label), self.bank_size)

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
            plain.unreadable = self.storage.unreadable(images)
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
