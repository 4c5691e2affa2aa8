"""The images of a run: split and loaded at their first use, as its plan says."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from recipes.data.cache import key_of
from recipes.data.images import Images
from recipes.data.loaders.storage import Storage
from recipes.data.plan import ImagePlan
from recipes.data.preprocess.resolve import describe_crop
from recipes.data.preprocess.sample import Sample
from recipes.data.splits.fingerprint import fingerprint
from recipes.data.splits.sides import Splits
from recipes.data.splits.stored import EarlierSplit, StoredSplit
from recipes.data.splitter import Splitter
from recipes.support.trained_on import TrainedOn


@dataclass
class RunImages:
    """A run's images. They are read lazily, as Lightning loads a checkpoint after `setup`."""

    name: str
    plan: ImagePlan
    splitter: Splitter
    storage: Storage
    trained_on: TrainedOn
    earlier_split: EarlierSplit | None
    trainer: Trainer | None
    # The loaded splits by what they depend on. The next plan gets this, and may find them again.
    loaded: dict[object, Splits] = field(default_factory=dict)

    @cached_property
    def split(self) -> tuple[Splits, StoredSplit]:
        """The splits and their stored form. All ranks must ask, as they share the reading."""
        settings = self.plan.listed, self.trained_on, self.earlier_split, self.trainer
        return self.splitter.for_run(*settings)

    @property
    def found(self) -> Splits:
        """The listed images, split into those that train and those that are scored."""
        return self.split[0]

    @cached_property
    def _load_key(self) -> object:
        found, plan = self.found, self.plan
        sides = key_of([found.train.numbers, found.scored_labels])
        return plan.inputs, repr(plan.sizes), sides, tuple(found.classes)

    @property
    def splits(self) -> Splits:
        """The images that were `found`, ready to use. The first call decodes or caches them."""
        plan, trainer, key = self.plan, self.trainer, self._load_key
        if key not in self.loaded:
            self.loaded.clear()
            if plan.resolved.warning:
                rank_zero_warn(plan.resolved.warning)
            splits = self.found.changed(lambda images: images.read_with(plan.inputs))
            workers = self.splitter.options.num_workers
            self.loaded[key] = self.storage.load(splits, plan.sizes, workers, trainer)
        device = trainer.strategy.root_device if trainer else torch.device("cpu")
        pixels = self.loaded[key].train.pixels
        if pixels is not None and pixels.device != device:
            self.loaded[key] = self.loaded[key].changed(lambda images: images.on(device))
        return self.loaded[key]

    @cached_property
    def test(self) -> Images:
        """The split named test, or else the validation images, or else all."""
        test, note = None, ""
        if self.found.test:
            splits = self.splitter.with_test_images(self.found, self.trained_on, self.trainer)
            test, note = splits.val and splits.val.read_with(self.plan.inputs), splits.note
        images = test or self.splits.val
        which = "test" if test else "validation" if images else "training"
        images = images or self.splits.train
        rank_zero_info(f"{self.name}: using the {len(images):,} {which} images{note}")
        return images

    @cached_property
    def checksum(self) -> int:
        """A checksum of all names, classes and sides, and some pixels, which `best.ckpt` stores."""
        found = self.found
        sample = Sample.of(found.train, 2 * self.plan.sizes.side)
        pixels = (picture.values.tobytes() for picture in sample.pictures)
        return key_of([fingerprint(found).tobytes(), found.scored_labels, *pixels])

    def describe(self, training: Images, names_files: bool) -> dict[str, str]:
        """Rows for a summary. They count the images that are really used."""
        plan, splits = self.plan, self.splits if names_files else replace(self.splits, remarks="")
        images = f"{self.name}: {replace(splits, train=training)}"
        found, kept = (len(one.train) + len(one.val or ()) for one in (self.found, splits))
        if kept < found:
            images += f"; {found - kept:,} left out as unreadable"
        images += self.storage.advice(splits, plan.sizes, plan.sample)
        crop = describe_crop(plan.sample, plan.eval_crop, plan.inputs)
        return {
            "Images": images,
            "Input": f"{plan.image_size} pixels, {plan.resolved.description}; {crop}",
        }
