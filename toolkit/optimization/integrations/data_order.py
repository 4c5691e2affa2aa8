"""Give a resumed epoch the order that the unbroken run would have had."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from toolkit.optimization.helper import Helper
from toolkit.support import lightning_internals as internals

_KEY = "layerwise_random"


class DataOrder(Helper):
    """On a resume, Lightning starts the loader before it tells the sampler the epoch.

    A plain shuffle draws from torch's generator, which the script's seed has set back to where
    the first epoch began. With several processes the sampler's epoch alone decides.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._saved = internals.loaded_checkpoint(trainer).get(_KEY, {})
        self._state: torch.Tensor | None = None

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.world_size == 1 and internals.has_plain_loaders(trainer):
            checkpoint[_KEY] = {"seed": _seed(), "state": torch.get_rng_state()}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not (trainer.global_step and internals.has_plain_loaders(trainer)):
            return
        # Another seed is the user's wish for other numbers.
        if trainer.world_size == 1 and self._saved.get("seed") == _seed():
            self._state = self._saved["state"].cpu()
            torch.set_rng_state(self._state)
        if internals.set_sampler_epochs(trainer) or self._state is not None:
            internals.restart_loaders(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._state is not None and internals.will_restart_loaders(trainer):
            torch.set_rng_state(self._state)  # the resume has only closed the saved epoch

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._state = None


def _seed() -> str:
    return str(torch.initial_seed())  # as a number, it may be too long for weights_only
