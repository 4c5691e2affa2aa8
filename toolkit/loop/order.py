"""The places of our callbacks among the Trainer's, which do not depend on how a user lists them."""

from enum import IntEnum

from lightning.pytorch import Callback, LightningModule, Trainer

from toolkit.support import lightning_internals as internals


class Place(IntEnum):
    FIRST = 0
    HELPER = 1  # so that the others see the final lr
    MONITOR = 2  # before a callback swaps the weights or changes the gradients
    AS_LISTED = 3
    LAST_FILE = 4  # it holds the other checkpoint callbacks' state, and "best" stays theirs
    LAST = 5


class Placed(Callback):
    """A callback that moves to its `place` when a loop is set up."""

    place = Place.AS_LISTED

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        internals.set_callbacks(trainer, in_order(internals.callbacks_of(trainer)))


def in_order(callbacks: list[Callback]) -> list[Callback]:
    return sorted(callbacks, key=lambda c: c.place if isinstance(c, Placed) else Place.AS_LISTED)
