"""A finished model that teaches another, and the cache of its features."""

from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from recipes.augment import to_pixels
from recipes.data import ImageData
from recipes.data.choosing import Given
from recipes.data.images import Images
from recipes.data.reading import centre_square
from recipes.data.worker_count import worker_count
from recipes.distributed import waiting_for_the_slowest
from recipes.encoder import Encoder
from recipes.inference.extractor import Batching, Extractor, keys_of
from recipes.inference.rows import ABSENT, Places, RowFile
from recipes.inputs import Inputs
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
        given = Given(intensity=data.inputs.ranges, prefix="data.")
        batch = min(max(_PIXELS_IN_A_BATCH // encoder.image_size**2, 1), 128)
        workers = worker_count(data.num_workers, data.splits, trainer)
        batching = Batching(batch, workers, data.max_bad_share)
        device = trainer.strategy.root_device
        try:
            self.extractor = Extractor.for_images(
                encoder, data.splits.train, given, device, batching
            )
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
        shares = [slice(trainer.global_rank, None, trainer.world_size)]
        shares += [slice(trainer.local_rank, None, trainer.num_devices)] * (trainer.num_nodes > 1)
        shares += [slice(None)] * (trainer.world_size > 1)  # for keys that come from pixels
        for share in shares:
            with waiting_for_the_slowest(trainer):
                self.extractor.fill(self.file, images, keys, progress, share=share)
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
    def of_view(self, view: Tensor, inputs: Inputs, piece: int | None) -> Tensor:
        """For a student's view, which was normalised with `inputs`."""
        own = self.extractor
        pixels = to_pixels(view.float(), inputs)
        pixels = centre_square(pixels, own.encoder.image_size, resizing=own.inputs.resizing)
        if (channels := own.inputs.channels) != inputs.channels:  # one is grey, and the other RGB
            pixels = pixels.mean(dim=1, keepdim=True).expand(-1, channels, -1, -1)
        return torch.cat([own.encode(part).clone() for part in pixels.split(piece or len(view))])

    def announce(self) -> None:
        size = self.extractor.encoder.image_size
        rank_zero_info(f"The teacher sees {size} pixels. Its features are kept in {self.file.path}")
