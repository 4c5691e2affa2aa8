"""The seed from which a run's batches follow."""

import os
from typing import Any

import torch
from lightning.pytorch import Trainer

_VARIABLE = "PL_GLOBAL_SEED"  # which Lightning's seed_everything sets


class BatchSeed:
    """The seed of a run's batches: torch's as a fit begins, however the user has set that.

    A resumed run keeps the seed that it began with, unless `seed_everything` now gives another.
    """

    def __init__(self) -> None:
        self._seed, self._has_begun = 0, False
        self._stored: dict[str, Any] = {}
        self._random_state: torch.Tensor | None = None

    def begin(self, trainer: Trainer) -> None:
        if trainer.global_step == 0 or not self._has_begun:  # or else the same run goes on
            self._seed = trainer.strategy.broadcast(torch.initial_seed())
        self._stored, self._has_begun = {}, True

    def for_training(self) -> int:
        """The seed of the batches. Ask for it after the checkpoint has been read."""
        if self._random_state is None:
            self._random_state = torch.get_rng_state()
        if self._stored:
            now = os.environ.get(_VARIABLE)
            is_new = now not in (None, self._stored["seed_everything"])
            self._seed = int(now or 0) if is_new else self._stored["seed"]
        return self._seed

    def end(self) -> None:
        """Undo the batches' reseeding of torch, so that the next fit finds the user's seed."""
        if self._random_state is not None:
            torch.set_rng_state(self._random_state)
            self._random_state = None

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self._seed, "seed_everything": os.environ.get(_VARIABLE)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._stored = {key: state[key] for key in ("seed", "seed_everything")}
