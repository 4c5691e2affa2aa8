"""The base of the monitors of features: when they run, and how they see every image once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from toolkit.callbacks.checkpoint import stop_if_terminated
from toolkit.errors import BadValue
from toolkit.loop.order import Place, Placed
from toolkit.support import lightning_internals as internals
from toolkit.support.batches import class_indices, views_and_labels
from toolkit.support.loaders import indices_of, stop_workers, with_indices
from toolkit.support.modes import evaluating
from toolkit.support.stand_ins import with_rank_zeros_buffers

Data = DataLoader | Dataset | Callable[[], DataLoader]
Features = str | Callable[[Tensor], Tensor]
Unpack = Callable[[Any], Sequence[Any]]

UNLABELLED, PADDING = -1, -2
_MAX_KEPT = 2  # a bank and its queries


class FeatureMonitor(Placed):
    """Measures the untrained model, and then its own weights as each validation starts.

    Without a validation loop it measures at the end of every `check_val_every_n_epoch`-th epoch.
    """

    place = Place.MONITOR

    def __init__(self, features: Features, batch_size: int, unpack: Unpack | None = None) -> None:
        internals.also_for_pytorch_lightning(FeatureMonitor)
        self.features, self.batch_size, self.unpack = features, batch_size, unpack
        self._measured: dict[str, float] = {}
        # Shards whose workers persist, by the loader that each is of. Only the latest are kept.
        self._kept: dict[tuple[DataLoader, int | None], tuple[DataLoader, int]] = {}

    def teardown(self, *_: Any, **__: Any) -> None:
        while self._kept:
            stop_workers(self._kept.popitem()[1][0])

    def on_exception(self, *_: Any, **__: Any) -> None:
        self.teardown()

    def measure(self, trainer: Trainer, module: LightningModule) -> dict[str, float]:
        """The metrics now. Every rank must call it, and gets the same."""
        raise NotImplementedError

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step == 0:
            metrics = self.measure(trainer, pl_module)
            # pl_module.log would hold these back until the first epoch ends.
            trainer.callback_metrics.update({k: torch.tensor(v) for k, v in metrics.items()})
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=0)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._measured = {} if trainer.sanity_checking else self.measure(trainer, pl_module)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _log(pl_module, self._measured)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        epochs = trainer.current_epoch + 1
        last = epochs == trainer.max_epochs or 0 <= trainer.max_steps <= trainer.global_step
        due = last or epochs % (trainer.check_val_every_n_epoch or 1) == 0
        if due and not trainer.enable_validation:
            _log(pl_module, self.measure(trainer, pl_module))

    def _extract(
        self, trainer: Trainer, module: LightningModule, data: Data, limit: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """Compute this rank's features and labels, padded to the same count on all ranks."""
        encode = self.features
        if isinstance(encode, str):
            encode = module if encode == "forward" else getattr(module, encode)
        features, labels = [], []
        with (
            with_rank_zeros_buffers(trainer.model),
            _untouched(module),
            trainer.precision_plugin.forward_context(),
        ):
            loader, real = self._shard(data, limit, trainer.global_rank, trainer.world_size)
            for batch in loader:
                stop_if_terminated(trainer)
                batch = internals.as_the_module_sees(trainer, module, batch)
                images, classes = self._images_and_labels(batch)
                rows = encode(images)
                if not isinstance(rows, Tensor):
                    raise BadValue(
                        f"{type(self).__name__} got a {type(rows).__name__} for features: give "
                        "`features` a function from images to a tensor"
                    )
                rows = rows.flatten(1)
                # A copy: a ViT's features are a view that would keep all its tokens alive.
                features.append(rows.to(torch.float32, copy=True))
                if classes is None:
                    classes = rows.new_full([len(rows)], UNLABELLED, dtype=torch.long)
                labels.append(classes.clamp(min=UNLABELLED))
        joined = torch.cat(labels)
        joined[real:] = PADDING
        return torch.cat(features), joined

    def _images_and_labels(self, batch: Any) -> tuple[Any, Tensor | None]:
        """The images of a batch, or the first of its views, and their class indices."""
        if self.unpack:
            images, *rest = self.unpack(batch)
            return images, class_indices(rest)
        advice = "give the monitor `unpack`, a function from a batch to (images, labels)"
        views, labels = views_and_labels(batch, advice)
        return views[0], labels

    def _shard(self, data: Any, limit: int | None, rank: int, ranks: int) -> tuple[DataLoader, int]:
        """A loader over this rank's shard, padded to a common length, and its size."""
        if not isinstance(data, DataLoader) and not hasattr(data, "__getitem__"):
            data = data()
        if not isinstance(data, DataLoader):
            data = DataLoader(data, self.batch_size)
        if kept := self._kept.get((data, limit)):
            return kept
        if isinstance(data.dataset, IterableDataset):
            raise BadValue(f"{type(self).__name__} needs a data set with a length and indices")
        indices = indices_of(data, limit)
        if not indices:
            raise BadValue(f"{type(self).__name__} was given no images")
        shard = list(indices[rank::ranks])
        padding = [indices[0]] * (-(-len(indices) // ranks) - len(shard))
        loader = with_indices(data, shard + padding, self.batch_size)
        if data.persistent_workers:
            if len(self._kept) == _MAX_KEPT:
                stop_workers(self._kept.pop(next(iter(self._kept)))[0])
            self._kept[data, limit] = loader, len(shard)
        return loader, len(shard)


def _log(module: LightningModule, metrics: dict[str, float]) -> None:
    for name, value in metrics.items():
        module.log(name, value, prog_bar=name.endswith("top1"), sync_dist=True)


def gather_rows(trainer: Trainer, rows: Tensor) -> Tensor:
    return rows if trainer.world_size == 1 else trainer.strategy.all_gather(rows).flatten(0, 1)


def validation_data(trainer: Trainer) -> Any:
    loader = internals.validation_loaders(trainer)
    return loader[0] if isinstance(loader, list | tuple) else loader


def training_data(trainer: Trainer) -> Any:
    """The data module's `bank_dataloader`, if it defines one, or else the training loader."""
    return getattr(internals.datamodule_of(trainer), "bank_dataloader", trainer.train_dataloader)


@contextmanager
def _untouched(module: nn.Module) -> Iterator[None]:
    """Evaluate, and leave each layer's mode and the random state as they were."""
    with isolate_rng(include_cuda=torch.cuda.is_initialized()), torch.no_grad(), evaluating(module):
        yield
