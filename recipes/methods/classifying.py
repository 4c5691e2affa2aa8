"""The classifier on top of a method's backbone: its classes and its accuracy."""

from typing import ClassVar

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn
from torchmetrics.classification import MulticlassAccuracy

from recipes.data.module import ImageData, data_of
from recipes.distributed import spans_processes
from recipes.methods.matching import matched_by_name
from recipes.methods.parts import linear_classifier
from toolkit.errors import BadValue


class Classifying(LightningModule):
    """For a module whose `forward` gives `width` features. The data decides the classes."""

    accuracy_name: ClassVar[str] = "val/probe_top1"
    # A supervised method trains `classifier` through its own loss; for the others it is the probe.
    supervised: ClassVar[bool] = False

    width: int
    probe: bool

    def __init__(self) -> None:
        super().__init__()
        self.classes: list[str] = []
        self.classifier: nn.Module | None = None
        self._classifier_is_untrained = False

    def make_classifier(self, classes: int) -> nn.Module:
        return linear_classifier(self.width, classes)

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        if self.classifier is not None and self._data.can_evaluate:
            self._score(self.accuracy_name, *batch)

    def test_step(self, batch: tuple[Tensor, Tensor]) -> None:
        self._score(self.accuracy_name.replace("val/", "test/"), *batch)

    def _score(self, name: str, images: Tensor, labels: Tensor) -> None:
        if self.classifier is None:
            raise BadValue(
                f"this {type(self).__name__} has no classifier to test, as it trained without "
                "labels or a probe: train a LinearEvaluation on it"
            )
        if self._classifier_is_untrained:
            self._classifier_is_untrained = False
            rank_zero_warn(f"the classifier has not been trained, so {name} is at chance")
        predictions = self.classifier(self(images)).argmax(dim=1)
        self.accuracy.update(predictions, matched_by_name(labels, self._data, self.classes))
        self.log(name, self.accuracy, prog_bar=True, batch_size=len(labels))

    @property
    def _data(self) -> ImageData:
        return data_of(self.trainer)

    def _set_up_classifier(self, stage: str) -> None:
        data, classes = self._data, list(self._data.splits.classes)
        if self.supervised and not classes:
            raise BadValue(f"{type(self).__name__} needs labels, and {data.name} has no classes")
        wanted = self.supervised or (self.probe and (data.can_evaluate or stage == "test"))
        if stage != "fit":
            if wanted and self.classifier is None:
                self._set_classes(classes)
                self._classifier_is_untrained = True
            return
        if wanted and self.classes not in ([], classes):
            rank_zero_warn("the data has other classes than the classifier, so that starts anew")
        if wanted:
            self._set_classes(classes)
        elif self.probe:  # its labels would be another set's, or none
            self._set_classes([])
        self._classifier_is_untrained = False

    def _set_classes(self, classes: list[str]) -> None:
        if classes == self.classes:
            return
        self.classes, self.classifier = classes, None
        if classes:
            self.classifier = self.make_classifier(len(classes))
            self.accuracy = MulticlassAccuracy(
                len(classes),
                average="micro",
                ignore_index=-1,
                distributed_available_fn=spans_processes,
            )
