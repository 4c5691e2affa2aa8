"""What the mixin adds to a checkpoint, and what it checks in one."""

from collections.abc import Callable, Container
from functools import wraps
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule

from toolkit.optimization import Optimization
from toolkit.optimization.serialization import ADVICE, SLOTS, to_plain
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
        for name, value in {**self.hparams_initial, **self.hparams}.items():
            if isinstance(value, Optimization):
                checkpoint.setdefault(self.CHECKPOINT_HYPER_PARAMS_KEY, {})[name] = to_plain(value)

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
        hook(self, checkpoint)

    return _marked(on_load_checkpoint)


def _marked(hook: Hook) -> Hook:
    vars(hook)["wrapped_by_the_mixin"] = True
    return hook


def vet_optimizations(checkpoint: dict[str, Any], name: str, given: Container[str]) -> None:
    """Those that a LightningCLI stored. The plain form imports nothing, and needs no vetting."""
    stored = internals.stored_arguments(checkpoint)
    if internals.goes_through_a_parser(stored):
        ours = {k: v for k, v in stored.items() if k not in given and _is_an_optimization(k, v)}
        vet(ours, SLOTS, name, ADVICE)


def _is_an_optimization(key: Any, value: Any) -> bool:
    named = str(key).partition(".")[0] == "optimization"
    return named or (isinstance(value, dict) and {"optimizer", "lr_scaling"} <= value.keys())
