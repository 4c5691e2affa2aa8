"""Where Lightning's fit loop is, and how to put it there again. None of this is documented.

Lightning works out how to resume from which hook saved, and then leaves out validation and epoch
hooks in some cases. Here a checkpoint's counters are first brought to one of two forms: before an
epoch, or after a batch.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.trainer import call

Checkpoint = dict[str, Any]


class Position(NamedTuple):
    epoch: int
    has_begun: bool  # its first hooks have run
    batches: int  # that it has trained
    logged_steps: int  # Lightning's count for loggers, which lacks the last of those batches
    is_last_batch: bool = False
    has_validated: bool = False  # since that batch


def after_this_batch(trainer: Trainer) -> Position:
    loop = trainer.fit_loop.epoch_loop
    batches = loop.batch_idx + 1
    return Position(
        trainer.current_epoch, True, batches, loop._batches_that_stepped, trainer.is_last_batch
    )


def before_the_next_epoch(trainer: Trainer) -> Position:
    epochs = vars(trainer.fit_loop.epoch_progress.current)["processed"]
    return Position(epochs, False, 0, trainer.fit_loop.epoch_loop._batches_that_stepped)


def is_accumulating(trainer: Trainer) -> bool:
    return trainer.fit_loop._should_accumulate()


def was_cut_short(trainer: Trainer) -> bool:
    """Whether a limit has stopped the run in mid-epoch, when `on_train_epoch_end` runs too."""
    stops = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
    return stops and not trainer.is_last_batch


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


def has_loader_states(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint["loops"]["fit_loop"]["state_dict"].get("combined_loader"))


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
    if not position.batches:  # an exhausted loader would give the next epoch nothing
        loop["state_dict"].pop("combined_loader", None)


def before_the_first_epoch(trainer: Trainer, action: Callable[[], None]) -> None:
    """Run `action` after all `on_train_start` hooks, and then an ordinary epoch."""
    loop = trainer.fit_loop

    def start_epoch() -> None:
        del vars(loop)["on_advance_start"]
        _forget_the_resume(loop, loop.epoch_loop, loop.epoch_loop.val_loop)
        if every := vars(trainer)["reload_dataloaders_every_n_epochs"]:
            loop._last_train_dl_reload_epoch = (trainer.current_epoch - 1) // every * every
        action()
        loop.on_advance_start()

    vars(loop)["on_advance_start"] = start_epoch


def before_the_first_batch(trainer: Trainer, action: Callable[[], None]) -> None:
    """Run `action` in place of Lightning's own return to the middle of an epoch."""
    loop = trainer.fit_loop.epoch_loop

    def reset() -> None:
        del vars(loop)["reset"]
        _forget_the_resume(loop, loop.val_loop)
        action()

    vars(loop)["reset"] = reset


def _forget_the_resume(*loops: Any) -> None:
    for loop in loops:
        loop.on_iteration_done()


def go_on_after(trainer: Trainer, position: Position) -> None:
    """Do what follows that batch, which is a validation if one is due."""
    loop, fetcher = trainer.fit_loop.epoch_loop, vars(trainer.fit_loop)["_data_fetcher"]
    loop.batch_progress.current.reset()
    loop.batch_progress.current.increment_by(position.batches)
    loop.batch_progress.is_last_batch = position.is_last_batch
    if position.batches:
        loop._skip_next_val = position.has_validated
        loop.on_advance_end(fetcher)


def run_epoch_start_hooks(trainer: Trainer, callbacks: Iterable[Callback]) -> None:
    """Call `on_train_epoch_start` on these callbacks, and then on the module."""
    module, hook = trainer.lightning_module, "on_train_epoch_start"
    outer, module._current_fx_name = module._current_fx_name, hook  # which `self.log` asks for
    for callback in callbacks:
        callback.on_train_epoch_start(trainer, module)
    module._current_fx_name = outer
    call._call_lightning_module_hook(trainer, hook)


def training_loaders(trainer: Trainer) -> list[Any]:
    """The very list that the loop iterates. `Trainer.train_dataloader` does not read it."""
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def on_new_loaders(trainer: Trainer, action: Callable[[], None]) -> None:
    """Run `action` whenever the loop has set its loaders up, and has not yet started them."""
    loop = trainer.fit_loop

    def load_states() -> None:
        type(loop)._load_combined_loader_states(loop)
        action()

    vars(loop)["_load_combined_loader_states"] = load_states


def restart_loaders(trainer: Trainer) -> None:
    iter(vars(trainer.fit_loop)["_data_fetcher"])


def leave_the_loop(trainer: Trainer) -> None:
    """Take back whatever this module has put there."""
    for name in ("on_advance_start", "_load_combined_loader_states"):
        vars(trainer.fit_loop).pop(name, None)
    vars(trainer.fit_loop.epoch_loop).pop("reset", None)
