"""The storage of a run's pixels: memory, the cache on disk, or the originals."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info

from recipes.augment import Augment
from recipes.data.cache import DEFAULT_CACHE_GB, Cache
from recipes.data.images import Files, Images
from recipes.data.loaders import resident
from recipes.data.loaders.reduced import ReducedImages
from recipes.data.loaders.streaming import side_for
from recipes.data.loaders.transform_views import TransformView
from recipes.data.loaders.unreadable import UnreadableFiles
from recipes.data.loaders.worker_count import worker_count
from recipes.data.preprocess.sample import Sample
from recipes.data.splits.sides import Splits
from recipes.distributed import barrier_without_timeout
from recipes.support.data_options import option
from recipes.support.limits import check_settings
from toolkit.errors import BadValue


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
    cache_dir: str | None
    cache_gb: float
    max_bad_share: float
    _caches: dict[Path, Cache] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        kinds = ("auto", "device", "stream")
        check_settings(
            (option("storage"), self.kind, self.kind in kinds, "auto, device or stream"),
            (option("cache_gb"), self.cache_gb, 0 < self.cache_gb < 1e9, "positive"),
        )

    def cache(self, parent: str | None = None) -> Cache:
        """The cache in `parent` or else in `cache_dir`. Users of one folder share its limit."""
        cache = Cache.below(parent or self.cache_dir, self.cache_gb)
        return self._caches.setdefault(cache.folder.resolve(), cache)

    def unreadable(self, images: Images) -> UnreadableFiles:
        return UnreadableFiles(len(images), self.max_bad_share)

    def load(
        self, splits: Splits, sizes: Sizes, num_workers: int | None, trainer: Trainer | None
    ) -> Splits:
        """Fill the cache if there is one, and decode a small set into memory."""
        workers = worker_count(num_workers, splits, trainer)
        progress = trainer is None or trainer.progress_bar_callback is not None
        has_transforms = any(isinstance(view, TransformView) for view in sizes.views)
        if has_transforms or splits.train.source.has_random_transform:
            if self.kind == "device" or self.cache_dir:
                raise BadValue(
                    "a transform must see each image anew in every epoch, so the images cannot be "
                    f"kept: unset {option('storage')} and {option('cache_dir')}"
                )
            splits, shape = splits.changed(lambda images: replace(images, pixels=None)), None
        else:
            shape = self._resident_shape(splits, sizes.image_size)
        if self.cache_dir:
            with barrier_without_timeout(trainer):  # a node may have its cache already
                devices = trainer.num_devices if trainer else 1
                splits = self._cached(splits, sizes.side, workers * devices, progress)
        elif shape is None and splits.train.pixels is None:
            source = splits.train.source
            quick = source.for_random_access(self.cache())
            splits = splits.changed(lambda i: replace(i, source=quick) if i.source is source else i)
        is_used = any(cache.is_used for cache in self._caches.values())
        if self.cache_gb != DEFAULT_CACHE_GB and not is_used:
            raise BadValue(f"{option('cache_gb')} limits a cache: give {option('cache_dir')} too")
        if shape is None:
            return splits
        progress &= trainer is None or trainer.is_global_zero
        return splits.changed(
            lambda one: resident.decode_all(one, shape, workers, self.unreadable(one), progress)
        )

    def _cached(self, splits: Splits, side: int, workers: int, progress: bool) -> Splits:
        cache = self.cache()
        cache.create()  # one that is no use is an error
        # Both splits first, so that neither evicts what the other needs.
        splits = splits.changed(lambda one: replace(one, cache=ReducedImages(cache, one, side)))
        for images in filter(None, (splits.train, splits.val)):
            assert isinstance(images.cache, ReducedImages)
            images.cache.fill(images, workers, self.unreadable(images), progress)
        rank_zero_info(f"{cache.folder} holds {cache.used_bytes() / 1e9:.2f} GB")
        return splits

    def _resident_shape(self, splits: Splits, image_size: int) -> resident.Shape | None:
        """The shape of the images in memory, or None if none are to be decoded."""
        train = splits.train
        small = image_size <= resident.MAX_IMAGE_SIZE and self.kind == "auto"
        if train.pixels is not None or not (small or self.kind == "device"):
            return None
        height, width = resident.stored_shape(train, image_size)
        each = train.inputs.channels * height * width * train.dtype.itemsize
        is_too_much = small and (len(train) + len(splits.val or ())) * each > resident.MAX_BYTES
        return None if is_too_much else (height, width)

    def advice(self, splits: Splits, sizes: Sizes, sample: Sample) -> str:
        train = splits.train
        decodes = train.pixels is None and not self.cache_dir and sample.shapes
        if not decodes or statistics.median(map(min, sample.shapes)) < 2 * sizes.side:
            return ""
        if not isinstance(train.source, Files) and train.source.stamp(0) is None:
            return ""
        return f"; the images are far larger than the views need: {option('cache_dir')} would pay"
