"""Every use of what Lightning does not document. Read this first when Lightning's cap is raised.

tests/toolkit/test_lightning_internals.py checks each assumption against the installed version.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from subprocess import Popen
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # the recipes' supervisor uses this module before torch has loaded
    from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer

Checkpoint = dict[str, Any]
LoopPosition = dict[str, Any]
Launcher = Any  # Lightning's classes for these are private


def callbacks_of(trainer: Trainer) -> list[Callback]:
    """The very list that the Trainer goes through."""
    return vars(trainer)["callbacks"]


def datamodule_of(trainer: Trainer) -> LightningDataModule | None:
    return vars(trainer).get("datamodule")


def attached_trainer(module: LightningModule) -> Trainer | None:
    return module._trainer


def validation_loaders(trainer: Trainer) -> Any:
    """Also before the first validation, which is when Lightning sets them up."""
    if trainer.val_dataloaders is None and trainer.enable_validation:
        return trainer.fit_loop.epoch_loop.val_loop._data_source.dataloader()
    return trainer.val_dataloaders


def skip_prepare_data(data: LightningDataModule) -> None:
    """Around that hook, even a Trainer on one device waits for all of any process group."""
    from lightning.pytorch import LightningDataModule

    vars(data)["prepare_data"] = partial(LightningDataModule.prepare_data, data)


def take_over_sigterm(trainer: Trainer, handler: Callable[..., None]) -> None:
    """Call this in `setup`. No hook comes right after Lightning installs its own handler."""
    vars(trainer._signal_connector)["_sigterm_notifier_fn"] = handler
    # That leaves nothing for its own poll to find, which costs a broadcast and a wait a step.
    vars(trainer.fit_loop.epoch_loop)["_broadcast_sigterm_tensor"] = lambda: None


def give_back_sigterm(trainer: Trainer) -> None:
    vars(trainer._signal_connector).pop("_sigterm_notifier_fn", None)
    vars(trainer.fit_loop.epoch_loop).pop("_broadcast_sigterm_tensor", None)


def next_batch_index(trainer: Trainer) -> int:
    """Within the epoch, as a loader sees it when it is asked for a batch."""
    return trainer.fit_loop.epoch_loop.batch_idx + 1


def loop_position(trainer: Trainer) -> LoopPosition:
    return trainer.fit_loop.state_dict()


def set_loop_position(checkpoint: Checkpoint, position: LoopPosition) -> None:
    checkpoint["loops"]["fit_loop"] = position


def epochs_done(checkpoint: Checkpoint) -> int:
    return checkpoint["loops"]["fit_loop"]["epoch_progress"]["current"]["processed"]


def close_ended_epoch(checkpoint: Checkpoint) -> None:
    """Under max_steps, Lightning would resume an ended epoch as a further one with no batches."""
    loop = checkpoint["loops"]["fit_loop"]
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    if batches["is_last_batch"] and epochs["total"]["processed"] == epochs["total"]["started"]:
        for counts in epochs.values():
            counts["completed"] = counts["processed"]
        batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)
        loop["state_dict"].pop("combined_loader", None)


def checkpoint_without_barrier(trainer: Trainer) -> Checkpoint:
    """What `Trainer.save_checkpoint` would write, which waits for the other ranks."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def spawns_all_ranks(launcher: Launcher) -> bool:
    """ddp_spawn and ddp_fork, where the launching process is not one of the ranks."""
    return launcher is not None and not hasattr(launcher, "num_processes")


def launched_ranks(launcher: Launcher) -> list[Popen]:
    """The other ranks of this machine that rank 0 has started so far."""
    return [] if launcher is None or spawns_all_ranks(launcher) else launcher.procs


def adopt_ranks(launcher: Launcher) -> list[Popen]:
    """Once all have started, take them from Lightning's observer, and return them.

    It would answer a failed rank with SIGKILL. It holds the launcher's list of processes, and
    retires once that is empty.
    """
    observed = launched_ranks(launcher)
    if not observed or len(observed) < launcher.num_processes - 1:
        return []
    launcher.procs = list(observed)
    observed.clear()
    return launcher.procs


def only_on_the_class(method: Callable[..., Any]) -> Any:
    """A classmethod that refuses an instance, as `load_from_checkpoint` does."""
    from lightning.pytorch.utilities.model_helpers import _restricted_classmethod

    return _restricted_classmethod(method)


def stored_arguments(checkpoint: Checkpoint) -> dict[str, Any]:
    """What `load_from_checkpoint` gives the constructor. It reads two older keys as well."""
    keys = ("hparams", "module_arguments", "hyper_parameters")
    return {name: value for key in keys for name, value in dict(checkpoint.get(key, {})).items()}


def as_parsed_arguments(class_path: str, init_args: dict[str, Any]) -> dict[str, Any]:
    """Hyperparameters that `load_from_checkpoint` will put through a LightningCLI parser."""
    marks = {"_class_path": class_path, "_instantiator": "lightning.pytorch.cli.instantiate_module"}
    return marks | init_args


def goes_through_a_parser(arguments: dict[str, Any]) -> bool:
    return "_instantiator" in arguments


def without_parser_marks(arguments: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value for key, value in arguments.items() if key not in as_parsed_arguments("", {})
    }


def stored_class_path(arguments: dict[str, Any], asked_for: type) -> Any:
    return arguments.get("_class_path", f"{asked_for.__module__}.{asked_for.__name__}")
