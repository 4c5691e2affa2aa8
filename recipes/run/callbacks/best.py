"""`best.ckpt`: the weights with which a run scored highest."""

import io
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from recipes.config.stored_run import StoredRun
from recipes.support.paths import BEST
from toolkit.checkpoint.load import load_checkpoint
from toolkit.errors import BadValue
from toolkit.support import lightning_internals as internals
from toolkit.support.files import partial_path, write_atomically

_KEY = "best"  # in that file, so that no kill can part the weights from their score


class Score(NamedTuple):
    accuracy: float
    step: int


class BestCheckpoint(Callback):
    """By the classifier's accuracy if the method is supervised, and else by kNN.

    The start counts too, so a run that only does harm keeps the weights that it began with.
    """

    def __init__(self, folder: Path, resumed: StoredRun | None) -> None:
        self.folder, self.resumed = folder, resumed
        self.best: Score | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.best = trainer.strategy.broadcast(
            self._inherited() if trainer.is_global_zero else None
        )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step == 0:
            self._consider(trainer, pl_module)

    def _inherited(self) -> Score | None:
        partial_path(self.folder / BEST).unlink(missing_ok=True)  # a kill's
        if self.resumed is None or not (source := self.resumed.path.with_name(BEST)).is_file():
            return None
        try:
            score = Score(*load_checkpoint(source)[_KEY])
        except (BadValue, KeyError, TypeError):  # a later one will replace it
            return None
        if source.resolve() != (self.folder / BEST).resolve():
            if score.step > self.resumed.step:  # saved after the step that we resume from
                return None
            self._write(source.read_bytes())
        return score

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._consider(trainer, pl_module)

    def _consider(self, trainer: Trainer, method: Any) -> None:
        accuracy = trainer.callback_metrics.get(judged_by(method))
        if accuracy is None or (self.best and float(accuracy) <= self.best.accuracy):
            return
        # A run that was stopped after its last step only validates, and so counts no steps.
        step = trainer.global_step or (self.resumed.step if self.resumed else 0)
        self.best = Score(float(accuracy), step)
        weights = internals.checkpoint_without_barrier(trainer, weights_only=True)
        if trainer.is_global_zero:
            torch.save(weights | {_KEY: [*self.best]}, content := io.BytesIO())
            self._write(content.getbuffer())

    def _write(self, content: bytes | memoryview) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        write_atomically(self.folder / BEST, content)


def judged_by(method: Any) -> str:
    return method.accuracy_name if method.supervised else "val/knn_top1"
