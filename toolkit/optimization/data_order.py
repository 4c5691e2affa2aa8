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
        resumed = trainer.global_step > 0 and internals.has_plain_loaders(trainer)
        if resumed and internals.set_sampler_epochs(trainer):
            internals.restart_loaders(trainer)
        # Another seed is the user's wish for other numbers.
        if resumed and trainer.world_size == 1 and self._saved.get("seed") == _seed():
            self._state = self._saved["state"].cpu()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._restore() and not internals.will_restart_loaders(trainer):
            internals.restart_loaders(trainer)

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._restore()  # within an epoch

    def _restore(self) -> bool:
        state, self._state = self._state, None
        if state is not None:
            torch.set_rng_state(state)
        return state is not None


def _seed() -> str:
    return str(torch.initial_seed())  # as a number, it may be too long for weights_only
