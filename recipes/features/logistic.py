"""Multinomial logistic regression on features, solved to convergence."""

import itertools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from recipes.encoder import Classifier
from recipes.features.scores import places
from recipes.support.progress import Progress, silent

# Of half the squared weights, beside the sum of the images' losses: scikit-learn's 1 / C.
PENALTIES = tuple(10 ** (power / 2) for power in range(2, -9, -1))
_USUAL_PENALTY = 10**-0.5  # where no image can be held out
_FOLDS, _ENOUGH_HELD, _ENOUGH_CLASSES = 5, 2000, 500
_TOLERANCE, _LOOSE_TOLERANCE, _MAX_ITERATIONS = 1e-6, 1e-4, 5000
_MAX_DOUBLE_VALUES, _MAX_DOUBLE_LOGITS = 1 << 27, 1 << 19  # with more, it works in float32
_NEVER = -1e4  # the bias of a class without an image
_LOGITS_AT_ONCE = 1 << 21


class Fitted(NamedTuple):
    classifier: Classifier
    penalty: float


class Guesses(NamedTuple):
    """A classifier's answer for each image."""

    guess: Tensor  # its likeliest class
    probability: Tensor  # of that class
    of_label: Tensor  # the probability of its own
    place: Tensor  # of its own among all classes, from 0 for the likeliest

    @classmethod
    def of(cls, classifier: Classifier, features: Tensor, labels: Tensor) -> Self:
        parts, count = [], max(_LOGITS_AT_ONCE // len(classifier.classes), 1)
        for rows, own in zip(features.split(count), labels.split(count), strict=True):
            probabilities = classifier.probabilities_of(logits := classifier(rows))
            best = probabilities.max(dim=1)
            of_label = probabilities.gather(1, own[:, None])[:, 0]
            # By the logits, as small probabilities round to equal zeros.
            parts.append(cls(best.indices, best.values, of_label, places(logits, own)))
        return cls.joined(parts)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*(torch.cat(column).cpu() for column in zip(*parts, strict=True)))


def scaling(features: Tensor) -> tuple[Tensor, Tensor]:
    """The shift and the divisor that give the features rows of about unit length.

    Each feature's own variance is averaged with the typical one, so a near-constant feature is not
    blown up. Both steps are linear, and so fold into the classifier.
    """
    variance, mean = torch.var_mean(features, dim=0, correction=0)
    divisor = ((variance + variance.mean()) / 2 * len(mean)).sqrt()
    return mean, divisor.clamp(min=torch.finfo(torch.float32).tiny ** 0.5)


def class_weights(labels: Tensor, classes: int) -> Tensor:
    """Weights with which each class counts the same, and the images' mean weight is 1."""
    counts = labels.bincount(minlength=classes)
    return len(labels) / (counts.count_nonzero() * counts.clamp(min=1))


def fit_logistic(
    features: Tensor,
    labels: Tensor,
    classes: Sequence[str],
    penalty: float | None = None,
    *,
    groups: NDArray[np.int64] | None = None,
    balanced: bool = False,
    progress: Progress = silent,
) -> Fitted:
    """Fit a regression, by default with the penalty that is best on held-out `groups`."""
    logits = len(labels) * len(classes)
    is_small = features.numel() <= _MAX_DOUBLE_VALUES and logits <= _MAX_DOUBLE_LOGITS
    features = features.double() if is_small else features.float()
    mean, divisor = scaling(features)
    rows, axes = _along_principal_axes((features - mean).div_(divisor))
    weights = class_weights(labels, len(classes))[labels] if balanced else torch.ones_like(labels)
    problem = _Problem(pad(rows, (0, 1), value=1), labels, weights.to(rows))
    penalty = penalty or _best_penalty(problem, folds(labels, groups), progress)
    start = rows.new_zeros(len(classes), rows.shape[1] + 1)
    solution = problem.solve(penalty, start, _TOLERANCE, progress)

    weight = solution[:, :-1] @ axes.T / divisor
    bias = solution[:, -1] - weight @ mean
    return Fitted(Classifier(list(classes), weight.float().cpu(), bias.float().cpu()), penalty)


def folds(
    labels: Tensor, groups: NDArray[np.int64] | None = None, trains: NDArray[np.bool_] | None = None
) -> list[Tensor]:
    """Masks that share each class's groups evenly.

    A class's only group is in none, and nor is a group with an image that always `trains`.
    """
    own = labels.cpu().numpy()
    groups = np.arange(len(own)) if groups is None else groups
    _, first, groups = np.unique(groups, return_index=True, return_inverse=True)
    shuffled = torch.randperm(len(first), generator=torch.Generator().manual_seed(0)).numpy()
    by_class = shuffled[own[first][shuffled].argsort(stable=True)]
    by_class = by_class if trains is None else by_class[~np.isin(by_class, groups[trains])]
    numbers = np.full(len(first), -1)
    numbers[by_class] = np.arange(len(by_class)) % _FOLDS
    classes, members = np.unique([own, groups], axis=1)
    numbers[members[np.bincount(classes)[classes] == 1]] = -1
    masks = (torch.from_numpy(numbers[groups] == number) for number in range(_FOLDS))
    return [mask.to(labels.device) for mask in masks if mask.any() and not mask.all()]


