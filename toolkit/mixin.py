"""The one line that a LightningModule needs."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.types import OptimizerLRScheduler

from toolkit.errors import BadType, BadValue
from toolkit.optimization import Optimization, checkpoints
from toolkit.optimization.cli_resume import warn_if_out_of_reach
from toolkit.optimization.clocks import value_at
from toolkit.optimization.curves import as_schedule
from toolkit.optimization.helper import retire
from toolkit.optimization.lr_finding import WATCHED
from toolkit.optimization.planning import POSITIONS, remembered, running
from toolkit.optimization.serialization import from_plain, is_plain_form
from toolkit.rules.matching import as_list
from toolkit.rules.naming import parameter_names
from toolkit.schedules import Schedule
from toolkit.support import lightning_internals as internals
from toolkit.support.configs import unpacked
from toolkit.support.stored_files import (
    fetched,
    is_trusted,
    load_as_data,
    name_of,
    verify_checksums,
)


class OptimizerMixin:
    """Configures the optimizers from `self.optimization`. List it before LightningModule.

    Under manual optimization that may be a list, for one optimizer each.
    """

    if TYPE_CHECKING:  # TorchScript would try to compile an attribute that is declared
        optimization: Any

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        earlier = cls.__mro__[: cls.__mro__.index(OptimizerMixin)]
        if any(internals.is_lightnings_class(kind, "LightningModule") for kind in earlier):
            raise BadType(
                f"{cls.__name__} lists OptimizerMixin after LightningModule, whose own "
                f"configure_optimizers would win. Write class {cls.__name__}(OptimizerMixin, ...)"
            )
        # Not ordinary overrides: users' own hooks rarely call super().
        for name, wrap in (
            ("on_save_checkpoint", checkpoints.saving_plain_settings),
            ("on_load_checkpoint", checkpoints.checking_the_file),
            ("configure_callbacks", checkpoints.minding_the_command_line),
        ):
            if not hasattr(getattr(cls, name), "wrapped_by_the_mixin"):
                setattr(cls, name, wrap(getattr(cls, name)))

    @checkpoints.saving_plain_settings
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)  # type: ignore[misc]

    @checkpoints.checking_the_file
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)  # type: ignore[misc]

    @checkpoints.minding_the_command_line
    def configure_callbacks(self) -> Any:
        return super().configure_callbacks()  # type: ignore[misc]

    @property
    def hparams_initial(self) -> Any:
        """What loggers are given."""
        return checkpoints.for_the_log(super().hparams_initial)  # type: ignore[misc]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "optimization":
            value = unpacked(value)  # Hydra's list
            value = from_plain(value) if is_plain_form(value) else value
            for earlier_run in (POSITIONS, WATCHED):
                vars(self).pop(earlier_run, None)
        super().__setattr__(name, value)

    def configure_optimizers(self: Any) -> OptimizerLRScheduler:
        given = getattr(self, "optimization", None)
        each = as_list(given)
        if not each or not all(isinstance(one, Optimization) for one in each):
            raise BadType(
                f"{type(self).__name__} must set self.optimization = Optimization(...), "
                f"but it is {given!r}"
            )
        if len(each) > 1 and self.automatic_optimization:
            raise BadValue(
                "several Optimizations need self.automatic_optimization = False. For several "
                "optimizers that step together, use Rule(..., optimizer=...) in one"
            )
        warn_if_out_of_reach(self)
        retire(self.trainer)
        configs = [one.configure(self) for one in each]
        _warn_of_untrained(self, configs)
        return configs[0] if isinstance(given, Optimization) else configs

    def scheduled(self: Any, schedule: Schedule, optimizer: int = 0) -> float:
        """Any schedule's value at the present optimizer step, such as a teacher's momentum.

        Args:
            schedule: A Schedule, or a function of the step.
            optimizer: Which of several Optimizations counts the steps.
        """
        schedule = as_schedule(schedule, {"lr": 1.0})
        if schedulers := running(self):
            return schedulers[optimizer].value(schedule)
        return value_at(schedule, remembered(self).get(optimizer, {}))

    @internals.only_on_the_class
    def load_from_checkpoint(
        cls: Any,
        checkpoint_path: str | Path | IO[bytes],
        map_location: Any = None,
        hparams_file: str | Path | None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """Lightning's, after the file and its settings are checked.

        `weights_only=False` says that you trust the file: only damage and its format are checked.
        """
        source, trusted = fetched(checkpoint_path), is_trusted(weights_only)
        inherited: Any = super()
        load = partial(
            inherited.load_from_checkpoint, source, map_location, hparams_file, strict, not trusted
        )
        if trusted:
            verify_checksums(source)
            stored = torch.load(source, "meta", weights_only=False)
            if not isinstance(source, Path):
                source.seek(0)
            return load(**checkpoints.restored_settings(stored) | kwargs)
        return cls._load_untrusted(load_as_data(source), name_of(source), load, kwargs)

    @classmethod
    def _load_untrusted(
        cls, checkpoint: dict[str, Any], name: str, load: Callable[..., Any], given: dict[str, Any]
    ) -> Any:
        """Vets the stored Optimizations. A subclass may know more about its other settings."""
        checkpoints.vet_optimizations(checkpoint, name, given)
        return load(**checkpoints.restored_settings(checkpoint) | given)


def _warn_of_untrained(module: LightningModule, configs: list[Any]) -> None:
    chosen = [config["lr_scheduler"]["scheduler"].assembly.names for config in configs]
    left = [
        names[0]
        for param, names in parameter_names(module).items()
        if param.requires_grad and not any(param in some for some in chosen)
    ]
    if left:
        rank_zero_warn(
            f"no Optimization trains {left[0]}{f' and {len(left) - 1} more' * (len(left) > 1)}. "
            "Add them to one's `parameters`, or freeze them if that is what you want"
        )
