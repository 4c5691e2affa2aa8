"""Training with labels: the baseline, and fine-tuning."""

from typing import Any

from torch import Tensor, nn

from recipes.methods.base import Method
from recipes.methods.parts import classification_loss
from toolkit.errors import BadValue


class Supervised(Method):
    """Train the backbone and a linear classifier together. Logs `val/top1`.

    Args:
        label_smoothing: The label smoothing, as in torch's cross-entropy.
    """

    view_count = 1
    accuracy_name = "val/top1"
    supervised = skips_unlabelled = True

    def __init__(self, *args: Any, label_smoothing: float = 0.0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not 0 <= label_smoothing < 1:
            raise BadValue(f"label_smoothing must be in [0, 1), got {label_smoothing}")
        self.label_smoothing = label_smoothing

    def make_classifier(self, classes: int) -> nn.Module:
        return nn.Linear(self.width, classes)

    def loss(self, views: list[Tensor], labels: Tensor) -> tuple[Tensor, None]:
        assert self.classifier is not None
        logits = self.classifier(self(views[0]))
        return classification_loss(logits, labels, self.class_weights, self.label_smoothing), None
