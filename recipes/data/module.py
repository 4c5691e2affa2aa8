"""The recipes' data module."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch.utils.data import DataLoader, Dataset

from recipes.augment import Augment
from recipes.data.batch_size import BatchSize
from recipes.data.cache import DEFAULT_CACHE_GB
from recipes.data.images import Images
from recipes.data.loaders.seeding import BatchSeed
from recipes.data.loaders.storage import Storage
from recipes.data.loaders.training import TrainingBatches, checked_views
from recipes.data.loaders.transform_views import with_their_normalisation
from recipes.data.loaders.worker_count import worker_count
from recipes.data.plain_loaders import PlainLoaders
from recipes.data.plan import DataNeeds, ImagePlan, plan_images
from recipes.data.run_images import RunImages
from recipes.data.sources import open_source
from recipes.data.splits.sides import Splits
from recipes.data.splits.stored import EarlierSplit, changes_since, read_split
from recipes.data.splitter import Splitter
from recipes.support.data_options import DataOptions, option
from recipes.support.limits import check_settings
from recipes.support.out_of_memory import add_oom_hint
from recipes.support.paths import describe, is_named
from toolkit.errors import BadValue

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
        views: The views of each training image. By default two of the same kind. In Python a view
            may also be a torchvision transform.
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
        label_column: The column with the label. Both are needed only where the names leave doubt.
        channels: The number of input channels. This and the next three are by default those of the
            pretrained model, or the usual ones for 8-bit pictures, or measured on a sample.
        intensity: The values that become 0 and 1: one pair, or one for each channel.
        mean: The mean to subtract after that: one number, or one for each channel.
        std: The standard deviation to divide by.
        cache_dir: Keep each image there, decoded and reduced to what the views need.
        cache_gb: The size limit of the cache in `cache_dir`, or else in ~/.cache/torch.
        shrink_batch: Lower the batch size if the images do not fill it or the devices do not
            divide it. The packaged configs do so.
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
        self._batch = BatchSize(batch_size, global_batch_size, shrink_batch)
        options = DataOptions(
            val_root=val_root,
            labels=labels,
            image_column=image_column,
            label_column=label_column,
            split_column=split_column,
            group_column=group_column,
            labelled=labelled,
            negative_labels=negative_labels,
            holdout=holdout,
            near_copies=near_copies,
            download_dir=download_dir,
            image_size=image_size,
            eval_crop=eval_crop,
            crop_mode=crop_mode,
            channels=channels,
            intensity=intensity,
            mean=mean,
            std=std,
            num_workers=num_workers,
            max_bad_share=max_bad_share,
            batch_size=self.batch_size,
        )
        self._views = checked_views(views, channels)
        self.options = with_their_normalisation(options, self._views)
        self.root, self.bank_size = options.checked_root(root), bank_size
        self.name: str = describe(self.root)
        check_settings((option("bank_size"), bank_size, bank_size >= 1, "positive"))
        if is_named(self.root) and storage == "stream":
            raise BadValue(f"{option('storage')} is for folders, not for {root}")
        self.storage = Storage(storage, cache_dir, cache_gb, max_bad_share)
        self._needs, self._stage, self._seed = DataNeeds(), "fit", BatchSeed()
        self._earlier_split: EarlierSplit | None = None
        self._loaded: dict[object, Splits] = {}

    @property
    def batch_size(self) -> int:
        """The images in one process's batch. Lightning's Tuner may set it."""
        return self._batch.current

    @batch_size.setter
    def batch_size(self, size: int) -> None:
        self._batch = BatchSize(size, None, may_shrink=True)
        self._batch.divide_for(self.trainer)

    # Planning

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
        self._stage, self._needs = stage, DataNeeds()
        vars(self).pop("images", None)
        self._batch.divide_for(self.trainer)
        if self.trainer is None:  # no model and no checkpoint is to come
            _ = self.training_images if stage == "fit" else self.splits
        elif stage == "fit":
            self._seed.begin(self.trainer)

    def plan_for(self, needs: DataNeeds) -> ImagePlan:
        """List the images and decide their preprocessing. A method calls this in its `setup`."""
        self._needs = needs
        vars(self).pop("images", None)
        if self._stage != "fit":
            _ = self.images.found  # now, while all ranks are here
        return self.images.plan

    @cached_property
    def images(self) -> RunImages:
        needs, splitter = self._needs, self._splitter
        plan = plan_images(self.options, self._views, splitter.listed(needs.classes), needs)
        if self._stage == "fit":
            self.check_batch_limit(self.trainer, plan.image_size, plan.inputs.channels)
        run = needs.trained_on, self._earlier_split, self.trainer, self._loaded
        return RunImages(self.name, plan, splitter, self.storage, *run)

    def check_batch_limit(self, trainer: Trainer | None, image_size: int, channels: int) -> None:
        batch = copy(self._batch)
        batch.divide_for(trainer)
        values = channels * sum((view.size or image_size) ** 2 for view in self._views)
        batch.check_limit(values, lambda: len(self._splitter.listed().train))

    @property
    def splits(self) -> Splits:
        return self.images.splits

    @property
    def test_images(self) -> Images:
        """The split named test, or else the validation images, or else all."""
        return self.images.test

    @property
    def can_evaluate(self) -> bool:
        """Whether both splits have labels, as any accuracy needs."""
        val = self.images.found.val
        return val is not None and bool(val.has_label.any())

    @property
    def training_images(self) -> Images:
        """The images that train, once the batch size is fitted to them.

        A supervised method gets only those with a label, if they fill a step.
        """
        train = self.splits.train
        usable = train.labelled() if self._needs.skips_unlabelled else train
        self._batch.fit_to(len(train), len(usable), self.name)
        return usable if len(usable) >= self._batch.per_step else train

    def describe(self, names_files: bool = True) -> dict[str, str]:
        return self.images.describe(self.training_images, names_files)

    # Loaders

    def train_dataloader(self) -> TrainingBatches:
        """Batches of `(views, labels)`: a list of N x C x H x W tensors, and N class indices."""
        if self.trainer is None:
            raise BadValue(
                "ImageData makes its training batches for a Trainer: give it to `fit` as "
                "datamodule=..., in place of its loader"
            )
        images, views = self.training_images, self.images.plan.views
        return TrainingBatches(
            images,
            views,
            self.batch_size,
            self.training_workers or 0,
            seed=self._seed.for_training(),
            unreadable=self.storage.unreadable(self.splits.train),
            trainer=self.trainer,
            targets_of=self._needs.targets_of,
        )

    @property
    def training_workers(self) -> int | None:
        """The number of workers for the training batches, or None if the images are in memory."""
        images, views = self.splits.train, self.images.plan.views
        if images.pixels is not None:
            return None
        values = self.batch_size * images.inputs.channels * sum((v.size or 0) ** 2 for v in views)
        size = values * images.dtype.itemsize
        return worker_count(self.options.num_workers, images, self.trainer, size)

    @property
    def plain_loaders(self) -> PlainLoaders:
        return PlainLoaders(self.images, self.batch_size, self.bank_size)

    def val_dataloader(self) -> DataLoader:
        return self.plain_loaders.validation()

    def test_dataloader(self) -> DataLoader:
        return self.plain_loaders.test()

    def predict_dataloader(self) -> DataLoader:
        """The `test_images`, in order. An image that cannot be read comes as NaN."""
        return self.plain_loaders.predict()

    def bank_dataloader(self) -> DataLoader:
        """A loader of up to `bank_size` labelled training images, unaugmented, for `KNNMonitor`."""
        return self.plain_loaders.bank()

    def teardown(self, stage: str) -> None:
        if self.trainer and isinstance(self.trainer.train_dataloader, TrainingBatches):
            self.trainer.train_dataloader.close()
        self._seed.end()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")
        add_oom_hint(exception, "the run", self._batch.memory_advice)

    # Resuming

    def state_dict(self) -> dict[str, Any]:
        split, skips = dict(vars(self.images.split[1])), self._needs.skips_unlabelled
        return self._seed.state_dict() | {"split": split, "skips_unlabelled": skips}

    def keep_split(self, state_dict: dict[str, Any]) -> None:
        """Keep the split of the run that stored this state, from the next plan on."""
        self._earlier_split = read_split(state_dict["split"])

    def has_other_images(self, known: Sequence[str]) -> bool:
        """Whether the images differ from the stored run's, whose model has the `known` classes."""
        earlier = self._earlier_split
        return earlier is not None and not earlier.lists(self._splitter.listed(known))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._seed.load_state_dict(state_dict)
        # A stored run keeps its choice, so that its epochs stay as long.
        self._needs = replace(self._needs, skips_unlabelled=bool(state_dict["skips_unlabelled"]))
        if self.trainer and self._stage == "fit":
            self.keep_split(state_dict)
            self.images = replace(self.images, earlier_split=(earlier := self._earlier_split))
            if earlier and (change := changes_since(earlier, *self.images.split)):
                rank_zero_info(change)
