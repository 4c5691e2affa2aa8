"""Restore the command line's settings, over which a LightningCLI puts a checkpoint's."""

from dataclasses import fields, is_dataclass, replace
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from toolkit.errors import BadValue
from toolkit.support import lightning_arguments
from toolkit.support import lightning_internals as internals


def reapply_cli_overrides(module: LightningModule) -> None:
    """Apply the command line to the Optimization again, before the CLI saves its config."""
    if not _is_stored(module) or (cli := _command_line(module.trainer)) is None:
        return
    parser, config, parse_again = cli
    if not config.get("ckpt_path") or module.trainer.global_step:  # or it has trained already
        return
    wanted = parse_again()
    key = "model.init_args" if "model.class_path" in config else "model"
    key += ".optimization"
    old, new = (lightning_arguments.dumped(parser, side, key) for side in (config, wanted))
    if old != new:
        config[key] = wanted[key]
        built = lightning_arguments.built_argument(type(module), "optimization", new)
        module.optimization = _changed(module.optimization, built, old, new)
        lightning_arguments.set_hyperparameter(module, "optimization", new)


def check_scheduler_option(module: LightningModule) -> None:
    """Refuse `--lr_scheduler`, which a LightningCLI drops unless it has an `--optimizer` too."""
    if (cli := _command_line(module.trainer)) is None or cli.config.get("optimizer"):
        return
    if lightning_arguments.has_unlinked_scheduler(cli):
        raise BadValue(
            f"--lr_scheduler would have no effect on {type(module).__name__}, whose Optimization "
            "has the schedule. Give the scheduler there, as --model.optimization.schedule does"
        )


def check_within_reach(module: LightningModule) -> None:
    trainer = module.trainer
    is_spawned = internals.spawns_all_ranks(trainer.strategy.launcher)
    if is_spawned and trainer.ckpt_path and _is_stored(module) and not _command_line(trainer):
        raise BadValue(
            "a LightningCLI takes `optimization` from the checkpoint, whatever it is told, and a "
            "spawned process cannot see the command line to put that right. Keep the CLI's "
            "save_config_callback, use the strategy ddp, or call "
            "save_hyperparameters(ignore='optimization')"
        )


def _command_line(trainer: Trainer) -> lightning_arguments.CommandLine | None:
    """The CLI's command line. A spawned process has only what the CLI's callback brings."""
    savers = internals.lightnings_callbacks(trainer, "SaveConfigCallback")
    running = lightning_arguments.running_cli(trainer)
    return running or (lightning_arguments.savers_cli(savers[0]) if savers else None)


def _is_stored(module: LightningModule) -> bool:
    return (
        lightning_arguments.goes_through_a_parser(module.hparams)
        and "optimization" in module.hparams
    )


def _changed(present: Any, built: Any, old: Any, new: Any) -> Any:
    """Replace only the fields that differ, as the module's constructor may have changed others."""
    if isinstance(present, list | tuple) and len(present) == len(built) == len(old):
        return list(map(_changed, present, built, old, new))
    if not old or not all(map(is_dataclass, (present, built))):
        return built
    old, new = (side.get("init_args", side) for side in (old, new))
    names = [field.name for field in fields(built) if old.get(field.name) != new.get(field.name)]
    return replace(present, **{name: getattr(built, name) for name in names})
