"""A finished model that teaches another, and the cache of its features."""

from dataclasses import replace

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from recipes.augment import to_pixels
from recipes.augment.centre_crop import centre_square
from recipes.data import ImageData
from recipes.data.images import Images
from recipes.data.loaders.worker_count import worker_count
from recipes.data.own import OwnData
from recipes.distributed import barrier_without_timeout
from recipes.encoder import Encoder
from recipes.features.cached import CachedFeatures
from recipes.features.extractor import Extractor
from recipes.process.hardware import Rank
from recipes.support.data_options import DataOptions
from recipes.support.inputs import Inputs
from toolkit.errors import BadValue


class Teacher:
    """A distillation's teacher. It is no module, so it stays out of checkpoints and optimizers."""

    def __init__(
        self, encoder: Encoder, data: ImageData | OwnData, folder: str | None, trainer: Trainer
    ) -> None:
        # The ranks share the work through the cache, so each extractor stands alone.
        self.trainer, rank, options = trainer, Rank(trainer.strategy.root_device), DataOptions()
        try:
            if isinstance(data, ImageData):
                inputs, listed = data.images.plan.inputs, data.images.plan.listed
                options = replace(
                    options,
                    intensity=inputs.ranges,
                    crop_mode=inputs.crop_mode,
                    num_workers=worker_count(data.options.num_workers, listed, trainer),
                    max_bad_share=data.options.max_bad_share,
                )
                self.extractor = Extractor.for_fitting(encoder, listed.train, options, rank)
            else:
                inputs = encoder.inputs.with_normalisation(None, None, "export's --")
                self.extractor = Extractor(encoder, inputs, rank, options)
        except BadValue as error:
            raise BadValue(f"the teacher cannot be used: {error}") from error
        self.extractor.memory_advice = "Lower model.teacher_size, or take a smaller teacher"
        self.width, self.identity = self.extractor.width, self.extractor.identity
        if isinstance(data, ImageData):
            self.cache = cache = data.storage.cache(folder)
            # Before any images are cached, which cost less to make again.
            features = (CachedFeatures(self.extractor, side, cache) for side in listed.sides)
            cache.reserved = sum(one.lacking_bytes for one in features)

    def cached(self, images: Images) -> CachedFeatures:
        """Cache the images' features on all ranks. Machines without a common disk add the rest."""
        trainer, features = self.trainer, CachedFeatures(self.extractor, images, self.cache)
        self.cache.reserved = 0
        progress = "Teacher" if trainer.progress_bar_callback and trainer.is_global_zero else None
        shards = [slice(trainer.global_rank, None, trainer.world_size)]
        if trainer.num_nodes > 1:
            shards.append(slice(trainer.local_rank, None, trainer.num_devices))
        if trainer.world_size > 1:
            shards.append(slice(None))  # to find the others' rows, and keys that come from pixels
        for shard in shards:
            with barrier_without_timeout(trainer):
                features.fill(progress, features.rows[shard], shard.start or 0)
        features.entries.warn_if_full("rows of the teacher's features", features.rows)
        return features

    def features(self, images: Images) -> tuple[Tensor, Tensor]:
        """The features of the readable images, and their labels."""
        features = self.cached(images)
        values = torch.from_numpy(features.read(features.rows))
        return values[features.is_readable], images.labels[features.is_readable]

    @torch.no_grad()
    def of_view(self, view: Tensor, inputs: Inputs, micro_batch: int | None) -> Tensor:
        """The features of a student's view, which was normalised with `inputs`."""
        own = self.extractor
        pixels = to_pixels(view.float(), inputs)
        pixels = centre_square(pixels, own.encoder.image_size, 1.0, own.inputs)
        if (channels := own.inputs.channels) != inputs.channels:  # one is grey, and the other RGB
            pixels = pixels.mean(dim=1, keepdim=True).expand(-1, channels, -1, -1)
        return torch.cat(
            [own.encode(part).clone() for part in pixels.split(micro_batch or len(view))]
        )
