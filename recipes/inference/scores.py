"""How good some predictions are."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

_Z = 1.959964  # for 95%


def interval(right: int, count: int) -> list[float]:
    """Wilson's (1927), which holds for few images and near 100% too."""
    centre = (right + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4) / (count + _Z**2)
    return [max(centre - half, 0.0), min(centre + half, 1.0)]


def scores(judge: str, guesses: Tensor, labels: Tensor, classes: Sequence[str]) -> dict[str, Any]:
    """Under keys that start with `judge`. A class without an image counts in none of them."""
    is_right = guesses == labels
    counts, hits = (side.bincount(minlength=len(classes)) for side in (labels, labels[is_right]))
    by_class = zip(classes, hits.tolist(), counts.tolist(), strict=True)
    recalls = {name: right / count for name, right, count in by_class if count}
    right = int(is_right.sum())
    return {
        f"{judge}_top1": right / len(labels),
        f"{judge}_interval": interval(right, len(labels)),
        f"{judge}_balanced": sum(recalls.values()) / len(recalls),
        f"{judge}_per_class": recalls,
    }
