"""The one place that splits images, for a run and for `evaluate`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer

from recipes.data.cache import Cache, key_of
from recipes.data.images import NO_GROUP, UNLABELLED, Images, Indices
from recipes.data.loaders.thumbnails import read_thumbnails
from recipes.data.loaders.worker_count import worker_count
from recipes.data.sources.labels import class_name
from recipes.data.sources.part import Part
from recipes.data.splits.fingerprint import StoredSplit, stored_sides
from recipes.data.splits.groups import group_numbers, with_their_groups
from recipes.data.splits.holdout import Mask, held_out
from recipes.data.splits.near_copies import are_among, copy_keys, sketches_of
from recipes.data.splits.sides import Splits, given_splits
from recipes.distributed import on_rank_zero
from recipes.support.data_options import DataOptions, option
from recipes.support.progress import silent, slow_progress
from recipes.support.summary import counted
from recipes.support.trained_on import NOTHING, SKETCH, Sketches, TrainedOn
from toolkit.errors import BadValue


@dataclass
class Splitter:
    """It reads a source's labelled images once, however often it splits them."""

    parts: Mapping[str, Part]
    where: str
    options: DataOptions
    cache: Cache | None = None
    _compared: dict[int, tuple[Indices, Sketches]] = field(default_factory=dict)

    def split(
        self,
        trained_on: TrainedOn = NOTHING,
        known: Sequence[str] = (),
        stored: StoredSplit | None = None,
        may_hold_out: bool = True,
        trainer: Trainer | None = None,
    ) -> Splits:
        """Without labelled validation images, the fraction `holdout` of each class validates.

        `trained_on` and the `known` classes are a model's, and `stored` is its run's split.
        """
        splits, whole = given_splits(self.parts, self.where, self.options.labelled, known)
        if not splits.classes:
            return splits
        train, *val = self._with_copies([*filter(None, (splits.train, splits.val))], trainer)
        splits = replace(splits, train=train, note=splits.note + self._describe(train, *val))
        if whole is None:
            return self._with_fair_score(splits, val[0], trained_on) if val else splits
        if not may_hold_out:
            return splits.noting(_ALL_TRAINED_ON)
        return self._with_hold_out(splits, whole, trained_on, stored)

    def with_test_images(
        self, splits: Splits, trained_on: TrainedOn, trainer: Trainer | None
    ) -> Splits:
        """With the split that is named test in the place of the validation images."""
        assert splits.test is not None
        sets = [splits.train, splits.test.labelled_as(splits.classes, "test")]
        train, test = self._with_copies(sets, trainer)
        if not test.labelled():
            return replace(splits, val=test, note="")
        return self._with_fair_score(replace(splits, train=train, note=""), test, trained_on)

    def _with_hold_out(
        self, splits: Splits, whole: Part, trained_on: TrainedOn, stored: StoredSplit | None
    ) -> Splits:
        images, fraction = splits.train, self.options.holdout
        is_seen = self._are_listed(trained_on, images) | _may_be_unlisted(trained_on, splits)
        trains, validates = is_seen, np.zeros(len(images), bool)
        if stored is not None:
            if fraction > (stored.holdout or 1):
                raise BadValue(
                    f"with a larger {option('holdout')}, images that this run has trained on would "
                    f"now validate it: keep {stored.holdout:g}"
                )
            trained, validated = stored_sides(stored.fingerprint, images, splits.classes)
            trains = trains | trained
            validates = validated if stored.holdout in (None, fraction) else validates
        held = held_out(images, whole.name_checksums(), fraction, trains, validates)

        groups = group_numbers(images)
        splits = replace(splits, unseen=_checksums(images, ~with_their_groups(is_seen, groups)))
        if not held.any():
            return splits.noting(_ALL_TRAINED_ON if is_seen.any() else self._too_few(images))
        train, val = (images.take(np.flatnonzero(side)) for side in (~held, held))
        splits = replace(splits, train=train, is_held_out=True)
        note = "validation is a hold-out by name"
        if is_seen.any() and stored is None:
            note += f", which avoids the {is_seen.sum():,} images that the model was trained on"
        leaks = with_their_groups(~held, groups)[held]
        return splits.noting(note).validated_on(val, leaks, is_seen[held])

    def _with_fair_score(self, splits: Splits, val: Images, trained_on: TrainedOn) -> Splits:
        count, groups = len(splits.train), group_numbers(splits.train, val)
        leaks = with_their_groups(np.arange(len(groups)) < count, groups)[count:]
        is_seen = self._are_listed(trained_on, splits.train, val)
        is_seen = with_their_groups(is_seen, groups)[count:]
        splits = replace(splits, unseen=_checksums(val, ~(leaks | is_seen)))
        return splits.validated_on(val, leaks, is_seen)

    def _are_listed(self, trained_on: TrainedOn, *sets: Images) -> Mask:
        sketches = np.concatenate([one.sketches for one in sets])
        return are_among(sketches, trained_on.sketches, self.options.near_copies)

    def _with_copies(self, sets: Sequence[Images], trainer: Trainer | None) -> list[Images]:
        """With the sketches and the copies of those that have a label."""
        labelled = [one.labelled() for one in sets]
        key = key_of(part for one in labelled for part in (str(id(one.source)), one.numbers))
        if key not in self._compared:
            self._compared[key] = on_rank_zero(trainer, lambda: self._compare(labelled, trainer))
        has_label = torch.cat([one.labels for one in sets]).numpy() != UNLABELLED
        copies, sketches = np.full(len(has_label), NO_GROUP), np.zeros(len(has_label), SKETCH)
        copies[has_label], sketches[has_label] = self._compared[key]
        ends = np.cumsum([len(one) for one in sets])
        return [
            replace(
                one, copies=copies[end - len(one) : end], sketches=sketches[end - len(one) : end]
            )
            for one, end in zip(sets, ends, strict=True)
        ]

    def _compare(self, sets: Sequence[Images], trainer: Trainer | None) -> tuple[Indices, Sketches]:
        progress = trainer is None or trainer.progress_bar_callback is not None
        read = []
        for one in sets:
            workers = 0 if one.pixels is not None else worker_count(self.options.num_workers, one)
            read.append(read_thumbnails(one, workers, progress, self.cache))
        thumbnails, labels = np.concatenate(read), torch.cat([one.labels for one in sets]).numpy()
        shown = slow_progress("Comparing the images") if progress else silent
        keys = copy_keys(thumbnails, labels, self.options.near_copies, shown)
        return keys, sketches_of(thumbnails)

    def _describe(self, *sets: Images) -> str:
        note, keys = "", _keys_of("groups", sets)
        if column := self.options.group_column:
            note += f"; {counted(len(np.unique(keys)), 'group')} from the column {column}"
            if alone := sum(len(one.labelled()) for one in sets) - len(keys):
                note += f", and {counted(alone, 'image')} without one"
        if len(keys := _keys_of("copies", sets)):
            note += (
                f"; {len(keys):,} images in {counted(len(np.unique(keys)), 'set')} of near-copies"
            )
        return note

    def _too_few(self, images: Images) -> str:
        if len(_keys_of("copies", [images])) and self.options.near_copies:
            return f"too few to hold any out (if they differ, set {option('near_copies')} to false)"
        return "too few to hold any out"


_ALL_TRAINED_ON = "no validation, as this model may have trained on any of these images"


def _keys_of(kind: str, sets: Sequence[Images]) -> Any:
    """Of the labelled images that have one."""
    own = (getattr(one.labelled(), kind) for one in sets)
    keys = np.concatenate([np.zeros(0, np.int64), *(k for k in own if k is not None)])
    return keys[keys != NO_GROUP]


def _checksums(images: Images, mask: Mask) -> Any:
    assert images.sketches is not None
    return images.sketches["checksum"][mask]


def _may_be_unlisted(trained_on: TrainedOn, splits: Splits) -> Mask:
    """Any image of such a class may, but for those that the model's own run had held out."""
    images = splits.train
    marked = np.zeros(len(images), bool)
    for classes, fingerprint in trained_on.unlisted:
        names = set(map(class_name, classes))
        places = [place for place, name in enumerate(splits.classes) if class_name(name) in names]
        own = np.isin(images.labels.numpy(), places)
        if fingerprint is not None:
            own &= ~stored_sides(fingerprint, images, classes)[1]
        marked |= own
    return marked
