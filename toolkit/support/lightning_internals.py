"""Lightning's undocumented state of a run. Read this first when Lightning's cap is raised.

`lightning_loop` and `lightning_arguments` have the rest, and `lightning_names` lists what a fit
checks as it starts. The tests of `lightning_internals` and of the exact resume check the behaviour.
"""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from subprocess import Popen
from typing import TYPE_CHECKING, Any, TypeVar

from toolkit.support import lightning_names as names
from toolkit.support.shadowing import do_nothing, shadowed

if TYPE_CHECKING:  # the recipes use this module before torch has loaded
    from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer

Checkpoint = dict[str, Any]
LoopPosition = dict[str, Any]
Kind = TypeVar("Kind")
Launcher = Any  # Lightning's classes for these are private
_PACKAGES = ("lightning.pytorch.", "pytorch_lightning.", "lightning.fabric.", "lightning_fabric.")


def callbacks_of(trainer: Trainer) -> list[Callback]:
    """The very list that the Trainer goes through."""
    return vars(trainer)["callbacks"]


def find_callback(trainer: Trainer, kind: type[Kind]) -> Kind | None:
    """The Trainer's first callback of a kind."""
    return next((one for one in callbacks_of(trainer) if isinstance(one, kind)), None)


def set_callbacks(trainer: Trainer, callbacks: list[Callback]) -> None:
    """Give the Trainer a new list. A hook that is going through the present one goes on with it."""
    vars(trainer)["callbacks"] = callbacks


def remove_callback(trainer: Trainer, callback: Callback) -> None:
    set_callbacks(trainer, [other for other in callbacks_of(trainer) if other is not callback])


def overrides(holder: object, hook: str) -> bool:
    """Whether a module or a DataModule has a hook of its own, in place of Lightning's empty one."""
    return not str(getattr(getattr(holder, hook), "__module__", "")).startswith(_PACKAGES)


def is_lightnings(value: Any, *classes: str) -> bool:
    """Check a value's class by its name, since `pytorch_lightning` has its own copy of each."""
    return any(is_lightnings_class(kind, *classes) for kind in type(value).__mro__)


def is_shipped(value: Any) -> bool:
    """Whether its very class is one of Lightning's."""
    return type(value).__module__.startswith(_PACKAGES)


def is_lightnings_class(kind: type, *classes: str) -> bool:
    return kind.__name__ in classes and kind.__module__.startswith(_PACKAGES)


def also_for_pytorch_lightning(kind: type, base: str = "Callback") -> None:
    """Add `pytorch_lightning`'s base class, as its Trainer takes only its own callbacks."""
    if callbacks := sys.modules.get("pytorch_lightning.callbacks"):
        theirs = getattr(callbacks, base)
        if not issubclass(kind, theirs):
            kind.__bases__ += (theirs,)


def lightnings_callbacks(trainer: Trainer, name: str) -> list[Any]:
    return [callback for callback in callbacks_of(trainer) if is_lightnings(callback, name)]


def datamodule_of(trainer: Trainer) -> LightningDataModule | None:
    return vars(trainer).get("datamodule")


def attached_trainer(module: LightningModule) -> Trainer | None:
    try:
        return module.trainer
    except RuntimeError:
        return None


def validation_loaders(trainer: Trainer) -> Any:
    """The validation loaders, also before the first validation has set them up."""
    if trainer.val_dataloaders is None and trainer.enable_validation:
        return given_loader(trainer, "validate")
    return trainer.val_dataloaders


def evaluation_batches(trainer: Trainer) -> list[float]:
    """This rank's batches for each loader of the running validation, sanity check or test."""
    if trainer.testing:
        return trainer.num_test_batches
    return trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches


def given_loader(trainer: Trainer, stage: str) -> Any:
    """The loader for "fit", "validate" or "test" before Lightning has asked for it, or None."""
    loops = {"fit": trainer.fit_loop, "validate": trainer.validate_loop, "test": trainer.test_loop}
    loop: Any = loops[stage]
    if stage == "validate" and trainer.state.fn == "fit":
        loop = trainer.fit_loop.epoch_loop.val_loop
    names.GIVEN_LOADER.check(loop)
    return loop._data_source.dataloader() if loop._data_source.is_defined() else None


def uses_distributed_sampler(trainer: Trainer) -> bool:
    return names.SAMPLER_SETTING.read(trainer)


