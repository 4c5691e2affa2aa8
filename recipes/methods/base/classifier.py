"""Set up a method's classifier or probe, solve it before the first step, and score it."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from recipes.data import ImageData
from recipes.data.images import UNLABELLED, some_of
from recipes.data.own import MAX_BANK_SIZE
from recipes.data.plan import Plan
from recipes.data.sources.labels import class_name
from recipes.data.splits.groups import group_numbers
from recipes.features.logistic import fit_logistic
from recipes.methods.base.accuracies import Accuracies
from recipes.methods.base.labels_learnt import LabelsLearnt
from recipes.methods.base.probe import LinearProbe
from recipes.support.progress import silent, slow_progress
from toolkit.callbacks import stop_if_terminated
from toolkit.errors import BadValue
from toolkit.support.devices import constant, upload
from toolkit.support.modes import evaluating


def set_up_classifier(method: Any, plan: Plan, stage: str) -> None:
    """Build a classifier for the data's classes, if one is needed. Only a fit replaces it."""
    classes, name = list(plan.classes), method.data.name
    if method.supervised and not classes:
        raise BadValue(f"{type(method).__name__} needs labels, and {name} has no classes")
    if method.balanced and stage == "fit" and not classes:
        raise BadValue(f"balanced needs labels, and {name} has no classes")
    wanted = method.supervised or (method.probe and (plan.is_scored or stage == "test"))
    if stage == "fit" and (wanted or method.probe):
        if wanted and method.classes not in ([], classes):
            rank_zero_warn("the data has other classes than the classifier, so that starts anew")
            method.labels_learnt = LabelsLearnt(method.labels_learnt.backbone)
        method.set_classes(classes if wanted else [])
    elif wanted and method.classifier is None:
        method.set_classes(classes)


def score_batch(method: Any, name: str, images: Tensor, labels: Tensor) -> None:
    """Add a batch to the classifier's accuracies, and log them under `name`."""
    if method.classifier is None:
        raise BadValue(
            f"this {type(method).__name__} has no classifier to test, as it trained without "
            "labels or a probe: train a LinearEvaluation on it"
        )
    if not method.classifier_is_trained:
        rank_zero_warn(f"the classifier has not been trained, so {name} is at chance")
    labels = _matched_by_name(labels, list(method.plan.classes), method.classes, method.data.name)
    method.accuracies.update(method.classifier(method(images)), labels)
    for own, metric in method.accuracies.named(name).items():
        method.log(own, metric, prog_bar=own == name, batch_size=len(labels))


def _matched_by_name(labels: Tensor, theirs: list[str], classes: list[str], data: str) -> Tensor:
    """Renumber the data's labels for the classifier. Unknown classes lose their label."""
    if theirs == classes:
        return labels
    theirs, classes = list(map(class_name, theirs)), list(map(class_name, classes))
    if unknown := sorted(set(theirs) - set(classes)):
        lacks = f"{data} has classes that the classifier was not trained on"
        if len(unknown) == len(theirs):
            raise BadValue(f"{lacks}: {some_of(unknown)}")
        rank_zero_warn(f"{lacks}, whose images are not scored: {some_of(unknown)}")
    places = {name: place for place, name in enumerate(classes)}
    table = (*(places.get(name, UNLABELLED) for name in theirs), UNLABELLED)
    return constant(table, labels.dtype, labels.device)[labels]


def _features(method: Any, images: Tensor) -> Tensor:
    stop_if_terminated(method.trainer)
    return method(upload(images, method.device).to(method.dtype))


@torch.no_grad()
def score_the_start(method: Any) -> None:
    """Log the accuracy before the first step, on the images that the validations will see."""
    trainer, data = method.trainer, method.data
    if not (data.can_evaluate and (limit := trainer.limit_val_batches)):
        return
    accuracies = Accuracies(len(method.classes), across_ranks=False).to(method.device)
    with isolate_rng(include_cuda=torch.cuda.is_initialized()), evaluating(method):
        loader = data.val_dataloader() if isinstance(data, ImageData) else data.val
        batches = loader if isinstance(data, ImageData) else data.read(loader)
        if isinstance(limit, float):
            limit = None if limit == 1 else int(limit * -(-len(loader) // trainer.world_size))
        for images, labels in islice(batches, limit and limit * trainer.world_size):
            with trainer.precision_plugin.forward_context():
                logits = method.classifier(_features(method, images))
            accuracies.update(logits, upload(labels, method.device))
    named = accuracies.named(method.accuracy_name)
    metrics = trainer.strategy.broadcast({name: m.compute().item() for name, m in named.items()})
    trainer.callback_metrics.update({name: torch.tensor(v) for name, v in metrics.items()})
    for logger in trainer.loggers:
        logger.log_metrics(metrics, step=0)


@torch.no_grad()
def solve_classifier(method: Any) -> None:
    """Set the classifier to the logistic regression of the features, as `evaluate` fits it.

    A random classifier's first gradients would undo what a backbone has learnt (Kumar et al. 2022,
    arXiv:2202.10054).
    """
    classifier, data = method.classifier, method.data
    norm: Any = classifier[0] if isinstance(classifier, LinearProbe) else None
    linear = classifier if norm is None else classifier[1]
    if type(linear) is not nn.Linear or linear.bias is None:
        raise BadValue("solve_classifier needs a linear classifier: set it to false")
    trainer, rows, labels = method.trainer, [], []
    is_ours = isinstance(data, ImageData)
    bank: Iterable[Any] = data.bank_dataloader() if is_ours else data.read_bank(MAX_BANK_SIZE)
    with isolate_rng(include_cuda=torch.cuda.is_initialized()), evaluating(method):
        for images, some in bank:
            with trainer.precision_plugin.forward_context():
                rows.append(_features(method, images).float().cpu())
            labels.append(some.cpu())
    is_readable = torch.cat(labels) >= 0
    features, groups = torch.cat(rows)[is_readable], np.arange(len(is_readable))
    if is_ours:
        groups = group_numbers(data.splits.train)[data.plain_loaders.bank_rows]
    fitted = fit_logistic(
        features,
        torch.cat(labels)[is_readable],
        method.classes,
        groups=groups[is_readable.numpy()],
        balanced=method.balanced,
        progress=slow_progress("Solving the classifier") if trainer.is_global_zero else silent,
    ).classifier
    weight, bias = fitted.weight, fitted.bias
    if norm is not None:
        variance, mean = torch.var_mean(features, dim=0)
        norm.load_state_dict({"running_mean": mean, "running_var": variance}, strict=False)
        weight, bias = weight * (variance + norm.eps).sqrt(), bias + weight @ mean
    # GPUs may round differently, and DDP needs the ranks to agree.
    linear.load_state_dict(trainer.strategy.broadcast({"weight": weight, "bias": bias}))
