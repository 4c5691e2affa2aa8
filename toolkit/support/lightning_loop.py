"""Read and restore the place of Lightning's fit loop. None of this is documented.

Lightning works out how to resume from which hook saved, and then leaves out validation and epoch
hooks in some cases. Here a checkpoint's counters are first brought to one of two forms: before an
epoch, or after a batch.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Literal, NamedTuple

from lightning.pytorch import Trainer

from toolkit.support.shadowing import shadowed

Checkpoint = dict[str, Any]
Stage = Literal["set up data", "loaders are ready", "start epoch", "start batches", "after batch"]


class Position(NamedTuple):
    epoch: int
    has_begun: bool  # its first hooks have run
    batches: int  # that it has trained
    logged_steps: int  # Lightning's count for loggers, which lacks the last of those batches
    is_last_batch: bool = False
    has_validated: bool = False  # since that batch


def around(
    trainer: Trainer, stage: Stage, wrapper: Callable[..., None]
) -> AbstractContextManager[None]:
    """Let `wrapper` run a stage of the loop for a while. It gets Lightning's own function."""
    loop = trainer.fit_loop
    owner, name = {
        "set up data": (loop, "setup_data"),  # at the start, and before each epoch for a reload
        "loaders are ready": (loop, "_load_combined_loader_states"),  # and not yet started
        "start epoch": (loop, "on_advance_start"),  # up to its hooks
        "start batches": (loop.epoch_loop, "on_run_start"),  # it takes the fetcher
        "after batch": (loop.epoch_loop, "on_advance_end"),  # after its hooks; it may validate
    }[stage]
    return shadowed(owner, name, partial(wrapper, getattr(owner, name)))


def after_this_batch(trainer: Trainer) -> Position:
    loop = trainer.fit_loop.epoch_loop
    batches = loop.batch_idx + 1
    return Position(
        trainer.current_epoch, True, batches, loop._batches_that_stepped, trainer.is_last_batch
    )


def before_the_next_epoch(trainer: Trainer) -> Position:
    epochs = vars(trainer.fit_loop.epoch_progress.current)["processed"]
    return Position(epochs, False, 0, trainer.fit_loop.epoch_loop._batches_that_stepped)


def was_cut_short(trainer: Trainer) -> bool:
    """Whether a limit has stopped the run in mid-epoch, when `on_train_epoch_end` runs too."""
    has_trained_enough = trainer.global_step >= (trainer.min_steps or 0) and (
        trainer.current_epoch >= (trainer.min_epochs or 0)
    )
    is_told_to = trainer.should_stop and has_trained_enough
    stops = is_told_to or 0 <= trainer.max_steps <= trainer.global_step
    return stops and not trainer.is_last_batch


def is_last_step(trainer: Trainer) -> bool:
    """Whether the fit will end after the batch whose end this is, as far as that is known."""
    is_last_epoch = 0 <= (trainer.max_epochs or -1) <= trainer.current_epoch + 1
    has_all_steps = 0 <= trainer.max_steps <= trainer.global_step
    return has_all_steps or (trainer.is_last_batch and is_last_epoch)


def stored_position(checkpoint: Checkpoint) -> Position:
    """A checkpoint's position in its run, as far as Lightning's own counters tell it."""
    loop = checkpoint["loops"]["fit_loop"]
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    epoch, done = epochs["current"]["processed"], batches["current"]["processed"]
    logged_steps = loop["epoch_loop.state_dict"].get("_batches_that_stepped", 0)
    if epochs["total"]["processed"] >= epochs["total"]["started"]:
        if batches["is_last_batch"] or not done:
            return Position(epoch, False, 0, logged_steps)
        return Position(epoch - 1, True, done, logged_steps - 1, has_validated=True)  # cut short
    has_validated = batches["total"]["completed"] == batches["total"]["processed"]
    return Position(epoch, True, done, logged_steps, batches["is_last_batch"], has_validated)


def take_loader_states(checkpoint: Checkpoint) -> list[Any]:
    """Remove the states of rank 0's loaders, which Lightning would load on every rank."""
    return checkpoint["loops"]["fit_loop"]["state_dict"].pop("combined_loader", [])


def store_position(checkpoint: Checkpoint, position: Position) -> None:
    loop = checkpoint["loops"]["fit_loop"]
    begun = position.epoch + position.has_begun
    for counts in loop["epoch_progress"].values():
        counts.update(
            ready=begun, started=begun, processed=position.epoch, completed=position.epoch
        )
    batches = loop["epoch_loop.batch_progress"]
    undone = batches["current"]["processed"] - position.batches if position.has_begun else 0
    batches["total"] = dict.fromkeys(batches["total"], batches["total"]["processed"] - undone)
    batches["current"] = dict.fromkeys(batches["current"], position.batches)
    batches["is_last_batch"] = False
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] = position.logged_steps


@contextmanager
def as_in_epoch(trainer: Trainer, epoch: int) -> Iterator[None]:
    progress = trainer.fit_loop.epoch_progress.current
    present, progress.completed = progress.completed, epoch
    try:
        yield
    finally:
        progress.completed = present


def forget_the_resume(trainer: Trainer, position: Position) -> None:
    """Make the loop start the position's epoch as it would any other."""
    loop = trainer.fit_loop
    for part in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
        part.on_iteration_done()
    for counts in (loop.epoch_progress.total, loop.epoch_progress.current):
        vars(counts).update(ready=position.epoch, started=position.epoch)


def count_batches(trainer: Trainer, position: Position) -> None:
    progress = trainer.fit_loop.epoch_loop.batch_progress
    progress.current.increment_by(position.batches)
    progress.is_last_batch = position.is_last_batch


def go_on_after(trainer: Trainer, position: Position, fetcher: Any) -> None:
    """Do what follows the position's batch, which is a validation if one is due."""
    loop = trainer.fit_loop.epoch_loop
    if position.has_validated:
        loop._batches_that_stepped += 1
    else:
        loop.on_advance_end(fetcher)


def training_loaders(trainer: Trainer) -> list[Any]:
    """The very list that the loop iterates. `Trainer.train_dataloader` does not read it."""
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def validation_epoch(trainer: Trainer) -> float:
    """The epoch in which the validation's loaders were made, as their next reload counts it."""
    return trainer.fit_loop.epoch_loop.val_loop._last_val_dl_reload_epoch


def set_validation_up(trainer: Trainer, epoch: float) -> None:
    """Make the validation's loaders, as a run that made them in `epoch` would have them."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    trainer.validating = True
    with as_in_epoch(trainer, int(max(epoch, 0))):
        if vars(trainer)["reload_dataloaders_every_n_epochs"]:
            loop._last_val_dl_reload_epoch = float("-inf")
        loop.setup_data()
    loop._last_val_dl_reload_epoch = epoch
    trainer.training = True
