"""The user's own DataModule or loaders, as far as a method must know them."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, Subset

from recipes.data.images import UNLABELLED
from recipes.data.plan import DataNeeds, Plan
from recipes.support.inputs import Inputs, checked_channels
from toolkit.errors import BadValue
from toolkit.support import batches
from toolkit.support import lightning_internals as internals
from toolkit.support.loaders import indices_of, stop_workers, with_indices

_FORMS = "a batch must be (views, labels) or views alone, each view N x C x H x W floats"
MAX_BANK_SIZE = 50_000  # images, as ImageData's default
_BATCH_SIZE = 64  # for reading a loader that has a batch sampler in place of a size


def views_and_labels(batch: Any) -> tuple[list[Tensor], Tensor]:
    """Split a batch of any usual form. Images without a class get the label -1."""
    views, labels = _checked(batch)
    if labels is None:
        return views, views[0].new_full([len(views[0])], UNLABELLED, dtype=torch.long)
    return views, labels.clamp(min=UNLABELLED)


def without_repeats(labels: Tensor, loaders: Any, batch_idx: int) -> Tensor:
    """Unlabel the image that a DistributedSampler repeats to make the ranks' shares equal."""
    loader = loaders[0] if isinstance(loaders, list | tuple) else loaders
    batched: Any = getattr(loader, "batch_sampler", None)
    sampler: Any = batched.sampler if type(batched) is BatchSampler else None
    if type(sampler) not in (DistributedSampler, DistributedSamplerWrapper):
        return labels
    share = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))
    is_padded = len(sampler) > share  # by one image, at the end
    is_last_batch = batch_idx * batched.batch_size + len(labels) == len(sampler)
    if is_padded and is_last_batch:
        return torch.cat([labels[:-1], labels.new_full([1], UNLABELLED)])
    return labels


def _checked(batch: Any) -> tuple[list[Tensor], Tensor | None]:
    views, labels = batches.views_and_labels(batch, _FORMS)
    for view in views:
        if not isinstance(view, Tensor):
            raise BadValue(f"{_FORMS}, but a view is a {type(view).__name__}")
        if view.ndim != 4 or not view.is_floating_point():
            raise BadValue(f"{_FORMS}, but a view is {view.dtype} {list(view.shape)}")
    return views, labels


