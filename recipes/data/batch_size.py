"""The size of a process's training batch."""

import math
from collections.abc import Callable

from lightning.pytorch import Trainer

from recipes.support.data_options import option
from recipes.support.limits import MAX_BATCH_VALUES, check_settings
from toolkit.errors import BadValue

_DEFAULT = 256


class BatchSize:
    """A batch size that is given for each process or for a whole step. `current` is the former."""

    def __init__(self, per_process: int | None, whole: int | None, may_shrink: bool) -> None:
        if per_process is not None and whole is not None:
            raise BadValue(
                f"give {option('batch_size')} or {option('global_batch_size')}, not both. To take "
                "a global batch in smaller parts, raise trainer.accumulate_grad_batches"
            )
        self.whole, self.current = whole, _DEFAULT if per_process is None else per_process
        self.may_shrink = may_shrink or (per_process is None and whole is None)
        self.processes = self.accumulation = 1
        check_settings((self._option, whole, whole is None or whole >= 1, "positive"))

    @property
    def _option(self) -> str:
        return option("batch_size" if self.whole is None else "global_batch_size")

    @property
    def per_step(self) -> int:
        return self.current * self.processes * self.accumulation

    @property
    def memory_advice(self) -> str:
        if self.whole is None:
            return f"Lower {self._option}"
        return f"Raise trainer.accumulate_grad_batches, or lower {self._option}"

    def divide_for(self, trainer: Trainer | None) -> None:
        """Divide a global batch among the Trainer's processes and accumulated batches."""
        parts = (trainer.world_size, trainer.accumulate_grad_batches) if trainer else (1, 1)
        self.processes, self.accumulation = parts
        if self.whole is None:
            return
        self.current, rest = divmod(self.whole, math.prod(parts))
        if rest and not (self.may_shrink and self.current):
            raise BadValue(
                f"{self._option} {self.whole} cannot be divided evenly among {parts[0]} processes "
                f"x {parts[1]} accumulated batches"
            )

    def fit_to(self, images: int, usable: int, name: str) -> None:
        """Shrink to the `usable` images if that is allowed. All `images` must fill a step."""
        parts = self.processes * self.accumulation
        if self.may_shrink and usable >= parts:
            self.current = min(self.current, usable // parts)
        if images < self.per_step:
            raise BadValue(
                f"{name} has {images} training images, fewer than one global batch of "
                f"{self.per_step} ({self.current} x {self.processes} processes x "
                f"{self.accumulation} accumulated): lower {self._option}"
            )

    def check_limit(self, values_per_image: int, count_images: Callable[[], int]) -> None:
        """Refuse a batch that is too large. The images are counted only if their number decides."""
        if self.current * values_per_image > MAX_BATCH_VALUES:
            values = min(self.current, count_images()) * values_per_image
            if values > MAX_BATCH_VALUES:
                raise BadValue(
                    f"the views of one batch hold {values:,} values, past the limit of "
                    f"{MAX_BATCH_VALUES:,}: lower the batch size, or their number or size"
                )
