"""Resume a fit where it stopped: at that batch of that epoch, with those random numbers."""

import json
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from toolkit.migrate import Checkpoint
from toolkit.optimization.helper import Helper, active_helpers
from toolkit.optimization.resume.epoch_hooks import repeat_epoch_start
from toolkit.optimization.resume.loader import Progress, plain_progress
from toolkit.optimization.resume.training_data import TrainingData
from toolkit.optimization.schedule.planner import Planner
from toolkit.support import lightning_loop as loop
from toolkit.support.devices import local_shard
from toolkit.support.lightning_internals import loaded_checkpoint
from toolkit.support.lightning_loop import Position
from toolkit.support.random_state import Generators, RandomState, as_text
from toolkit.support.ranks import from_all_ranks

_KEY = "layerwise_resume"


@dataclass
class _Mark:
    """A place that a run can go on from, since no gradients are being accumulated there."""

    position: Position
    random: RandomState
    epoch_random: RandomState  # before the epoch's hooks
    loaders: list[Progress]
    is_current: bool = True  # no batch or validation has begun since


class ExactResume(Helper):
    """Resumes at the last optimizer step, so a stop within an accumulation repeats its batches."""

    outlasts_optimizers = True

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.data = trainer, TrainingData(trainer)
        self._seed: int | None = None
        self._saved: dict[str, Any] = {}  # the checkpoint's entry; after the fit, the last one
        self._start: Position | None = None
        self._mark: _Mark | None = None
        self._epoch_random: RandomState = {}
        self._generators = Generators()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_load_checkpoint(trainer, pl_module, loaded_checkpoint(trainer))
        self.data.attach()

    def on_load_checkpoint(self, trainer: Trainer, module: Any, checkpoint: Checkpoint) -> None:
        has_trained = checkpoint.get("global_step") or _KEY in checkpoint
        if self.finished or self._mark or not has_trained:  # as when a tuner restores its start
            return
        self._saved, start = checkpoint.get(_KEY, {}), loop.stored_position(checkpoint)
        marked = Position(**self._saved.get("position") or start._asdict())
        # A loader that keeps its own place cannot be taken back to the mark.
        is_ahead = loop.has_loader_states(checkpoint) and marked.batches not in (0, start.batches)
        self._start = start if is_ahead else marked
        self.data.is_resuming = bool(self._start.epoch or self._start.batches)
        loop.store_position(checkpoint, self._start)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._seed, self.data.is_resuming = _chosen_seed(), False
        self._find_generators()
        if self._start is None:
            self._set_mark(loop.before_the_next_epoch(trainer))
        elif self._start.has_begun:
            loop.before_the_first_batch(trainer, self._return_to_the_batch)
        else:
            loop.before_the_first_epoch(trainer, self._restore_random_states)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._find_generators()
        self._epoch_random = self._generators.state()
        self._leave_mark()

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        if (mark := self._mark) and not mark.position.has_begun:
            mark.position = mark.position._replace(has_begun=True)
            mark.epoch_random = self._epoch_random
        self._leave_mark()

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if not loop.is_accumulating(trainer):
            self._set_mark(loop.after_this_batch(trainer))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A run that is told to stop validates out of turn.
        is_in_turn = not (self.finished or trainer.sanity_checking or trainer.should_stop)
        if is_in_turn and not loop.is_accumulating(trainer):
            self._set_mark(loop.after_this_batch(trainer)._replace(has_validated=True))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if loop.was_cut_short(trainer):
            self._leave_mark()
        else:
            self._set_mark(loop.before_the_next_epoch(trainer))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved, self._mark = self._entry(), None  # while the other ranks are still there

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: Checkpoint) -> None:
        if entry := self._entry():
            checkpoint[_KEY] = entry

    def teardown(self, *_: Any, **__: Any) -> None:
        if not self.finished:
            self.data.detach()
            loop.leave_the_loop(self.trainer)
        super().teardown()

    def _leave_mark(self, *_: Any, **__: Any) -> None:
        if self._mark:
            self._mark.is_current = False

    on_validation_start = _leave_mark

    def _find_generators(self) -> None:
        module = self.trainer.lightning_module
        holders = [*module.modules(), *self.data.generator_holders()]
        self._generators = Generators(holders, self.trainer.strategy.root_device)

    def _set_mark(self, position: Position) -> None:
        random = self._generators.state()
        self._mark = _Mark(position, random, self._epoch_random, self.data.progress())

    def _entry(self) -> dict[str, Any]:
        if (mark := self._mark) is None:
            return self._saved
        if mark.is_current and not self.finished:  # later hooks may have drawn
            mark.random = self._generators.state()
        own = {"seed": self._seed, "random": mark.random, "epoch_random": mark.epoch_random}
        text = as_text(own | {"loaders": list(map(plain_progress, mark.loaders))})
        # After an exception, the other ranks may not come.
        is_alone = self.finished and self.trainer.world_size > 1
        metrics = self.trainer.callback_metrics if mark.position.has_begun else {}
        return {
            "position": mark.position._asdict(),
            "ranks": [] if is_alone else from_all_ranks(self.trainer, text),
            "metrics": {k: local_shard(v) for k, v in metrics.items() if isinstance(v, Tensor)},
        }

    def _own_saved(self) -> dict[str, Any]:
        """The saved random states of this rank, unless the user has given another seed."""
        ranks = self._saved.get("ranks", ())
        if len(ranks) != self.trainer.world_size:
            return {}
        own = json.loads(ranks[self.trainer.global_rank])
        if self._seed not in (None, own["seed"]):
            return {}
        self._seed = own["seed"]
        return own

    def _restore_random_states(self) -> None:
        own = self._own_saved()
        self._generators.restore(own.get("random", {}))
        self.data.restore_workers(own.get("loaders", []))

    def _return_to_the_batch(self) -> None:
        trainer, position, own = self.trainer, self._start, self._own_saved()
        assert position is not None
        self._generators.restore(own.get("epoch_random", {}))
        self._epoch_random = self._generators.state()
        repeat_epoch_start(trainer)
        self.data.restore_workers(own.get("loaders", []))
        if position.batches:
            with self._generators.rewound({}):
                position = self._skip_trained_batches(position)
            self._generators.restore(own.get("random", {}))
        if not position.batches and trainer.global_step:
            self.data.start_over()
        # For hooks that monitor one, if they come before the next batch.
        for name, value in self._saved.get("metrics", {}).items():
            trainer.callback_metrics.setdefault(name, value)
        self._set_mark(position)
        loop.go_on_after(trainer, position)

    def _skip_trained_batches(self, position: Position) -> Position:
        if position.is_last_batch:
            return position
        saved = [json.loads(text).get("loaders", []) for text in self._saved.get("ranks", ())]
        if (batches := self.data.replay(saved, position.batches)) is not None:
            self.data.resume()
            is_last_batch = batches >= self.trainer.num_training_batches
            return position._replace(batches=batches, is_last_batch=is_last_batch)
        rank_zero_info(
            f"Epoch {position.epoch} starts over, as its batches cannot be drawn in the same "
            "order again. A loader with state_dict and load_state_dict keeps its place"
        )
        for planner in active_helpers(self.trainer, Planner):
            planner.clock.follow_epochs()
        return position._replace(batches=0)


def _chosen_seed() -> int | None:
    """The seed that the user has chosen, or None for the 64 bits that torch draws."""
    seed = torch.initial_seed()
    return seed if seed < 2**32 else None
