"""Classify one model's features in three ways: by kNN, a logistic regression and its own head."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from timm.data import ImageNetInfo, infer_imagenet_subset
from torch import Tensor
from torch.nn.functional import normalize

from recipes.data.images import Images, Indices, some_of
from recipes.data.sources.labels import class_name
from recipes.data.splits.groups import group_numbers
from recipes.encoder import Classifier
from recipes.inference.extractor import Extractor
from recipes.inference.logistic import Fitted, Guesses, class_weights, fit_logistic, folds
from recipes.inference.scores import scores
from recipes.support.progress import slow_progress
from recipes.support.trained_on import TrainedOn
from toolkit.errors import BadValue
from toolkit.support.neighbours import vote

_WORDNET_ID = re.compile(r"n\d{8}")


class Features(NamedTuple):
    """Of the readable images of one side."""

    images: Images
    values: Tensor

    @classmethod
    def of(cls, extractor: Extractor, images: Images, which: str) -> "Features":
        values, readable = extractor.features(images, f"Reading the {which} images")
        if not len(readable):
            raise BadValue(f"none of the {which} images can be read")
        images = replace(images, inputs=extractor.inputs).take(readable)
        return cls(images, values.to(extractor.device))

    @property
    def labels(self) -> Tensor:
        return self.images.labels.to(self.values.device)

    def among(self, checksums: np.ndarray) -> "Features":
        assert self.images.sketches is not None
        rows = np.flatnonzero(np.isin(self.images.sketches["checksum"], checksums))
        return Features(self.images.take(rows), self.values[rows])


@dataclass(frozen=True)
class Answers:
    """A classifier's, for the images of some sets, one set after another."""

    sets: Sequence[Images]
    guesses: Guesses
    classes: Sequence[str]  # the data's, and then any that only the classifier knows

    @property
    def labels(self) -> Tensor:
        return torch.cat([images.labels for images in self.sets])

    @property
    def groups(self) -> Indices:
        return group_numbers(*self.sets)

    def followed_by(self, other: "Answers") -> "Answers":
        guesses = Guesses(*map(torch.cat, zip(self.guesses, other.guesses, strict=True)))
        return Answers([*self.sets, *other.sets], guesses, self.classes)


@dataclass(frozen=True)
class Judges:
    classes: Sequence[str]
    k: int
    temperature: float
    balanced: bool

    def scores(self, judge: str, answers: Answers) -> dict[str, Any]:
        return scores(judge, answers.guesses.guess, answers.labels, answers.groups, self.classes)

    def knn_scores(self, train: Features, val: Features) -> dict[str, Any]:
        weights = class_weights(train.labels, len(self.classes)) if self.balanced else None
        bank = normalize(train.values)
        guesses = vote(val.values, bank, train.labels, self.k, self.temperature, weights).cpu()
        return scores("knn", guesses, val.images.labels, group_numbers(val.images), self.classes)

    def fit(self, train: Features) -> Fitted:
        classifier, penalty = fit_logistic(
            train.values,
            train.labels,
            self.classes,
            groups=group_numbers(train.images),
            balanced=self.balanced,
            progress=slow_progress("Fitting the logistic regression"),
        )
        assert train.images.sketches is not None
        return Fitted(replace(classifier, trained_on=TrainedOn(train.images.sketches)), penalty)

    def answers(self, classifier: Classifier, sides: Sequence[Features]) -> Answers:
        """Its classes are matched with the data's by name."""
        known = _names_for(classifier, self.classes)
        classes = list(dict.fromkeys([*self.classes, *known]))
        theirs, ours = ({name: n for n, name in enumerate(own)} for own in (known, classes))
        values = torch.cat([side.values for side in sides])
        labels = torch.tensor([theirs[name] for name in self.classes], device=values.device)
        guesses = Guesses.of(classifier, values, labels[torch.cat([s.labels for s in sides])])
        guess = torch.tensor([ours[name] for name in known])[guesses.guess]
        return Answers([side.images for side in sides], guesses._replace(guess=guess), classes)

    def out_of_fold(self, train: Features, penalty: float) -> Answers:
        """For each training image, the answer of a regression that has not seen its group.

        An image is left out if no other fold has its class.
        """
        rows = torch.zeros(0, dtype=torch.long)
        answers = Answers([], Guesses(rows, torch.zeros(0), torch.zeros(0)), self.classes)
        labels, progress = train.labels, slow_progress("Cross-validating")
        for held in folds(labels, group_numbers(train.images)):
            rest = train.values[~held], labels[~held], self.classes
            fitted = fit_logistic(*rest, penalty, balanced=self.balanced, progress=progress)
            rows = (held & torch.isin(labels, labels[~held])).nonzero()[:, 0].cpu()
            side = Features(train.images.take(rows.numpy()), train.values[rows])
            answers = answers.followed_by(self.answers(fitted.classifier, [side]))
        return answers


def knows_the_classes(classifier: Classifier, classes: Sequence[str]) -> bool:
    unknown = sorted(set(classes) - set(_names_for(classifier, classes)))
    if 0 < len(unknown) <= len(classes) / 2:  # so it is no classifier for another task
        message = f"the model's classifier is not scored, as it lacks {some_of(unknown)}"
        warnings.warn(message, stacklevel=1)
    return not unknown


def _names_for(classifier: Classifier, classes: Sequence[str]) -> list[str]:
    """Its classes as the data would spell them: ImageNet's own folders go by WordNet id."""
    names = list(map(class_name, classifier.classes))
    subset = infer_imagenet_subset({"num_classes": len(names)})
    if not subset or not all(_WORDNET_ID.fullmatch(name) for name in classes):
        return names
    imagenet = ImageNetInfo(subset)
    # Libraries shorten the descriptions, and reword a few.
    pairs = zip(names, imagenet.label_descriptions(), strict=True)
    alike = sum(full.lower().startswith(name.lower().partition(",")[0]) for name, full in pairs)
    return imagenet.label_names() if alike > 0.9 * len(names) else names
