"""`best.ckpt`: the weights with which a run scored highest."""

import io
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info

from recipes.config.stored_run import StoredRun
from recipes.data import ImageData
from recipes.data.run_images import RunImages
from recipes.methods.base.accuracies import balanced_name
from recipes.migrate.models import migrate_checkpoint
from recipes.support.paths import BEST
from toolkit.checkpoint.load import load_checkpoint
from toolkit.errors import BadValue
from toolkit.support import lightning_internals as internals
from toolkit.support.files import partial_path, write_atomically

KNN = "val/knn_top1"
_KEY = "best"  # in that file, so that no kill can part the weights from their score


class Score(NamedTuple):
    accuracy: float
    step: int
    run_id: str
    images: int | None  # a checksum of those that it was scored with, if that is known


class BestCheckpoint(Callback):
    """Keeps the best weights, by the classifier's accuracy if supervised and else by kNN.

    The start counts too, so a run that only does harm keeps the weights that it began with.
    The test set is never used for model selection: with only that, the latest weights are kept.
    """

    def __init__(self, folder: Path, run_id: str, resumed: StoredRun | None) -> None:
        self.folder, self.run_id, self.resumed = folder, run_id, resumed
        self.best: Score | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._has_begun = False

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._begin(trainer)

    def _begin(self, trainer: Trainer) -> None:
        """Take over the best so far. That changes the folder, so it waits for all refusals."""
        if not self._has_begun:
            best = self._inherited(trainer) if trainer.is_global_zero else None
            self.best, self._has_begun = trainer.strategy.broadcast(best), True

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step == 0:  # after the module's on_train_start, which scores its start
            self._consider(trainer, pl_module)

    def _inherited(self, trainer: Trainer) -> Score | None:
        """The best so far, if it is this run's and was scored on these images."""
        own = self.folder / BEST
        partial_path(own).unlink(missing_ok=True)  # a kill's
        source = self.resumed and self.resumed.path.with_name(BEST)
        is_in_place = source and source.parent.resolve() == self.folder.resolve()
        if not is_in_place:
            own.unlink(missing_ok=True)  # of a start that never saved
        if not (self.resumed and source and source.is_file()):
            return None
        score, weights = _read(source)
        # Without a checksum it is of all validation images, and so of any that are now left out.
        same: list[int | None] = [None]
        if images := _images_of(trainer):
            same = [images.checksum] if images.found.leaves_some_out else [images.checksum, None]
        is_ours = score and score.run_id == self.run_id and score.images in same
        if score and is_ours and (is_in_place or score.step <= self.resumed.step):
            self._write(weights, trainer)  # as migrated, so without what an older file gave away
            return score
        if is_in_place:
            names = (own.with_name(f"earlier-best-{number}.ckpt") for number in count(1))
            kept = own.rename(next(path for path in names if not path.exists()))
            rank_zero_info(f"{BEST} is not this run's best on these images, so it is now {kept}")
        return None

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._consider(trainer, pl_module)

    def _consider(self, trainer: Trainer, method: Any) -> None:
        self._begin(trainer)
        accuracy = trainer.callback_metrics.get(selection_metric(method))
        images = _images_of(trainer)
        to_beat = None if images and images.found.val_is_test else self.best
        if accuracy is None or (to_beat and float(accuracy) <= to_beat.accuracy):
            return
        # A run that was stopped after its last step only validates, and so counts no steps.
        step = trainer.global_step or (self.resumed.step if self.resumed else 0)
        self.best = Score(float(accuracy), step, self.run_id, images.checksum if images else None)
        weights = internals.checkpoint_without_barrier(trainer, weights_only=True)
        if trainer.is_global_zero:
            self._write(weights | {_KEY: [*self.best]}, trainer)

    def _write(self, weights: dict[str, Any], trainer: Trainer) -> None:
        data = internals.datamodule_of(trainer)
        weights.pop(type(data).__qualname__, None)  # the split, which only a resume needs
        torch.save(weights, content := io.BytesIO())
        self.folder.mkdir(parents=True, exist_ok=True)
        write_atomically(self.folder / BEST, content.getbuffer())


def _images_of(trainer: Trainer) -> RunImages | None:
    data = internals.datamodule_of(trainer)
    return data.images if isinstance(data, ImageData) else None


def _read(path: Path) -> tuple[Score | None, dict[str, Any]]:
    try:
        migrate_checkpoint(checkpoint := load_checkpoint(path, mmap=False), str(path))
        return Score(*checkpoint[_KEY]), checkpoint
    except (BadValue, KeyError, TypeError):
        return None, {}


def selection_metric(method: Any) -> str:
    name = method.accuracy_name if method.supervised else KNN
    return balanced_name(name) if method.balanced else name
