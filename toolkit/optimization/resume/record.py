"""A checkpoint's entry for an exact resume, as a resumed run reads it."""

import json
from functools import cached_property
from typing import Any

import torch
from lightning.pytorch import Trainer

from toolkit.migrate import Checkpoint
from toolkit.support import lightning_loop as loop
from toolkit.support.lightning_loop import Position
from toolkit.support.random_state import RandomState

KEY = "layerwise_resume"


class Record:
    """The stored place of a run. It sets the checkpoint's counters to that place.

    A checkpoint of a plain run has no entry, and so only Lightning's counters and loader states.
    """

    def __init__(self, trainer: Trainer, checkpoint: Checkpoint) -> None:
        self.trainer, self.entry = trainer, checkpoint.get(KEY, {})
        counted, states = loop.stored_position(checkpoint), loop.take_loader_states(checkpoint)
        self.position = Position(**self.entry.get("position") or counted._asdict())
        self.lightnings_states = [] if "streams" in self.entry else states
        if any(self.lightnings_states) and self.position.batches:
            self.position = counted  # such a state cannot be taken back to the last step
        loop.store_position(checkpoint, self.position)
        self.global_batches: list[int] = self.entry.get("global_batches", [])

    @cached_property
    def ranks(self) -> list[dict[str, Any]]:
        return list(map(json.loads, self.entry.get("ranks", ())))

    @cached_property
    def own(self) -> dict[str, Any]:
        """This rank's part, if the run had as many ranks."""
        texts = self.entry.get("ranks", ())
        has_same_ranks = len(texts) == self.trainer.world_size
        return json.loads(texts[self.trainer.global_rank]) if has_same_ranks else {}

    @property
    def is_full(self) -> bool:
        """Whether it has all that today's loaders note, for each of the present ranks."""
        return bool(self.own and self.entry.get("streams"))

    @property
    def streams(self) -> list[dict[str, Any]]:
        return self.entry["streams"][self.trainer.global_rank] if self.is_full else []

    @cached_property
    def keeps_random(self) -> bool:
        """Whether the stored random states apply, as they do unless the user gives another seed."""
        return bool(self.own) and chosen_seed() in (None, self.own["seed"])

    def random(self, name: str) -> RandomState:
        return self.own.get(name, {}) if self.keeps_random else {}

    @property
    def loaders_epoch(self) -> int:
        """The epoch in which the run had last made its training loaders."""
        every, position = vars(self.trainer)["reload_dataloaders_every_n_epochs"], self.position
        last = max(position.epoch - (not position.batches), 0)
        return self.entry.get("loaders_epoch", last // every * every if every else 0)


def chosen_seed() -> int | None:
    """The seed that the user has chosen, or None for the 64 bits that torch draws."""
    seed = torch.initial_seed()
    return seed if seed < 2**32 else None
