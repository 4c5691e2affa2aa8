"""Where a run's pixels come from: memory, the cache on disk, or the originals."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from recipes.augment import Augment
from recipes.data import resident
from recipes.data.cache import DiskCache
from recipes.data.formats.legacy import decode_as_before
from recipes.data.images import Files, Images, Splits
from recipes.data.sample import Sample
from recipes.data.streaming import side_for
from recipes.data.unreadable import UnreadableFiles
from recipes.inputs import Inputs


def read_with(images: Images, inputs: Inputs) -> Images:
    source = images.source
    if inputs.legacy and isinstance(source, Files):
        source = replace(source, decoder=decode_as_before)
    as_they_are = inputs.channels == 3 and inputs.intensity is None
    return replace(
        images, source=source, inputs=inputs, pixels=images.pixels if as_they_are else None
    )


@dataclass(frozen=True)
class Storage:
    kind: str
    views: Sequence[Augment]
    image_size: int
    eval_crop: float
    cache_dir: Path | None
    cache_gb: float
    max_bad_share: float

    @property
    def side(self) -> int:
        """The shorter side at which an image serves every use without being enlarged."""
        for_evaluation = max(2 * self.image_size, round(self.image_size / self.eval_crop))
        return max(side_for(self.views), for_evaluation)

    def unreadable(self, images: Images, splits: Splits) -> UnreadableFiles:
        """For one split. In a very small one, a file or two are let through."""
        everything = len(splits.train) + len(splits.val or ())
        return UnreadableFiles(max(len(images), min(everything, 50)), self.max_bad_share)

    def cached(self, splits: Splits, workers: int, progress: bool) -> Splits:
        assert self.cache_dir is not None
        cache = DiskCache(self.cache_dir, self.side, round(self.cache_gb * 1e9))
        sets = [
            (side, self.unreadable(side, splits)) for side in (splits.train, splits.val) if side
        ]
        cache.fill(sets, workers, progress)
        return splits.changed(lambda images: replace(images, cache=cache))

    def resident_side(self, splits: Splits) -> int | None:
        """That of the squares to keep in memory, if any are to be decoded."""
        train = splits.train
        small = self.image_size <= resident.MAX_IMAGE_SIZE and self.kind == "auto"
        if train.pixels is not None or not (small or self.kind == "device"):
            return None
        side = resident.stored_side(train, self.image_size)
        each = train.inputs.channels * side**2 * train.dtype.itemsize
        is_too_much = small and (len(train) + len(splits.val or ())) * each > resident.MAX_BYTES
        return None if is_too_much else side

    def in_memory(self, splits: Splits, side: int, workers: int, progress: bool) -> Splits:
        def decode(images: Images) -> Images:
            return resident.decode_all(
                images, side, workers, self.unreadable(images, splits), progress
            )

        return splits.changed(decode)

    def advice(self, splits: Splits, sample: Sample) -> str:
        train = splits.train
        decodes = train.pixels is None and self.cache_dir is None and sample.sides
        if not decodes or statistics.median(sample.sides) < 2 * self.side:
            return ""
        if not isinstance(train.source, Files) and train.source.stamp(0) is None:
            return ""
        return "; the images are far larger than the views need: --data.cache_dir DIR would pay"
