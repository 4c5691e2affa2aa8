"""The toolkit's monitors on a recipe's data, and some small ones of the recipes' own."""

import copy
import time
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import RichProgressBar
from torch import Tensor
from torch.nn.functional import normalize
from torch.utils.data import DataLoader

from recipes.augment import to_pixels
from recipes.data.loaders.training import TrainingBatches
from recipes.data.module import ImageData
from recipes.data.own import MAX_BANK_SIZE, OwnData, has_indices
from recipes.methods.base.teacher import Teacher
from recipes.run.callbacks.metrics_file import MetricsFile
from toolkit.callbacks import CollapseMonitor, KNNMonitor, NoiseScaleMonitor
from toolkit.support.batches import views_and_labels
from toolkit.support.neighbours import vote


class RecipeKNN(KNNMonitor):
    """Measures kNN accuracy where the data allows it, and is silent elsewhere."""

    def measure(self, trainer: Trainer, module: Any) -> dict[str, float]:
        data = module.data
        if not data.can_evaluate:
            return {}
        if self.bank is None:  # the same loaders every time
            if isinstance(data, ImageData):
                self.bank, self.queries = data.bank_dataloader(), _monitored(data)
            else:
                self.bank, self.queries, self.max_bank_size = (
                    data.bank,
                    _monitored(data),
                    MAX_BANK_SIZE,
                )
        if self.bank is None or self.queries is None:
            return {}
        return super().measure(trainer, module)

    def teardown(self, *_: Any, **__: Any) -> None:
        super().teardown()
        self.bank = self.queries = None

    def on_raw_pixels(self, trainer: Trainer, module: Any) -> float | None:
        baseline = copy.copy(self)
        baseline.features = (
            partial(to_pixels, settings=module.inputs) if module.inputs.mean else torch.clone
        )
        return baseline.measure(trainer, module).get("val/knn_top1")

    def on_the_teacher(self, module: Any) -> float | None:
        """The accuracy of the model that a distillation learns from, on the same images."""
        data, teacher = module.data, getattr(module, "teacher", None)
        if not (isinstance(teacher, Teacher) and isinstance(data, ImageData)):
            return None
        if not (data.can_evaluate and data.splits.val):
            return None
        bank, votes = teacher.features(data.splits.train.take(data.plain_loaders.bank_rows))
        queries, truth = teacher.features(data.splits.val.labelled())
        guesses = vote(queries, normalize(bank), votes, self.k, self.temperature)
        return (guesses == truth).double().mean().item()


def _monitored(data: ImageData | OwnData) -> DataLoader | None:
    """The validation images for a monitor, or None if it cannot take them by their numbers."""
    if isinstance(data, ImageData):
        return data.plain_loaders.validation(padded=False)
    loader = data.train if data.val is None else data.val
    return loader if has_indices(loader) else None


class RecipeCollapseMonitor(CollapseMonitor):
    def measure(self, trainer: Trainer, module: Any) -> dict[str, float]:
        if self.data is None:
            self.data = _monitored(module.data)
            if module.supervised:  # which rightly keeps one direction for two classes
                self.min_rank = 0
        return {} if self.data is None else super().measure(trainer, module)

    def teardown(self, *_: Any, **__: Any) -> None:
        super().teardown()
        self.data = None


class RecipeNoiseScale(NoiseScaleMonitor):
    """Measures the noise scale on logged steps, without the probe, and silently where it cannot."""

    def __init__(self, log_every_n_steps: int) -> None:
        super().__init__(every_n_steps=max(log_every_n_steps, 1), smoothing=0.95)

    def parameters(self, module: Any) -> Iterable[Tensor]:
        probe = set(module.online_probe.parameters()) if module.online_probe else set()
        return (param for param in module.parameters() if param not in probe)

    def say(self, trainer: Trainer) -> None:
        if self.noise_scale is not None:
            super().say(trainer)


class ShortProgressBar(RichProgressBar):
    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        # On a GPU, the loss is the last one logged: to read each would sync with it.
        logged = trainer.logger.latest if isinstance(trainer.logger, MetricsFile) else {}
        metrics = {name: value for name, value in logged.items() if name == "train/loss"}
        metrics |= super().get_metrics(trainer, pl_module)
        short = {name.split("/")[-1].removesuffix("_top1"): v for name, v in metrics.items()}
        return {name: value for name, value in short.items() if name != "v_num"}


class FinalValidation(Callback):
    """Validate after the last step, wherever in the validation interval it falls."""

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        if trainer.global_step == trainer.max_steps or (last_epoch and trainer.is_last_batch):
            trainer.should_stop = True  # which makes Lightning validate, in an epoch that is due
        if trainer.should_stop:
            trainer.check_val_every_n_epoch = 1


class Throughput(Callback):
    """Logs `perf/images_per_second` over all processes, `perf/seconds` and `perf/data_wait`.

    The seconds are those since it last logged. `data_wait` is the fraction of them that the
    training process spends on batches and their augmentation. Validation and saving count in none.
    """

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._images, self._computing, self._waited = 0, 0.0, 0.0
        self._idle_since = time.perf_counter()

    def on_train_epoch_start(self, *_: Any) -> None:
        self._idle_since = time.perf_counter()

    def on_validation_end(self, *_: Any) -> None:
        self._idle_since = time.perf_counter()

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._started, loader = time.perf_counter(), trainer.train_dataloader
        if isinstance(loader, TrainingBatches):
            self._waited, loader.seconds_spent = self._waited + loader.seconds_spent, 0.0
        else:
            self._waited += self._started - self._idle_since

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._idle_since = time.perf_counter()
        self._computing += self._idle_since - self._started
        self._images += len(views_and_labels(batch, "")[0][0]) * trainer.world_size
        batches = trainer.log_every_n_steps * trainer.accumulate_grad_batches  # type: ignore[attr-defined]
        stops = trainer.should_stop or trainer.global_step == trainer.max_steps
        ending = trainer.is_last_batch or stops
        if ending or (batch_idx + 1) % max(batches, 1) == 0:
            seconds = self._computing + self._waited
            metrics = {
                "perf/images_per_second": self._images / seconds,
                "perf/seconds": seconds,
                "perf/data_wait": self._waited / seconds,
            }
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=max(trainer.global_step - 1, 0))
            self._images, self._computing, self._waited = 0, 0.0, 0.0
