"""Multinomial logistic regression on features, solved to convergence."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from recipes.encoder import Classifier

# Of half the squared weights, beside the sum of the images' losses: scikit-learn's 1 / C.
PENALTIES = tuple(10 ** (power / 2) for power in range(2, -9, -1))
_FOLDS, _ENOUGH_HELD = 5, 2000
_TOLERANCE, _LOOSE_TOLERANCE, _MAX_ITERATIONS = 1e-6, 1e-4, 5000
_MAX_DOUBLE_VALUES = 1 << 27  # more features than this are kept in float32


class Fitted(NamedTuple):
    classifier: Classifier
    penalty: float


def scaling(features: Tensor) -> tuple[Tensor, Tensor]:
    """What to subtract and divide by, for rows of about unit length.

    Each feature's own variance is averaged with the typical one, so a near-constant feature is not
    blown up. Both steps are linear, and so fold into the classifier.
    """
    variance, mean = torch.var_mean(features, dim=0, correction=0)
    divisor = ((variance + variance.mean()) / 2 * len(mean)).sqrt()
    return mean, divisor.clamp(min=torch.finfo(torch.float32).tiny ** 0.5)


def fit_logistic(
    features: Tensor, labels: Tensor, classes: Sequence[str], penalty: float | None = None
) -> Fitted:
    """By default with the penalty that gives held-out parts of these rows the least loss."""
    features = features.double() if features.numel() <= _MAX_DOUBLE_VALUES else features.float()
    mean, divisor = scaling(features)
    rows, axes = _along_principal_axes((features - mean).div_(divisor))
    present, labels = labels.unique(return_inverse=True)
    penalty = penalty or _best_penalty(rows, labels, len(present))
    start = rows.new_zeros(len(present), rows.shape[1] + 1)
    solution = _solve(rows, labels, penalty, start, _TOLERANCE)

    # A class without an image is never the answer.
    weight = features.new_zeros(len(classes), len(mean))
    bias = features.new_full([len(classes)], -1e4)
    weight[present] = solution[:, :-1] @ axes.T / divisor
    bias[present] = solution[:, -1] - weight[present] @ mean
    return Fitted(Classifier(list(classes), weight.float().cpu(), bias.float().cpu()), penalty)


def _along_principal_axes(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The same problem with uncorrelated features, of which there are no more than rows."""
    axes = torch.linalg.eigh((rows.T @ rows).double()).eigenvectors[:, -len(rows) :].to(rows)
    return rows @ axes, axes


def _best_penalty(rows: Tensor, labels: Tensor, classes: int) -> float:
    """From strong to weak, each starting at the last one's solution, until the loss rises."""
    folds = _folds(labels)
    if not folds:
        return 10**-0.5
    solutions = [rows.new_zeros(classes, rows.shape[1] + 1) for _ in folds]
    losses: dict[float, float] = {}
    for penalty in PENALTIES:
        losses[penalty] = 0.0
        for number, held in enumerate(folds):
            found = _solve(rows[~held], labels[~held], penalty, solutions[number], _LOOSE_TOLERANCE)
            solutions[number] = found
            logits = torch.addmm(found[:, -1], rows[held], found[:, :-1].T)
            losses[penalty] += cross_entropy(logits, labels[held], reduction="sum").item()
        if losses[penalty] > min(losses.values()):
            break
    return min(losses, key=losses.__getitem__)


def _folds(labels: Tensor) -> list[Tensor]:
    """Masks that share each class evenly. A class's only image is never held out."""
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    by_class = shuffled[labels.cpu()[shuffled].argsort(stable=True)]
    numbers = (by_class.argsort() % _FOLDS).to(labels.device)
    numbers[labels.bincount()[labels] == 1] = -1
    wanted = min(_FOLDS, -(-_ENOUGH_HELD * _FOLDS // len(labels)))
    return [held for number in range(wanted) if (held := numbers == number).any()]


@torch.inference_mode(False)
@torch.enable_grad()
def _solve(rows: Tensor, labels: Tensor, penalty: float, start: Tensor, tolerance: float) -> Tensor:
    """Each class's weights, and then its bias, which has no penalty."""
    count, decay = len(rows), penalty / len(rows)
    # L-BFGS sees the weights in units of their curvature, which saves it most of its iterations.
    spread = torch.cat([rows.square().mean(dim=0), rows.new_ones(1)])
    unit = (spread * 0.2 / len(start) + decay).rsqrt()
    scaled = (start / unit).requires_grad_()
    tolerance = max(tolerance, 1000 * torch.finfo(rows.dtype).eps)
    solver = torch.optim.LBFGS(
        [scaled],
        max_iter=_MAX_ITERATIONS,
        tolerance_grad=tolerance,
        tolerance_change=1e-15,
        history_size=20,
        line_search_fn="strong_wolfe",
    )

    def objective() -> Tensor:
        solver.zero_grad()
        weight, bias = (scaled * unit).split([rows.shape[1], 1], dim=1)
        fit = cross_entropy(torch.addmm(bias.T, rows, weight.T), labels, reduction="sum") / count
        loss = fit + decay / 2 * weight.square().sum()
        loss.backward()
        return loss.detach()

    solver.step(objective)
    objective()
    assert scaled.grad is not None
    if not scaled.grad.abs().max() <= 100 * tolerance:
        warnings.warn("the logistic regression has not converged", stacklevel=1)
    return scaled.detach() * unit
