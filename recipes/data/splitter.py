"""The one place that splits images, for a run and for `evaluate`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from recipes.data.cache import Cache, key_of
from recipes.data.images import NO_GROUP, Images, Indices, Mask
from recipes.data.loaders.thumbnails import DIGEST, read_records
from recipes.data.loaders.worker_count import worker_count
from recipes.data.sources.part import Part
from recipes.data.splits.groups import (
    group_numbers,
    have_digests,
    keys_of,
    keys_of_sets,
    with_equal_keys,
    with_their_groups,
)
from recipes.data.splits.holdout import held_out
from recipes.data.splits.near_copies import THUMBNAIL, Thumbnails, copy_keys
from recipes.data.splits.sides import Splits, given_splits
from recipes.data.splits.stored import EarlierSplit, StoredSplit, listing_key
from recipes.distributed import Ranks, on_rank_zero, shared_among_ranks
from recipes.support.data_options import DataOptions, option
from recipes.support.progress import silent, slow_progress
from recipes.support.summary import counted
from recipes.support.trained_on import TrainedOn
from toolkit.errors import BadValue

Compared = tuple[Indices, Indices | None]  # the labelled images' digests, and their copies


@dataclass
class Splitter:
    """Splits a source. It reads the labelled images once, however often it splits them."""

    parts: Mapping[str, Part]
    where: str
    options: DataOptions
    cache: Cache | None = None
    _compared: dict[bytes, Compared] = field(default_factory=dict)

    def listed(self, known: Sequence[str] = ()) -> Splits:
        """The splits that the source gives, for a model with the `known` classes. None is read."""
        return given_splits(self.parts, self.where, self.options.labelled, known)

    def for_evaluation(self, trained_on: TrainedOn, ranks: Ranks = None) -> Splits:
        """The splits for `evaluate`. Without a given one or a `holdout`, all stay in `train`."""
        splits = self.listed()
        splits = self._with_digests(splits, self._compare(splits, self.options.near_copies, ranks))
        if not splits.unsplit:
            return _with_fair_score(splits, trained_on)
        return self._with_hold_out(splits, trained_on)[0] if self.options.holdout else splits

    def for_run(
        self,
        listed: Splits,
        trained_on: TrainedOn,
        earlier: EarlierSplit | None = None,
        trainer: Ranks = None,
    ) -> tuple[Splits, StoredSplit]:
        """A run's splits, and what its checkpoints keep of them. Only a hold-out is searched."""
        holdout = 0 if earlier and earlier.holdout == 0 else self.options.holdout
        searches = bool(listed.unsplit and holdout and self.options.near_copies)
        listing = listing_key(listed)
        stamps = shared_among_ranks(trainer, listed.labelled_sides, Images.cache_keys)
        key = listing + key_of([stamps, str(searches)]).to_bytes(8)
        key = trainer.strategy.broadcast(key) if trainer else key
        if key not in self._compared:
            recalled = earlier and earlier.recall(key)
            self._compared[key] = recalled or self._compare(listed, searches, trainer)
        splits = self._with_digests(listed, self._compared[key])
        validates = np.arange(len(self._compared[key][0])) >= splits.train.has_label.sum()
        if not splits.unsplit:
            splits = _with_fair_score(splits, trained_on)
        elif holdout:
            splits, validates = self._with_hold_out(splits, trained_on, earlier, key)
        else:
            splits = splits.noting("no validation, as this run may have trained on any image")
        return splits, StoredSplit.of(
            splits, holdout, *self._compared[key], validates, listing, key
        )

    def with_test_images(self, splits: Splits, trained_on: TrainedOn, trainer: Ranks) -> Splits:
        """The splits with the one that is named test in place of the validation images."""
        assert splits.test is not None
        test = Splits(splits.test.labelled_as(splits.classes, "test"))
        test = self._with_digests(test, self._compare(test, False, trainer))
        splits = replace(splits, val=test.train, whole_val=None, note="")
        return _with_fair_score(splits, trained_on)

    def _with_hold_out(
        self,
        splits: Splits,
        trained_on: TrainedOn,
        earlier: EarlierSplit | None = None,
        key: bytes = b"",
    ) -> tuple[Splits, Mask]:
        """The splits, and a mask of the labelled images that validate. `earlier` ones stay put."""
        images, fraction = splits.train, self.options.holdout
        assert splits.unsplit and fraction
        is_seen = have_digests(trained_on.digests, images)
        trains, validates = is_seen, np.zeros(len(images), bool)
        if earlier:
            if fraction > (earlier.holdout or 1):
                raise BadValue(
                    f"with a larger {option('holdout')}, images that this run has trained on would "
                    f"now validate it: keep {earlier.holdout:g}"
                )
            trained, validated = earlier.sides(images, splits.classes, key)
            trains = trains | trained
            validates = validated if earlier.holdout in (None, fraction) else validates
        held = held_out(images, splits.unsplit.name_checksums(), fraction, trains, validates)
        if not held.any():
            return splits.noting(self.why_none_is_held_out(images, is_seen)), held[images.has_label]
        note = "validation is a hold-out by name"
        if is_seen.any() and not earlier:
            note += f", which avoids the {is_seen.sum():,} images that the model was trained on"
        train, val = (images.take(np.flatnonzero(side)) for side in (~held, held))
        leaks = with_their_groups(~held, group_numbers(images))[held]
        splits = replace(splits, train=train).noting(note)
        return splits.validated_on(val, leaks, is_seen[held]), held[images.has_label]

    def why_none_is_held_out(self, images: Images, is_seen: Mask) -> str:
        if is_seen.any():
            return f"too few to hold any out, as the model was trained on {is_seen.sum():,} of them"
        if self.options.near_copies and keys_of("copies", [images]).any():
            return f"too few to hold any out (if they differ, set {option('near_copies')} to false)"
        return "too few to hold any out"

    def _compare(self, splits: Splits, searches: bool, trainer: Ranks) -> Compared:
        """Read the labelled images, each rank its share, and perhaps search for near-copies."""
        has_bar = getattr(trainer, "progress_bar_callback", True)  # only a Trainer turns it off
        shows = bool(has_bar) and (trainer is None or trainer.is_global_zero)

        def read(images: Images) -> Thumbnails:
            workers = worker_count(self.options.num_workers, images, trainer)
            workers = 0 if images.pixels is not None else workers
            kind = THUMBNAIL if searches else DIGEST
            return read_records(images, kind, workers, shows, self.cache)

        records = shared_among_ranks(trainer, sets := splits.labelled_sides, read)
        digests = records["digest"].copy()
        if not searches:
            return digests, None
        labels = torch.cat([one.labels for one in sets]).numpy()
        progress = slow_progress("Comparing the images") if shows else silent
        return digests, on_rank_zero(trainer, lambda: copy_keys(records, labels, progress))

    def _with_digests(self, splits: Splits, compared: Compared) -> Splits:
        """Add each labelled image's digest and copies, and a note that counts the groups."""
        digests, copies = compared
        copies = keys_of_sets(len(digests), with_equal_keys(digests)) if copies is None else copies
        sides, start = [], 0
        for images in splits.sides:
            keys, count = np.full((2, len(images)), NO_GROUP), images.has_label.sum()
            keys[:, images.has_label] = digests[start:][:count], copies[start:][:count]
            sides.append(replace(images, digests=keys[0], copies=keys[1]))
            start += count
        splits = replace(splits, train=sides[0], val=sides[1] if sides[1:] else None)
        if column := self.options.group_column:
            groups = keys_of("groups", splits.labelled_sides)
            note = f"{counted(len(set(groups) - {NO_GROUP}), 'group')} from the column {column}"
            alone = int((groups == NO_GROUP).sum())
            without = f", and {counted(alone, 'image')} without one" if alone else ""
            splits = splits.noting(note + without)
        if len(copies := copies[copies != NO_GROUP]):
            sets = counted(len(np.unique(copies)), "set")
            kind = "equal images" if compared[1] is None else "near-copies"
            splits = splits.noting(f"{len(copies):,} images in {sets} of {kind}")
        return splits


def _with_fair_score(splits: Splits, trained_on: TrainedOn) -> Splits:
    """Score a given split whole, but for the very images that trained and their groups."""
    if not (splits.val and splits.val.has_label.any()):
        return splits
    count, groups = len(splits.train), group_numbers(*splits.sides, near_copies=False)
    is_seen = have_digests(trained_on.digests, *splits.sides)
    leaks, is_seen = (
        with_their_groups(marked, groups)[count:]
        for marked in (np.arange(len(groups)) < count, is_seen)
    )
    return splits.validated_on(splits.val, leaks, is_seen)
