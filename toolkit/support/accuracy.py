"""Top-1 and balanced accuracy, from each class's counts."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric


class Accuracy(Metric):
    """Top-1 or balanced accuracy, which ignores negative labels.

    With `balanced`, it is the mean over the classes that have an image. torchmetrics' macro average
    also counts a class that was only predicted, and takes memory in the square of the classes.
    """

    full_state_update = False
    hits: Tensor
    counts: Tensor

    def __init__(self, classes: int, balanced: bool = False, **settings: Any) -> None:
        super().__init__(**settings)
        self.balanced = balanced
        for name in ("hits", "counts"):
            self.add_state(name, torch.zeros(classes, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, guesses: Tensor, labels: Tensor) -> None:
        places = labels.long().clamp(min=0)
        self.hits.index_add_(0, places, (guesses == labels).long())
        self.counts.index_add_(0, places, (labels >= 0).long())

    def compute(self) -> Tensor:
        if self.balanced:
            return (self.hits / self.counts).nanmean().nan_to_num()
        return self.hits.sum() / self.counts.sum().clamp(min=1)
