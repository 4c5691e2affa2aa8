"""Under `--ckpt_path`, a LightningCLI puts the checkpoint's settings over the command line's."""

from dataclasses import fields, is_dataclass, replace
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_warn

from toolkit.support import lightning_arguments
from toolkit.support import lightning_internals as internals


def reapply_cli_overrides(module: LightningModule) -> None:
    """For the Optimization. This must come before the CLI saves its config."""
    if not _is_stored(module):
        return
    if savers := internals.lightnings_callbacks(module.trainer, "SaveConfigCallback"):
        saver = savers[0]
        parser, config = saver.parser, saver.config
        if not config.get("ckpt_path") or saver.already_saved:
            return
        if (words := lightning_arguments.parsed_words(parser)) is None:
            return _warn()
        wanted = parser.parse_args(words, namespace=config.clone())
        key = "model.init_args" if "model.class_path" in config else "model"
        key += ".optimization"
        old, new = (lightning_arguments.dumped(parser, side, key) for side in (config, wanted))
        if old != new:
            config[key] = wanted[key]
            built = lightning_arguments.built_argument(type(module), "optimization", new)
            module.optimization = _changed(module.optimization, built, old, new)
            lightning_arguments.set_hyperparameter(module, "optimization", new)


def warn_if_out_of_reach(module: LightningModule) -> None:
    """Without that callback, nothing leads from a Trainer to the command line."""
    trainer = module.trainer
    unseen = not internals.lightnings_callbacks(trainer, "SaveConfigCallback")
    if unseen and trainer.ckpt_path and _is_stored(module):
        _warn()


def _is_stored(module: LightningModule) -> bool:
    return (
        lightning_arguments.goes_through_a_parser(module.hparams)
        and "optimization" in module.hparams
    )


def _changed(present: Any, built: Any, old: Any, new: Any) -> Any:
    """Only the fields that differ: the module's constructor may have changed others."""
    if isinstance(present, list | tuple) and len(present) == len(built) == len(old):
        return list(map(_changed, present, built, old, new))
    if not old or not all(map(is_dataclass, (present, built))):
        return built
    old, new = (side.get("init_args", side) for side in (old, new))
    names = [field.name for field in fields(built) if old.get(field.name) != new.get(field.name)]
    return replace(present, **{name: getattr(built, name) for name in names})


def _warn() -> None:
    rank_zero_warn(
        "if a LightningCLI resumes this run with --ckpt_path, it has taken `optimization` from the "
        "checkpoint, whatever it was told. To change it, call "
        "save_hyperparameters(ignore='optimization') or keep the CLI's save_config_callback"
    )
