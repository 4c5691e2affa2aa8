"""The images whose labels a method's backbone and its classifier have learnt."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from recipes.support.trained_on import NOTHING, TrainedOn


class LabelsLearnt(NamedTuple):
    """Two lists of images. They are apart, as a probe's images may still score the features."""

    backbone: TrainedOn
    classifier: TrainedOn = NOTHING

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        return cls(*(TrainedOn.from_stored(stored[part]) for part in cls._fields))

    def as_stored(self) -> dict[str, Any]:
        return {part: own.as_stored() for part, own in self._asdict().items()}

    def adding(self, new: TrainedOn, backbone: bool, classifier: bool) -> "LabelsLearnt":
        """A copy in which the parts that train on labels have learnt these images too."""
        return LabelsLearnt(
            self.backbone | new if backbone else self.backbone,
            self.classifier | new if classifier else self.classifier,
        )
