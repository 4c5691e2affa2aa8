"""Show ReduceLROnPlateau its metric, once for each epoch."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer

from toolkit.errors import BadValue
from toolkit.optimization.schedule.curves import Plateau


class Plateaus:
    """Steps ReduceLROnPlateau as the next epoch begins, when all hooks have logged their metrics.

    A checkpoint holds the value so far, since Lightning saves none.
    """

    def __init__(self, trainer: Trainer, monitor: str | None) -> None:
        self.trainer, self.monitor = trainer, monitor
        self.members: list[tuple[Plateau, str]] = []
        self._epoch: int | None = None  # that has trained, and has not been judged
        self._has_ended = False  # as far as its validation
        self._saved: dict[str, float] | None = None  # of that epoch, after a resume

    def add(self, plateau: Plateau) -> None:
        # LightningCLI's subclass carries its own.
        if not (monitor := self.monitor or getattr(plateau.inner, "monitor", None)):
            raise BadValue(
                "ReduceLROnPlateau needs a metric: set Optimization(monitor=...) to a logged name"
            )
        self.members.append((plateau, monitor))

    def note_training(self) -> None:
        self._epoch, self._has_ended, self._saved = self.trainer.current_epoch, False, None

    def note_ending(self) -> None:
        self._has_ended = True

    def step_after_epoch(self) -> None:
        trainer, epoch = self.trainer, self._epoch
        if epoch is None or epoch == trainer.current_epoch:
            return
        metrics, self._epoch = self._metrics(), None
        if trainer.enable_validation and (epoch + 1) % (trainer.check_val_every_n_epoch or 1):
            return  # the value would be an earlier validation's
        for plateau, monitor in self.members:
            if monitor in metrics:
                # One rank's, so that all keep one lr even if the metric is not synchronised.
                plateau.inner.step(trainer.strategy.broadcast(metrics[monitor]))
            elif self._saved is None:  # else the checkpoint came before that epoch's end
                raise BadValue(
                    f"ReduceLROnPlateau monitors {monitor!r}, which was not logged. These were: "
                    f"{', '.join(trainer.callback_metrics) or 'none'}"
                )

    def state_dict(self) -> dict[str, Any]:
        if not self.members:
            return {}
        states = [plateau.state_dict() for plateau, _ in self.members]
        metrics = self._metrics() if self._has_ended else self._saved or {}
        return {"states": states, "epoch": self._epoch, "metrics": metrics}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._epoch, self._saved = state.get("epoch"), state.get("metrics", {})
        for (plateau, _), saved in zip(self.members, state.get("states", ()), strict=False):
            plateau.load_state_dict(saved)

    def _metrics(self) -> dict[str, float]:
        logged = self.trainer.callback_metrics
        now = {key: float(logged[key]) for _, key in self.members if key in logged}
        return (self._saved or {}) | now
