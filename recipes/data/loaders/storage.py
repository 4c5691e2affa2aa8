"""Where a run's pixels come from: memory, the cache on disk, or the originals."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from lightning.pytorch import Trainer

from recipes.augment import Augment
from recipes.data.images import Files, Images
from recipes.data.loaders import resident
from recipes.data.loaders.cache import DiskCache
from recipes.data.loaders.streaming import side_for
from recipes.data.loaders.unreadable import UnreadableFiles
from recipes.data.loaders.worker_count import worker_count
from recipes.data.preprocess.sample import Sample
from recipes.data.splits import Splits
from recipes.distributed import barrier_without_timeout
from recipes.support.data_options import option
from recipes.support.limits import check_settings
from toolkit.errors import BadValue

DEFAULT_CACHE_GB = 50.0


class Sizes(NamedTuple):
    views: Sequence[Augment]
    image_size: int
    eval_crop: float

    @property
    def side(self) -> int:
        """The shorter side at which an image serves every use without being enlarged."""
        for_evaluation = max(2 * self.image_size, round(self.image_size / self.eval_crop))
        return max(side_for(self.views), for_evaluation)


@dataclass(frozen=True)
class Storage:
    kind: str
    cache_dir: Path | None
    cache_gb: float
    max_bad_share: float

    def __post_init__(self) -> None:
        kinds = ("auto", "device", "stream")
        check_settings(
            (option("storage"), self.kind, self.kind in kinds, "auto, device or stream"),
            (option("cache_gb"), self.cache_gb, 0 < self.cache_gb < 1e9, "positive"),
        )
        if self.cache_gb != DEFAULT_CACHE_GB and not self.cache_dir:
            raise BadValue(f"{option('cache_gb')} limits a cache: give {option('cache_dir')} too")

    def unreadable(self, images: Images, splits: Splits) -> UnreadableFiles:
        """For one split. In a very small one, a file or two are let through."""
        everything = len(splits.train) + len(splits.val or ())
        return UnreadableFiles(max(len(images), min(everything, 50)), self.max_bad_share)

    def load(
        self, splits: Splits, sizes: Sizes, num_workers: int | None, trainer: Trainer | None
    ) -> Splits:
        """Fill the cache if there is one, and decode a small set into memory."""
        workers = worker_count(num_workers, splits, trainer)
        progress = trainer is None or trainer.progress_bar_callback is not None
        side = self._resident_side(splits, sizes.image_size)
        if self.cache_dir:
            cache = DiskCache(self.cache_dir, sizes.side, round(self.cache_gb * 1e9))
            sets = [
                (one, self.unreadable(one, splits)) for one in (splits.train, splits.val) if one
            ]
            with barrier_without_timeout(trainer):  # a node may have its cache already
                cache.fill(sets, workers * (trainer.num_devices if trainer else 1), progress)
            splits = splits.changed(lambda images: replace(images, cache=cache))
        if side is None:
            return splits
        progress &= trainer is None or trainer.is_global_zero
        return splits.changed(
            lambda one: resident.decode_all(
                one, side, workers, self.unreadable(one, splits), progress
            )
        )

    def _resident_side(self, splits: Splits, image_size: int) -> int | None:
        """That of the squares to keep in memory, if any are to be decoded."""
        train = splits.train
        small = image_size <= resident.MAX_IMAGE_SIZE and self.kind == "auto"
        if train.pixels is not None or not (small or self.kind == "device"):
            return None
        side = resident.stored_side(train, image_size)
        each = train.inputs.channels * side**2 * train.dtype.itemsize
        is_too_much = small and (len(train) + len(splits.val or ())) * each > resident.MAX_BYTES
        return None if is_too_much else side

    def advice(self, splits: Splits, sizes: Sizes, sample: Sample) -> str:
        train = splits.train
        decodes = train.pixels is None and self.cache_dir is None and sample.sides
        if not decodes or statistics.median(sample.sides) < 2 * sizes.side:
            return ""
        if not isinstance(train.source, Files) and train.source.stamp(0) is None:
            return ""
        return f"; the images are far larger than the views need: {option('cache_dir')} would pay"
