"""The start of a method's fit: check that it suits the data, and record what it learns."""

from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.seed import isolate_rng
from torch import nn

from recipes.data import ImageData
from recipes.data.own import largest_side, views_and_labels
from recipes.data.splits.groups import keys_of
from recipes.features.logistic import class_weights
from recipes.support.summary import format_summary
from recipes.support.trained_on import UNKNOWN, TrainedOn
from toolkit.errors import BadValue
from toolkit.support.lightning_internals import callbacks_of, uses_distributed_sampler

_FROM_SCRATCH, _FROM_PRETRAINED = 200, 50  # steps, below which our configs learn little


class FitStart(Callback):
    """Runs once any checkpoint is loaded. As a callback, no subclass's hook can replace it."""

    def install(self, trainer: Trainer) -> None:
        others = [one for one in callbacks_of(trainer) if not isinstance(one, FitStart)]
        callbacks_of(trainer)[:] = [self, *others]
        self._method: Any = trainer.lightning_module
        self._has_seen_a_batch = False

    def on_fit_start(self, trainer: Trainer, method: Any) -> None:
        if method is not self._method:  # the Trainer has gone on to another module
            return
        method.check_can_train()
        if method.optimization is None and (method.layer_decay or method.probe_lr):
            raise BadValue("layer_decay and probe_lr would have no effect without an optimization")
        data, learnt = method.data, UNKNOWN  # we cannot list the images of another pipeline
        if isinstance(data, ImageData):
            _check_trainer(trainer, len(data.training_images) // data.batch_size)
            learnt = TrainedOn(keys_of("digests", [data.splits.train.labelled()]))
        _check_batch_norms(method, data.batch_size)
        if method.run_settings is None:  # `fit` prints a fuller one
            rank_zero_info(format_summary(method.describe()))
        method.is_trained = method.classifier_is_trained = True
        method.resumes = False
        learners = method.trains_backbone_on_labels(), method.classifier is not None
        method.labels_learnt = method.labels_learnt.adding(learnt, *learners)
        if method.balanced:
            labels = _training_labels(data)
            weights = class_weights(labels[labels >= 0], len(method.plan.classes))
            method.class_weights = weights.to(method.device)

    def on_train_start(self, trainer: Trainer, method: Any) -> None:
        if method is self._method and trainer.global_step == 0:
            _warn_of_few_steps(method)

    def on_train_batch_start(self, trainer: Trainer, method: Any, batch: Any, _: int) -> None:
        if self._has_seen_a_batch or method is not self._method:
            return
        self._has_seen_a_batch = True
        if not isinstance(method.data, ImageData):  # whose views were checked in `setup`
            views, labels = views_and_labels(batch)
            if (channels := views[0].shape[1]) != method.inputs.channels:
                raise BadValue(
                    f"the stream's views have {channels} channels, and the backbone takes "
                    f"{method.inputs.channels}: give validation data too, or a backbone for them"
                )
            method.check_views([min(view.shape[2:]) for view in views])
            method.set_image_size(largest_side(views))
            if method.classifier is not None and not (labels >= 0).any():
                rank_zero_warn("the first training batch has no labels for the classifier")


def _training_labels(data: Any) -> torch.Tensor:
    if isinstance(data, ImageData):
        return data.splits.train.labels
    with isolate_rng(include_cuda=False):
        return torch.cat([labels.cpu() for _, labels in data.read_bank()])


def _check_trainer(trainer: Any, batches_in_all: int) -> None:
    """Refuse the Trainer's options that ImageData cannot follow."""
    interval, batches = trainer.val_check_interval, batches_in_all // trainer.world_size
    validates = trainer.limit_val_batches != 0 and trainer.check_val_every_n_epoch
    if type(interval) is int and interval > batches and validates:
        raise BadValue(
            f"trainer.val_check_interval is {interval}, and an epoch has {batches} batches: "
            "lower it, or set trainer.check_val_every_n_epoch to null"
        )
    if trainer.world_size > 1 and not uses_distributed_sampler(trainer):
        raise BadValue(
            "ImageData always divides the images among the processes: leave "
            "trainer.use_distributed_sampler true, or train on your own DataModule"
        )


def trains_batch_norm(module: nn.Module, kind: type = nn.modules.batchnorm._BatchNorm) -> bool:
    return any(isinstance(layer, kind) and layer.training for layer in module.modules())


def _check_batch_norms(method: Any, batch_size: int | None) -> None:
    """Refuse batches of one image, unless BatchNorm sees the other GPUs' images too."""
    alone = method.trainer.world_size == 1 or method.device.type == "cpu"
    if batch_size == 1 and alone and trains_batch_norm(method, nn.BatchNorm1d):
        name = type(method).__name__
        raise BadValue(f"{name} has BatchNorm in its heads, which needs a batch of 2 or more")
    if method.micro_batch_size == 1 != batch_size and trains_batch_norm(method.backbone):
        raise BadValue("the backbone has BatchNorm, so micro_batch_size must be 2 or more")


def _warn_of_few_steps(method: Any) -> None:
    """Warn of a run that is too short to learn, unless the user has cut it short on purpose."""
    trainer, data = method.trainer, method.data
    enough = _FROM_PRETRAINED if method.was_given_weights else _FROM_SCRATCH
    if not isinstance(data, ImageData) or trainer.max_steps != -1:
        return
    is_cut = trainer.num_training_batches < len(trainer.train_dataloader)
    if not is_cut and (steps := trainer.estimated_stepping_batches) < enough:
        rank_zero_warn(
            f"this run has only {steps:,} steps on its {len(data.training_images):,} images, which "
            f"is too few to learn much. For {enough:,} or more, raise trainer.max_epochs or lower "
            "the batch size"
        )