def skip_prepare_data(data: LightningDataModule) -> None:
    """Turn `prepare_data` off. Around it, even one device waits for any old process group."""
    from lightning.pytorch import LightningDataModule

    vars(data)["prepare_data"] = partial(LightningDataModule.prepare_data, data)


@contextmanager
def sigterm_taken_over(trainer: Trainer, handler: Callable[..., None]) -> Iterator[None]:
    """Enter this in `setup`. No hook comes right after Lightning installs its own handler."""
    names.SIGNALS.check(trainer)
    with (
        shadowed(trainer._signal_connector, "_sigterm_notifier_fn", handler),
        # That leaves nothing for its own poll to find, which costs a broadcast and a sync a step.
        shadowed(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", do_nothing),
    ):
        yield


def handles_sigterm() -> bool:
    """Whether Lightning's handler is set, as it is from a loop's first hook to its last."""
    return type(signal.getsignal(signal.SIGTERM)).__module__.startswith(_PACKAGES)


def next_batch_index(trainer: Trainer) -> int:
    """The index of the next batch within the epoch, as a loader sees it when it is asked."""
    return trainer.fit_loop.epoch_loop.batch_idx + 1


def batches_done(trainer: Trainer) -> int:
    """The number of batches that have been processed in all epochs."""
    return vars(trainer.fit_loop.epoch_loop.batch_progress.total)["processed"]


def training_epochs(trainer: Trainer) -> int:
    """The Trainer's `max_epochs` or -1, without the epoch that SWA adds for BatchNorm."""
    for averaging in lightnings_callbacks(trainer, "StochasticWeightAveraging"):
        return averaging.swa_end + 1
    return trainer.max_epochs or -1


def wrapped_optimizers(trainer: Trainer) -> list[Any]:
    """The wrappers that `LightningModule.optimizers` hands out."""
    wrappers = trainer.lightning_module.optimizers()
    return wrappers if isinstance(wrappers, list) else [wrappers]


def keep_groups_on_resume(finetuning: Callback) -> None:
    """Call this before its `on_fit_start`, which replaces an optimizer's groups by stored ones."""
    names.FINETUNING.check(finetuning)
    vars(finetuning)["_restarting"] = False


def lr_attribute(finder: Any, module: LightningModule) -> str | None:
    """The name of the attribute in which the lr finder puts its result."""
    from lightning.pytorch.utilities.parsing import lightning_hasattr

    given = names.LR_FINDER.read(finder)
    choices = [given] if given else ["lr", "learning_rate"]
    return next((name for name in choices if lightning_hasattr(module, name)), None)


def tuned_value(module: LightningModule, name: str) -> Any:
    """The value of an attribute of the module, of its hyperparameters or of its data."""
    from lightning.pytorch.utilities.parsing import lightning_getattr

    return lightning_getattr(module, name)


def swept_lr(trainer: Trainer) -> float | None:
    """The lr that the lr finder has set, or None if it is not running."""
    for config in trainer.lr_scheduler_configs:
        if type(config.scheduler).__module__.endswith("tuner.lr_finder"):
            return float(config.scheduler.get_last_lr()[0])
    return None


def averages_weights(trainer: Trainer) -> bool:
    """Whether the strategy is post-local SGD, where each rank steps on its own gradients."""
    return names.SHARED_MUON.read(trainer.strategy) is not None


def shards_weights(trainer: Trainer) -> bool:
    sharding = ("FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy")
    return is_lightnings(trainer.strategy, *sharding)


def shards_state(trainer: Trainer) -> bool:
    """Whether a checkpoint needs the other ranks, for their part of the weights or the state."""
    is_zero = any(hasattr(one, "consolidate_state_dict") for one in trainer.optimizers)
    return is_zero or shards_weights(trainer)


def saves_shards(trainer: Trainer) -> bool:
    """Whether a checkpoint is a folder, to which each rank writes its own part."""
    is_fsdp2 = is_lightnings(trainer.strategy, "ModelParallelStrategy")
    return is_fsdp2 and bool(names.SHARDED_FILES.read(trainer.strategy))


def save_latest(trainer: Trainer, checkpoint: Any) -> None:
    """Have a ModelCheckpoint write its latest files now. Those that a score chooses stay."""
    names.GOOD_FILE.check(checkpoint)
    candidates = checkpoint._monitor_candidates(trainer)
    if checkpoint.monitor is None:
        checkpoint._save_topk_checkpoint(trainer, candidates)
    checkpoint._save_last_checkpoint(trainer, candidates)


def before_loading(trainer: Trainer, action: Callable[[Any, bool | None], None]) -> None:
    """Tell `action` of the checkpoint that a sharding strategy loads after its setup."""
    strategy = trainer.strategy
    load = strategy.load_checkpoint

    def tell_and_load(path: Any, weights_only: bool | None = None) -> Checkpoint:
        action(path, weights_only)
        vars(strategy).pop("load_checkpoint", None)
        return load(path, weights_only=weights_only)

    vars(strategy)["load_checkpoint"] = tell_and_load


def as_the_module_sees(trainer: Trainer, module: LightningModule, batch: Any) -> Any:
    """Pass a batch through the hooks of the module or its data, as if for validation."""
    stage = trainer.state.stage
    trainer.validating = True
    try:
        batch, data = trainer.precision_plugin.convert_input(batch), datamodule_of(trainer)
        holder = (
            data if data is not None and overrides(data, "on_before_batch_transfer") else module
        )
        batch = holder.on_before_batch_transfer(batch, 0)
        return trainer.strategy.batch_to_device(batch, module.device)
    finally:
        trainer.state.stage = stage


def loaded_checkpoint(trainer: Trainer) -> Checkpoint:
    """The checkpoint that is being restored, from its reading until training starts."""
    return names.LOADED_CHECKPOINT.read(trainer) if trainer.ckpt_path else {}


def loop_position(trainer: Trainer) -> LoopPosition:
    return trainer.fit_loop.state_dict()


def set_loop_position(checkpoint: Checkpoint, position: LoopPosition) -> None:
    checkpoint["loops"]["fit_loop"] = position


def epochs_done(checkpoint: Checkpoint) -> int:
    return checkpoint["loops"]["fit_loop"]["epoch_progress"]["current"]["processed"]


def close_ended_epoch(checkpoint: Checkpoint) -> None:
    """Mark an ended epoch as complete. Under max_steps, Lightning would resume it as empty."""
    loop = checkpoint["loops"]["fit_loop"]
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    if batches["is_last_batch"] and epochs["total"]["processed"] == epochs["total"]["started"]:
        for counts in epochs.values():
            counts["completed"] = counts["processed"]
        batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)
        loop["state_dict"].pop("combined_loader", None)


