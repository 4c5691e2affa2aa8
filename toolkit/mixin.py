"""The one line that a LightningModule needs."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler

from toolkit.errors import BadType
from toolkit.optimization import Optimization, checkpoints
from toolkit.optimization.serialization import from_plain
from toolkit.schedules import Schedule
from toolkit.support import lightning_internals as internals
from toolkit.support.stored_files import (
    fetched,
    is_trusted,
    load_as_data,
    name_of,
    verify_checksums,
)


class OptimizerMixin:
    """Configures the optimizer from `self.optimization`. List it before LightningModule."""

    optimization: Optimization

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        order = cls.__mro__
        if LightningModule in order[: order.index(OptimizerMixin)]:
            raise BadType(
                f"{cls.__name__} lists OptimizerMixin after LightningModule, whose own "
                f"configure_optimizers would win. Write class {cls.__name__}(OptimizerMixin, ...)"
            )
        # Not ordinary overrides: users' own hooks rarely call super().
        for name, wrap in (
            ("on_save_checkpoint", checkpoints.saving_plain_settings),
            ("on_load_checkpoint", checkpoints.checking_the_file),
        ):
            if not hasattr(getattr(cls, name), "wrapped_by_the_mixin"):
                setattr(cls, name, wrap(getattr(cls, name)))

    @checkpoints.saving_plain_settings
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)  # type: ignore[misc]

    @checkpoints.checking_the_file
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)  # type: ignore[misc]

    def __setattr__(self, name: str, value: Any) -> None:
        # load_from_checkpoint hands the constructor the plain form.
        if name == "optimization" and isinstance(value, dict) and "instance" in value:
            value = from_plain(value)
        super().__setattr__(name, value)

    def configure_optimizers(self: Any) -> OptimizerLRScheduler:
        optimization = getattr(self, "optimization", None)
        if not isinstance(optimization, Optimization):
            raise BadType(
                f"{type(self).__name__} must set self.optimization = Optimization(...), "
                f"but it is {optimization!r}"
            )
        return optimization.configure(self)

    def scheduled(self: Any, schedule: Schedule) -> float:
        """Any schedule's value at the present optimizer step, such as a teacher's momentum."""
        return self.lr_schedulers().value(schedule)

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
            return load(**kwargs)
        return cls._load_untrusted(load_as_data(source), name_of(source), load, kwargs)

    @classmethod
    def _load_untrusted(
        cls, checkpoint: dict[str, Any], name: str, load: Callable[..., Any], given: dict[str, Any]
    ) -> Any:
        """Vets the stored Optimizations. A subclass may know more about its other settings."""
        checkpoints.vet_optimizations(checkpoint, name, given)
        return load(**given)
