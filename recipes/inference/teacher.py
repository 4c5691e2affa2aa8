"""A finished model that teaches another, and the cache of its features."""

from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from recipes.augment import to_pixels
from recipes.data import ImageData
from recipes.data.images import Images
from recipes.data.loaders.worker_count import worker_count
from recipes.data.preprocess.crop import centre_square
from recipes.distributed import barrier_without_timeout
from recipes.encoder import Encoder
from recipes.inference.extractor import Extractor, keys_of
from recipes.inference.rows import ABSENT, Places, RowFile
from recipes.support.data_options import DataOptions
from recipes.support.inputs import Inputs
from toolkit.errors import BadValue

_PIXELS_IN_A_BATCH = 64 * 224**2


def usual_cache() -> Path:
    """Beside torch's downloads, so that TORCH_HOME moves both."""
    return Path(torch.hub.get_dir()).parent / "layerwise"


class Teacher:
    """It is no module, so its weights stay out of checkpoints, optimizers and DDP.

    The cache has one file for each model and its settings, with a row for each image's stamp. So
    nothing in it can be stale, and runs share whatever images they have in common.
    """

    def __init__(self, encoder: Encoder, data: ImageData, folder: Path, trainer: Trainer) -> None:
        self.trainer = trainer
        options = DataOptions(
            intensity=data.inputs.ranges,
            batch_size=min(max(_PIXELS_IN_A_BATCH // encoder.image_size**2, 1), 128),
            num_workers=worker_count(data.options.num_workers, data.found, trainer),
            max_bad_share=data.options.max_bad_share,
        )
        device = trainer.strategy.root_device
        try:
            self.extractor = Extractor.for_images(encoder, data.found.train, options, device)
        except BadValue as error:
            raise BadValue(f"the teacher cannot be used: {error}") from error
        self.extractor.memory_advice = "Lower model.teacher_size, or take a smaller teacher"
        self.width, self.identity = self.extractor.width, self.extractor.identity
        self.file = RowFile(folder / f"teacher-{self.extractor.fingerprint:016x}.rows", self.width)

    def places(self, images: Images) -> Places:
        """Where each image's features are in the cache, once all are there. For all ranks."""
        trainer, keys = self.trainer, keys_of(images)
        self.file.path.parent.mkdir(parents=True, exist_ok=True)
        progress = "Teacher" if trainer.progress_bar_callback and trainer.is_global_zero else None
        # All ranks share the work. Machines without a common disk then add what they lack.
        shards = [slice(trainer.global_rank, None, trainer.world_size)]
        if trainer.num_nodes > 1:
            shards.append(slice(trainer.local_rank, None, trainer.num_devices))
        if trainer.world_size > 1:
            shards.append(slice(None))  # for keys that come from pixels
        for shard in shards:
            with barrier_without_timeout(trainer):
                self.extractor.fill(self.file, images, keys, progress, shard=shard)
        return self.file.index().find(keys)

    def rows(self, places: Places) -> Tensor:
        """NaN for an image that could not be read."""
        rows = np.full((len(places), self.width), np.nan, np.float32)
        if (known := places != ABSENT).any():
            rows[known] = self.file.read(places[known])
        return torch.from_numpy(rows)

    def features(self, images: Images) -> tuple[Tensor, Tensor]:
        """Those of the readable images, and their labels."""
        places = self.places(images)
        return self.rows(places[places != ABSENT]), images.labels[places != ABSENT]

    @torch.no_grad()
    def of_view(self, view: Tensor, inputs: Inputs, micro_batch: int | None) -> Tensor:
        """For a student's view, which was normalised with `inputs`."""
        own = self.extractor
        pixels = to_pixels(view.float(), inputs)
        pixels = centre_square(pixels, own.encoder.image_size, resizing=own.inputs.resizing)
        if (channels := own.inputs.channels) != inputs.channels:  # one is grey, and the other RGB
            pixels = pixels.mean(dim=1, keepdim=True).expand(-1, channels, -1, -1)
        return torch.cat(
            [own.encode(part).clone() for part in pixels.split(micro_batch or len(view))]
        )