class OwnData:
    """Learns the input's shape and the classes from the loaders of a Trainer.

    It reads a map-style Dataset through a loader of its own, so the order of training stays as it
    is. It never reads a training stream, whose batches would be lost.
    """

    def __init__(self, trainer: Trainer, stage: str) -> None:
        self.trainer, self.stage = trainer, stage
        self.datamodule = internals.datamodule_of(trainer)
        self.name = "your loader" if self.datamodule is None else type(self.datamodule).__name__
        with isolate_rng(include_cuda=False):
            self.train = internals.given_loader(trainer, "fit") if stage == "fit" else None
            val = internals.given_loader(trainer, "validate" if stage == "fit" else stage)
        self.val, *more = val if isinstance(val, list | tuple) else [val]
        if more:
            raise BadValue(f"a method is scored on one loader, and {self.name} gives several")
        self._counted_validation_only = False

    @property
    def batch_size(self) -> int | None:
        sampler = getattr(self.train, "batch_sampler", None)
        return getattr(self.train, "batch_size", None) or getattr(sampler, "batch_size", None)

    @property
    def training_workers(self) -> int:
        return getattr(self.train, "num_workers", 0)

    @property
    def can_evaluate(self) -> bool:
        return self.plan.is_scored

    def plan_for(self, needs: DataNeeds) -> Plan:
        with isolate_rng(include_cuda=False):
            train = self._first_batch(self.train) if has_indices(self.train) else None
            val = None if self.val is None else self._first_batch(self.val)
            # A training stream is taken to have labels until its first batch shows otherwise.
            trains_on_labels = train is None or train[1] is not None
            is_scored = trains_on_labels and val is not None and val[1] is not None
            has_classes = is_scored or (needs.supervised and trains_on_labels)
            classes = self._classes(needs) if has_classes else []
        size, inputs = needs.image_size, needs.inputs
        if self.stage == "fit" and (sample := train or val):
            size = largest_side(sample[0])
            channels = checked_channels(sample[0][0].shape[1], "the views' ")
            inputs = inputs if channels == inputs.channels else Inputs(channels, None, (), ())
        if self.stage == "fit" and needs.weights != "resumed":
            inputs = Inputs(inputs.channels, None, (), ())  # we cannot see the normalisation
        if self.stage == "fit" and needs.normalisation:
            inputs = inputs.with_normalisation(*needs.normalisation, "model.")
        self.plan = Plan(size, needs.eval_crop, inputs, classes, is_scored and bool(classes))
        return self.plan

    def _first_batch(self, loader: Any) -> tuple[list[Tensor], Tensor | None]:
        if has_indices(loader):
            first = range(min(len(loader.dataset), 2))
            loader = DataLoader(loader.dataset, 2, sampler=first, collate_fn=loader.collate_fn)
        for batch in loader:
            return _checked(self._through_hooks(batch))
        raise BadValue(f"{self.name} gives no batches")

    def _classes(self, needs: DataNeeds) -> list[str]:
        """The classes that the data names, or else a number for each label up to the highest."""
        in_sets = [_named_classes(_dataset_of(loader)) for loader in (self.train, self.val)]
        if all(in_sets) and in_sets[0] != in_sets[1]:
            raise BadValue(
                "the training and the validation Dataset list different `classes`, so their "
                "labels would not mean the same"
            )
        if named := _named_classes(self.datamodule) or in_sets[0] or in_sets[1]:
            return named if len(named) > 1 else []
        if self.stage != "fit" and needs.classes:
            return list(needs.classes)
        loaders = [] if self.val is None else [self.val]
        self._counted_validation_only = not needs.supervised
        if needs.supervised and self.stage == "fit":
            if not has_indices(self.train):
                raise BadValue(
                    "the classes of a stream cannot be counted: give its Dataset or its DataModule "
                    "the attribute `classes` or `num_classes`"
                )
            loaders.append(self.train)
        highest = max(int(labels.max()) for one in loaders for _, labels in self.read(one))
        on_device = torch.tensor(highest, device=self.trainer.strategy.root_device)
        highest = int(self.trainer.strategy.reduce(on_device, reduce_op="max"))
        return list(map(str, range(highest + 1))) if highest > 0 else []

    def split_training_batch(self, batch: Any) -> tuple[list[Tensor], Tensor]:
        views, labels = views_and_labels(batch)
        if self._counted_validation_only:  # the probe has no output for a higher label
            labels = labels.masked_fill(labels >= len(self.plan.classes), UNLABELLED)
        return views, labels

    @cached_property
    def bank(self) -> DataLoader | None:
        """The labelled training images for the kNN, or None if they come as a stream."""
        own = getattr(self.datamodule, "bank_dataloader", None)
        loader = own() if own else self.train
        return loader if has_indices(loader) else None

    def read(self, loader: Any, limit: int | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """Read a loader's images once, as batches of the first view and the labels."""
        if has_indices(loader):
            loader = with_indices(loader, indices_of(loader, limit), _BATCH_SIZE)
        try:
            for batch in loader:
                views, labels = views_and_labels(self._through_hooks(batch))
                yield views[0], labels
        finally:
            if has_indices(loader):
                stop_workers(loader)

    def read_bank(self, limit: int | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        if self.bank is None:
            raise BadValue(
                "solve_classifier and balanced read the labelled images first, which a stream does "
                "not allow: set them to false, or give the DataModule a `bank_dataloader`"
            )
        return self.read(self.bank, limit)

    def _through_hooks(self, batch: Any) -> Any:
        return internals.as_the_module_sees(self.trainer, self.trainer.lightning_module, batch)

    def describe(self, names_files: bool = True) -> dict[str, str]:
        """Rows for a summary."""
        plan = self.plan
        found = f"{len(plan.classes):,} classes" if plan.classes else "no labels"
        if not plan.is_scored:
            found = "no kNN or probe, which need labels in training and in validation"
        elif self.bank is None or not has_indices(self.val):
            found += "; no kNN, which needs a map-style `bank_dataloader` and validation data"
        elif self.bank is self.train:
            found += "; kNN votes by augmented views, as there is no `bank_dataloader`"
        return {
            "Images": f"{self.name}: {found}",
            "Input": f"{plan.image_size} pixels, {plan.inputs}",
        }


def largest_side(views: Sequence[Tensor]) -> int:
    return max(min(view.shape[2:]) for view in views)


def has_indices(loader: Any) -> bool:
    """Whether a loader makes batches of single items that it gets by their numbers."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    return loader.batch_sampler is not None


def _named_classes(holder: Any) -> list[str]:
    classes = getattr(holder, "classes", None)
    classes = getattr(holder, "num_classes", None) if classes is None else classes
    classes = range(classes) if isinstance(classes, int) else classes
    return list(map(str, classes)) if isinstance(classes, Iterable) else []


def _dataset_of(loader: Any) -> Any:
    """A loader's Dataset, unless that changes its labels. Other wrappers than Subset might."""
    dataset = getattr(loader, "dataset", None)
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return None if getattr(dataset, "target_transform", None) else dataset
