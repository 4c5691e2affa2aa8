"""Linear evaluation, in MAE's protocol (He et al. 2022, arXiv:2111.06377)."""

from typing import Any, Self

import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn

from recipes.methods.base import Method
from recipes.methods.parts import classification_loss, linear_classifier


class LinearEvaluation(Method):
    """Train a linear classifier on a frozen backbone, whose BatchNorm statistics stay too."""

    view_count = 1
    supervised = skips_unlabelled = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.backbone.requires_grad_(False).eval()

    def on_fit_start(self) -> None:
        if not self.pretrained and self.trainer.ckpt_path is None:
            rank_zero_warn("model.pretrained is not set, so this evaluates an untrained backbone")

    def make_classifier(self, classes: int) -> nn.Module:
        classifier = linear_classifier(self.width, classes)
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
        return classification_loss(self.classifier(features), labels), None
