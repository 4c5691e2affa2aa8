"""Linear evaluation, in MAE's protocol (He et al. 2022, arXiv:2111.06377)."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from recipes.methods.base import Method
from recipes.methods.parts import classification_loss
from toolkit.errors import BadValue


class LinearEvaluation(Method):
    """Train a linear classifier on a frozen backbone, whose BatchNorm statistics stay too."""

    view_count = 1
    supervised = skips_unlabelled = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.backbone.requires_grad_(False).eval()

    def check_can_train(self) -> None:
        if not (self.pretrained or self.is_trained):
            raise BadValue(
                "linear evaluation would score a random backbone: give model.pretrained the "
                "checkpoint or the model to evaluate"
            )

    def make_classifier(self, classes: int) -> nn.Module:
        classifier = super().make_classifier(classes)
        # LARS steps in proportion to the weights, so their starting size sets its pace.
        nn.init.trunc_normal_(classifier.get_parameter("1.weight"), std=0.01)
        return classifier

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.eval()
        return self

    def loss(self, views: list[Tensor], labels: Tensor) -> tuple[Tensor, None]:
        assert self.classifier is not None
        with torch.no_grad():
            features = self(views[0])
        return classification_loss(self.classifier(features), labels, self.class_weights), None
