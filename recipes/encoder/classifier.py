"""A linear classifier on an encoder's features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from recipes.support.trained_on import UNKNOWN, TrainedOn
from toolkit.errors import MismatchedWeights

PROBE_EPS = 1e-6  # of the BatchNorm before a method's linear layer


@dataclass(frozen=True)
class Classifier:
    """Call it on features to get a logit for each of `classes`.

    Args:
        classes: The names of the classes.
        weight: Classes x features.
        bias: The bias of each class.
        is_probe: Whether it only watched a run that trained without labels.
        trained_on: The images whose labels it has learnt.
        multi_label: Whether each class is present or not, whatever the others are.
    """

    classes: list[str]
    weight: Tensor
    bias: Tensor
    is_probe: bool = False
    trained_on: TrainedOn = UNKNOWN
    multi_label: bool = False

    def __post_init__(self) -> None:
        count = len(self.classes)
        if self.weight.ndim != 2 or (len(self.weight), *self.bias.shape) != (count, count):
            raise ValueError(f"the classifier's weights are not for {count} classes")

    def __call__(self, features: Tensor) -> Tensor:
        self.check_width(features.shape[-1])
        return nn.functional.linear(features, self.weight.to(features), self.bias.to(features))

    def check_width(self, width: int) -> None:
        if width != self.weight.shape[1]:
            raise MismatchedWeights(
                f"the model's classifier takes {self.weight.shape[1]:,} features, but its backbone "
                f"gives {width:,}: use the backbone and the image size that it was fitted with"
            )

    def probabilities(self, features: Tensor) -> Tensor:
        return self.probabilities_of(self(features))

    def probabilities_of(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.multi_label else logits.softmax(dim=1)

    @classmethod
    def of_method(cls, weights: Mapping[str, Tensor], about: Mapping[str, Any]) -> Self | None:
        """The classifier in a checkpoint's weights and record, or None if it has no usable one."""
        own = {
            key.removeprefix("classifier."): value.float()
            for key, value in weights.items()
            if key.startswith("classifier.") and not key.endswith("num_batches_tracked")
        }
        if own.keys() == {"0.running_mean", "0.running_var", "1.weight", "1.bias"}:
            weight = own["1.weight"] / (own["0.running_var"] + PROBE_EPS).sqrt()
            own = {"weight": weight, "bias": own["1.bias"] - weight @ own["0.running_mean"]}
        if own.keys() != {"weight", "bias"} or not own["weight"].any():
            return None
        if not all(values.isfinite().all() for values in own.values()):
            return None
        classes, is_probe = list(map(str, about["classes"])), not about["supervised"]
        trained_on = TrainedOn.from_stored(about["trained_on"]["classifier"])
        return cls(classes, own["weight"], own["bias"], is_probe, trained_on)

    @classmethod
    def of_layer(
        cls,
        layer: nn.Module,
        classes: Sequence[str],
        features: Tensor,
        logits: Tensor,
        problem_type: str | None = None,
    ) -> Self | None:
        """A pretrained model's last layer, if that alone leads from its features to its logits.

        `problem_type` is transformers', and means what it does in their pipeline.
        """
        if not isinstance(layer, nn.Linear | nn.Conv2d) or problem_type == "regression":
            return None
        weight = layer.weight.detach().flatten(1)
        if weight.shape != (len(classes), features.shape[1]):
            return None
        bias = torch.zeros(len(weight)) if layer.bias is None else layer.bias.detach()
        multi_label = problem_type == "multi_label_classification" or len(classes) == 1
        found = cls(list(classes), weight, bias, multi_label=multi_label)
        return found if torch.allclose(found(features), logits, rtol=1e-3, atol=1e-3) else None

    def as_layer(self) -> nn.Linear:
        layer = nn.Linear(self.weight.shape[1], len(self.classes), device="meta")
        layer.load_state_dict({"weight": self.weight, "bias": self.bias}, assign=True)
        return layer
