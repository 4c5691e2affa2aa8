"""Whose labels a method's backbone and its classifier have learnt."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from recipes.data.images import Images
from recipes.data.splits.groups import keys_of
from recipes.support.trained_on import NOTHING, TrainedOn


class LabelsLearnt(NamedTuple):
    """They are apart, since a probe's images may still score the features that it watched."""

    backbone: TrainedOn
    classifier: TrainedOn = NOTHING

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        return cls(*(TrainedOn.from_stored(stored[part]) for part in cls._fields))

    def as_stored(self) -> dict[str, Any]:
        return {part: own.as_stored() for part, own in self._asdict().items()}

    def adding(self, images: Images, backbone: bool, classifier: bool) -> "LabelsLearnt":
        """With these labelled images, for the parts that train on them."""
        new = TrainedOn(keys_of("digests", [images]))
        return LabelsLearnt(
            self.backbone | new if backbone else self.backbone,
            self.classifier | new if classifier else self.classifier,
        )
