"""What a method does when few images leave it few steps."""

from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.seed import isolate_rng
from torch import nn

from recipes.data import ImageData
from recipes.inference.logistic import fit_logistic
from toolkit.errors import BadValue
from toolkit.support.devices import upload
from toolkit.support.modes import evaluating

# Steps below which our configs learn little: a new classifier, a new backbone, a trained one.
_FOR_A_CLASSIFIER, _FROM_SCRATCH, _TO_GO_ON = 1000, 200, 50
_NORMS = nn.BatchNorm1d, nn.SyncBatchNorm
_WITH_FEW_LABELS = ". With few labels, use `layerwise evaluate --save`, or the config finetune"


def make_up_for_few_steps(method: Any, data: ImageData) -> None:
    """Before the first step. Whoever cuts a run short on purpose is not warned."""
    trainer, solves = method.trainer, method.solve_classifier
    is_cut = trainer.max_steps != -1 or trainer.num_training_batches < len(trainer.train_dataloader)
    steps, enough = trainer.estimated_stepping_batches, _FROM_SCRATCH
    if method.was_given_weights:
        enough = _FOR_A_CLASSIFIER if method.supervised and not solves else _TO_GO_ON
    if steps < enough and not is_cut:
        rank_zero_warn(
            f"this run has only {steps:,} steps on its {len(data.training_images):,} images, which "
            f"is too few to learn much. For {enough:,} or more, raise trainer.max_epochs or lower "
            f"the batch size{_WITH_FEW_LABELS * (enough == _FOR_A_CLASSIFIER)}"
        )
        if enough == _FOR_A_CLASSIFIER:
            solves = solves is None and _is_linear(method.classifier)
            if method.freeze_batch_norm is None:
                rank_zero_info("Any BatchNorm in the backbone keeps its statistics.")
                method.freeze_statistics()
    if solves:
        _solve(method, method.classifier, data)


def _layers(classifier: nn.Module) -> list[Any]:
    return list(classifier) if isinstance(classifier, nn.Sequential) else [classifier]


def _is_linear(classifier: nn.Module) -> bool:
    *norms, last = _layers(classifier)
    are_plain = all(isinstance(norm, _NORMS) and not norm.affine for norm in norms)
    return are_plain and len(norms) <= 1 and type(last) is nn.Linear and last.bias is not None


@torch.no_grad()
def _solve(method: LightningModule, classifier: nn.Module, data: ImageData) -> None:
    """Set it to the logistic regression of the backbone's features, as `evaluate` fits it.

    A random classifier's first gradients would undo what a backbone has learnt (Kumar et al. 2022,
    arXiv:2202.10054).
    """
    *norms, linear = _layers(classifier)
    if not _is_linear(classifier):
        raise BadValue("solve_classifier needs a linear classifier: set it to false")
    trainer, rows, labels = method.trainer, [], []
    with isolate_rng(include_cuda=torch.cuda.is_initialized()), evaluating(method):
        for images, some in data.bank_dataloader():
            with trainer.precision_plugin.forward_context():
                features = method(upload(images, method.device).to(method.dtype))
            rows.append(features.float().cpu()[some >= 0])
            labels.append(some[some >= 0])
    features = torch.cat(rows)
    fitted = fit_logistic(features, torch.cat(labels), data.splits.classes).classifier
    weight, bias = fitted.weight, fitted.bias
    for norm in norms:
        variance, mean = torch.var_mean(features, dim=0)
        norm.load_state_dict({"running_mean": mean, "running_var": variance}, strict=False)
        weight, bias = weight * (variance + norm.eps).sqrt(), bias + weight @ mean
    # Cards may round differently, and DDP needs the ranks to agree.
    linear.load_state_dict(trainer.strategy.broadcast({"weight": weight, "bias": bias}))
    rank_zero_info(f"The classifier starts as a logistic regression on {len(features):,} images.")
