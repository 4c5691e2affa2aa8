"""Signs that features have collapsed."""

import math

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch.nn.functional import normalize

from toolkit.callbacks.features import (
    PADDING,
    Data,
    FeatureMonitor,
    Features,
    Unpack,
    gather_rows,
    validation_data,
)
from toolkit.errors import BadValue

_ENOUGH_IMAGES = 16  # the rank of a few healthy features is low too


class CollapseMonitor(FeatureMonitor):
    """Logs `val/feature_std` and `val/effective_rank`, and warns when training makes either low.

    The spread is that of unit-length features, as a root of the summed variances: 0 for one point,
    1 for features all over the sphere. The rank is RankMe (Garrido et al. 2023, arXiv:2210.02885).
    Of fewer than 16 images it only logs them.

    Args:
        data: Images, with or without labels: a data set, a loader, or a function that makes a
            loader. By default the Trainer's validation data, or else its training data.
        max_images: The number of images to use, evenly spaced.
        min_std: Warn below this spread.
        min_rank: Warn below this effective rank.
        features: A function from images to features, or the name of one on the module.
        batch_size: The batch size for data that comes without a loader.
        unpack: A function from a batch to (images, labels), for a batch of another form.
    """

    def __init__(
        self,
        data: Data | None = None,
        *,
        max_images: int = 2048,
        min_std: float = 0.01,
        min_rank: float = 2.0,
        features: Features = "forward",
        batch_size: int = 256,
        unpack: Unpack | None = None,
    ) -> None:
        super().__init__(features, batch_size, unpack)
        if max_images < 2:
            raise BadValue(f"max_images must be at least 2, got {max_images}")
        self.data, self.max_images = data, max_images
        self.min_std, self.min_rank = min_std, min_rank

    def measure(self, trainer: Trainer, module: LightningModule) -> dict[str, float]:
        choices = (self.data, validation_data(trainer) if self.data is None else None)
        data = next((data for data in choices if data is not None), trainer.train_dataloader)
        assert data is not None
        extracted = self._extract(trainer, module, data, self.max_images)
        features, labels = (gather_rows(trainer, rows).cpu() for rows in extracted)
        features = features[labels != PADDING].double()

        std = rank = math.nan
        if features.isfinite().all():
            std = normalize(features).var(dim=0, correction=0).sum().sqrt().item()
            fractions = normalize(torch.linalg.svdvals(features), p=1, dim=0)
            rank = torch.special.entr(fractions).sum().exp().item()
        # Untrained networks often give nearly one feature for every image.
        is_healthy = std >= self.min_std and rank >= self.min_rank
        can_tell = len(features) >= _ENOUGH_IMAGES or math.isnan(std)
        if trainer.global_step > 0 and can_tell and not is_healthy:
            rank_zero_warn(
                f"the features have collapsed at step {trainer.global_step}: spread {std:.3g}, "
                f"effective rank {rank:.3g} of {min(features.shape)}"
            )
        return {"val/feature_std": std, "val/effective_rank": rank}