def _along_principal_axes(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The same problem with uncorrelated features, of which there are no more than rows."""
    axes = torch.linalg.eigh((rows.T @ rows).double()).eigenvectors[:, -len(rows) :].to(rows)
    return rows @ axes, axes


@dataclass(frozen=True)
class _Problem:
    """A regression's data. Each row ends in a 1, so that a solution's last column is the bias."""

    rows: Tensor
    labels: Tensor
    weights: Tensor  # of the rows

    def take(self, mask: Tensor) -> "_Problem":
        return _Problem(self.rows[mask], self.labels[mask], self.weights[mask])

    def loss(self, solution: Tensor, gradient: Tensor | None = None) -> Tensor:
        """The summed cross-entropy. Its gradient is added to the one given."""
        total = self.rows.new_zeros((), dtype=torch.float64)
        count = max(_LOGITS_AT_ONCE // len(solution), 1)
        parts = (values.split(count) for values in (self.rows, self.labels, self.weights))
        for rows, labels, weights in zip(*parts, strict=True):
            logs, own = (rows @ solution.T).log_softmax(dim=1), labels[:, None]
            total -= (logs.gather(1, own)[:, 0] * weights).sum(dtype=torch.float64)
            if gradient is not None:
                errors = logs.clamp_(min=-50).exp_()  # subnormal numbers are very slow
                errors.scatter_(1, own, errors.gather(1, own) - 1)
                gradient.addmm_(errors.T, rows * weights[:, None])
        return total

    def solve(self, penalty: float, start: Tensor, tolerance: float, progress: Progress) -> Tensor:
        """Solve the regression. The bias has no penalty, and a class without a row never wins."""
        present, labels = self.labels.unique(return_inverse=True)
        problem, count = replace(self, labels=labels), len(self.rows)
        # L-BFGS sees the weights in units of their curvature, which saves most iterations.
        unit = (self.rows.square().mean(dim=0) * 0.2 / len(present) + penalty / count).rsqrt()
        scaled = start[present] / unit
        tolerance = max(tolerance, 1000 * torch.finfo(unit.dtype).eps)
        solver = torch.optim.LBFGS(
            [scaled],
            max_iter=_MAX_ITERATIONS,
            tolerance_grad=tolerance,
            tolerance_change=1e-15,
            history_size=20,
            line_search_fn="strong_wolfe",
        )

        iterations = itertools.count(1)

        def objective() -> Tensor:
            progress(f"iteration {next(iterations):,} with the penalty {penalty:.2g}")
            solution = scaled * unit
            gradient = penalty * pad(solution[:, :-1], (0, 1))
            loss = (gradient * solution).sum(dtype=torch.float64) / 2
            loss += problem.loss(solution, gradient)
            scaled.grad = gradient.mul_(unit / count)
            return loss / count

        solver.step(objective)
        objective()
        assert scaled.grad is not None
        if not scaled.grad.abs().max() <= 100 * tolerance:
            warnings.warn("the logistic regression has not converged", stacklevel=1)
        absent = pad(torch.zeros_like(start[:, 1:]), (0, 1), value=_NEVER)
        return absent.index_put_((present,), scaled * unit)


def _best_penalty(problem: _Problem, masks: list[Tensor], progress: Progress) -> float:
    """Try penalties from strong to weak, each from the last solution, until the loss rises.

    Its time grows with the square of the classes, so of very many it takes a sample.
    """
    present = problem.labels.unique()
    sample = present[:: -(-len(present) // _ENOUGH_CLASSES)].contiguous()
    is_used = torch.isin(problem.labels, sample)
    problem = problem.take(is_used)
    problem = replace(problem, labels=torch.searchsorted(sample, problem.labels))
    sides = []
    for mask in masks[: -(-_ENOUGH_HELD * _FOLDS // len(problem.rows))]:
        held, kept = mask[is_used], ~mask[is_used]
        if (held := held & torch.isin(problem.labels, problem.labels[kept])).any():
            sides.append((kept, held))
    if not sides:
        return _USUAL_PENALTY
    solutions = [problem.rows.new_zeros(len(sample), problem.rows.shape[1]) for _ in sides]
    losses: dict[float, float] = {}
    for penalty in PENALTIES:
        losses[penalty] = 0.0
        for number, (kept, held) in enumerate(sides):
            found = problem.take(kept).solve(penalty, solutions[number], _LOOSE_TOLERANCE, progress)
            solutions[number] = found
            losses[penalty] += problem.take(held).loss(found).item()
        if losses[penalty] > min(losses.values()):
            break
    return min(losses, key=losses.__getitem__)
