"""What the mixin adds to a module's hooks. They are wrapped, as users' own rarely call super()."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from toolkit.checkpoint.load import CheckedCheckpoint, verify_checksums
from toolkit.checkpoint.serialization import plain_forms
from toolkit.migrate import FORMAT, FORMAT_KEY, Checkpoint
from toolkit.optimization.integrations.lightning_cli import reapply_cli_overrides
from toolkit.optimization.schedule.planner import POSITIONS, active_schedulers, saved_positions
from toolkit.support.lightning_arguments import first_hyperparameters
from toolkit.support.lightning_internals import attached_trainer


def _add_settings(module: Any, checkpoint: Checkpoint) -> None:
    checkpoint[FORMAT_KEY] = FORMAT
    # Lightning drops one that holds a lambda from `hparams`, but not from the initial ones.
    for name, plain in plain_forms({**first_hyperparameters(module), **module.hparams}).items():
        checkpoint.setdefault(module.CHECKPOINT_HYPER_PARAMS_KEY, {})[name] = plain
    # For `scheduled`, also where the optimizers are not saved.
    live = dict(enumerate(scheduler.state_dict() for scheduler in active_schedulers(module)))
    checkpoint[POSITIONS] = live or saved_positions(module)


def _check_and_migrate(module: Any, checkpoint: Checkpoint) -> None:
    if not isinstance(checkpoint, CheckedCheckpoint):
        trainer = attached_trainer(module)
        path = Path(trainer.ckpt_path) if trainer and trainer.ckpt_path else None
        if path and path.is_file():
            verify_checksums(path)
        module._prepare_checkpoint(checkpoint, str(path or "the checkpoint"))
    without_the_mixin = enumerate(checkpoint.get("lr_schedulers", ()))
    vars(module)[POSITIONS] = dict(checkpoint.get(POSITIONS, without_the_mixin))


# What runs before each hook, and after it. `configure_callbacks` is the first hook of a fit.
_ADDITIONS: dict[str, tuple[Any, Any]] = {
    "on_save_checkpoint": (None, _add_settings),
    "on_load_checkpoint": (_check_and_migrate, None),
    "configure_callbacks": (reapply_cli_overrides, None),
}


def wrap_hooks(module_class: type) -> None:
    for name in _ADDITIONS:
        hook = getattr(module_class, name)
        if not hasattr(hook, "wrapped_by_the_mixin"):
            setattr(module_class, name, _wrapped(name, hook))


def _wrapped(name: str, hook: Callable[..., Any]) -> Callable[..., Any]:
    before, after = _ADDITIONS[name]

    @wraps(hook)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_outermost = getattr(type(self), name) is wrapper  # so once, whatever calls super()
        if before and is_outermost:
            before(self, *args, **kwargs)
        result = hook(self, *args, **kwargs)
        if after and is_outermost:
            after(self, *args, **kwargs)
        return result

    vars(wrapper)["wrapped_by_the_mixin"] = True
    return wrapper
