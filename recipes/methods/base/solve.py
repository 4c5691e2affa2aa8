"""Start a supervised method's classifier as a logistic regression."""

from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.seed import isolate_rng
from torch import nn

from recipes.data import ImageData
from recipes.data.splits.groups import group_numbers
from recipes.inference.logistic import fit_logistic
from recipes.methods.base.probe import LinearProbe
from recipes.support.progress import silent, slow_progress
from toolkit.callbacks import stop_if_terminated
from toolkit.errors import BadValue
from toolkit.support.devices import upload
from toolkit.support.modes import evaluating


@torch.no_grad()
def solve_classifier(
    method: LightningModule, classifier: Any, data: ImageData, balanced: bool
) -> None:
    """Set it to the logistic regression of the backbone's features, as `evaluate` fits it.

    A random classifier's first gradients would undo what a backbone has learnt (Kumar et al. 2022,
    arXiv:2202.10054).
    """
    norm: Any = classifier[0] if isinstance(classifier, LinearProbe) else None
    linear = classifier if norm is None else classifier[1]
    if type(linear) is not nn.Linear or linear.bias is None:
        raise BadValue("solve_classifier needs a linear classifier: set it to false")
    trainer, rows, labels = method.trainer, [], []
    with isolate_rng(include_cuda=torch.cuda.is_initialized()), evaluating(method):
        for images, some in data.bank_dataloader():
            stop_if_terminated(trainer)
            with trainer.precision_plugin.forward_context():
                features = method(upload(images, method.device).to(method.dtype))
            rows.append(features.float().cpu())
            labels.append(some)
    is_readable = torch.cat(labels) >= 0
    features = torch.cat(rows)[is_readable]
    fitted = fit_logistic(
        features,
        torch.cat(labels)[is_readable],
        data.splits.classes,
        groups=group_numbers(data.splits.train)[data.bank_rows][is_readable.numpy()],
        balanced=balanced,
        progress=slow_progress("Solving the classifier") if trainer.is_global_zero else silent,
    ).classifier
    weight, bias = fitted.weight, fitted.bias
    if norm is not None:
        variance, mean = torch.var_mean(features, dim=0)
        norm.load_state_dict({"running_mean": mean, "running_var": variance}, strict=False)
        weight, bias = weight * (variance + norm.eps).sqrt(), bias + weight @ mean
    # GPUs may round differently, and DDP needs the ranks to agree.
    linear.load_state_dict(trainer.strategy.broadcast({"weight": weight, "bias": bias}))
