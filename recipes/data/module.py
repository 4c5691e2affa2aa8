"""The recipes' data module."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch.utils.data import DataLoader

from recipes.augment import Augment
from recipes.data import resident
from recipes.data.evaluation import PADDING, PlainImages
from recipes.data.folders import open_folder, open_test_folder
from recipes.data.images import Images, Indices, Splits
from recipes.data.named import NAMES, open_named
from recipes.data.seeding import BatchSeed
from recipes.data.training import TrainingBatches
from recipes.data.unreadable import UnreadableFiles
from recipes.data.workers import worker_loader
from recipes.limits import MAX_BATCH_VALUES, MAX_PROCESSES, MAX_SIDE, MAX_VIEWS, check_settings
from toolkit.errors import BadValue, MissingFile
from toolkit.support.lightning_internals import datamodule_of

DEFAULT_BATCH_SIZE = 256
BOTH_BATCH_SIZES = (
    "give data.batch_size or data.global_batch_size, not both. To take a global batch in smaller "
    "parts, raise trainer.accumulate_grad_batches"
)


class ImageData(LightningDataModule):
    """Augmented views of a folder of images, or of a named data set.

    Args:
        root: A folder, or one of fashion-mnist-10k, cifar10, cifar100, stl10 and imagenette.
        val_root: A separate folder of validation images.
        image_size: The side of the network's input.
        views: The views of each training image. By default two of the same kind.
        batch_size: Images for each process, unless `global_batch_size` is given.
        num_workers: Processes that decode files, for each training process.
        storage: "device" decodes once and keeps the images on the training device; "stream" reads
            files as it goes. "auto" takes "device" up to 96 pixels and 4 GiB.
        labelled: Whether the top-level folders are classes. By default judged by the layout.
        holdout: The share of each class kept for validation when there is no such split.
        eval_crop: The central share of the shorter side that evaluation looks at.
        bank_size: At most this many training images vote in the kNN.
        max_bad_share: Unreadable files are skipped up to this share; more is an error.
        download_dir: Where torchvision keeps the named sets.
        global_batch_size: Images for each optimizer step, shared among the processes and the
            accumulated batches. Give it in place of `batch_size`.
    """

    def __init__(
        self,
        root: str,
        val_root: str | None = None,
        image_size: int = 224,
        views: list[Augment] | None = None,
        batch_size: int = DEFAULT_BATCH_SIZE,
        num_workers: int = 0,
        storage: Literal["auto", "device", "stream"] = "auto",
        labelled: bool | None = None,
        holdout: float = 0.1,
        eval_crop: float = 1.0,
        bank_size: int = 50_000,
        max_bad_share: float = 0.1,
        download_dir: str = "data",
        global_batch_size: int | None = None,
    ) -> None:
        super().__init__()
        whole = self.global_batch_size = global_batch_size
        if whole is not None and batch_size != DEFAULT_BATCH_SIZE:
            raise BadValue(BOTH_BATCH_SIZES)
        count = 2 if views is None else sum(view.copies for view in views)
        check_settings(
            ("image_size", image_size, 1 <= image_size <= MAX_SIDE, f"1 to {MAX_SIDE:,}"),
            ("views", count, 1 <= count <= MAX_VIEWS, f"1 to {MAX_VIEWS} in all"),
            ("batch_size", batch_size, batch_size >= 1, "positive"),
            ("global_batch_size", whole, whole is None or whole >= 1, "positive"),
            (
                "num_workers",
                num_workers,
                0 <= num_workers <= MAX_PROCESSES,
                f"0 to {MAX_PROCESSES}",
            ),
            ("storage", storage, storage in ("auto", "device", "stream"), "auto, device or stream"),
            ("holdout", holdout, 0 < holdout < 1, "between 0 and 1"),
            ("eval_crop", eval_crop, 0 < eval_crop <= 1, "in (0, 1]"),
            ("bank_size", bank_size, bank_size >= 1, "positive"),
            ("max_bad_share", max_bad_share, 0 <= max_bad_share < 1, "in [0, 1)"),
            prefix="data.",
        )
        self.root = Path(root).expanduser()
        self.val_root = None if val_root is None else Path(val_root).expanduser()
        self.named = root in NAMES and not self.root.is_dir()
        if self.named and (val_root or labelled is False or storage == "stream"):
            raise BadValue(f"data.val_root, labelled and storage are for folders, not for {root}")
        for folder in () if self.named else (self.root, self.val_root):
            if folder is not None and not folder.is_dir():
                raise MissingFile(
                    f"there is no folder {folder}, and the named data sets are {', '.join(NAMES)}"
                )
        self.views = [
            replace(view, size=view.size or image_size)
            for view in views or [Augment(copies=2)]
            for _ in range(view.copies)
        ]
        self.image_size, self.eval_crop = image_size, eval_crop
        self.batch_size, self.num_workers, self.storage = batch_size, num_workers, storage
        self.labelled, self.holdout, self.bank_size = labelled, holdout, bank_size
        self.max_bad_share, self.download_dir = max_bad_share, Path(download_dir).expanduser()
        self.splits: Splits
        self.test_images: Images
        self._seed = BatchSeed()

    def prepare_data(self) -> None:
        if self.named and not hasattr(self, "splits"):
            open_named(str(self.root), self.download_dir)

    def setup(self, stage: str) -> None:
        trainer = self.trainer
        processes = trainer.world_size if trainer else 1
        accumulation = trainer.accumulate_grad_batches if trainer else 1
        if self.global_batch_size is not None:
            self.batch_size, rest = divmod(self.global_batch_size, processes * accumulation)
            if rest:
                raise BadValue(
                    f"data.global_batch_size {self.global_batch_size} cannot be shared evenly "
                    f"among {processes} processes x {accumulation} accumulated batches"
                )
        if not hasattr(self, "splits"):
            self.splits = self._load()
        device = trainer.strategy.root_device if trainer else "cpu"
        train, val = (
            replace(images, pixels=images.pixels.to(device))
            if images is not None and images.pixels is not None
            else images
            for images in (self.splits.train, self.splits.val)
        )
        assert train is not None
        self.splits = replace(self.splits, train=train, val=val)
        if stage == "fit":
            self._check_batch(processes, accumulation)
            if trainer:
                self._seed.begin(trainer)
        elif stage in ("test", "predict"):
            self._find_test_images(needs_labels=stage == "test")

    def _check_batch(self, processes: int, accumulation: int) -> None:
        setting = "batch_size" if self.global_batch_size is None else "global_batch_size"
        if (found := len(self.splits.train)) < (
            needed := self.batch_size * processes * accumulation
        ):
            raise BadValue(
                f"{self.root} has {found} training images, fewer than one global batch of "
                f"{needed} ({self.batch_size} x {processes} processes x {accumulation} "
                f"accumulated): lower data.{setting}"
            )
        values = self.batch_size * sum(3 * (view.size or 0) ** 2 for view in self.views)
        if values > MAX_BATCH_VALUES:
            raise BadValue(
                f"the views of one batch hold {values:,} values, past the limit of "
                f"{MAX_BATCH_VALUES:,}: lower data.{setting}, or their number or size"
            )

    def _find_test_images(self, needs_labels: bool) -> None:
        splits = self.splits
        test = None if self.named else open_test_folder(self.root, self.val_root, splits.classes)
        self.test_images = test or splits.val or splits.train
        if needs_labels and not ((test or splits.val) and (self.test_images.labels >= 0).any()):
            raise BadValue(
                f"a test needs labels, and {self.root} has no test images in class folders"
            )
        which = "test" if test else "validation" if splits.val else "training"
        rank_zero_info(f"{self.root}: using the {len(self.test_images):,} {which} images")

    def _load(self) -> Splits:
        if self.named:
            splits = open_named(str(self.root), self.download_dir)
        else:
            splits = open_folder(self.root, self.val_root, self.labelled, self.holdout)
        rank_zero_info(f"{self.root}: {splits}")
        total = len(splits.train) + len(splits.val or ())
        small = self.image_size <= resident.MAX_IMAGE_SIZE and self.storage == "auto"
        if splits.train.pixels is not None or not (small or self.storage == "device"):
            return splits
        side = resident.stored_side(splits.train, self.image_size)
        if small and total * 3 * side**2 > resident.MAX_BYTES:
            return splits
        unreadable = UnreadableFiles(total, self.max_bad_share)
        trainer = self.trainer
        progress = trainer is None or (
            trainer.is_global_zero and bool(trainer.progress_bar_callback)
        )

        def decode(images: Images) -> Images:
            return resident.decode_all(images, side, self.num_workers, unreadable, progress)

        train, val = decode(splits.train), splits.val and decode(splits.val)
        return replace(splits, train=train, val=val or None)

    def teardown(self, stage: str) -> None:
        if self.trainer and isinstance(self.trainer.train_dataloader, TrainingBatches):
            self.trainer.train_dataloader.close()
        self._seed.end()

    def state_dict(self) -> dict[str, Any]:
        return self._seed.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._seed.load_state_dict(state_dict)

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")

    @property
    def can_evaluate(self) -> bool:
        """Whether both splits have labels, as any accuracy needs."""
        val = self.splits.val
        return val is not None and bool((val.labels >= 0).any())

    def train_dataloader(self) -> TrainingBatches:
        if self.trainer is None:
            raise BadValue(
                "ImageData makes its training batches for a Trainer: give it to `fit` as "
                "datamodule=..., in place of its loader"
            )
        return TrainingBatches(
            self.splits.train,
            self.views,
            self.batch_size,
            self.num_workers,
            seed=self._seed.for_training(self.trainer),
            unreadable=UnreadableFiles(len(self.splits.train), self.max_bad_share),
            trainer=self.trainer,
        )

    def val_dataloader(self) -> DataLoader:
        """The validation images, or some training images if there are none."""
        images = self.splits.val or self.splits.train
        rows = np.arange(len(images))
        return self._padded_loader(images, rows if self.splits.val else _evenly(rows, 2048))

    def test_dataloader(self) -> DataLoader:
        """`test_images`: the split named test, or else the validation images, or else all."""
        return self._padded_loader(self.test_images, np.arange(len(self.test_images)))

    def predict_dataloader(self) -> DataLoader:
        """`test_images`, in order. One that cannot be read comes as NaN."""
        rows = np.arange(len(self.test_images))
        return self.plain_loader(self.test_images, rows, blank_with_nan=True)

    def _padded_loader(self, images: Images, rows: Indices) -> DataLoader:
        # Or Lightning's sampler would pad with duplicates, which would be counted.
        padding = np.full(-len(rows) % (self.trainer.world_size if self.trainer else 1), PADDING)
        return self.plain_loader(images, np.concatenate([rows, padding]))

    def bank_dataloader(self) -> DataLoader:
        labelled = np.flatnonzero(self.splits.train.labels.numpy() >= 0)
        return self.plain_loader(self.splits.train, _evenly(labelled, self.bank_size))

    def plain_loader(
        self, images: Images, rows: Indices, workers: bool = True, blank_with_nan: bool = False
    ) -> DataLoader:
        return worker_loader(
            PlainImages(images, rows, self.image_size, self.eval_crop, blank_with_nan),
            self.num_workers if workers and images.pixels is None else 0,
            batch_size=self.batch_size,
        )


def data_of(trainer: Trainer) -> ImageData:
    data = datamodule_of(trainer)
    if not isinstance(data, ImageData):
        raise BadValue(
            "the recipes need their views and classes from recipes.data.ImageData: give one to "
            "the Trainer as datamodule=..., in place of loaders"
        )
    return data


def _evenly(rows: Indices, limit: int) -> Indices:
    return rows[np.linspace(0, len(rows) - 1, min(limit, len(rows)), dtype=int)]
