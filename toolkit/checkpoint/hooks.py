"""The mixin's additions to a module's hooks. They wrap them, as users rarely call super()."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from toolkit.checkpoint.load import CheckedCheckpoint, verify_checksums
from toolkit.checkpoint.serialization import plain_forms
from toolkit.errors import BadValue
from toolkit.loop.uneven_evaluation import UnevenEvaluation
from toolkit.loop.weighting import LAST_COUNT
from toolkit.migrate import FORMAT, FORMAT_KEY, Checkpoint
from toolkit.optimization.helper import active_helpers, install
from toolkit.optimization.integrations.lightning_cli import (
    check_scheduler_option,
    reapply_cli_overrides,
)
from toolkit.optimization.resume.exact import ExactResume
from toolkit.optimization.schedule.planner import (
    POSITIONS,
    Planner,
    active_schedulers,
    saved_positions,
)
from toolkit.rules.matching import as_list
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
    if last_count := float(vars(module).get(LAST_COUNT, 0)):
        checkpoint[LAST_COUNT] = last_count


def _check_and_migrate(module: Any, checkpoint: Checkpoint) -> None:
    if not isinstance(checkpoint, CheckedCheckpoint):
        trainer = attached_trainer(module)
        path = Path(trainer.ckpt_path) if trainer and trainer.ckpt_path else None
        if path and path.is_file():
            verify_checksums(path)
        module._prepare_checkpoint(checkpoint, str(path or "the checkpoint"))
    without_the_mixin = enumerate(checkpoint.get("lr_schedulers", ()))
    vars(module)[LAST_COUNT] = float(checkpoint.get(LAST_COUNT, 0))
    vars(module)[POSITIONS] = dict(checkpoint.get(POSITIONS, without_the_mixin))


def _begin_run(module: Any) -> None:
    if not (trainer := attached_trainer(module)):
        return
    UnevenEvaluation.add_to(trainer)
    if trainer.state.fn != "fit":
        return
    reapply_cli_overrides(module)
    check_scheduler_option(module)
    each = as_list(getattr(module, "optimization", None))
    if each and all(getattr(one, "exact_resume", False) for one in each):
        # Now, as `setup` may start the loaders by asking for the number of steps.
        install(trainer, [ExactResume(trainer)])


def _check_it_is_used(module: Any) -> None:
    trainer = attached_trainer(module)
    if not trainer or getattr(module, "optimization", None) is None:
        return
    if not active_helpers(trainer, Planner):
        is_the_clis = "configure_optimizers" in vars(module)
        cause = "LightningCLI's --optimizer" if is_the_clis else "its own configure_optimizers"
        fix = "Set --model.optimization.optimizer instead" if is_the_clis else "Delete that method"
        raise BadValue(
            f"the optimization of {type(module).__name__} would have no effect, as {cause} takes "
            f"its place, without its rules and schedule. {fix}, or set optimization to None"
        )


# What runs before each hook, and after it. `configure_callbacks` is the first hook of a fit.
_ADDITIONS: dict[str, tuple[Any, Any]] = {
    "on_save_checkpoint": (None, _add_settings),
    "on_load_checkpoint": (_check_and_migrate, None),
    "configure_callbacks": (_begin_run, None),
    "on_fit_start": (_check_it_is_used, None),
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
