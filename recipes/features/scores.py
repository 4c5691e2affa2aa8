"""Accuracies, with their intervals and by class."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recipes.data.images import Indices, some_of

_Z = 1.959964  # for 95%


def interval(accuracy: float, groups: Indices) -> list[float]:
    """The 95% interval of Wilson (1927), which holds for few images. `groups` has each image's.

    The count is Kish's (1965) effective one, as if a group's images were right or wrong together.
    """
    sizes = np.unique(groups, return_counts=True)[1].astype(float)
    count = float(sizes.sum() ** 2 / (sizes**2).sum())
    centre = (accuracy * count + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(count * accuracy * (1 - accuracy) + _Z**2 / 4) / (count + _Z**2)
    return [max(centre - half, 0.0), min(centre + half, 1.0)]


def majority(labels: Tensor) -> float:
    """The accuracy of always naming the commonest class."""
    return int(labels.bincount().max()) / len(labels)


def places(values: Tensor, labels: Tensor) -> Tensor:
    """Each label's place by its row's values, from 0. Ties go to the last, as in scikit-learn."""
    own = values.gather(1, labels[:, None])
    is_later = torch.arange(values.shape[1], device=values.device) > labels[:, None]
    return torch.where(is_later, values >= own, values > own).sum(dim=1)


def scores(
    kind: str, guesses: Tensor, labels: Tensor, groups: Indices, classes: Sequence[str]
) -> dict[str, Any]:
    """A classifier's scores, under keys that start with `kind`. An empty class has no recall."""
    is_right = guesses == labels
    counts, hits = (side.bincount(minlength=len(classes)) for side in (labels, labels[is_right]))
    by_class = zip(classes, hits.tolist(), counts.tolist(), strict=True)
    recalls = {name: right / count for name, right, count in by_class if count}
    accuracy = int(is_right.sum()) / len(labels)
    return {
        f"{kind}_images": len(labels),
        f"{kind}_top1": accuracy,
        f"{kind}_interval": interval(accuracy, groups),
        f"{kind}_balanced": sum(recalls.values()) / len(recalls),
        f"{kind}_majority": majority(labels),
        f"{kind}_per_class": recalls,
        f"{kind}_counts": dict(zip(classes, counts.tolist(), strict=True)),
    }


def describe_interval(low: float, high: float) -> str:
    return f"{100 * low:.1f} to {high:.1%}"


def describe_counts(counts: Mapping[str, tuple[int, int]]) -> str:
    """Describe `Splits.class_counts` for a summary."""
    rarest = sorted(counts.items(), key=lambda item: sum(item[1]))
    classes = [f"{name} {training:,} + {scored:,}" for name, (training, scored) in rarest]
    return f"training + scored images, the rarest first: {some_of(classes, shown=10)}"