def checkpoint_without_barrier(trainer: Trainer, weights_only: bool = False) -> Checkpoint:
    """Build what `Trainer.save_checkpoint` would write, without waiting for the other ranks."""
    return names.SAVING_ALONE.read(trainer)(weights_only=weights_only)


def wrap_async_writer(plugin: Any, wrap: Callable[[Any], Any]) -> None:
    """Replace the CheckpointIO that an AsyncCheckpointIO runs in its thread."""
    vars(plugin)["_checkpoint_io"] = wrap(names.ASYNC_WRITER.read(plugin))


def spawns_all_ranks(launcher: Launcher) -> bool:
    """Whether the launching process is not one of the ranks, as under ddp_spawn and ddp_fork."""
    return launcher is not None and not hasattr(launcher, "num_processes")


def has_spawned_ranks(launcher: Launcher) -> bool:
    return spawns_all_ranks(launcher) and bool(launcher.procs)


def launched_ranks(launcher: Launcher) -> list[Popen]:
    """The other ranks of this machine that rank 0 has started so far."""
    return [] if launcher is None or spawns_all_ranks(launcher) else launcher.procs


def adopt_ranks(launcher: Launcher) -> list[Popen]:
    """Take the ranks from Lightning's observer once all have started, and return them.

    It would answer a failed rank with SIGKILL. It holds the launcher's list of processes, and
    retires once that is empty.
    """
    observed = launched_ranks(launcher)
    if not observed or len(observed) < launcher.num_processes - 1:
        return []
    launcher.procs = list(observed)
    observed.clear()
    return launcher.procs


class only_on_the_class(classmethod):
    """A classmethod that raises an error on an instance, as `load_from_checkpoint` does."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return super().__get__(None, owner)

        @wraps(self.__func__)
        def refuse(*_: Any, **__: Any) -> None:
            name = f"{type(instance).__name__}.{self.__func__.__name__}"
            raise TypeError(
                f"The classmethod `{name}` cannot be called on an instance. Call it on the class, "
                "and use the module that it returns"
            )

        return refuse
