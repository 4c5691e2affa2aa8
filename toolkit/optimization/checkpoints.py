"""What the mixin adds to a checkpoint, and what it checks in one."""

from collections.abc import Callable, Container, Mapping, MutableMapping
from functools import wraps
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule

from toolkit.optimization.cli_resume import put_the_command_line_back
from toolkit.optimization.planning import POSITIONS, remembered, running
from toolkit.optimization.serialization import (
    ADVICE,
    SLOTS,
    from_plain,
    is_ours,
    is_plain_form,
    readable,
    to_plain,
)
from toolkit.support import lightning_arguments
from toolkit.support import lightning_internals as internals
from toolkit.support.stored_files import FORMAT, FORMAT_KEY, check_format, verify_checksums
from toolkit.support.stored_settings import vet

Hook = Callable[[Any, dict[str, Any]], None]


def saving_plain_settings(hook: Hook) -> Hook:
    @wraps(hook)
    def on_save_checkpoint(self: LightningModule, checkpoint: dict[str, Any]) -> None:
        hook(self, checkpoint)
        checkpoint[FORMAT_KEY] = FORMAT
        # Lightning drops one that holds a lambda from `hparams`, but not from the initial ones.
        for name, value in _ours(
            {**lightning_arguments.first_hyperparameters(self), **self.hparams}
        ).items():
            checkpoint.setdefault(self.CHECKPOINT_HYPER_PARAMS_KEY, {})[name] = value
        # For `scheduled`, also where the optimizers are not saved.
        live = dict(enumerate(scheduler.state_dict() for scheduler in running(self)))
        checkpoint[POSITIONS] = live or remembered(self)

    return _marked(on_save_checkpoint)


def checking_the_file(hook: Hook) -> Hook:
    @wraps(hook)
    def on_load_checkpoint(self: LightningModule, checkpoint: dict[str, Any]) -> None:
        if type(self).on_load_checkpoint is on_load_checkpoint:  # once, whatever calls super()
            trainer = internals.attached_trainer(self)
            path = Path(trainer.ckpt_path) if trainer and trainer.ckpt_path else None
            if path and path.is_file():
                verify_checksums(path)
            check_format(checkpoint.get(FORMAT_KEY, 1), str(path or "the checkpoint"))
            older = dict(enumerate(checkpoint.get("lr_schedulers", ())))
            vars(self)[POSITIONS] = dict(checkpoint.get(POSITIONS, older))
        hook(self, checkpoint)

    return _marked(on_load_checkpoint)


def minding_the_command_line(hook: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @wraps(hook)
    def configure_callbacks(self: LightningModule) -> Any:  # the first hook of a fit
        if type(self).configure_callbacks is configure_callbacks:
            put_the_command_line_back(self)
        return hook(self)

    return _marked(configure_callbacks)


def for_the_log(hyperparameters: MutableMapping[str, Any]) -> MutableMapping[str, Any]:
    if ours := _ours(hyperparameters) if isinstance(hyperparameters, dict) else {}:
        hyperparameters.update({name: readable(plain) for name, plain in ours.items()})
    return hyperparameters


def restored_settings(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The constructor's arguments that were stored in the plain form."""
    stored = lightning_arguments.stored_arguments(checkpoint)
    return {name: from_plain(value) for name, value in stored.items() if is_plain_form(value)}


def _ours(hyperparameters: Mapping[str, Any]) -> dict[str, Any]:
    return {name: to_plain(value) for name, value in hyperparameters.items() if is_ours(value)}


def _marked(hook: Any) -> Any:
    vars(hook)["wrapped_by_the_mixin"] = True
    return hook


def vet_optimizations(checkpoint: dict[str, Any], name: str, given: Container[str]) -> None:
    """Those that a LightningCLI stored. The plain form imports nothing, and needs no vetting."""
    stored = lightning_arguments.stored_arguments(checkpoint)
    if lightning_arguments.goes_through_a_parser(stored):
        ours = {k: v for k, v in stored.items() if k not in given and _is_an_optimization(k, v)}
        vet(ours, SLOTS, name, ADVICE)


def _is_an_optimization(key: Any, value: Any) -> bool:
    if isinstance(value, list | tuple) and any(_is_an_optimization("", item) for item in value):
        return True
    named = str(key).partition(".")[0] == "optimization"
    return named or (isinstance(value, dict) and {"optimizer", "lr_scaling"} <= value.keys())
