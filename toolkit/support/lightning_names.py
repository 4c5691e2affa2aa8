"""The undocumented names of Lightning that each feature needs, checked when a fit starts."""

from operator import attrgetter
from typing import Any, NamedTuple

from toolkit.errors import Unsupported


class Feature(NamedTuple):
    """A feature that needs undocumented names, and the way to do without it."""

    title: str
    off_switch: str
    names: tuple[str, ...]  # attributes of one object, with dots

    def check(self, owner: object) -> None:
        for name in self.names:
            try:
                attrgetter(name)(owner)
            except AttributeError as error:
                raise Unsupported(
                    f"{self.title} needs {type(owner).__name__}.{name}, which this version of "
                    f"Lightning lacks. Upgrade layerwise, or {self.off_switch}"
                ) from error

    def read(self, owner: object) -> Any:
        """The value of the feature's first name."""
        self.check(owner)
        return attrgetter(self.names[0])(owner)


# Of the Trainer.
EXACT_RESUME = Feature(
    "an exact resume",
    "set Optimization(exact_resume=False)",
    (
        "fit_loop._combined_loader",
        "fit_loop._load_combined_loader_states",
        "fit_loop.setup_data",
        "fit_loop.on_advance_start",
        "fit_loop.on_iteration_done",
        "fit_loop.epoch_loop._batches_that_stepped",
        "fit_loop.epoch_loop.on_run_start",
        "fit_loop.epoch_loop.on_advance_end",
        "fit_loop.epoch_loop.val_loop._last_val_dl_reload_epoch",
    ),
)
SIGNALS = Feature(
    "saving on a signal",
    "set SafeCheckpoint(handle_signals=False)",
    ("_signal_connector._sigterm_notifier_fn", "fit_loop.epoch_loop._broadcast_sigterm_tensor"),
)
SAVING_ALONE = Feature(
    "saving without the other ranks",
    "set Trainer(enable_checkpointing=False)",
    ("_checkpoint_connector.dump_checkpoint",),
)
LOADED_CHECKPOINT = Feature(
    "resuming an Optimization",
    "leave ckpt_path out, and start from the weights with load_from_checkpoint",
    ("_checkpoint_connector._loaded_checkpoint",),
)
SAMPLER_SETTING = Feature(
    "ImageData on several ranks",
    "set Trainer(devices=1)",
    ("_accelerator_connector.use_distributed_sampler",),
)

# Of other objects.
LAST_FILE = Feature(
    "SafeCheckpoint",
    "use a ModelCheckpoint",
    ("_find_last_checkpoints", "_save_last_checkpoint"),
)
GOOD_FILE = Feature(
    "SpikeGuard with a ModelCheckpoint",
    "use a SafeCheckpoint",
    ("_monitor_candidates", "_save_topk_checkpoint", "_save_last_checkpoint"),
)
SHARDED_FILES = Feature("SpikeGuard under FSDP2", "leave it out", ("_save_distributed_checkpoint",))
ASYNC_WRITER = Feature(
    "SafeCheckpoint with AsyncCheckpointIO", "leave that plugin out", ("_checkpoint_io",)
)
GIVEN_LOADER = Feature(
    "finding a loader early",
    "give the monitors their data, and the recipes an ImageData",
    ("_data_source.dataloader", "_data_source.is_defined"),
)
FINETUNING = Feature(
    "an Optimization with a fine-tuning callback",
    "unfreeze by a rule with a Delayed schedule",
    ("_restarting",),
)
LR_FINDER = Feature("an Optimization with the lr finder", "leave that out", ("_attr_name",))
SHARED_MUON = Feature(
    "sharing Muon's work among ranks",
    "give Muon a process_group of your own",
    ("_model_averaging_period",),
)
CLI_PARSER = Feature(
    "an Optimization in a LightningCLI",
    "build the CLI with run=False, and call its trainer",
    ("_parser",),
)
CLI_SCHEDULERS = Feature(
    "checking --lr_scheduler", "set the Optimization's schedule instead", ("_lr_schedulers",)
)
